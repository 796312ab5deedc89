"""Attention in blocks of queries, each of which reads only the keys that its mask may allow."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scale._fusion.bounds import ANY, Bounds, InputBounds, Spans, bounds
from jmp_scale._fusion.program import Input, Program
from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels.blocks import Group, in_groups
from jmp_scale._kernels.softmax import softmax as narrow_softmax
from jmp_scale._kernels.tiles import Span, Tile
from jmp_scale._matmul import scaled
from jmp_scale._matmul.spec import Spec

_MOST_ROWS = 512  # A fixed number, so that memory grows linearly with the length.
_MOST_GROUPS = 8  # More would skip a little more, but each is compiled separately.
_KEY_STEP = 128  # Keys are skipped in such steps, which keeps the matmuls aligned.
SCORE_BOUNDS = Bounds.of(-1e29, 1e29)  # Assumed, so that -1e30 is known to mask a score.
UNDERFLOW = 200  # A weight whose logit is this far under another's is exactly zero.
_WEAKEST_FILL = -1e4  # A constant logit above this is not taken for a mask.


class Softmax(NamedTuple):
    """The positions of the nodes in `dot(tail(exp(logits - shift) / total), values)`."""

    logits: int
    shift: int
    total: int
    result: int
    weights: int  # The result, after any dropout and rearrangement.
    values: int


def find_softmax(program: Program) -> Softmax | None:
    """The program's parts, if one softmax and one weighted sum are all that reduce its keys."""
    nodes = program.nodes
    reduces = lambda node: not node.tiling.key and any(nodes[i].tiling.key for i in node.args)
    reducers = [i for i, node in enumerate(nodes) if reduces(node)]
    if list(program.outputs) != reducers[-1:] or len(nodes[reducers[-1]].args) != 2:
        return None
    weights, values = sorted(nodes[reducers[-1]].args, key=lambda i: not nodes[i].tiling.row)
    if [nodes[i].name for i in reducers[:-1]] != ["reduce_max", "reduce_sum"]:
        return None
    # A softmax in bfloat16 casts to float32 for its sum, and back.
    uncast = lambda i: nodes[i].args[0] if nodes[i].name == "convert_element_type" else i
    (summed,) = nodes[reducers[1]].args
    exp = uncast(summed)
    consumers = [i for i, n in enumerate(nodes) if exp in n.args and i not in (summed, reducers[1])]
    if nodes[exp].name != "exp" or [nodes[i].name for i in consumers] != ["div"]:
        return None
    (shifted,), (numerator, total) = nodes[exp].args, nodes[consumers[0]].args
    is_total = nodes[uncast(total)].args == (reducers[1],)
    if nodes[shifted].name != "sub" or numerator != exp or not is_total:
        return None
    (logits, shift), key = nodes[shifted].args, nodes[exp].tiling.key
    assert key
    kept = tuple(1 if i == key.index else n for i, n in enumerate(nodes[exp].aval.shape))
    is_merged = any(n.tiling.key and n.tiling.key.multiple(n.aval.shape) > 1 for n in nodes)
    if is_merged or nodes[shift].aval.shape != kept or nodes[total].aval.shape != kept:
        return None
    return Softmax(logits, shift, total, consumers[0], weights, values)


def scores(program: Program) -> list[int]:
    """The positions of the matmuls that give scores."""
    is_dot = lambda node: isinstance(node.op, Spec) or node.name == p.DOT
    return [i for i, node in enumerate(program.nodes) if is_dot(node) and all(node.tiling)]


def result_dtype(program: Program) -> np.dtype:
    """The narrowest dtype that holds the result of a region's last matmul, and its gradient."""
    dot = program.nodes[program.outputs[0]]
    if not isinstance(dot.op, Spec) or dot.op.recipe.scaled:
        return dot.aval.dtype
    return min(dot.aval.dtype, jnp.dtype(dot.op.recipe.forward.result), key=lambda x: x.itemsize)


@dataclasses.dataclass(frozen=True)
class AttentionBlock:
    """A program with our softmax in place of its own.

    Attributes:
      program: The attention.
      softmax: Its parts.
      fill: The logit of every skipped key, if those can get any weight. They do when padding masks
        a whole row, which then averages all of the values. The last input is then the values' sum.
      gives_sums: Whether it gives what a kernel does: a narrow result, and two terms that add up to
        each row's log-sum-exp.
    """

    program: Program
    softmax: Softmax
    fill: float | None = None
    gives_sums: bool = False

    @property
    def is_rounded_next(self) -> bool:
        """Whether the softmax's result is only moved or cast on its way to the second matmul."""
        tail = self.program.needed([self.softmax.weights], [self.softmax.result])
        return all(self.program.nodes[i].name in p.MOVES for i in tail)

    def __call__(self, tile: Tile, inputs: Sequence[Value]) -> list[Value]:
        result, *sums = self._attend(tile, inputs)
        return [result.astype(result_dtype(self.program)), *sums] if self.gives_sums else [result]

    def _attend(self, tile: Tile, inputs: Sequence[Value]) -> list[Value]:
        program, softmax, (output,) = self.program, self.softmax, self.program.outputs
        key, dot = program.nodes[softmax.values].tiling.key, program.nodes[output]
        logits = program.nodes[softmax.logits]
        assert key and logits.tiling.key
        is_read = isinstance(dot.op, Spec) and self.is_rounded_next
        consumer = (dot.op, dot.args.index(softmax.weights)) if is_read else None
        found = program.run(tile, inputs, [softmax.logits])
        wide = found[softmax.logits].astype(jnp.float32)
        weights, shift, rest = narrow_softmax(wide, logits.tiling.key.index, consumer)
        is_direct = consumer and softmax.weights == softmax.result
        found[softmax.result] = weights if is_direct else weights.wide.astype(logits.aval.dtype)
        found = program.run(tile, inputs, [output], found)
        if self.fill is None or not (skipped := key.length - tile.keys.length):
            return [found[output], shift, rest]
        # The skipped keys take a share of the weight, which goes to the mean of their values.
        share = {softmax.result: jax.nn.sigmoid((self.fill - shift) + (math.log(skipped) - rest))}
        weight = program.run(Tile(tile.rows, Span(0, 1)), inputs, [softmax.weights], share)
        seen = scaled.wide(found[softmax.values]).astype(jnp.float32).sum(key.index, keepdims=True)
        mean = (inputs[-1] - seen) / skipped

        def weighted(values: Value) -> Value:
            pair = {softmax.weights: weight[softmax.weights], softmax.values: values}
            a, b = (pair[i].astype(jnp.float32) for i in dot.args)
            return lax.dot_general(a, b, dot.dimension_numbers, lax.Precision.HIGHEST)

        result = found[output] * (1 - weighted(jnp.ones_like(mean))) + weighted(mean)
        top = jnp.maximum(shift, self.fill)
        total = jnp.logaddexp((shift - top) + rest, (self.fill - top) + math.log(skipped))
        return [result.astype(dot.aval.dtype), top, total]


class Blocking(NamedTuple):
    """The blocks of a region, and what to run on each."""

    groups: tuple[Group, ...]
    block: AttentionBlock | None = None  # Without one, the program runs as it is.

    @property
    def summed_input(self) -> int | None:
        """The position of the values, if the blocks need their sum over the keys as an input."""
        if self.block is None or self.block.fill is None:
            return None
        op = self.block.program.nodes[self.block.softmax.values].op
        return op.position if isinstance(op, Input) else None


def _steps(length: int, step: int) -> Bounds:
    """The first and the last index of each run of `step`."""
    starts = np.arange(0, length, step)
    return Bounds.of(starts, np.minimum(starts + step, length) - 1)


def _likely_keys(queries: int, keys: int) -> Spans:
    """For each query, the keys that most masks let it see: its own, the first or the last."""
    own = np.arange(queries)
    likely = np.clip([own, own + keys - queries, 0 * own, 0 * own + keys], 0, keys - 1)
    return Bounds.of(own, own), Bounds.of(likely, likely)


def in_blocks(
    program: Program, queries: int, keys: int, inputs: Mapping[int, InputBounds]
) -> Blocking:
    """Cuts the queries into blocks, and gives each only the keys that are not surely masked."""
    rows = min(_MOST_ROWS, max(queries // 256 * 64, 128), queries)
    all_keys = in_groups(queries, rows, lambda _: range(keys), _MOST_GROUPS)
    softmax = find_softmax(program)
    if softmax is None:
        return Blocking(all_keys)
    block = AttentionBlock(program, softmax)
    grid = Bounds(*(x[:, None] for x in _steps(queries, rows))), _steps(keys, _KEY_STEP)
    if np.any(bounds(program, softmax.weights, grid, {softmax.result: Bounds.of(0, 0)}, inputs)):
        return Blocking(all_keys, block)  # Something gives weight to keys that the softmax did not.

    def logits(spans: Spans, given: Bounds = SCORE_BOUNDS) -> Bounds:
        assumed = dict.fromkeys(scores(program), given)
        return bounds(program, softmax.logits, spans, assumed, inputs)

    def skipping(is_masked: np.ndarray) -> tuple[Group, ...]:
        return in_groups(queries, rows, _needed_keys(is_masked, rows, keys), _MOST_GROUPS)

    # If every row has a logit of at least `floor`, any logit far below that gets no weight.
    low, high = logits(grid)
    floor = logits(_likely_keys(queries, keys)).low.max(0).min()
    is_masked = high < floor - UNDERFLOW
    if is_masked.any():
        return Blocking(skipping(is_masked), block)
    # Otherwise padding may mask a whole row. Keys can be skipped if they all have one known logit.
    # A constant that is added does not give that, as the scores' gradient goes through it.
    if high.min() > -np.inf:
        low, high = logits(grid, ANY)
    fill = float(high.min())
    groups = skipping((low == fill) & (high == fill))
    if fill == -np.inf:  # A row with nothing else is NaN in any case.
        return Blocking(groups, block)
    (contracted, _), _ = program.nodes[program.outputs[0]].dimension_numbers
    is_plain = block.is_rounded_next and len(contracted) == 1
    if fill > _WEAKEST_FILL or groups == all_keys or not is_plain:
        return Blocking(all_keys, block)
    return Blocking(groups, AttentionBlock(program, softmax, fill))


def _needed_keys(is_masked: np.ndarray, rows: int, keys: int) -> Callable[[range], range]:
    """A function from a range of queries to the range of keys that they may see."""

    def needed(queries: range) -> range:
        blocks = is_masked[queries.start // rows : (queries.stop - 1) // rows + 1]
        steps = np.flatnonzero(~blocks.all(0)).tolist() or [0]
        return range(steps[0] * _KEY_STEP, min((steps[-1] + 1) * _KEY_STEP, keys))

    return needed
