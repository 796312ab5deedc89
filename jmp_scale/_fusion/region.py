"""The equations that hold a large matrix, from the matmuls that make it to those that shrink it."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from jmp_scale._fusion import axes
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.graph import Graph
from jmp_scale._jaxpr import picks
from jmp_scale._jaxpr.slices import reachable
from jmp_scale._jaxpr.walk import Eqn, Var, aval_of, is_var
from jmp_scale._kernels.tiles import Tiling

_MOST_SEEDS = 4


@dataclasses.dataclass(frozen=True)
class Region:
    """Equations that treat each row by itself.

    Attributes:
      eqns: In program order, from the first matmul on.
      tilings: Where the rows and the keys are in each of their results.
      outputs: The results that are read elsewhere. None of them has the keys.
    """

    eqns: list[Eqn]
    tilings: dict[Var, Tiling]
    outputs: list[Var]


def result_tiling(graph: Graph, eqn: Eqn, known: Mapping[Var, Tiling]) -> Tiling:
    """The tiling of an equation's result, from the `known` ones among its operands."""
    if eqn.effects or len(eqn.outvars) != 1:
        raise UnfusableError(f"it goes through {eqn.params.get('name', eqn.primitive.name)}")
    pick, found = picks.find(eqn, graph.producers), []
    given = [(i, known[v]) for i, v in enumerate(eqn.invars) if is_var(v) and v in known]
    if not all(tiling.row for _, tiling in given):
        raise UnfusableError(axes.MIXED)
    for side in range(2):
        moved = {axes.forward(eqn, i, a, pick) for i, tiling in given if (a := tiling[side])}
        if len(moved) > 1:
            raise UnfusableError(axes.MIXED)
        found.append(moved.pop() if moved else None)
    return axes.apart(Tiling(*found))


def _follow(graph: Graph, seeds: Mapping[Eqn, Tiling]) -> dict[Var, Tiling]:
    """Tiles what depends on the seeds, as far as the last equation that reads their keys."""
    tilings: dict[Var, Tiling] = {}
    lost: dict[Var, UnfusableError] = {}  # What depends on them, and has no tiling.
    places = [graph.order[eqn] for eqn in seeds]
    end = max(places)
    for eqn in itertools.islice(graph.order, min(places), None):
        if graph.order[eqn] > end:
            break
        read = [v for v in eqn.invars if is_var(v) and (v in tilings or v in lost)]
        if eqn in seeds and read:
            raise UnfusableError(axes.MIXED)
        if eqn not in seeds and not read:
            continue
        try:
            for var in filter(lost.__contains__, read):
                raise lost[var]
            tiling = seeds.get(eqn) or result_tiling(graph, eqn, tilings)
        except UnfusableError as error:
            if any(tilings.get(v, Tiling()).key for v in read):
                raise
            lost.update(dict.fromkeys(eqn.outvars, error))
            continue
        (var,) = eqn.outvars
        tilings[var] = tiling
        if tiling.key and var in graph.results:
            raise UnfusableError("the whole matrix is returned")
        if tiling.key:
            end = max([end, *(graph.order[each] for each in graph.consumers.get(var, ()))])
    return tilings


def find(graph: Graph, seeds: Mapping[Eqn, Tiling]) -> Region:
    """Follows the results of matmuls, each with its tiling, for as long as they have the keys."""
    for eqn in seeds:
        if not all(isinstance(n, int) for n in aval_of(eqn.outvars[0]).shape):
            raise UnfusableError("its shape is symbolic")
    tilings = _follow(graph, seeds)
    read = lambda var: [v for v in graph.producers[var].invars if is_var(v) and v in tilings]
    large = (var for var in tilings if any(tilings[v].key for v in (var, *read(var))))
    return of(graph, {var: tilings[var] for var in reachable(large, read)})


def of(graph: Graph, tilings: dict[Var, Tiling]) -> Region:
    """The region that computes these variables."""
    eqns = graph.in_order(graph.producers[var] for var in tilings)
    outputs = read_outside(graph, eqns)
    for var in outputs:  # The blocks' results are joined along the rows, or added up.
        if not tilings[var].row and graph.producers[var].primitive.name != "reduce_sum":
            raise UnfusableError(axes.MIXED)
    return Region(eqns, tilings, outputs)


def read_outside(graph: Graph, eqns: Sequence[Eqn]) -> list[Var]:
    """The results of some equations that others read. Raises if those could not wait for all."""
    members = set(eqns)
    is_read = lambda v: v in graph.results or not members.issuperset(graph.consumers.get(v, ()))
    outputs = [eqn.outvars[0] for eqn in eqns if is_read(eqn.outvars[0])]
    end = max(graph.order[eqn] for eqn in eqns)
    followers = graph.after(outputs, lambda v: graph.order[graph.producers[v]] < end)
    if any(eqn.effects and graph.order[eqn] < end for eqn in followers):
        raise UnfusableError("an effect reads a part of it")
    return outputs


def seedings(options: Mapping[Eqn, Sequence[Tiling]]) -> Iterator[dict[Eqn, Tiling]]:
    """The ways to start a region from matmuls that can each be tiled in some ways.

    All of them together come first. Then each goes alone, and the others are computed for a block
    where that is cheap.
    """
    if 1 < len(options) <= _MOST_SEEDS:
        for tilings in itertools.product(*options.values()):
            yield dict(zip(options, tilings, strict=True))
    for eqn, tilings_of_one in options.items():
        yield from ({eqn: tiling} for tiling in tilings_of_one)
