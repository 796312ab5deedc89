"""Inlining a jaxpr's calls, so that each equation inside can be handled by itself."""

from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.extend import core

from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Var, consts_of, is_from_jax, is_var, opened

Names = dict[Var, Atom]


def has_shardings(jit: Eqn) -> bool:
    shardings = (*jit.params["in_shardings"], *jit.params["out_shardings"])
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def is_plain_jit(eqn: Eqn) -> bool:
    """Whether this is a jitted call with no constants or shardings, which can be inlined."""
    is_jit = eqn.primitive.name == p.JIT
    return is_jit and not consts_of(eqn.params["jaxpr"]) and not has_shardings(eqn)


def jit_body(eqn: Eqn) -> Jaxpr | None:
    """The open body of a plain jitted call."""
    return opened(eqn.params["jaxpr"]) if is_plain_jit(eqn) else None


def identity(atom: Atom) -> Hashable:
    """A key that is equal for two atoms only if their values have the same bits."""
    if not isinstance(atom, core.Literal):
        return atom
    return atom.aval, np.asarray(atom.val).tobytes()


def _with_source_of(call: Eqn, body: Jaxpr, eqn: Eqn) -> Eqn:
    """An equation of `body`, with the scopes of the `call` in front of its own.

    JAX traces each of its own functions only once, so a traceback inside one may lead to some
    earlier caller. Such an equation gets the call's traceback too.
    """
    source = (call if is_from_jax(body) else eqn).source_info
    names = call.source_info.name_stack + eqn.source_info.name_stack
    return eqn.replace(source_info=source.replace(name_stack=names))


def _renamed(names: Names, atoms: Sequence[Atom]) -> list[Atom]:
    return [names.get(v, v) if is_var(v) else v for v in atoms]


def inline(
    eqns: Sequence[Eqn],
    body_of: Callable[[Eqn], Jaxpr | None] = jit_body,
    is_shared: Callable[[Eqn], bool] = lambda _: False,
) -> tuple[list[Eqn], Callable[[Sequence[Atom]], list[Atom]]]:
    """Puts the equations of each call in its place, at any depth.

    A variable keeps its name unless it turns out to be another one, and an equation that needs no
    change stays the same object.

    Args:
      eqns: The equations, in order.
      body_of: The open jaxpr that replaces an equation, or None if the equation stays.
      is_shared: Whether an equation that repeats an earlier one is to give that one's results.

    Returns:
      The new equations, and a function that gives the new names of the old atoms.
    """
    flat: list[Eqn] = []
    seen: dict[Hashable, Sequence[Atom]] = {}

    def add(eqn: Eqn, inputs: list[Atom], outputs: list[Var]) -> Sequence[Atom]:
        """Returns the equation's results, which are `outputs` where it computes them."""
        key: Hashable = object()
        if is_shared(eqn):
            key = eqn.primitive, *map(identity, inputs), *eqn.params.items()
        if key in seen:
            return seen[key]
        body = body_of(eqn)
        if body is None:
            is_same = inputs == list(eqn.invars) and outputs == list(eqn.outvars)
            flat.append(eqn if is_same else eqn.replace(invars=inputs, outvars=outputs))
            seen[key] = outputs
            return outputs
        names: Names = dict(zip(body.invars, inputs, strict=True))
        results = {v: own for v, own in zip(body.outvars, outputs, strict=True) if is_var(v)}
        for step in body.eqns:
            # One body may be inlined several times, so each copy needs variables of its own.
            fresh = [results.get(v) or core.Var(v.aval) for v in step.outvars]
            found = add(_with_source_of(eqn, body, step), _renamed(names, step.invars), fresh)
            names.update(zip(step.outvars, found, strict=True))
        seen[key] = _renamed(names, body.outvars)
        return seen[key]

    top: Names = {}
    for eqn in eqns:
        found = add(eqn, _renamed(top, eqn.invars), list(eqn.outvars))
        top.update(zip(eqn.outvars, found, strict=True))
    return flat, lambda atoms: _renamed(top, atoms)
