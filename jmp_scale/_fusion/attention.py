"""Finding the region of one attention."""

import itertools
from collections.abc import Sequence

from jmp_scale._fusion import axes, region, routes
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.candidates import Candidate
from jmp_scale._fusion.search import Choice, Dot, Search, longest_axis
from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.walk import Eqn
from jmp_scale._kernels.tiles import Tiling


def _ways(eqn: Eqn) -> list[Tiling]:
    """Either operand of the scores may be the queries."""
    sides = [longest_axis(eqn, side) for side in range(2)]
    is_large = routes.is_large(*(axis.length for axis in sides))
    return [Tiling(*pair) for pair in itertools.permutations(sides) if is_large]


def _fused(search: Search, found: region.Region, dots: Sequence[Dot]) -> Choice:
    builder = search.builder(found, dots)
    rows, keys = ({a.length for at in found.tilings.values() if (a := at[i])} for i in (0, 1))
    if len(keys) > 1:  # A sink's column, say, is joined to them. Every block then reads them all.
        builder.retile = lambda tiling: Tiling(tiling.row)
    program, shape = builder.build(), (max(rows), max(keys))
    fusion, note = routes.choose(program, shape, search.frame.input_bounds(builder), search.options)
    return Choice(fusion, found.eqns, builder.inputs, found.outputs, dots, note)


def choose(search: Search, candidate: Candidate) -> Choice:
    scores, consumers = candidate
    ways = {each.eqn: _ways(each.eqn) for each in scores if _ways(each.eqn)}
    if not ways:
        raise UnfusableError(routes.SMALL)
    for eqn in consumers:
        if eqn not in search.dots:
            raise UnfusableError(f"it goes through {walk.kind(eqn)}")
    dots = [each.with_wide_result() for each in scores]
    dots += [search.dots[eqn] for eqn in consumers if search.dots[eqn] not in scores]
    errors = []
    for seeds in region.seedings(ways):
        try:
            found = region.find(search.graph, seeds)
            if all(found.tilings.get(eqn.outvars[0], Tiling()).row for eqn in consumers):
                return _fused(search, found, dots)
        except UnfusableError as error:
            errors.append(error)
    # The wrong way round always mixes the rows, so any other reason says more.
    raise next((e for e in errors if str(e) != axes.MIXED), UnfusableError(axes.MIXED))
