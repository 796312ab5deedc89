"""The platforms' own attention kernels, and the choice of one for a region."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.bounds import InputBounds
from jmp_scale._fusion.program import Program
from jmp_scale._fusion.search import Options
from jmp_scale._fusion.standard import StandardAttention, recognize
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels.primitive import Kernel

_SPLASH_BLOCKS = (512, 256, 128)
_SPLASH_WIDTHS = (64, 128, 256)
_MOST_PARTIAL_SUMS = 4
_CUDNN_WIDTHS = range(8, 129, 8)  # What every card from Ampere on takes.


def _in_checked_shard_map() -> bool:
    """Whether this is in a `shard_map` with `check_vma`, even one whose operands do not vary."""
    if not (axes := jax.sharding.get_abstract_mesh().manual_axes):
        return False
    (index,) = jax.make_jaxpr(lambda: jax.lax.axis_index(axes[0]))().out_avals
    return bool(index.manual_axis_type.varying)


@dataclasses.dataclass(frozen=True)
class Splash:
    """JAX's Pallas kernel for TPUs."""

    standard: StandardAttention
    platform: ClassVar[str] = "tpu"

    def __post_init__(self) -> None:
        standard = self.standard
        has_sizes = not any(n % _SPLASH_BLOCKS[-1] for n in standard.lengths)
        if (
            standard.dtype != "bfloat16"
            or not has_sizes
            or set(standard.widths) - set(_SPLASH_WIDTHS)
        ):
            raise UnfusableError("it has a dtype or a size that splash attention does not take")

    def supports(self, context: mlir.LoweringRuleContext) -> bool:
        """XLA cannot partition a Pallas kernel, so each device must have its own operands."""
        devices = context.module_context.axis_context
        if _in_checked_shard_map():
            return False
        if mesh := getattr(devices, "mesh", None):
            return {*devices.manual_axes, *mesh.manual_axes} == set(mesh.axis_names)  # type: ignore[union-attr]
        return getattr(devices, "num_devices", None) == 1

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        # Pallas is slow to import, and only a TPU needs it.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        standard = self.standard
        q, k, v = standard.operands(inputs)
        rows, keys = (next(b for b in _SPLASH_BLOCKS if n % b == 0) for n in standard.lengths)
        # One backward kernel does five matmuls where two do seven, but it writes a part of the
        # queries' gradient for each block of keys.
        is_short = standard.lengths[1] <= _MOST_PARTIAL_SUMS * keys
        blocks = splash.BlockSizes(
            block_q=rows,
            block_kv=keys,
            block_q_dkv=rows,
            block_kv_dkv=keys,
            block_q_dq=None if is_short else rows,
            block_kv_dq=None if is_short else keys,
            use_fused_bwd_kernel=is_short,
        )
        mask: splash.Mask = splash.FullMask(standard.lengths)
        if standard.window != (None, None):
            mask = splash.LocalMask(standard.lengths, standard.window, offset=0)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[1]),
            block_sizes=blocks,
            attn_logits_soft_cap=standard.cap,
        )
        scaled = (q.astype(jnp.float32) * standard.scale).astype(q.dtype)  # It takes no scale.
        return [standard.restored(jax.vmap(kernel)(scaled, k, v))]


@dataclasses.dataclass(frozen=True)
class Cudnn:
    """cuDNN's fused attention."""

    standard: StandardAttention
    platform: ClassVar[str] = "cuda"

    def __post_init__(self) -> None:
        standard = self.standard
        if standard.dtype not in ("bfloat16", "float16"):
            raise UnfusableError(f"it is in {standard.dtype}")
        if standard.cap:
            raise UnfusableError("its scores are soft-capped")
        if len(set(standard.widths)) > 1 or standard.widths[0] not in _CUDNN_WIDTHS:
            raise UnfusableError("its heads need one width, a multiple of 8 up to 128")
        if standard.window != (None, None) and (
            standard.window[1] != 0 or len(set(standard.lengths)) > 1
        ):
            raise UnfusableError("its mask is not that of causal self-attention")

    def supports(self, context: mlir.LoweringRuleContext) -> bool:
        return not _in_checked_shard_map()  # JAX partitions it along the batch and the heads.

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        left, right = self.standard.window
        q, k, v = (x.swapaxes(1, 2) for x in self.standard.operands(inputs))
        # Under vmap, older JAX needs all three to be mapped. This zero is, if any of them is.
        zero = jnp.where(sum(x[0, 0, 0, 0] for x in (q, k, v)) > 0, 0, 0).astype(q.dtype)
        result = jax.nn.dot_product_attention(
            q + zero,
            k + zero,
            v + zero,
            scale=self.standard.scale,
            is_causal=right == 0,
            local_window_size=None if left is None else (left, 0),
            implementation="cudnn",
        )
        return [self.standard.restored(result.swapaxes(1, 2))]


def _check_types(program: Program) -> None:
    """Raises if the result's type needs a sharding, which neither kernel gives."""
    types = [node.aval for node in program.inputs]
    if any(aval.sharding.mesh.explicit_axes for aval in types):
        raise UnfusableError("its mesh has explicit axes")
    if any(aval.manual_axis_type.varying for aval in types):
        raise UnfusableError("its shard_map needs check_vma=False")


def available(
    program: Program, inputs: Mapping[int, InputBounds], settings: Options
) -> tuple[tuple[Kernel, ...], str]:
    """The kernels that can run a region of attention, and a remark on them for the plan."""
    if settings.fuse == "portable":
        return (), ""
    try:
        if settings.recompute == "off":
            raise UnfusableError("recompute='off' keeps the weights")
        _check_types(program)
        standard = recognize(program, inputs)
        if settings.fuse == "cudnn":
            return (Cudnn(standard),), ", or cuDNN on an NVIDIA GPU"
        return (Splash(standard),), ", or splash attention on a TPU"
    except UnfusableError as error:
        return (), f", not cuDNN: {error}" if settings.fuse == "cudnn" else ""
