"""Per-layer gradient histories, kept in the optimizer state for those who ask."""

import collections
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._common.trees import widen
from jmp_scale._precision.formats import FORMATS
from jmp_scale._scaling.norm import Shards
from jmp_scale._scaling.rule import check_flags
from jmp_scale._scaling.state import encode_names

HISTORY = 50
DEEPEST = 256  # A longer axis is not taken for a stack of layers.
_INT32_MAX = np.iinfo(np.int32).max

# "depths" is a separate setting because it changes the state's shapes. If `True` implied it, the
# states that were stored with `True` could not be restored.
Monitoring = bool | Literal["depths"]


def check_monitor(monitor: Monitoring, axis_name: object) -> None:
    if not isinstance(monitor, str):
        check_flags(monitor=monitor)
    elif monitor != "depths":
        raise TypeError(f"monitor must be True or False, or else 'depths', got {monitor!r}.")
    elif axis_name is not None:
        raise ValueError("monitor='depths' cannot see a stack across shards. Use monitor=True.")


class Monitor(NamedTuple):
    """One row for each layer, and in a scanned stack for each depth."""

    layer_names: jax.Array
    norms: jax.Array  # The last `filled` columns are in use, with the newest last.
    filled: jax.Array
    layer_overflows: jax.Array
    layer_underflows: jax.Array


def _is_stack(leaves: Sequence[tuple[str, tuple[int, ...]]]) -> bool:
    """Whether these leaves look like the weights of layers stacked along their first axis.

    Each has one axis more than a layer's would, so there is no vector and there is a leaf of
    rank 3 or more. Convolution kernels and attention heads have as many, and are told apart by
    their biases, or by having no leaf of lower rank beside them.
    """
    shapes = [shape for _, shape in leaves]
    if len({shape[:1] for shape in shapes}) > 1 or any(math.prod(s[1:]) < 2 for s in shapes):
        return False
    ranks, (name, first) = [len(shape) for shape in shapes], leaves[0]
    if len(leaves) == 1 and (name.endswith("kernel") or first[-1] != first[-2]):
        return False
    return 1 < first[0] <= DEEPEST and min(ranks) <= 3 <= max(ranks)


def _depths(leaf_names: Sequence[str], leaves: Sequence[jax.Array]) -> list[int]:
    """For each leaf, the length of the stack that it is part of, or 0."""
    subtrees = collections.defaultdict(list)
    for i, parts in enumerate(name.split("/") for name in leaf_names):
        for end in range(len(parts) + 1):
            subtrees[tuple(parts[:end])].append(i)
    depths, shapes = [0] * len(leaf_names), [jnp.shape(leaf) for leaf in leaves]
    for members in subtrees.values() if shapes else ():
        if _is_stack([(leaf_names[i], shapes[i]) for i in members]):
            for i in members:
                depths[i] = shapes[i][0]
    return depths


def _layers(leaf_names: Sequence[str], depths: Sequence[int]) -> tuple[list[str], list[list[int]]]:
    """Leaves with the same parent make a layer. Returns the rows' names, and each leaf's rows."""
    index: dict[str, int] = {}
    rows = []
    for name, depth in zip(leaf_names, depths, strict=True):
        parent = name.rpartition("/")[0] or name
        labels = [f"{parent}[{i}]" for i in range(depth)] or [parent]
        rows.append([index.setdefault(label, len(index)) for label in labels])
    return list(index), rows


def new_monitor(leaf_names: Sequence[str], leaves: Sequence[jax.Array] = ()) -> Monitor:
    """An empty monitor. Given the `leaves`, it has a row for each depth of a scanned stack."""
    names, _ = _layers(leaf_names, _depths(leaf_names, leaves))
    return Monitor(
        layer_names=jnp.asarray(encode_names(names)),
        norms=jnp.zeros((len(names), HISTORY), jnp.float32),
        filled=jnp.zeros((), jnp.int32),
        layer_overflows=jnp.zeros(len(names), jnp.int32),
        layer_underflows=jnp.zeros(len(names), jnp.int32),
    )


def cleared(monitor: Monitor) -> Monitor:
    return jax.tree.map(jnp.zeros_like, monitor)._replace(layer_names=monitor.layer_names)


def _underflows(grad: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    size = jnp.abs(widen(grad))
    vanishes = (size > 0) & (size <= FORMATS["float16"].min_subnormal / 2)
    return jnp.sum(vanishes, axes, dtype=jnp.float32)


def _by_depth(grad: jax.Array, square: jax.Array) -> jax.Array:
    """Divides a leaf's unscaled squared norm, and its underflows, between its depths."""
    axes = tuple(range(1, grad.ndim))
    parts = jnp.sum(jnp.square(jnp.abs(widen(grad))), axes).astype(jnp.float32)
    # One bad depth makes the shares of the others NaN, though they did not overflow.
    shares = jnp.nan_to_num(parts / parts.sum() * square, nan=0, posinf=0)
    result = jnp.stack([jnp.where(jnp.isfinite(parts), shares, parts), _underflows(grad, axes)], 1)
    sharding = jax.typeof(result).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(result, sharding.update(spec=jax.sharding.PartitionSpec()))
    return result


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
    counts = shards.per_leaf(_underflows, grads)
    sums = jnp.stack([squares[: len(grads)].astype(jnp.float32), counts], 1)
    depths = [0] * len(grads)
    names, rows = _layers(leaf_names, depths)
    if len(names) != len(monitor.norms):  # Then it was made with a row for each depth.
        depths = _depths(leaf_names, grads)
        names, rows = _layers(leaf_names, depths)
    whole = [i for i, depth in enumerate(depths) if not depth]
    stacked = [i for i, depth in enumerate(depths) if depth]
    if stacked:
        split = (_by_depth(grads[i], sums[i, 0]) for i in stacked)
        sums = jnp.concatenate([sums[np.array(whole, np.int32)], *split])
    index = np.concatenate([rows[i] for i in whole + stacked], dtype=np.int32)
    layer_squares, underflows = jax.ops.segment_sum(shards.total(sums), index, len(names)).T
    shifted = jnp.concatenate([monitor.norms[:, 1:], jnp.sqrt(layer_squares)[:, None]], 1)

    def saturating_add(total: jax.Array, more: jax.Array) -> jax.Array:
        return total + jnp.minimum(more.astype(jnp.int32), _INT32_MAX - total)

    return monitor._replace(
        norms=jnp.where(finite, shifted, monitor.norms),
        filled=jnp.minimum(monitor.filled + finite.astype(jnp.int32), HISTORY),
        layer_overflows=saturating_add(monitor.layer_overflows, ~jnp.isfinite(layer_squares)),
        layer_underflows=saturating_add(monitor.layer_underflows, underflows),
    )
