"""A body's dataflow graph, with small calls inlined so that a formula can be followed."""

from collections.abc import Sequence

from jax.extend import core

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.inline import inline, is_plain_jit
from jmp_scale._jaxpr.slices import Dataflow, needed_for, split_dependent
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, is_from_jax, is_var, opened
from jmp_scale._matmul.primitive import holds_matmul


@walk.per_jaxpr
def _with_fixed_maximum(body: Jaxpr) -> Jaxpr:
    """The body of a softmax, whose rule knew that the maximum does not change the derivative."""
    eqns = []
    for eqn in body.eqns:
        if eqn.primitive.name != "reduce_max":
            eqns.append(eqn)
            continue
        maximum = [core.Var(eqn.outvars[0].aval)]
        eqns.append(eqn.replace(outvars=maximum))
        eqns.append(
            eqn.replace(primitive=core.primitives.stop_gradient_p, invars=[*maximum], params={})
        )
    return body.replace(eqns=eqns)


def _small_body(eqn: Eqn) -> Jaxpr | None:
    """The body of a call that has no matmul and computes each of its results once."""
    if not (is_plain_jit(eqn) or walk.kind(eqn) == p.CUSTOM_JVP):
        return None
    (body,) = walk.bodies(eqn)
    if eqn.effects or body.constvars or holds_matmul(eqn):
        return None
    # Such a call's results keep their names, so each call can be inlined or left by itself.
    made = {v for step in body.eqns for v in step.outvars}
    if len(made.intersection(filter(is_var, body.outvars))) < len(body.outvars):
        return None
    if is_plain_jit(eqn):
        return body
    is_softmax = is_from_jax(body) and body.debug_info.func_name in p.SHIFTED_SUMS
    return _with_fixed_maximum(body) if is_softmax else None


def _by_single_axes(eqn: Eqn) -> list[Eqn]:
    """An extreme over several axes as one for each, so that a block can give those of its rows."""
    if eqn.primitive.name not in p.REDUCTIONS - {"reduce_sum"} or len(eqn.params["axes"]) < 2:
        return [eqn]
    (x,), (first, *others), steps = eqn.invars, sorted(eqn.params["axes"]), []
    for axis in reversed(others):
        params = {**eqn.params, "axes": (axis,)}
        with eqn.ctx.manager:
            result = core.Var(eqn.primitive.abstract_eval(x.aval, **params)[0])
        steps.append(eqn.replace(invars=[x], outvars=[result], params=params))
        x = result
    return [*steps, eqn.replace(invars=[x], params={**eqn.params, "axes": (first,)})]


def _parts(eqn: Eqn) -> list[Eqn]:
    return [step for part in inline([eqn], _small_body)[0] for step in _by_single_axes(part)]


class Graph(Dataflow):
    """The equations that a body's results need.

    Attributes:
      parts: What each of the body's own equations became.
      outvars: What the body returns.
      results: The variables among those.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        inner = opened(jaxpr)
        self.parts = {eqn: _parts(eqn) for eqn in inner.eqns}
        self.outvars = inner.outvars
        self.results = frozenset(filter(is_var, inner.outvars))
        eqns = [part for parts in self.parts.values() for part in parts]
        super().__init__(needed_for(eqns, inner.outvars))


graph_of = walk.per_jaxpr(Graph)


def replaced(
    graph: Graph, jaxpr: Jaxpr, regions: Sequence[tuple[frozenset[Eqn], Eqn]]
) -> Jaxpr | None:
    """The open jaxpr with one equation in place of each region, or None if no order runs them."""
    gone = {eqn for members, _ in regions for eqn in members}
    read = {v for _, new in regions for v in filter(is_var, new.invars)}
    inner = opened(jaxpr)
    eqns = []
    for whole, parts in graph.parts.items():
        hidden = {v for part in parts for v in part.outvars}.difference(whole.outvars)
        if gone.isdisjoint(parts) and read.isdisjoint(hidden):
            eqns.append(whole)
        else:
            eqns += filter(graph.order.__contains__, parts)
    for members, new in regions:
        # What reads the region's results waits for its last equation.
        end = max(i for i, eqn in enumerate(eqns) if eqn in members)
        early, late = split_dependent([e for e in eqns[:end] if e not in members], new.outvars)
        eqns = [*early, new, *late, *eqns[end + 1 :]]
    eqns = needed_for(eqns, inner.outvars)
    known = {*inner.constvars, *inner.invars}
    for eqn in eqns:
        if not known.issuperset(filter(is_var, eqn.invars)):
            return None
        known.update(eqn.outvars)
    return inner.replace(eqns=eqns) if known >= graph.results else None
