"""Proving that a region is standard attention, which a platform's kernel can then compute."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jmp_scale._fusion import skipping
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.bounds import Bounds, InputBounds, bounds
from jmp_scale._fusion.program import Input, Node, Program
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels.tiles import Span, Tile
from jmp_scale._matmul.spec import Spec

_ONE_ELEMENT = Tile(Span(0, 1), Span(0, 1))
_KEEPS_ORDER = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy", "pvary"}
_NOT_A_BAND = "it has a bias, or a mask that is neither causal nor a fixed window"


class Layout(NamedTuple):
    """How an array becomes `[batch, heads, length, width]`: a transposition, then a reshape."""

    order: tuple[int, ...]
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class StandardAttention:
    """`softmax(cap * tanh(scale * q @ k.T / cap)) @ v`, over a band of keys.

    Attributes:
      positions: Where q, k and v are among the region's inputs.
      layouts: How q, k, v and the result are laid out.
      result: The result's own shape and dtype.
      dtype: What the matmuls read.
      scale: The factor of the scores.
      cap: Their soft limit, if they have one.
      window: Query `i` sees the keys from `i - window[0]` to `i + window[1]`. None is no limit.
    """

    positions: tuple[int, ...]
    layouts: tuple[Layout, ...]
    result: tuple[tuple[int, ...], np.dtype]
    dtype: str
    scale: float
    cap: float | None
    window: tuple[int | None, int | None]

    @property
    def lengths(self) -> tuple[int, int]:
        return self.layouts[0].shape[2], self.layouts[1].shape[2]

    @property
    def widths(self) -> tuple[int, int]:
        """The size of a key's head, and of a value's."""
        return self.layouts[1].shape[3], self.layouts[2].shape[3]

    def operands(self, inputs: Sequence[Value]) -> list[Value]:
        pairs = zip(self.positions, self.layouts, strict=False)
        return [inputs[i].astype(self.dtype).transpose(x.order).reshape(x.shape) for i, x in pairs]

    def restored(self, result: Value) -> Value:
        (shape, dtype), order = self.result, self.layouts[3].order
        return result.reshape([shape[i] for i in order]).transpose(np.argsort(order)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class _Prober:
    """Bounds a node on ranges of keys, from `first` to `last`, each in one of the `rows`."""

    program: Program
    scores: int
    inputs: Mapping[int, InputBounds]

    def __call__(self, node: int, rows: ArrayLike, first: ArrayLike, last: ArrayLike) -> Bounds:
        spans = Bounds.of(rows, rows), Bounds.of(first, last)
        return bounds(self.program, node, spans, {self.scores: skipping.SCORE_BOUNDS}, self.inputs)


def _path(program: Program, start: int, end: int) -> list[int]:
    """The nodes that lead from one to another, both included. There must be only one way."""
    path = [start]
    for i in program.needed([end], [start]):
        if read := [j for j in program.nodes[i].args if j in path]:
            if read != path[-1:]:
                raise UnfusableError("its scores are read twice")
            path.append(i)
    if path[-1] != end:
        raise UnfusableError("its softmax is not of its scores")
    return path


def _only_moves(node: Node, source: Node) -> bool:
    is_move = node.name in {*_KEEPS_ORDER, "transpose", "sharding_constraint"}
    is_float = jnp.issubdtype(node.aval.dtype, jnp.floating) and node.aval.dtype.itemsize > 1
    return is_move and is_float and node.aval.size == source.aval.size


def _band(probe: _Prober, logits: int, queries: int, keys: int) -> tuple[int, int]:
    """The least and the greatest `key - query` that is not masked, if that is all of the mask."""
    offsets, rows = np.arange(1 - queries, keys), np.arange(queries)
    edge = probe(logits, np.maximum(-offsets, 0), *[np.maximum(offsets, 0)] * 2)
    seen = offsets[edge.high >= 0]  # On the first row and column, which cross every diagonal.
    if not seen.size or seen[0] + queries > keys or seen[-1] < 0:
        raise UnfusableError("a row may be wholly masked")
    first, last = np.maximum(rows + seen[0], 0), np.minimum(rows + seen[-1], keys - 1)
    floor = probe(logits, rows, first, last).low.min() - skipping.UNDERFLOW
    for start, stop in ((0 * rows, first - 1), (last + 1, 0 * rows + keys - 1)):
        some = start <= stop
        if (
            some.any()
            and not (probe(logits, rows[some], start[some], stop[some]).high < floor).all()
        ):
            raise UnfusableError(_NOT_A_BAND)
    return int(seen[0]), int(seen[-1])


def _scale_and_cap(
    probe: _Prober, path: Sequence[int], inside: Sequence[np.ndarray]
) -> tuple[float, float | None]:
    """Reads them off the steps from the scores to the logits, as sampling could miss a clip."""

    def fixed(node: int, otherwise: str) -> float:
        low, high = probe(node, *inside)
        if not low.min() == high.max():
            raise UnfusableError(otherwise)
        return float(low.min())

    factors, nodes = [1.0], probe.program.nodes  # Before the tanh, and after it.
    for source, node in zip(path, (nodes[i] for i in path[1:]), strict=False):
        others, side = [i for i in node.args if i != source], node.args.index(source)
        if node.aval.size != nodes[source].aval.size:
            raise UnfusableError("its scores are broadcast or sliced")
        if node.name == "mul" or (node.name, side) == ("div", 0):
            factor = fixed(others[0], "its scale is not one fixed number")
            if not 0 < factor < math.inf:
                raise UnfusableError("its scale is not positive")
            factors[-1] *= factor if node.name == "mul" else 1 / factor
        elif node.name == "add" or (node.name, side) == ("sub", 0):
            if fixed(others[0], _NOT_A_BAND):
                raise UnfusableError(_NOT_A_BAND)
        elif node.name == "select_n":
            if fixed(node.args[0], _NOT_A_BAND) != side - 1:
                raise UnfusableError(_NOT_A_BAND)
        elif node.name == "tanh" and len(factors) == 1:
            factors.append(1.0)
        elif not _only_moves(node, nodes[source]):
            raise UnfusableError(f"its scores go through {node.name}")
    return math.prod(factors), factors[1] if len(factors) > 1 else None


def _element(program: Program, dot: Node) -> str:
    if not isinstance(dot.op, Spec):
        return jnp.result_type(*(program.nodes[i].aval.dtype for i in dot.args)).name
    if dot.op.recipe.scaled:
        raise UnfusableError("its operands have scales")
    if len({product.name for product in dot.op.recipe.products}) > 1:
        raise UnfusableError("its passes have different formats")
    return dot.op.recipe.element


def _axes(program: Program, dot: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """An operand's batch axes, its free axes but the rows and keys, and its contracted axes."""
    node = program.nodes[dot.args[side]]
    contracted, batch = (list(map(int, pair[side])) for pair in dot.dimension_numbers)
    taken = {*batch, *contracted, *(axis.index for axis in node.tiling if axis)}
    return batch, [i for i in range(node.aval.ndim) if i not in taken], contracted


def _heads(node: Node, batch: Sequence[int], groups: Sequence[int], *last: list[int]) -> Layout:
    """The last batch axis is taken for the heads, which keeps the usual shardings as they are."""
    parts = batch[:-1], [*batch[-1:], *groups], *last
    shape = tuple(math.prod(node.aval.shape[i] for i in part) for part in parts)
    return Layout(tuple(i for part in parts for i in part), shape)


def _layouts(program: Program, path: Sequence[int]) -> tuple[list[Node], tuple[Layout, ...]]:
    """The nodes of q, k and v, and their layouts and the result's, from the scores' path."""
    nodes = program.nodes
    first, last = nodes[path[0]], nodes[program.outputs[0]]
    query, weight = int(not nodes[first.args[0]].tiling.row), last.args.index(path[-1])
    q, k, v = (nodes[i] for i in (first.args[query], first.args[1 - query], last.args[1 - weight]))
    unusual = UnfusableError("its heads are laid out in an unusual way")
    cut = [(axis, node) for node in (q, k, v, last) for axis in node.tiling if axis]
    if len(cut) != 4 or any(a.window or a.multiple(node.aval.shape) > 1 for a, node in cut):
        raise unusual
    q_at, k_at, v_at, result_at = ([axis.index] for axis, _ in cut)
    q_batch, groups, q_width = _axes(program, first, query)
    k_batch, k_groups, k_width = _axes(program, first, 1 - query)
    w_batch, w_groups, _ = _axes(program, last, weight)
    v_batch, v_width, v_contracted = _axes(program, last, 1 - weight)
    if v_contracted != v_at or not all(isinstance(x.op, Input) for x in (q, k, v)):
        raise unusual
    # A matmul's result has its batch axes, then its left operand's, and then its right one's.
    count, rank = len(v_batch), last.aval.ndim
    width = list(range(count, count + len(v_width)) if weight else range(rank - len(v_width), rank))
    others = [i for i in range(count, rank) if i not in width + result_at]
    layouts = (
        _heads(q, q_batch, groups, q_at, q_width),
        _heads(k, k_batch, k_groups, k_at, k_width),
        _heads(v, v_batch, [], v_at, v_width),
        _heads(last, range(count), others, result_at, width),
    )
    # The heads are numbered and put through the same moves, to check that none changes its place.
    heads = numbers = np.arange(math.prod(first.shape(_ONE_ELEMENT))).reshape(
        first.shape(_ONE_ELEMENT)
    )
    for node in (nodes[i] for i in path[1:]):
        params = dict(node.params)
        order = params.get("permutation") or (node.name == "reshape" and params["dimensions"])
        heads = heads.transpose(order or range(heads.ndim)).reshape(node.shape(_ONE_ELEMENT))
    rest = [i for i in range(heads.ndim) if i not in w_batch + w_groups]
    is_in_order = (heads.transpose(w_batch + w_groups + rest).ravel() == numbers.ravel()).all()
    is_shared = any(k.aval.shape[i] > 1 for i in k_groups)
    if not is_in_order or is_shared or layouts[1].shape[:3] != layouts[2].shape[:3]:
        raise unusual
    return [q, k, v], layouts


def recognize(program: Program, inputs: Mapping[int, InputBounds]) -> StandardAttention:
    """Describes the region, or raises an `UnfusableError` that says what no kernel computes."""
    nodes, softmax = program.nodes, skipping.find_softmax(program)
    if not softmax or len(found := skipping.scores(program)) != 1:
        raise UnfusableError("it is not one matmul, a softmax and a weighted sum")
    (scores,), result = found, nodes[program.outputs[0]]
    if nodes[nodes[softmax.total].args[0]].aval.size != nodes[softmax.total].aval.size:
        raise UnfusableError("its softmax spans several heads")
    head = _path(program, scores, softmax.logits)
    tail = _path(program, softmax.result, softmax.weights)
    if not all(_only_moves(nodes[i], nodes[softmax.result]) for i in tail[1:]):
        raise UnfusableError("its weights are changed after the softmax, as by dropout")
    if len(dtypes := {_element(program, dot) for dot in (nodes[scores], result)}) > 1:
        raise UnfusableError("its matmuls have different dtypes")
    queries, keys = (axis.length for axis in nodes[scores].tiling if axis)
    probe, rows = _Prober(program, scores, inputs), np.arange(queries)
    low, high = _band(probe, softmax.logits, queries, keys)
    inside = rows, np.maximum(rows + low, 0), np.minimum(rows + high, keys - 1)
    scale, cap = _scale_and_cap(probe, head, inside)
    operands, layouts = _layouts(program, head + tail)
    return StandardAttention(
        positions=tuple(x.op.position for x in operands if isinstance(x.op, Input)),
        layouts=layouts,
        result=(result.aval.shape, result.aval.dtype),
        dtype=dtypes.pop(),
        scale=scale,
        cap=cap,
        window=(None if low == 1 - queries else -low, None if high == keys - 1 else high),
    )
