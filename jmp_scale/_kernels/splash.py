"""Splash attention, which is JAX's Pallas kernel for TPUs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jmp_scale._common.trees import PyTree
from jmp_scale._jaxpr.meshes import mesh_of
from jmp_scale._kernels.flash import Operands
from jmp_scale._kernels.masks import UNLIMITED, Mask
from jmp_scale._kernels.passes import SplitAttention

BLOCKS = (512, 256, 128)
WIDTHS = (64, 128, 256)
_MOST_PARTIAL_SUMS = 4

Split = tuple[tuple[str, ...], ...]  # The mesh axes of the batch and of the heads, or nothing.


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Mosaic takes neither 64-bit indices nor bfloat16 matmuls of float32's precision."""
    with jax.enable_x64(False), jax.default_matmul_precision(None):
        yield


def _swapped(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2)


def split_of(mesh: AbstractMesh, batch: int, heads: int) -> Split | None:
    """Gives each axis of a mesh to the batch or else to the keys' heads, if they are enough."""
    left, axes = [batch, heads], (list[str](), list[str]())
    for name, size in mesh.shape.items():
        side = next((i for i in range(2) if left[i] % size == 0), None)
        if side is None or name in mesh.manual_axes:
            return None
        left[side] //= size
        axes[side].append(name)
    return tuple(map(tuple, axes)) if mesh.size > 1 else None


@dataclasses.dataclass(frozen=True)
class Splash:
    """The kernel's two passes, for scores of `cap * tanh(scale * q @ k.T / cap)` in a window."""

    scale: float
    cap: float | None
    split: Split = ()

    def _on_each_device(self, fun: Callable[..., PyTree], *args: jax.Array) -> PyTree:
        """Every array starts with the batch and the heads."""
        if not self.split:
            return fun(*args)
        spec = jax.P(*(names or None for names in self.split))
        mesh = mesh_of(list(map(jax.typeof, args)))
        return jax.shard_map(fun, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*args)

    def _operands(self, x: Operands) -> list[jax.Array]:
        return list(map(_swapped, (self._scaled(x.q), x.k, x.v)))

    def _scaled(self, x: jax.Array) -> jax.Array:
        return (x.astype(jnp.float32) * self.scale).astype(x.dtype)  # The kernel takes no scale.

    def _passes(self, mask: Mask, *operands: jax.Array) -> SplitAttention:
        # Pallas is slow to import, and only a TPU needs it.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        rows, keys = (next(b for b in BLOCKS if n % b == 0) for n in mask.shape)
        # One backward kernel does five matmuls where two do seven, but it writes a part of the
        # queries' gradient for each block of keys.
        is_short = mask.shape[1] <= _MOST_PARTIAL_SUMS * keys
        blocks = splash.BlockSizes(
            block_q=rows,
            block_kv=keys,
            block_q_dkv=rows,
            block_kv_dkv=keys,
            block_q_dq=None if is_short else rows,
            block_kv_dq=None if is_short else keys,
            use_fused_bwd_kernel=is_short,
        )
        band: splash.Mask = splash.FullMask(mask.shape)
        if mask.window != UNLIMITED:
            band = splash.LocalMask(mask.shape, mask.window, offset=0)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([band] * operands[0].shape[1]),
            block_sizes=blocks,
            attn_logits_soft_cap=self.cap,
        )
        return SplitAttention(jax.vmap(kernel), *operands)

    def forward(self, x: Operands, mask: Mask) -> tuple[jax.Array, jax.Array]:
        result, sums = self._on_each_device(
            lambda *qkv: self._passes(mask, *qkv).forward(), *self._operands(x)
        )
        return _swapped(result), sums

    def backward(
        self, x: Operands, mask: Mask, result: jax.Array, sums: jax.Array, cotangent: jax.Array
    ) -> Operands:
        run = lambda *args: self._passes(mask, *args[:3]).backward(*args[3:])
        given = _swapped(result), sums, _swapped(cotangent)
        found = self._on_each_device(run, *self._operands(x), *given)
        q, k, v = map(_swapped, found)
        return Operands(self._scaled(q), k, v)
