"""The one pass over the gradients: their global norm, agreed between shards."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Axes = tuple[Hashable, ...]


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """The `shard_map` axes over which `x` is known to differ."""
    return jax.typeof(x).manual_axis_type.varying


def _is_tracked(axis: Hashable) -> bool:
    """False under `pmap`, `vmap` and `check_vma=False`, where types do not show what varies."""
    return bool(varying_axes(lax.axis_index(axis)))


def squared_norm(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return squared_norm(x.real) + squared_norm(x.imag)
    if any(jax.typeof(x).sharding.spec):  # A dot over explicit shards would need an out_sharding.
        return jnp.sum(jnp.square(x))
    axes = tuple(range(x.ndim))
    return lax.dot_general(x, x, ((axes, axes), ((), ())), precision=lax.Precision.HIGHEST)


class Shards(NamedTuple):
    """The mapped axes around a step."""

    named: Axes  # The user says that gradients are sharded over these.
    blind: Axes  # Gradients ought to be equal over these, but their types cannot confirm it.

    @classmethod
    def around(cls, named: Axes, grads: Sequence[jax.Array], names: Sequence[str]) -> "Shards":
        for axis in named:
            try:
                lax.axis_size(axis)
            except NameError:
                raise ValueError(
                    f"axis_name={axis!r} is not an axis of an enclosing shard_map or pmap. Under "
                    "plain jit, omit axis_name: JAX sums over shards by itself."
                ) from None
        for name, grad in zip(names, grads, strict=True):
            if unnamed := sorted(varying_axes(grad) - set(named), key=str):
                raise ValueError(
                    f"The gradient {name!r} differs between the shards of axis {unnamed[0]!r}. If "
                    "each shard holds a part of it, name the axis: with_loss_scale(..., "
                    f"axis_name={unnamed[0]!r}). If each holds the gradient of its own data, "
                    f"average first: jax.lax.pmean(grads, {unnamed[0]!r})."
                )
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return cls(named, tuple(a for a in manual if a not in named and not _is_tracked(a)))

    def stack(self, sums: Sequence[jax.Array]) -> jax.Array:
        """Stacks per-leaf sums so that `total` counts a replicated leaf once."""
        tracked = [axis for axis in self.named if _is_tracked(axis)]
        dtype = jnp.float64 if any(s.dtype == jnp.float64 for s in sums) else jnp.float32
        stacked = jnp.stack([s.astype(dtype) for s in sums])
        if not tracked:
            return stacked
        copies = [
            math.prod(lax.axis_size(a) for a in tracked if a not in varying_axes(s)) for s in sums
        ]
        missing = tuple(a for a in tracked if a not in varying_axes(stacked))
        return lax.pcast(stacked / jnp.array(copies, dtype), missing, to="varying")

    def total(self, local: jax.Array) -> jax.Array:
        """Sums over the shards in one collective. NaN or infinity on one reaches all."""
        if self.named:
            copies = math.prod(lax.axis_size(axis) for axis in self.blind)
            return lax.psum(local, self.named + self.blind) / copies
        if self.blind:
            return local + lax.psum(jnp.where(jnp.isfinite(local), 0, local), self.blind)
        return local
