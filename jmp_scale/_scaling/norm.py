"""The one pass over the gradients: their global norm, agreed between shards."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scale._common.trees import widen

Axes = tuple[Hashable, ...]

# A reduction of its own for each small leaf costs more to compile and to launch than to compute.
# So where many have one type, they are copied side by side and reduced together.
_SMALL_LEAF = 4096
_MIN_BATCH, _MAX_BATCH = 16, 64


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """The `shard_map` axes over which `x` is known to differ."""
    return jax.typeof(x).manual_axis_type.varying


def is_tracked(axis: Hashable) -> bool:
    """False under `pmap`, `vmap` and `check_vma=False`, where types do not show what varies."""
    return bool(varying_axes(lax.axis_index(axis)))


def _squared_norm(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return _squared_norm(x.real) + _squared_norm(x.imag)
    x = widen(x)
    if any(jax.typeof(x).sharding.spec):  # A dot over explicit shards would need an out_sharding.
        return jnp.sum(jnp.square(x))
    axes = tuple(range(x.ndim))
    return lax.dot_general(x, x, ((axes, axes), ((), ())), precision=lax.Precision.HIGHEST)


def _may_be_sharded(aval: jax.core.ShapedArray) -> bool:
    """Whether copying such a leaf next to another could move it between devices."""
    mesh = aval.sharding.mesh
    return any(aval.sharding.spec) or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def _batches(leaves: Sequence[jax.Array]) -> list[list[int]]:
    """Divides the indices of `leaves` into those that are reduced together."""
    alike: dict[Hashable, list[int]] = {}
    for i, aval in enumerate(map(jax.typeof, leaves)):
        stays_alone = not 0 < aval.size <= _SMALL_LEAF or _may_be_sharded(aval)
        alike.setdefault(i if stays_alone else aval, []).append(i)
    batches = []
    for indices in alike.values():
        size = _MAX_BATCH if len(indices) >= _MIN_BATCH else 1
        batches += [indices[start : start + size] for start in range(0, len(indices), size)]
    return batches


def _reduce_together(
    reduce: Callable[[jax.Array], jax.Array], leaves: Sequence[jax.Array]
) -> jax.Array:
    if len(leaves) == 1:
        return reduce(leaves[0])[None]
    joined = lax.concatenate([x if x.ndim else x[None] for x in leaves], 0)
    return jax.vmap(reduce)(joined.reshape(len(leaves), -1))


class Shards(NamedTuple):
    """The mapped axes around a step."""

    named: Axes  # The user says that gradients are sharded over these.
    untracked: Axes  # Gradients should be equal over these, but their types cannot confirm it.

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
            unnamed = sorted(varying_axes(grad) - set(named), key=str)
            if unnamed:
                raise ValueError(
                    f"The leaf {name!r} differs between the shards of axis {unnamed[0]!r}. If "
                    "each shard holds a part of it, name the axis: with_loss_scale(..., "
                    f"axis_name={unnamed[0]!r}). If each holds the gradient of its own data, "
                    f"average first: jax.lax.pmean(grads, {unnamed[0]!r})."
                )
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return cls(named, tuple(a for a in manual if a not in named and not is_tracked(a)))

    def squared_norms(self, leaves: Sequence[jax.Array]) -> jax.Array:
        return self.per_leaf(_squared_norm, leaves)

    def per_leaf(
        self, reduce: Callable[[jax.Array], jax.Array], leaves: Sequence[jax.Array]
    ) -> jax.Array:
        """Reduces each leaf on this shard, such that `total` counts a replicated leaf once."""
        batches = _batches(leaves)
        parts = [_reduce_together(reduce, [leaves[i] for i in batch]) for batch in batches]
        dtype = jnp.float64 if any(part.dtype == jnp.float64 for part in parts) else jnp.float32
        sums = jnp.concatenate([part.astype(dtype) for part in parts])
        order = np.concatenate(batches, dtype=np.int32)
        if np.any(np.diff(order) != 1):
            sums = sums[np.argsort(order).astype(np.int32)]
        tracked = [axis for axis in self.named if is_tracked(axis)]
        if not tracked:
            return sums
        copies = [
            math.prod(lax.axis_size(a) for a in tracked if a not in varying_axes(x)) for x in leaves
        ]
        missing = tuple(a for a in tracked if a not in varying_axes(sums))
        return lax.pcast(sums / jnp.array(copies, dtype), missing, to="varying")

    def total(self, local: jax.Array) -> jax.Array:
        """Sums over the shards in one collective. NaN or infinity on one reaches all."""
        if self.named:
            copies = math.prod(lax.axis_size(axis) for axis in self.untracked)
            return lax.psum(local, self.named + self.untracked) / copies
        if self.untracked:
            return local + lax.psum(jnp.where(jnp.isfinite(local), 0, local), self.untracked)
        return local

    def total_on_bad_step(self, is_good: jax.Array, local: jax.Array) -> jax.Array:
        """`total`, but zeros on a good step, which then needs no collective."""
        if not (self.named or self.untracked):
            return local
        zeros = jnp.zeros(local.shape, local.dtype)
        return lax.cond(is_good, lambda: zeros, lambda: self.total(local))
