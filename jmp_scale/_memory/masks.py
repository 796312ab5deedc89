"""Saving a large mask, such as ReLU's or dropout's, in one bit for each element."""

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._jaxpr.walk import Var, aval_of, size

_SMALLEST = 2**16


def packed_axis(var: Var) -> int | None:
    """The axis whose groups of eight become bytes, or None if `var` is to be saved as it is."""
    aval = aval_of(var)
    if aval.dtype != jnp.bool_ or size(var) < _SMALLEST:
        return None
    fits = lambda i: (
        isinstance(n := aval.shape[i], int) and n % 8 == 0 and not aval.sharding.spec[i]
    )
    return max(filter(fits, range(aval.ndim)), default=None)


def _shifts(ndim: int, axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.uint8, [8 if i == axis else 1 for i in range(ndim)], axis)


def pack(mask: jax.Array, axis: int) -> jax.Array:
    shape = mask.shape
    bits = mask.astype(jnp.uint8).reshape(*shape[:axis], shape[axis] // 8, 8, *shape[axis + 1 :])
    return (bits << _shifts(bits.ndim, axis + 1)).sum(axis + 1, dtype=jnp.uint8)


def unpack(packed: jax.Array, axis: int) -> jax.Array:
    shape = packed.shape
    bits = jnp.expand_dims(packed, axis + 1) >> _shifts(packed.ndim + 1, axis + 1)
    return ((bits & 1) > 0).reshape(*shape[:axis], 8 * shape[axis], *shape[axis + 1 :])
