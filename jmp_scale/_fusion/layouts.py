"""Where a region's arrays have the batch and the heads, which a kernel takes in a fixed order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.program import Input, Node, Program
from jmp_scale._jaxpr.walk import Aval, Value
from jmp_scale._kernels.tiles import Span, Tile

_ONE_ELEMENT = Tile(Span(0, 1), Span(0, 1))
_UNUSUAL = "its heads are laid out in an unusual way"


class Arrangement(NamedTuple):
    """How an array gets a kernel's four axes: by a transposition, and then a reshape."""

    order: tuple[int, ...]
    shape: tuple[int, ...]

    def apply(self, x: Value) -> Value:
        return x.transpose(self.order).reshape(self.shape)

    def undo(self, x: Value, shape: Sequence[int]) -> Value:
        return x.reshape([shape[i] for i in self.order]).transpose(np.argsort(self.order))

    def spec_of(self, x: Aval) -> jax.P:
        """The explicit mesh axes of each of the four axes."""
        names: list[tuple[str, ...]] = [()] * len(self.shape)
        for place, i in enumerate(self.order):
            before = math.prod(x.shape[j] for j in self.order[:place])
            into = min(sum(math.prod(self.shape[: n + 1]) <= before for n in range(4)), 3)
            names[into] += tuple(jax.tree.leaves(x.sharding.spec[i]))
        return jax.P(*(each or None for each in names))

    def for_each_row(self) -> "Arrangement":
        """From the layout of the logits, that of a sum over their keys."""
        return Arrangement(self.order, self.shape[:3])


class Layouts(NamedTuple):
    """The layouts of a region.

    Attributes:
      positions: Where the queries, the keys and the values are among its inputs.
      operands: How those become `[batch, length, heads, width]`.
      result: How its result does.
      steps: How each node from the scores to the weights becomes `[batch, heads, queries, keys]`.
    """

    positions: tuple[int, ...]
    operands: tuple[Arrangement, ...]
    result: Arrangement
    steps: tuple[tuple[int, Arrangement], ...]

    def of_step(self, node: int) -> Arrangement:
        return dict(self.steps)[node]


def _axes(program: Program, dot: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """An operand's batch axes, its free axes but the rows and keys, and its contracted axes."""
    node = program.nodes[dot.args[side]]
    contracted, batch = (list(map(int, pair[side])) for pair in dot.dimension_numbers)
    taken = {*batch, *contracted, *(axis.index for axis in node.tiling if axis)}
    return batch, [i for i in range(node.aval.ndim) if i not in taken], contracted


def _numbered_heads(program: Program, path: Sequence[int]) -> list[np.ndarray]:
    """Numbers the heads of the scores, and puts the numbers through the same moves."""
    shape = program.nodes[path[0]].shape(_ONE_ELEMENT)
    found = [np.arange(math.prod(shape)).reshape(shape)]
    for node in (program.nodes[i] for i in path[1:]):
        params = dict(node.params)
        order = params.get("permutation") or (node.name == "reshape" and params["dimensions"])
        moved = found[-1].transpose(order or range(found[-1].ndim))
        found.append(moved.reshape(node.shape(_ONE_ELEMENT)))
    return found


def _is_in_order(numbers: np.ndarray, order: Sequence[int]) -> bool:
    rest = [i for i in range(numbers.ndim) if i not in order]
    return bool((numbers.transpose([*order, *rest]).ravel() == np.arange(numbers.size)).all())


def _of_step(node: Node, numbers: np.ndarray, shape: tuple[int, ...]) -> Arrangement:
    matrix = [axis.index for axis in node.tiling if axis]
    stride = lambda i: numbers.take(min(1, numbers.shape[i] - 1), i).flat[0]
    heads = sorted((i for i in range(numbers.ndim) if i not in matrix), key=stride, reverse=True)
    if [node.aval.shape[i] for i in matrix] != list(shape[2:]) or not _is_in_order(numbers, heads):
        raise UnfusableError(_UNUSUAL)
    return Arrangement((*heads, *matrix), shape)


def find(program: Program, path: Sequence[int]) -> Layouts:
    """The layouts, given the nodes from the scores to the weights."""
    nodes = program.nodes
    first, last = nodes[path[0]], nodes[program.outputs[0]]
    query, weight = int(not nodes[first.args[0]].tiling.row), last.args.index(path[-1])
    q, k, v = (nodes[i] for i in (first.args[query], first.args[1 - query], last.args[1 - weight]))
    cut = [(axis, node) for node in (q, k, v, last) for axis in node.tiling if axis]
    if len(cut) != 4 or any(a.window or a.multiple(node.aval.shape) > 1 for a, node in cut):
        raise UnfusableError(_UNUSUAL)
    q_at, k_at, v_at, result_at = ([axis.index] for axis, _ in cut)
    q_batch, groups, q_width = _axes(program, first, query)
    k_batch, k_groups, k_width = _axes(program, first, 1 - query)
    w_batch, w_groups, _ = _axes(program, last, weight)
    v_batch, v_width, v_contracted = _axes(program, last, 1 - weight)
    positions = tuple(x.op.position for x in (q, k, v) if isinstance(x.op, Input))
    if v_contracted != v_at or len(positions) < 3:
        raise UnfusableError(_UNUSUAL)
    # The last batch axis is taken for the heads, which keeps the usual shardings as they are. A
    # single one that comes before the queries is the batch.
    split = 1 if len(q_batch) == 1 and q_batch < q_at else -1

    def layout(
        node: Node, batch: Sequence[int], length: list[int], groups: list[int], width: list[int]
    ) -> Arrangement:
        parts = batch[:split], length, [*batch[split:], *groups], width
        shape = tuple(math.prod(node.aval.shape[i] for i in part) for part in parts)
        return Arrangement(tuple(i for part in parts for i in part), shape)

    # A matmul's result has its batch axes, then its left operand's, and then its right one's.
    count, rank = len(v_batch), last.aval.ndim
    width = list(range(count, count + len(v_width)) if weight else range(rank - len(v_width), rank))
    others = [i for i in range(count, rank) if i not in width + result_at]
    queries = layout(q, q_batch, q_at, groups, q_width)
    keys = layout(k, k_batch, k_at, k_groups, k_width)
    values = layout(v, v_batch, v_at, [], v_width)
    numbers = _numbered_heads(program, path)
    is_shared = any(k.aval.shape[i] > 1 for i in k_groups)
    is_in_order = _is_in_order(numbers[-1], w_batch + w_groups)
    if not is_in_order or is_shared or keys.shape[:3] != values.shape[:3]:
        raise UnfusableError(_UNUSUAL)
    batch, length, heads, _ = queries.shape
    shape = batch, heads, length, keys.shape[1]
    steps = tuple((i, _of_step(nodes[i], n, shape)) for i, n in zip(path, numbers, strict=True))
    result = layout(last, range(count), result_at, others, width)
    return Layouts(positions, (queries, keys, values), result, steps)
