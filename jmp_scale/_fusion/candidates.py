"""Finding the matmuls whose results go into a softmax, and telling attention from experts."""

from collections.abc import Mapping
from typing import NamedTuple

from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.search import Dot
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.patterns import Producers, produced_by, producers_in
from jmp_scale._jaxpr.walk import Eqn, size
from jmp_scale._matmul.ops import dot
from jmp_scale._matmul.primitive import holds_matmul


class Candidate(NamedTuple):
    """A softmax after a matmul: attention if another matmul reads it, and otherwise a loss.

    Attributes:
      scores: The matmuls that add up to its logits.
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


def _sums_exponentials(eqn: Eqn, producers: Producers) -> bool:
    if not holds_matmul(eqn) and (bodies := walk.bodies(eqn)):
        return any(_sums_exponentials(e, producers_in(body)) for body in bodies for e in body.eqns)
    if eqn.primitive.name != "reduce_sum":
        return False
    widened = produced_by(producers, eqn.invars[0], "convert_element_type")  # As in bfloat16.
    return bool(produced_by(producers, (widened or eqn).invars[0], "exp"))


def find(graph: Graph, dots: Mapping[Eqn, Dot]) -> list[Candidate]:
    """The candidates among a body's `dots`, in program order."""
    found: dict[tuple[Eqn, ...] | Eqn, Candidate] = {}
    for eqn in filter(graph.order.__contains__, dots):
        reach = _reach(graph, eqn)
        if any(_sums_exponentials(step, graph.producers) for step in reach):
            consumers = tuple(filter(holds_matmul, reach))
            found.setdefault(consumers or eqn, Candidate([], consumers)).scores.append(dots[eqn])
    return [candidate for candidate in found.values() if not candidate.mixes_experts]
