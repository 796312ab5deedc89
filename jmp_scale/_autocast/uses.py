"""What becomes of each value of a program. These analyses run from the results backwards."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax.numpy as jnp

from jmp_scale._autocast.origins import Leaf, Origin, Origins, look_up
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Var, is_var, opened, size

T = TypeVar("T")

_LINEAR = p.MOVES | p.SUMS | {"mul", "div", "select_n", "psum", "psum_invariant"}
# A router's scores may have noise and a bias added. A longer chain of sums is a residual stream.
_MOST_SUMS = 2


def _paired(atoms: Iterable[Atom], values: Iterable[T]) -> list[tuple[Var, T]]:
    return [(v, x) for v, x in zip(atoms, values, strict=False) if is_var(v)]


def destinations_in(jaxpr: Jaxpr, given: Origins) -> dict[Var, Origin]:
    """For each variable that is a term of an argument's gradient, that argument.

    `given` says the same of the jaxpr's results.
    """
    found: dict[Var, Origin] = {}

    def note(atoms: Sequence[Atom], leaves: Origins) -> None:
        found.update((v, x) for v, x in _paired(atoms, leaves) if isinstance(x, Leaf))

    note(opened(jaxpr).outvars, given)
    for eqn in reversed(opened(jaxpr).eqns if found else ()):
        results = look_up(found, eqn.outvars)
        if walk.kind(eqn) in _LINEAR:
            note(eqn.invars, results[:1] * len(eqn.invars))
        elif walk.kind(eqn) in p.CALLS:
            (body,) = walk.rewritable_bodies(eqn)
            note(eqn.invars, look_up(destinations_in(body, results), opened(body).invars))
    return found


@walk.per_jaxpr
def _kinds_in(jaxpr: Jaxpr) -> frozenset[str]:
    inside = (_kinds_in(body) for eqn in jaxpr.eqns for body in walk.bodies(eqn))
    return frozenset(map(walk.kind, jaxpr.eqns)).union(*inside)


def nearness(jaxpr: Jaxpr, given: Sequence[int], kinds: frozenset[str]) -> dict[Var, int]:
    """How directly each variable feeds a primitive among `kinds`, with no matmul in between.

    The number is highest at that primitive's operand and falls by one with each sum on the way
    there. A variable that is not near one is left out. `given` has the numbers of the results.
    """
    found: dict[Var, int] = {}

    def note(atoms: Sequence[Atom], counts: Iterable[int]) -> None:
        for var, count in _paired(atoms, counts):
            if count > found.get(var, 0) and jnp.issubdtype(walk.aval_of(var).dtype, jnp.floating):
                found[var] = count

    note(opened(jaxpr).outvars, given)
    for eqn in reversed(opened(jaxpr).eqns if found or kinds & _kinds_in(opened(jaxpr)) else ()):
        name, results = walk.kind(eqn), [found.get(v, 0) for v in eqn.outvars]
        if name in kinds:
            note(eqn.invars[: eqn.params.get("num_keys", 1)], itertools.repeat(_MOST_SUMS + 1))
        elif name in p.FUSIBLE | p.REDUCTIONS:
            is_sum = name in p.SUMS and sum(size(v) == size(eqn.outvars[0]) for v in eqn.invars) > 1
            note(eqn.invars, itertools.repeat(max(results) - is_sum))
        elif name in p.BODY_PARAMS:
            for body in walk.rewritable_bodies(eqn):
                inner = nearness(body, () if name in p.LOOPS else results, kinds)
                note(walk.body_operands(eqn, body), (inner.get(v, 0) for v in opened(body).invars))
    return found


def live_in(jaxpr: Jaxpr, wanted: Sequence[bool]) -> set[Var]:
    """The variables on which the `wanted` results depend."""
    live = set(filter(is_var, itertools.compress(opened(jaxpr).outvars, wanted)))
    for eqn in reversed(opened(jaxpr).eqns):
        results = [v in live for v in eqn.outvars]
        if any(results) and walk.kind(eqn) in p.CALLS | {p.SCAN}:
            (body,) = walk.rewritable_bodies(eqn)
            inner = live_in(body, wanted_inside(eqn, body, results))
            live.update(v for v, x in _paired(eqn.invars, opened(body).invars) if x in inner)
        elif any(results):
            live.update(filter(is_var, eqn.invars))
    return live


def wanted_inside(eqn: Eqn, body: Jaxpr, wanted: Sequence[bool]) -> tuple[bool, ...]:
    """The results of one of its bodies that the `wanted` results of `eqn` depend on."""
    if walk.kind(eqn) == p.WHILE or all(wanted):
        return (any(wanted),) * len(opened(body).outvars)
    if walk.kind(eqn) != p.SCAN:
        return tuple(wanted)
    live = live_in(body, wanted)
    read = [opened(body).invars[i] in live for i in walk.scan_inputs(eqn)[1]]
    more = tuple(a or b for a, b in itertools.zip_longest(wanted, read, fillvalue=False))
    return more if more == tuple(wanted) else wanted_inside(eqn, body, more)
