"""Running a function on one block of rows after another, and joining its results."""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jmp_scale._common.trees import widen
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels.tiles import Axis, Span, Tile, Tiling


class Group(NamedTuple):
    """`trips` blocks of `rows` rows each, from row `start` on, that read the same `keys`."""

    start: int
    rows: int
    trips: int
    keys: range


BlockFunction = Callable[[Tile, list[Value]], list[Value]]


def in_groups(
    length: int, rows: int, keys: Callable[[range], range], most: int
) -> tuple[Group, ...]:
    """Cuts `length` rows into blocks, in at most `most` groups and one for the rows left over."""
    whole = length // rows * rows
    step = rows * -(-whole // (rows * most))
    groups: list[Group] = []
    for start in range(0, whole, step):
        stop = min(start + step, whole)
        group = Group(start, rows, (stop - start) // rows, keys(range(start, stop)))
        if groups and groups[-1].keys == group.keys:
            group = groups[-1]._replace(trips=groups.pop().trips + group.trips)
        groups.append(group)
    if whole < length:
        groups.append(Group(whole, length - whole, 1, keys(range(whole, length))))
    return tuple(groups)


def _along(
    axis: Axis, fun: Callable[[list[Value], int], Value], *parts: tuple[Value, int]
) -> Value:
    """Calls `fun(arrays, index)` with the rows split out to an axis of their own, at `index`.

    Each of the `parts` is an array and its number of rows.
    """
    i, (first, count) = axis.index, parts[0]
    if first.shape[i] == count:
        return fun([x for x, _ in parts], i)
    apart = [x.reshape(*x.shape[:i], -1, n, axis.inner, *x.shape[i + 1 :]) for x, n in parts]
    result = fun(apart, i + 1)
    return result.reshape(*result.shape[:i], -1, *result.shape[i + 3 :])


def _take(x: Value, axis: Axis | None, span: Span) -> Value:
    if axis is None or span.length == axis.length:
        return x
    if isinstance(span.start, int):
        cut = lambda xs, i: lax.slice_in_dim(xs[0], span.start, span.start + span.length, axis=i)
    else:
        cut = lambda xs, i: lax.dynamic_slice_in_dim(xs[0], *span, i, allow_negative_indices=False)
    return _along(axis, cut, (x, axis.length))


def _padded(x: Value, axis: Axis | None, keys: range) -> Value:
    if axis is None or len(keys) == axis.length:
        return x
    widths = lambda ndim, i: [
        (keys.start, axis.length - keys.stop) if j == i else (0, 0) for j in range(ndim)
    ]
    return _along(axis, lambda xs, i: jnp.pad(xs[0], widths(xs[0].ndim, i)), (x, len(keys)))


def _unstacked(stack: Value, axis: Axis, rows: int) -> Value:
    """Joins the blocks that a loop stacked."""
    trips, *shape = stack.shape
    i = axis.index
    if shape[i] == rows:
        moved = jnp.moveaxis(stack, 0, i)
    else:
        moved = jnp.moveaxis(
            stack.reshape(trips, *shape[:i], -1, rows * axis.inner, *shape[i + 1 :]), 0, i + 1
        )
    return moved.reshape(*shape[:i], trips * shape[i], *shape[i + 1 :])


def _run_group(
    block: BlockFunction,
    group: Group,
    args: list[Value],
    inputs: Sequence[Tiling],
    outputs: Sequence[Tiling],
) -> list[Value]:
    keys = Span(group.keys.start, len(group.keys))
    args = [_take(x, tiling.key, keys) for x, tiling in zip(args, inputs, strict=True)]

    def run(start: Value) -> list[Value]:
        rows = Span(start, group.rows)
        parts = [_take(x, tiling.row, rows) for x, tiling in zip(args, inputs, strict=True)]
        return block(Tile(rows, keys), parts)

    if group.trips == 1:
        return run(group.start)
    starts = group.start + group.rows * jnp.arange(group.trips)
    once = jax.jit(run, inline=True)  # So that it is traced only once.
    summed = [i for i, tiling in enumerate(outputs) if not tiling.row]

    def trip(totals: dict[int, Value], start: Value) -> tuple[dict[int, Value], dict[int, Value]]:
        results = dict(enumerate(once(start)))
        return {i: totals[i] + results.pop(i) for i in summed}, results

    types = jax.make_jaxpr(once)(starts[0]).out_avals
    totals, stacks = lax.scan(
        trip, {i: widen(ad.zeros_like_aval(types[i])) for i in summed}, starts
    )
    return [
        _unstacked(stacks[i], tiling.row, group.rows) if tiling.row else totals[i]
        for i, tiling in enumerate(outputs)
    ]


def _unrolled(group: Group) -> list[Group]:
    """Unrolls a loop of two blocks, to spare its passes over the float32 sums."""
    if group.trips != 2:
        return [group]
    return [group._replace(start=group.start + i * group.rows, trips=1) for i in range(2)]


def over_blocks(
    block: BlockFunction,
    groups: Sequence[Group],
    args: list[Value],
    inputs: Sequence[Tiling],
    outputs: Sequence[Tiling],
    free: Container[int] = (),
    narrow: Container[int] = (),
) -> list[Value]:
    """Runs `block` on each block. Results with rows are joined, and the others summed in float32.

    Summed results that are `free` get no barrier. XLA can then multiply them by their scales as it
    adds them, and reduce them over the devices once. `narrow` ones are summed in their own dtype,
    as the devices then exchange them in it.
    """
    # XLA all-reduces a weight's gradient once after a loop, but once for each unrolled block.
    if Tiling() not in outputs or all(jax.typeof(x).sharding.mesh.size <= 1 for x in args):
        groups = [single for group in groups for single in _unrolled(group)]
    by_group: list[list[Value]] = []
    first = next((i for i, tiling in enumerate(inputs) if tiling.row), 0)
    # The last rows read the most keys. They go first, while few results wait to be joined.
    for group in reversed(groups):
        if by_group:  # XLA would otherwise work on several blocks at once, and hold them all.
            done = {i: x for i, x in enumerate(by_group[0]) if outputs[i].row or i not in free}
            done, waiting = lax.optimization_barrier((done, args[first]))
            by_group[0] = [done.get(i, x) for i, x in enumerate(by_group[0])]
            args = [*args[:first], waiting, *args[first + 1 :]]
        by_group.insert(0, _run_group(block, group, args, inputs, outputs))
    results = []
    for i, (tiling, parts) in enumerate(zip(outputs, zip(*by_group, strict=True), strict=True)):
        pairs = [
            (_padded(x, tiling.key, group.keys), group.rows * group.trips)
            for x, group in zip(parts, groups, strict=True)
        ]
        if tiling.row:
            results.append(_along(tiling.row, jnp.concatenate, *pairs))
        else:
            terms = (x if i in narrow else widen(x) for x, _ in reversed(pairs))  # As they ran.
            results.append(functools.reduce(operator.add, terms))
    return results
