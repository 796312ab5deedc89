"""The weight that masked keys get in float32, and that a kernel does not give them.

A model masks a key by giving it a low logit. That key still counts in a row whose other logits are
no higher, as when padding masks the whole row.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jmp_scale._kernels.masks import Mask


class Sums(NamedTuple):
    """Sums over each row's masked keys. Each key's weight is `exp(logit - highest)`.

    Attributes:
      values: Of their weighted values, as `[batch, queries, heads, width]`.
      weights: Of their weights, as `[batch, heads, queries]`.
    """

    values: jax.Array
    weights: jax.Array


def highest(mask: Mask, filled: jax.Array) -> jax.Array:
    """The highest logit of each row's masked keys, given those logits."""
    if not filled.ndim:
        return filled
    return jnp.where(mask.visible(), -jnp.inf, filled).max(-1)


def for_each_head(x: jax.Array, heads: int) -> jax.Array:
    """Repeats what a group of heads shares."""
    return jnp.repeat(x, heads // x.shape[2], 2)


def _sums_before(v: jax.Array) -> jax.Array:
    """For each key, and for the end, the sum of the values before it."""
    along_keys = lambda own, other: (other, own, other, other)
    window, padding = along_keys(v.shape[1], 1), along_keys((v.shape[1] - 1, 0), (0, 0))
    running = jax.lax.reduce_window(v, 0.0, jax.lax.add, window, (1,) * 4, padding)
    return jnp.pad(running, along_keys((1, 0), (0, 0)))


def sums(mask: Mask, filled: jax.Array, v: jax.Array, heads: int) -> Sums:
    if mask.dense is None and not filled.ndim:
        first, stop = (x[:, 0] for x in mask.span())
        before = _sums_before(v.astype(jnp.float32))
        at = lambda index: jnp.take_along_axis(before, index[..., None], 1, mode="clip")
        count = mask.shape[1] - (stop - first).swapaxes(1, 2)
        values = before[:, -1:] - at(stop) + at(first)
        return Sums(for_each_head(values, heads), count.astype(jnp.float32))
    top = jax.lax.stop_gradient(highest(mask, filled))
    level = filled - jnp.where(top == -jnp.inf, 0, top)[..., None]
    weights = jnp.exp(jnp.where(mask.visible(), -jnp.inf, level))
    product = lambda *args: jnp.einsum(*args, preferred_element_type=jnp.float32)
    narrow = weights.astype(v.dtype)
    if weights.shape[1] == 1:
        values = for_each_head(product("bts,bskh->btkh", narrow[:, 0], v), heads)
    else:
        values = product("bnts,bsnh->btnh", narrow, for_each_head(v, heads))
    return Sums(values, weights.sum(-1))
