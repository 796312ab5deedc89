"""Which keys each query sees, kept in the smallest parts that say it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

Window = tuple[int | None, int | None]
UNLIMITED, CAUSAL = (None, None), (None, 0)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["dense", "lengths", "rows"],
    meta_fields=["shape", "window"],
)
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees a key if every part allows it. An axis of 1 stands for any length.

    Attributes:
      shape: The number of queries, and of keys.
      window: Query `i` may see the keys from `i - window[0]` to `i + window[1]`. None is no limit.
      dense: Booleans of `[batch, heads, queries, keys]`.
      lengths: How many of the first keys each example has, as `[batch]`.
      rows: Whether a query sees anything, as `[batch, 1, queries, 1]`.
    """

    shape: tuple[int, int]
    window: Window = UNLIMITED
    dense: jax.Array | None = None
    lengths: jax.Array | None = None
    rows: jax.Array | None = None

    def span(self) -> tuple[jax.Array, jax.Array]:
        """Each query's first key, and the one after its last, by all parts but the dense one."""
        (queries, keys), (left, right) = self.shape, self.window
        own = jnp.arange(queries, dtype=jnp.int32).reshape(1, 1, -1, 1)
        first = jnp.zeros((1,) * 4, jnp.int32) if left is None else jnp.clip(own - left, 0, keys)
        stop = jnp.full((1,) * 4, keys, jnp.int32)
        if right is not None:
            stop = jnp.minimum(stop, own + right + 1)
        if self.lengths is not None:
            stop = jnp.minimum(stop, self.lengths.reshape(-1, 1, 1, 1))
        if self.rows is not None:
            stop = jnp.where(self.rows, stop, 0)
        return first, jnp.maximum(first, stop)

    def visible(self) -> jax.Array:
        """All parts in one array. XLA computes it inside whatever reads it."""
        first, stop = self.span()
        keys = jnp.arange(self.shape[1], dtype=jnp.int32)
        inside = (first <= keys) & (keys < stop)
        return inside if self.dense is None else inside & self.dense

    def is_empty(self) -> jax.Array:
        """Whether each query sees no key, as `[batch, heads, queries]`."""
        if self.dense is not None:
            return ~self.visible().any(-1)
        first, stop = self.span()
        return (first == stop)[..., 0]
