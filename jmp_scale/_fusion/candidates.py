"""Finding the matmuls whose results go into a softmax, and telling attention from experts."""

from collections.abc import Mapping
from typing import NamedTuple

from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.search import Dot
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.patterns import Producers, producers_in
from jmp_scale._jaxpr.walk import Atom, Eqn, is_var, size
from jmp_scale._matmul.ops import dot
from jmp_scale._matmul.primitive import holds_matmul


class Candidate(NamedTuple):
    """A softmax after a matmul: attention if another matmul reads it, and otherwise a loss.

    Attributes:
      scores: The matmuls that give its logits.
      consumers: The equations with matmuls that read it. A loss has none.
    """

    scores: list[Dot]
    consumers: tuple[Eqn, ...]

    @property
    def mixes_experts(self) -> bool:
        """Whether each row has values of its own to weight. In attention, all rows share them."""
        sizes = (dot.sizes(eqn) for eqn in self.consumers if eqn.primitive.name == p.DOT)
        return any(1 in (each.rows, each.depth, each.columns) for each in sizes)


def _reach(graph: Graph, eqn: Eqn) -> list[Eqn]:
    """The equations that read a matmul's result, or an array of about its size made from it."""
    is_passed = lambda v: graph.producers[v] is eqn or not holds_matmul(graph.producers[v])
    return graph.after(eqn.outvars, lambda v: 2 * size(v) >= size(eqn.outvars[0]) and is_passed(v))


def _is_exponential(atom: Atom, producers: Producers) -> bool:
    """Whether it is one, perhaps cast or masked."""
    eqn = producers.get(atom) if is_var(atom) else None
    if eqn is None or eqn.primitive.name == "exp":
        return eqn is not None
    is_passed = eqn.primitive.name in ("convert_element_type", "select_n")
    return is_passed and any(_is_exponential(x, producers) for x in eqn.invars)


def _sums_exponentials(eqn: Eqn, producers: Producers) -> bool:
    if not holds_matmul(eqn) and (bodies := walk.bodies(eqn)):
        return any(_sums_exponentials(e, producers_in(body)) for body in bodies for e in body.eqns)
    return eqn.primitive.name == "reduce_sum" and _is_exponential(eqn.invars[0], producers)


def find(graph: Graph, dots: Mapping[Eqn, Dot]) -> list[Candidate]:
    """The candidates among a body's `dots`, in program order. Softmaxes that meet make one."""
    groups: list[tuple[list[Eqn], set[Eqn]]] = []
    for eqn in filter(graph.order.__contains__, dots):
        reach = set(_reach(graph, eqn))
        if any(_sums_exponentials(step, graph.producers) for step in reach):
            met = [group for group in groups if group[1] & reach]
            groups = [group for group in groups if not group[1] & reach]
            scores = [*(each for group in met for each in group[0]), eqn]
            groups.append((graph.in_order(scores), reach.union(*(group[1] for group in met))))
    return [
        Candidate([dots[eqn] for eqn in scores], tuple(filter(holds_matmul, graph.in_order(reach))))
        for scores, reach in sorted(groups, key=lambda group: graph.order[group[0][0]])
    ]
