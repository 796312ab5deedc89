"""Deciding whether a head and its loss are computed in chunks of tokens."""

import dataclasses
import math
from collections.abc import Sequence

from jmp_scale._fusion import region, tails
from jmp_scale._fusion.at_once import LossAtOnce
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.builder import Builder
from jmp_scale._fusion.candidates import Candidate
from jmp_scale._fusion.fused import Fusion, fusion_of
from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.program import Program
from jmp_scale._fusion.search import Choice, Dot, Search, longest_axis
from jmp_scale._fusion.skipping import Blocking
from jmp_scale._jaxpr.meshes import device_count, mesh_of
from jmp_scale._jaxpr.walk import Atom, Var, aval_of, is_var, size
from jmp_scale._kernels.blocks import Group, in_groups
from jmp_scale._kernels.tiles import Tiling
from jmp_scale._matmul.ops import dot
from jmp_scale._precision.recipes import Role, with_scaling

_LEAST_LOGITS = 2**20
# With fewer rows, adding to the head's gradient takes longer than the matmul that does it.
_LEAST_CHUNKS, _CHUNK_ROWS = 4, 2048
_MOST_UNROLLED = 8


def _row_count(graph: Graph, found: region.Region) -> int:
    """How many rows a loss has left at its end, after any slice that shifts the tokens."""
    last = (v if found.tilings[v].row else graph.producers[v].invars[0] for v in found.outputs)
    lengths = {row.length for v in last if is_var(v) and (row := found.tilings[v].row)}
    if len(lengths) != 1:
        raise UnfusableError("only a part of it is sliced")
    return lengths.pop()


def _devices(head: Dot) -> int:
    """How many devices share the head's work, as far as its types tell."""
    return device_count(mesh_of(list(map(aval_of, head.eqn.invars))))


def _chunk_count(head: Dot) -> int:
    """How many chunks to make of the tokens that one device is likely to have."""
    tokens = size(head.eqn.invars[1 - head.weight]) / dot.sizes(head.eqn).depth
    count = 2 ** round(math.log2(max(tokens / _devices(head) / _CHUNK_ROWS, _LEAST_CHUNKS)))
    if _devices(head) == 1:
        return count
    # From the third chunk on, XLA holds a second whole gradient of the head.
    if tokens / _devices(head) <= 2 * dot.sizes(head.eqn).depth:
        count = 2
    # XLA gathers the smaller of a chunk and the head. If that is the head for all the tokens
    # together, it must be for each chunk too.
    classes = size(head.eqn.outvars[0]) / tokens
    most = 2 ** math.floor(math.log2(tokens / classes)) if tokens >= 2 * classes else count
    return min(count, most, _MOST_UNROLLED)


def _in_a_loop(length: int, count: int) -> tuple[Group, ...]:
    return in_groups(length, -(-length // count), lambda _: range(0), 1)


def _unrolled(length: int, count: int) -> tuple[Group, ...]:
    rows = -(-length // min(count, _MOST_UNROLLED))
    return tuple(Group(i, min(rows, length - i), 1, range(0)) for i in range(0, length, rows))


def _with_16_bit_gradient(head: Dot) -> Dot:
    """A scaled matmul cannot add to a sum, and a pass that does costs more than 8 bits save."""
    if head.spec is None:
        return head
    recipe = head.spec.recipe
    return head.using(dataclasses.replace(recipe, weight_grad=recipe.in_16_bits().weight_grad))


def chunked(search: Search, found: region.Region, dots: Sequence[Dot], count: int) -> Choice:
    """A region of layers, in about `count` chunks of its rows. The note is their number."""
    length = _row_count(search.graph, found)
    # If possible a chunk is every `count`th row, which leaves a sharded axis as it is.
    length = count if length % count == 0 else length

    def built(dots: Sequence[Dot], groups: tuple[Group, ...]) -> tuple[Fusion, list[Atom]]:
        builder = search.builder(found, dots)
        builder.retile = lambda at: Tiling(at.row and dataclasses.replace(at.row, length=length))
        return fusion_of(builder.build(), Blocking(groups)), builder.inputs

    # In float32, the matmul itself adds a chunk's gradient to the sum. Devices exchange it narrow.
    wide = [each.with_wide_result(Role.WEIGHT) for each in dots]
    fusion, inputs = built(wide, _in_a_loop(length, count))
    spread = built(dots, _unrolled(length, count))[0].schedule
    schedule = dataclasses.replace(fusion.schedule, spread=spread)
    note = str(sum(group.trips for group in schedule.groups))
    runner = dataclasses.replace(fusion, schedule=schedule)
    return Choice(runner, found.eqns, inputs, found.outputs, dots, note)


def _in_chunks(search: Search, found: region.Region, heads: Sequence[Dot]) -> Choice:
    count = _chunk_count(heads[0]) * search.options.loss_split
    choice = chunked(search, found, list(map(_with_16_bit_gradient, heads)), count)
    return choice._replace(note=f"loss in {choice.note} chunks")


def _tail_program(graph: Graph, tail: tails.Tail, outputs: list[Var]) -> tuple[Program, list[Atom]]:
    """The tail, whose first nodes are the region's results, and its other operands."""
    untiled = {eqn.outvars[0]: Tiling() for eqn in tail.eqns}
    outside = graph.producers.keys() - untiled.keys()
    builder = Builder(graph, region.Region(tail.eqns, untiled, []), {}, outside)
    for var in tail.region.outputs:
        builder.node(var, Tiling())
    results = tuple(builder.node(var, Tiling()) for var in outputs)
    return Program(tuple(builder.nodes), results), builder.inputs[len(tail.region.outputs) :]


def _at_once(search: Search, tail: tails.Tail, heads: Sequence[Dot]) -> Choice:
    chunks, eqns = _in_chunks(search, tail.region, heads), [*tail.region.eqns, *tail.eqns]
    outputs = list(dict.fromkeys([tail.total, *region.read_outside(search.graph, eqns)]))
    program, others = _tail_program(search.graph, tail, outputs)
    runner = LossAtOnce(chunks.runner, program)  # type: ignore[arg-type]
    return Choice(runner, eqns, [*chunks.inputs, *others], outputs, heads, chunks.note)


def _with_own_scales(head: Dot) -> Dot:
    """The loss scale comes too late for gradients in float16, so each matmul finds its own."""
    if head.spec is None or all(x.element != "float16" for x in head.spec.recipe.products):
        return head
    if head.spec.recipe.scaled:
        return head
    if _devices(head) > 1:
        raise UnfusableError("its float16 gradients would need scales that the devices exchange")
    return head.using(with_scaling(head.spec.recipe, True, 0))


def _fused(search: Search, found: region.Region, heads: Sequence[Dot]) -> Choice:
    try:
        if search.frame.is_in_loop:  # It would keep the head's gradient for every trip.
            raise UnfusableError("it is in a loop")
        tail = tails.find(search.graph, found, search.taken)
        return _at_once(search, tail, list(map(_with_own_scales, heads)))
    except UnfusableError as error:
        choice = _in_chunks(search, found, heads)
        return choice._replace(note=f"{choice.note}, computed twice: {error}")


def choose(search: Search, candidate: Candidate) -> Choice | None:
    # Logits that are smaller than the weight cost less than summing its gradient over chunks.
    least = max(_LEAST_LOGITS, *(size(x.eqn.invars[x.weight]) for x in candidate.scores))
    if size(candidate.scores[0].eqn.outvars[0]) < least or candidate.scores[0].stays_wide:
        return None
    if search.options.recompute == "off":
        raise UnfusableError("recompute='off' keeps its logits")
    heads = candidate.scores
    ways = {
        x.eqn: [Tiling(longest_axis(x.eqn, 1 - x.weight), longest_axis(x.eqn, x.weight))]
        for x in heads
    }
    errors = []
    for seeds in region.seedings(ways):
        try:
            return _fused(search, region.find(search.graph, seeds), heads)
        except UnfusableError as error:
            errors.append(error)
    raise errors[0]
