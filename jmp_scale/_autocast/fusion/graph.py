"""A body's dataflow graph, with small calls inlined so that a formula can be followed."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax.extend import core

from jmp_scale._autocast.origins import holds_matmul
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.inline import is_plain_jit
from jmp_scale._jaxpr.replay import needed_for, split_dependent
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Var, is_from_jax, is_var, opened


def _can_inline(eqn: Eqn) -> bool:
    if not (is_plain_jit(eqn) or walk.kind(eqn) == p.CUSTOM_JVP):
        return False
    (body,) = walk.bodies(eqn)
    if eqn.effects or body.constvars or holds_matmul(eqn):
        return False
    made = {v for step in body.eqns for v in step.outvars}
    if len(made.intersection(filter(is_var, body.outvars))) < len(body.outvars):
        return False
    return is_plain_jit(eqn) or (is_from_jax(body) and body.debug_info.func_name in p.SHIFTED_SUMS)


def _inlined(eqn: Eqn) -> Iterator[Eqn]:
    if not _can_inline(eqn):
        yield eqn
        return
    (body,) = walk.bodies(eqn)
    names: dict[Atom, Atom] = dict(zip(body.invars, eqn.invars, strict=True))
    results = dict(zip(body.outvars, eqn.outvars, strict=True))
    for step in body.eqns:
        inputs = [names[v] if is_var(v) else v for v in step.invars]
        outputs = [results.get(v) or core.Var(v.aval) for v in step.outvars]
        names.update(zip(step.outvars, outputs, strict=True))
        new = step.replace(invars=inputs, outvars=outputs, source_info=eqn.source_info)
        if walk.kind(eqn) == p.CUSTOM_JVP and step.primitive.name == "reduce_max":
            # The dropped rule knew that subtracting the maximum does not change the derivative.
            shift, stop = [core.Var(outputs[0].aval)], core.primitives.stop_gradient_p
            yield new.replace(outvars=shift)
            yield new.replace(primitive=stop, invars=shift, params={})
        else:
            yield from _inlined(new)


@dataclasses.dataclass(frozen=True)
class Graph:
    """The equations that a body's results need.

    Attributes:
      parts: What each of the body's own equations became.
      order: The position of each equation after inlining.
      producers: The equation that computes each variable.
      consumers: The equations that read each variable.
      results: The variables that the body returns.
    """

    parts: dict[Eqn, list[Eqn]]
    order: dict[Eqn, int]
    producers: dict[Var, Eqn]
    consumers: dict[Var, list[Eqn]]
    results: frozenset[Var]

    def after(self, eqns: Iterable[Eqn], follows: Callable[[Var], bool]) -> list[Eqn]:
        """The equations that depend on `eqns` through variables for which `follows` is true."""
        return self._reach(
            eqns,
            lambda e: (r for v in filter(follows, e.outvars) for r in self.consumers.get(v, ())),
        )

    def before(self, eqns: Iterable[Eqn], start: int) -> list[Eqn]:
        """The equations from position `start` on that `eqns` depend on."""
        made = lambda e: (self.producers[v] for v in e.invars if is_var(v) and v in self.producers)
        return self._reach(eqns, lambda e: (m for m in made(e) if self.order[m] >= start))

    def _reach(self, eqns: Iterable[Eqn], step: Callable[[Eqn], Iterable[Eqn]]) -> list[Eqn]:
        found: set[Eqn] = set()
        waiting = list(eqns)
        while waiting:
            new = set(step(waiting.pop())) - found
            found |= new
            waiting += new
        return sorted(found, key=self.order.__getitem__)


@walk.per_jaxpr
def graph_of(jaxpr: Jaxpr) -> Graph:
    inner = opened(jaxpr)
    parts = {eqn: list(_inlined(eqn)) for eqn in inner.eqns}
    eqns = needed_for([part for some in parts.values() for part in some], inner.outvars)
    consumers = collections.defaultdict(list)
    for eqn in eqns:
        for var in filter(is_var, eqn.invars):
            consumers[var].append(eqn)
    return Graph(
        parts,
        {eqn: i for i, eqn in enumerate(eqns)},
        {v: eqn for eqn in eqns for v in eqn.outvars},
        dict(consumers),
        frozenset(filter(is_var, inner.outvars)),
    )


def replaced(graph: Graph, jaxpr: Jaxpr, regions: Sequence[tuple[frozenset[Eqn], Eqn]]) -> Jaxpr:
    """The open jaxpr with one equation in place of each region of the graph."""
    gone = {eqn for members, _ in regions for eqn in members}
    eqns = [
        eqn
        for whole, parts in graph.parts.items()
        for eqn in ([whole] if gone.isdisjoint(parts) else filter(graph.order.__contains__, parts))
    ]
    for members, new in regions:
        # What reads the region's results waits for its last equation.
        end = max(i for i, eqn in enumerate(eqns) if eqn in members)
        others = (eqn for eqn in eqns[:end] if eqn not in members)
        early, late = split_dependent(others, new.outvars)
        eqns = [*early, new, *late, *eqns[end + 1 :]]
    return opened(jaxpr).replace(eqns=needed_for(eqns, opened(jaxpr).outvars))
