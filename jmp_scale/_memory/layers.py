"""Finding the layers of an unrolled model, at the places where the fewest bytes are in flight."""

import itertools
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.slices import Dataflow, free_variables
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Var, aval_of, is_var, nbytes


class Boundary(NamedTuple):
    """The position of a layer's first equation, and the activations that are in flight there."""

    position: int
    crossing: tuple[Var, ...]


def _is_embedding(eqn: Eqn) -> bool:
    inner = (step for body in walk.bodies(eqn) for step in walk.all_eqns(body))
    looks_up = any(walk.kind(step) == p.GATHER for step in (eqn, *inner))
    return looks_up and any(map(walk.is_float, eqn.outvars))


def _in_flight(jaxpr: Jaxpr, kernels: Container[Eqn]) -> list[tuple[Var, ...]]:
    """Before each equation: the values that follow from a kernel or a table, and are still read."""
    last_read = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in filter(is_var, eqn.invars)}
    last_read.update(dict.fromkeys(filter(is_var, jaxpr.outvars), len(jaxpr.eqns)))
    found: list[tuple[Var, ...]] = [()]
    for i, eqn in enumerate(jaxpr.eqns):
        is_derived = any(v in found[-1] for v in filter(is_var, eqn.invars))
        made = eqn.outvars if is_derived or eqn in kernels or _is_embedding(eqn) else ()
        found.append(tuple(v for v in (*found[-1], *made) if last_read.get(v, -1) > i))
    return found


def _period(pieces: Sequence[Hashable]) -> tuple[int, int]:
    """After how many pieces most of them repeat, and the first that does."""
    for period in range(1, len(pieces) // 2 + 1):
        repeats = [i for i in range(len(pieces) - period) if pieces[i] == pieces[i + period]]
        if len(repeats) >= max(period, (len(pieces) - period) / 2):
            return period, repeats[0]
    return 1, 0


def boundaries(jaxpr: Jaxpr, kernels: Container[Eqn]) -> list[Boundary]:
    """Where each layer of an open jaxpr starts, and where what follows the last one does.

    Between each two kernels there is a narrowest place. A piece starts where that is no wider than
    its neighbours, and a layer is the run of pieces that repeats.
    """
    places = [i for i, eqn in enumerate(jaxpr.eqns) if eqn in kernels]
    flight = _in_flight(jaxpr, kernels)
    widths = [sum(map(nbytes, crossing)) for crossing in flight]
    waists = []
    for before, kernel in itertools.pairwise([-1, *places]):
        gap = range(kernel, before, -1)
        waists.append(min((i for i in gap if widths[i]), key=widths.__getitem__, default=0))
    starts = [
        at
        for i, at in enumerate(waists)
        if i == 0 or all(widths[at] <= widths[x] for x in waists[max(i - 1, 1) : i + 2])
    ]
    shapes = lambda i: tuple(aval_of(v).shape for v in jaxpr.eqns[i].outvars if walk.is_float(v))
    ends = itertools.pairwise([*starts, len(jaxpr.eqns)])
    period, first = _period([tuple(shapes(i) for i in places if a <= i < b) for a, b in ends])
    return [Boundary(at, flight[at]) for at in starts[first::period]]


def feeds(flow: Dataflow, var: Var, layers: Container[Eqn], kernels: Container[Eqn]) -> bool:
    """Whether one of the `layers` reads a variable, or what is made of it without other kernels."""
    is_near = lambda v: v is var or flow.producers[v] not in kernels
    return any(eqn in layers for eqn in flow.after([var], is_near))


def repeats_weights(jaxpr: Jaxpr, starts: Sequence[int], weights: Container[Var]) -> bool:
    """Whether neighbours read one weight, as a solver's steps do. They then pass on a state."""
    ends = itertools.pairwise([*starts, len(jaxpr.eqns)])
    read = [{v for v in free_variables(jaxpr.eqns[a:b]) if v in weights} for a, b in ends]
    return any(a & b for a, b in itertools.pairwise(read))
