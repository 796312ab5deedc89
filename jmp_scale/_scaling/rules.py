"""Keeping the scale of `scale_loss` from the backward rules inside an `autocast` function.

That function has returned before the loss is scaled, but its backward pass has not yet run. So it
leaves a place for the scale, which `scale_loss` fills.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import get_opaque_trace_state
from jax.interpreters import ad

from jmp_scale._common.trees import PyTree, is_inexact, is_traced
from jmp_scale._jaxpr import derivatives, primitives as p, walk
from jmp_scale._jaxpr.replay import Env, bind
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value
from jmp_scale._scaling import backward
from jmp_scale._scaling.scales import times


@dataclasses.dataclass(eq=False)
class _Place:
    """Only the function's backward pass keeps this alive."""

    trace: object
    is_differentiated: bool = False
    scale: jax.Array | None = None


_places: weakref.WeakSet[_Place] = weakref.WeakSet()


def _is_nonlinear(eqn: Eqn) -> bool:
    def pulled(cotangents: Sequence[Value], args: Sequence[Value]) -> PyTree:
        floats = [i for i, x in enumerate(args) if is_inexact(x)]
        results = lambda *values: list(filter(is_inexact, bind(eqn, values)))
        return jax.vjp(*derivatives.restrict(results, args, floats))[1](cotangents)

    cotangents = list(map(walk.aval_of, filter(walk.is_float, eqn.outvars)))
    try:
        jaxpr = jax.make_jaxpr(pulled)(cotangents, list(map(walk.aval_of, eqn.invars)))
    except Exception:  # A rule may refuse arguments that the real gradient never gives it.
        return False
    return not backward.is_linear(jaxpr, len(cotangents))


@walk.per_jaxpr
def has_nonlinear_rule(jaxpr: Jaxpr) -> bool:
    """Whether a backward rule in an open jaxpr would change its result if it saw the scale."""
    rules = (eqn for eqn in walk.all_eqns(jaxpr) if walk.kind(eqn) == p.CUSTOM_VJP)
    return any(map(_is_nonlinear, rules))


def shielded(run: Callable[[Sequence[Value]], list[Value]], args: Sequence[Value]) -> list[Value]:
    """Calls `run(args)`, with a place for the scale."""
    traced = jax.make_jaxpr(run)(args)
    inner, args = walk.opened(traced), [*walk.consts_of(traced), *args]

    def fun(*values: Value) -> list[Value]:
        env = Env(zip([*inner.constvars, *inner.invars], values, strict=True))
        env.run(inner.eqns)
        return env.read(inner.outvars)

    place = _Place(get_opaque_trace_state())
    _places.add(place)

    def forward(*args: CustomVJPPrimal) -> tuple[list[Value], PyTree]:
        place.is_differentiated = True
        chosen = [i for i, arg in enumerate(args) if arg.perturbed]
        return jax.vjp(*derivatives.restrict(fun, [arg.value for arg in args], chosen))

    def pull(pull_back: Callable[..., PyTree], cotangents: Sequence[Value]) -> PyTree:
        cotangents = [
            ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in cotangents
        ]
        (grads,) = (
            pull_back(cotangents)
            if place.scale is None
            else _without_scale(pull_back, cotangents, place.scale)
        )
        return tuple(grads.get(i) for i in range(count))

    count, call = len(args), jax.custom_vjp(fun)
    call.defvjp(forward, pull, symbolic_zeros=True)
    return call(*args)


def _without_scale(
    pull_back: Callable[..., PyTree], cotangents: Sequence[Value], scale: jax.Array
) -> PyTree:
    floats = [i for i, x in enumerate(cotangents) if is_inexact(x)]
    pull, given = derivatives.restrict(lambda *xs: pull_back(list(xs)), cotangents, floats)
    jaxpr, types = jax.make_jaxpr(pull, return_shape=True)(given)
    leaves, are_scaled = backward.run(
        jaxpr, [times(x, 1 / scale) for x in given.values()], [], scale
    )
    pairs = zip(leaves, are_scaled, strict=True)
    leaves = [x if is_so else times(x, scale) for x, is_so in pairs]
    leaves = [jnp.asarray(x, t.dtype) for x, t in zip(leaves, jax.tree.leaves(types), strict=True)]
    return jax.tree.unflatten(jax.tree.structure(types), leaves)


def tell(scale: jax.Array) -> None:
    """Gives the scale to the functions that were called earlier in this trace."""
    trace = get_opaque_trace_state()
    for place in list(_places):
        if place.trace != trace:
            continue
        if is_traced(scale) and not place.is_differentiated:
            raise ValueError(
                "The function has a backward rule that is not linear, and under jit or scan "
                "scale_loss cannot keep the scale from it. Use value_and_scaled_grad(fun, state)."
            )
        place.scale = scale
