"""Inlining a jaxpr's jitted calls, so that each equation inside can be handled by itself."""

from collections.abc import Callable, Hashable, Sequence

import jax
from jax.extend import core

from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Var, consts_of, is_from_jax, is_var, opened


def is_plain_jit(eqn: Eqn) -> bool:
    """Whether this is a jitted call with no constants or shardings, which can be inlined."""
    if eqn.primitive.name != p.JIT or consts_of(eqn.params["jaxpr"]):
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _signature(eqn: Eqn, inputs: Sequence[Atom]) -> Hashable:
    """A key that is equal for two equations that compute the same value."""
    atoms = (v if is_var(v) else (v.aval, repr(v.val)) for v in inputs)  # type: ignore[union-attr]
    return eqn.primitive, *atoms, *eqn.params.items()


def _with_source_of(call: Eqn, body: Jaxpr, eqn: Eqn) -> Eqn:
    """An equation of `body`, with the scopes of the `call` in front of its own.

    JAX traces each of its own functions only once, so a traceback inside one may lead to some
    earlier caller. Such an equation gets the call's traceback too.
    """
    source = (call if is_from_jax(body) else eqn).source_info
    names = call.source_info.name_stack + eqn.source_info.name_stack
    return eqn.replace(source_info=source.replace(name_stack=names))


def inline(
    eqns: Sequence[Eqn], is_shared: Callable[[Eqn], bool]
) -> tuple[list[Eqn], Callable[[Sequence[Atom]], list[Atom]]]:
    """Inlines plain jitted calls, and computes each repeat of an `is_shared` equation only once.

    Returns:
      The new equations, and a function that gives the new names of the old atoms.
    """
    flat: list[Eqn] = []
    seen: dict[Hashable, Sequence[Atom]] = {}

    def renamed(names: dict[Var, Atom], atoms: Sequence[Atom]) -> list[Atom]:
        return [names.get(v, v) if is_var(v) else v for v in atoms]

    def add(eqn: Eqn, names: dict[Var, Atom]) -> None:
        inputs = renamed(names, eqn.invars)
        key = _signature(eqn, inputs) if is_shared(eqn) else object()
        if key not in seen and is_plain_jit(eqn):
            body = opened(eqn.params["jaxpr"])
            inner = dict(zip(body.invars, inputs, strict=True))
            for step in body.eqns:
                add(_with_source_of(eqn, body, step), inner)
            seen[key] = renamed(inner, body.outvars)
        elif key not in seen:
            seen[key] = outputs = [core.Var(v.aval) for v in eqn.outvars]
            flat.append(eqn.replace(invars=inputs, outvars=outputs))
        names.update(zip(eqn.outvars, seen[key], strict=True))

    top: dict[Var, Atom] = {}
    for eqn in eqns:
        add(eqn, top)
    return flat, lambda atoms: renamed(top, atoms)
