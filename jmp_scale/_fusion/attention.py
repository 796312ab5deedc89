"""Deciding how one attention is computed."""

import itertools
from collections.abc import Sequence

from jmp_scale._fusion import axes, kernels, region, skipping
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.candidates import Candidate
from jmp_scale._fusion.fused import fusion_of
from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.search import Choice, Search, longest_axis
from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.walk import Eqn
from jmp_scale._kernels.tiles import Axis, Tiling

_LEAST_SIDE, _LEAST_AREA = 256, 2**20


def is_large(queries: int, keys: int) -> bool:
    return min(queries, keys) >= _LEAST_SIDE and queries * keys >= _LEAST_AREA


def _region(graph: Graph, scores: Eqn, sides: Sequence[Axis], last: Eqn) -> region.Region:
    """Tries each of the two `sides` as the queries, which are the ones that `last` keeps."""
    errors = []
    for row, key in itertools.permutations(sides):
        try:
            found = region.find(graph, scores, Tiling(row, key))
        except UnfusableError as error:
            errors.append(error)
            continue
        if found.tilings.get(last.outvars[0], Tiling()).row:
            return found
    # The wrong way round always mixes the rows, so any other reason says more.
    raise next((e for e in errors if str(e) != axes.MIXED), UnfusableError(axes.MIXED))


def choose(search: Search, candidate: Candidate) -> Choice:
    scores, consumers = candidate
    first, last = scores[0].eqn, consumers[0]
    sides = [longest_axis(first, side) for side in range(2)]
    if not is_large(*(axis.length for axis in sides)):
        raise UnfusableError("it is small")
    if len(consumers) > 1:
        raise UnfusableError("its weights are read twice")
    if last not in search.dots:
        raise UnfusableError(f"it goes through {walk.kind(last)}")
    dots = [*(each.with_wide_result() for each in scores), search.dots[last]]
    found = _region(search.graph, first, sides, last)
    builder = search.builder(found, dots)
    program, inputs = builder.build(), search.frame.input_bounds(builder)
    queries, keys = (max(a.length for n in program.nodes if (a := n.tiling[i])) for i in (0, 1))
    blocking = skipping.in_blocks(program, queries, keys, inputs)
    count = sum(group.trips for group in blocking.groups)
    share = sum(g.rows * g.trips * len(g.keys) for g in blocking.groups) / (queries * keys)
    note = f"attention in {count} blocks" + f", {1 - share:.0%} skipped" * (share < 1)
    available, remark = kernels.available(program, inputs, search.options)
    fusion = fusion_of(program, blocking, available)
    return Choice(fusion, found.eqns, builder.inputs, found.outputs, dots, note + remark)
