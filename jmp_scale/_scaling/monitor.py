"""Per-layer gradient histories, kept in the optimizer state for those who ask."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._common.trees import widen
from jmp_scale._precision.formats import FORMATS
from jmp_scale._scaling.norm import Shards
from jmp_scale._scaling.state import encode_names

HISTORY = 50
_MOST = np.iinfo(np.int32).max


class Monitor(NamedTuple):
    """One row for each layer."""

    layer_names: jax.Array
    norms: jax.Array  # The last `filled` columns are in use, with the newest last.
    filled: jax.Array
    layer_overflows: jax.Array
    layer_underflows: jax.Array


def _layers(leaf_names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Leaves with the same parent make a layer. Returns the layers, and each leaf's index."""
    parents = [name.rpartition("/")[0] or name for name in leaf_names]
    index = {name: i for i, name in enumerate(dict.fromkeys(parents))}
    return list(index), np.array([index[name] for name in parents], np.int32)


def new_monitor(leaf_names: Sequence[str]) -> Monitor:
    names, _ = _layers(leaf_names)
    return Monitor(
        layer_names=jnp.asarray(encode_names(names)),
        norms=jnp.zeros((len(names), HISTORY), jnp.float32),
        filled=jnp.zeros((), jnp.int32),
        layer_overflows=jnp.zeros(len(names), jnp.int32),
        layer_underflows=jnp.zeros(len(names), jnp.int32),
    )


def cleared(monitor: Monitor) -> Monitor:
    return jax.tree.map(jnp.zeros_like, monitor)._replace(layer_names=monitor.layer_names)


def _underflows(grad: jax.Array) -> jax.Array:
    size = jnp.abs(widen(grad))
    return jnp.sum((size > 0) & (size <= FORMATS["float16"].min_subnormal / 2), dtype=jnp.float32)


def observe(
    monitor: Monitor,
    leaf_names: Sequence[str],
    grads: Sequence[jax.Array],
    squares: jax.Array,
    finite: jax.Array,
    shards: Shards,
) -> Monitor:
    """Adds a step, given the scaled gradients and this shard's unscaled squared norms."""
    if not grads:
        return monitor
    names, index = _layers(leaf_names)
    counts = shards.per_leaf(_underflows, grads)
    per_leaf = shards.total(jnp.stack([squares[: len(grads)].astype(jnp.float32), counts], 1))
    layer_squares, underflows = jax.ops.segment_sum(per_leaf, index, len(names)).T
    shifted = jnp.concatenate([monitor.norms[:, 1:], jnp.sqrt(layer_squares)[:, None]], 1)

    def add(total: jax.Array, more: jax.Array) -> jax.Array:
        return total + jnp.minimum(more.astype(jnp.int32), _MOST - total)

    return monitor._replace(
        norms=jnp.where(finite, shifted, monitor.norms),
        filled=jnp.minimum(monitor.filled + finite.astype(jnp.int32), HISTORY),
        layer_overflows=add(monitor.layer_overflows, ~jnp.isfinite(layer_squares)),
        layer_underflows=add(monitor.layer_underflows, underflows),
    )
