"""Finding the region of one attention."""

import itertools
from collections.abc import Sequence

from jmp_scale._fusion import axes, region, routes
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.candidates import Candidate
from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.search import Choice, Search, longest_axis
from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.walk import Eqn
from jmp_scale._kernels.tiles import Axis, Tiling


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
    if not routes.is_large(*(axis.length for axis in sides)):
        raise UnfusableError(routes.SMALL)
    if len(consumers) > 1:
        raise UnfusableError("its weights are read twice")
    if last not in search.dots:
        raise UnfusableError(f"it goes through {walk.kind(last)}")
    dots = [*(each.with_wide_result() for each in scores), search.dots[last]]
    found = _region(search.graph, first, sides, last)
    builder = search.builder(found, dots)
    program = builder.build()
    fusion, note = routes.choose(program, search.frame.input_bounds(builder), search.options)
    return Choice(fusion, found.eqns, builder.inputs, found.outputs, dots, note)
