"""Telling whether two runs of equations are the same function, as a model's layers often are."""

from collections.abc import Hashable, Sequence

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.inline import identity
from jmp_scale._jaxpr.walk import Atom, Eqn, Var, is_var

# Each call of these has parameters of its own, though their rules never differ.
_FIXED_RULES = p.SHIFTED_SUMS | {"relu", "relu6", "logaddexp", "_logaddexp"}


def _parameters(eqn: Eqn) -> Hashable:
    if walk.kind(eqn) == p.CUSTOM_JVP:
        (body,) = walk.bodies(eqn)
        if walk.is_from_jax(body) and body.debug_info.func_name in _FIXED_RULES:
            return body.debug_info.func_name, signature(body.eqns, body.invars, body.outvars)
    try:
        return frozenset(eqn.params.items())
    except TypeError:
        return eqn


def signature(eqns: Sequence[Eqn], inputs: Sequence[Var], outputs: Sequence[Atom]) -> Hashable:
    """Equal for two runs only if they compute the same, with the same derivatives."""
    numbers = {v: i for i, v in enumerate((*inputs, *(v for eqn in eqns for v in eqn.outvars)))}
    names = lambda atoms: tuple(numbers.get(v, v) if is_var(v) else identity(v) for v in atoms)
    steps = tuple((eqn.primitive, _parameters(eqn), eqn.ctx, names(eqn.invars)) for eqn in eqns)
    return tuple(v.aval for v in inputs), steps, names(outputs)
