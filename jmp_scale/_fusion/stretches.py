"""Running an MLP on one tile of tokens after another, so that its hidden layer is never whole."""

import collections
from collections.abc import Sequence

from jmp_scale._fusion import region
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.loss import chunked
from jmp_scale._fusion.search import Choice, Dot, Search, longest_axis
from jmp_scale._jaxpr.walk import aval_of, size
from jmp_scale._kernels.tiles import Tiling


def candidates(search: Search) -> list[list[Dot]]:
    """The layers that widen the tokens, grouped as a gate and its values are."""
    groups: dict[tuple[int, ...], list[list[Dot]]] = collections.defaultdict(list)
    for dot in search.dots.values():
        (result,), eqn = dot.eqn.outvars, dot.eqn
        is_layer = eqn in search.graph.order and not eqn.params["dimension_numbers"][1][0]
        if (
            not is_layer
            or result in search.taken
            or size(result) < 2 * size(eqn.invars[1 - dot.weight])
        ):
            continue
        alike = groups[aval_of(result).shape]
        if alike and alike[-1][0].eqn not in search.graph.before(eqn.invars):
            alike[-1].append(dot)
        else:
            alike.append([dot])
    return [group for alike in groups.values() for group in alike]


def choose(search: Search, widening: Sequence[Dot]) -> Choice:
    seeds = {
        x.eqn: Tiling(longest_axis(x.eqn, 1 - x.weight), longest_axis(x.eqn, x.weight))
        for x in widening
    }
    found = region.find(search.graph, seeds)
    dots = [search.dots[eqn] for eqn in found.eqns if eqn in search.dots]
    if not all(found.tilings[v].row for v in found.outputs) or len(dots) == len(seeds):
        raise UnfusableError("it does not give a result for each token")
    if any(dot.spec and dot.spec.recipe.scaled for dot in dots):
        raise UnfusableError("each tile would get other scales")
    choice = chunked(search, found, dots, search.options.tiles)
    return choice._replace(note=f"in {choice.note} tiles")
