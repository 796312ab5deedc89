"""The way from a loss's rows to the one number that is differentiated.

If it is linear, each row's cotangent is known before the logits are, up to one factor.
"""

import contextlib
from collections.abc import Container
from typing import NamedTuple

from jmp_scale._fusion import region
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.region import Region
from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.slices import reachable
from jmp_scale._jaxpr.walk import Eqn, Var, aval_of, is_float, is_var
from jmp_scale._matmul.primitive import holds_matmul

_MOVES = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "convert_element_type"}
_LINEAR = {*_MOVES, *p.SUMS, "reduce_sum", "concatenate", "copy"}


class Tail(NamedTuple):
    """A region, the linear equations after it, and the scalar in which those end."""

    region: Region
    eqns: list[Eqn]
    total: Var


def _is_linear(eqn: Eqn, dependent: Container[Var]) -> bool:
    """Whether an equation's derivative in its `dependent` operands is independent of them."""
    name = eqn.primitive.name
    places = [i for i, v in enumerate(eqn.invars) if is_var(v) and v in dependent]
    if name not in {*_LINEAR, "mul", "div", "gather", "select_n"} or not is_float(eqn.outvars[0]):
        return False
    if name in p.SUMS and len(places) < len(eqn.invars) and not aval_of(eqn.outvars[0]).shape:
        return False  # What is added may be another loss.
    if name in ("div", "gather"):
        return places == [0]
    rules = {"mul": len(places) == 1, "select_n": 0 not in places}
    return rules.get(name, True)


def find(graph: Graph, found: Region, taken: Container[Var]) -> Tail:
    """Grows a region by what works on each row, until the rest of the way is linear."""
    tilings, linear = dict(found.tilings), set[Var]()
    following = [e for e in graph.after(found.outputs, lambda _: True) if e not in found.eqns]
    dependent = {*tilings, *(v for eqn in following for v in eqn.outvars)}
    for eqn in following:
        read = [v for v in eqn.invars if is_var(v) and v in dependent]
        if holds_matmul(eqn) or any(v in taken for v in eqn.outvars):
            continue
        if all(v in tilings for v in read):
            with contextlib.suppress(UnfusableError):
                tiling = region.result_tiling(graph, eqn, tilings)
                if tiling.row:
                    tilings[eqn.outvars[0]] = tiling
        if all(v in tilings or v in linear for v in read) and _is_linear(eqn, dependent):
            linear.add(eqn.outvars[0])
    totals = [v for eqn in following for v in eqn.outvars if v in linear and not aval_of(v).shape]
    if not totals:
        raise UnfusableError("no weighted sum of its rows follows")
    # A function that returns more than its loss returns that first.
    first = {v for eqn in graph.before(graph.outvars[:1]) for v in eqn.outvars}
    total = max(reversed(totals), key=first.__contains__)
    sources = lambda var: [v for v in graph.producers[var].invars if is_var(v) and v in dependent]
    needed = reachable([total], sources)
    inside = reachable({*found.tilings, *(needed - linear)}, sources)
    grown = region.of(graph, {var: tilings[var] for var in inside})
    return Tail(grown, graph.in_order(graph.producers[var] for var in needed - inside), total)
