"""The platforms' own attention kernels as they run a region, and what each of them takes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.extend
from jax.interpreters import mlir

from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.standard import StandardAttention
from jmp_scale._fusion.terms import Term
from jmp_scale._jaxpr.lowering import is_local
from jmp_scale._jaxpr.meshes import mesh_of
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels import cudnn, partition, splash, stand_in
from jmp_scale._kernels.flash import Core, Kept, Operands
from jmp_scale._kernels.masks import Mask
from jmp_scale._kernels.schedule import Attend, Compute

_MOST_DENSE_ROWS = 2048  # A mask or a bias with more takes more memory than the blocks would.
_SMALL_MASK = 2**25
_LARGEST_INDEX = 2**31


def _attend(
    standard: StandardAttention,
    core: Callable[[bool], Core],
    inputs: Sequence[Value],
    kept: Sequence[Value],
) -> list[Value]:
    """Runs a region on the `core`, which is told whether the bias needs its gradient."""
    x, mask = standard.arguments(inputs)
    if not kept:
        return standard.for_region(standard.flash(core(False)).forward(x, mask))
    learns_bias = False

    def forward(*args: Value) -> tuple[jax.Array, Value]:
        nonlocal learns_bias
        learns_bias = args[0].bias is not None and args[0].bias.perturbed
        values = jax.custom_derivatives.custom_vjp_primal_tree_values(args)
        return values[-1].result, values

    def backward(saved: tuple[Operands, Mask, Kept], cotangent: jax.Array) -> Value:
        if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
            return None, None, None
        return standard.flash(core(learns_bias)).backward(*saved, cotangent), None, None

    result = jax.custom_vjp(lambda x, mask, given: given.result)
    result.defvjp(forward, backward, symbolic_zeros=True)
    given = standard.for_kernel(kept)
    return standard.for_region(given._replace(result=result(x, mask, given)))


def _in_checked_shard_map() -> bool:
    """Whether this is in a `shard_map` with `check_vma`, even one whose operands do not vary."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:
        return False
    (index,) = jax.make_jaxpr(lambda: jax.lax.axis_index(axes[0]))().out_avals
    return bool(index.manual_axis_type.varying)


@dataclasses.dataclass(frozen=True)
class SplashKernel:
    """JAX's Pallas kernel for TPUs."""

    standard: StandardAttention
    platform: ClassVar[str] = "tpu"

    def __post_init__(self) -> None:
        standard = self.standard
        if standard.dtype != "bfloat16":
            raise UnfusableError(f"it is in {standard.dtype}")
        if standard.logits.terms or standard.logits.band.has_empty_rows:
            raise UnfusableError("it has a bias, or a mask that is not a fixed window")
        if any(n % splash.BLOCKS[-1] for n in standard.shape[2:]):
            raise UnfusableError(f"its lengths are not multiples of {splash.BLOCKS[-1]}")
        if not set(standard.widths) <= set(splash.WIDTHS):
            raise UnfusableError(f"its heads' width is not one of {splash.WIDTHS}")

    def lower(self, context: mlir.LoweringRuleContext, fun: Compute, *args: Value) -> Value | None:
        """XLA cannot partition a Pallas kernel, so each device must get its own operands."""
        batch, _, heads, _ = self.standard.layouts.operands[1].shape
        mesh = mesh_of(context.avals_in)  # type: ignore[arg-type]
        split = () if is_local(context) else splash.split_of(mesh, batch, heads)
        if _in_checked_shard_map() or split is None:
            return None
        core = splash.Splash(self.standard.logits.scale, self.standard.logits.cap, split)
        attend = functools.partial(_attend, self.standard, lambda _: core)
        with splash.default_settings():
            return mlir.lower_fun(functools.partial(fun, attend))(context, *args)


@dataclasses.dataclass(frozen=True)
class CudnnKernel:
    """cuDNN's attention, for NVIDIA GPUs."""

    standard: StandardAttention
    platform: ClassVar[str] = "cuda"

    def __post_init__(self) -> None:
        standard = self.standard
        if standard.dtype not in ("bfloat16", "float16"):
            raise UnfusableError(f"it is in {standard.dtype}")
        if standard.logits.cap:
            raise UnfusableError("its scores are soft-capped")
        if max(standard.widths) > cudnn.WIDEST_HEAD:
            raise UnfusableError(f"its heads are wider than {cudnn.WIDEST_HEAD}")
        if self._has_large_mask():
            raise UnfusableError("its mask or bias would take too much memory")
        if jax.default_backend() == "gpu":
            self._check_card()

    def _has_large_mask(self) -> bool:
        standard, logits = self.standard, self.standard.logits
        is_dense = bool(logits.dense or logits.biases) or isinstance(logits.fill, Term)
        if (
            not is_dense
            and cudnn.flags(*logits.band, bool(logits.lengths), False) == logits.band[1]
        ):
            return False
        batch, heads, queries, keys = standard.shape
        extent = lambda i: standard.shape[i] if any(x.varies[i] for x in logits.terms) else 1
        each = extent(1) * queries * keys
        given = max(node.aval.size for node in standard.program.inputs)
        most = max(math.prod((batch, heads, _MOST_DENSE_ROWS, keys)), 2 * given, _SMALL_MASK)
        return each >= _LARGEST_INDEX or extent(0) * each > most

    def _check_card(self) -> None:
        """Asks JAX and the attached card, so that the plan can say why they refuse."""
        types = [node.aval for node in self.standard.program.inputs]
        mesh = mesh_of(types)
        try:
            cudnn.check_card()
            if not mesh.explicit_axes and not mesh.manual_axes:  # Or only lowering can tell.
                jax.make_jaxpr(lambda *inputs: self._attend()(inputs, ()))(*types)
        except cudnn.REFUSALS as error:
            raise UnfusableError(str(error).partition("\n")[0]) from error

    def _attend(self) -> Attend:
        scale, spec = self.standard.logits.scale, self.standard.explicit_spec
        core = functools.partial(cudnn.Cudnn, stand_in.cudnn_attention(), scale, spec)
        return functools.partial(_attend, self.standard, core)

    def lower(self, context: mlir.LoweringRuleContext, fun: Compute, *args: Value) -> Value | None:
        """An exported program may run on any card, and JAX does not export cuDNN's calls."""
        module = context.module_context
        is_portable = module.lowering_parameters.for_export or len(module.platforms) > 1
        if is_portable:
            return None
        # In a checked `shard_map`, JAX refuses a gradient that varies where its operand does not.
        mismatches = (TypeError,) if _in_checked_shard_map() else ()
        try:
            cudnn.check_card()
            if self.standard.explicit_spec is None:
                context = partition.with_devices(context)
            traced = jax.make_jaxpr(functools.partial(fun, self._attend()))(*context.avals_in)
        except (*cudnn.REFUSALS, *mismatches):
            return None
        return mlir.lower_fun(jax.extend.core.jaxpr_as_fun(traced))(context, *args)
