"""Keeping a user's `custom_jvp` and `custom_vjp` rules while their matmuls are rewritten.

The rule is never taken apart. The original equation is differentiated, which runs the rule, and
that derivative is planned and applied like any other function. Residuals, tangents and gradients
keep the paths of their weights, so an override reaches the same layer in every pass.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
from jax.custom_derivatives import CustomVJPPrimal
from jax.interpreters import ad

from jmp_scale._autocast.origins import Kind, Leaf, Origin, Origins, Place, result_origins
from jmp_scale._common.trees import PyTree
from jmp_scale._jaxpr import derivatives, patterns, primitives as p
from jmp_scale._jaxpr.derivatives import ByPosition
from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value, kind, opened

Rewrite = Callable[[Jaxpr, Sequence[Value], Place], list[Value]]
Primal = Callable[..., list[Value]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward rule needs to know of its residuals."""

    origins: Origins
    differentiated: tuple[int, ...]


def call(
    eqn: Eqn, args: Sequence[Value], at: Place, primal: Primal, rewrite: Rewrite
) -> list[Value]:
    """Runs `primal` in place of the equation's body, with the equation's rule rewritten."""
    wrap = _with_custom_jvp if kind(eqn) == p.CUSTOM_JVP else _with_custom_vjp
    return wrap(eqn, at, primal, rewrite)(*args)


def _rewritten(
    rewrite: Rewrite, at: Place, fun: Callable[..., PyTree], *args: PyTree
) -> tuple[PyTree, Jaxpr]:
    """Traces `fun`, and runs it with its matmuls rewritten. Returns the result and the trace."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    outputs = rewrite(jaxpr, jax.tree.leaves(args), at)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), jaxpr


def _are_zero(jaxpr: Jaxpr) -> list[bool]:
    """Which results JAX filled in with zeros. Other rules may need those to stay symbolic."""
    return [patterns.is_zero(v, patterns.producers_in(jaxpr)) for v in opened(jaxpr).outvars]


def _as_function(eqn: Eqn) -> Primal:
    return lambda *args: bind(eqn, args)


def _tangent_origin(origin: Origin) -> Origin:
    """The origin of a tangent, which has its value's path but not its range."""
    return origin if isinstance(origin, Leaf) else Kind.ACTIVATION


def _derivative_place(eqn: Eqn, at: Place, origins: Origins) -> Place:
    """The place of a derivative whose results start with those of the equation."""
    feeds_loss = at.feeds_loss or (True,) * len(eqn.outvars)
    return dataclasses.replace(at, origins=origins, destinations=(), feeds_loss=feeds_loss)


def _with_custom_jvp(eqn: Eqn, at: Place, primal: Primal, rewrite: Rewrite) -> Primal:
    def rule(args: Sequence[Value], tangents: Sequence[Value]) -> PyTree:
        live = derivatives.nonzero(tangents)
        place = _derivative_place(
            eqn, at, (*at.origins, *(_tangent_origin(at.origins[i]) for i in live))
        )
        push_forward = lambda args, live: derivatives.jvp(_as_function(eqn), args, live)
        (results, found), jaxpr = _rewritten(rewrite, place, push_forward, args, live)
        are_zero = _are_zero(jaxpr)[len(results) :]
        nonzero = {i: t for i, t in enumerate(found) if not are_zero[i]}
        return results, derivatives.with_zeros(results, nonzero)

    wrapped = jax.custom_jvp(primal)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _with_custom_vjp(eqn: Eqn, at: Place, primal: Primal, rewrite: Rewrite) -> Primal:
    def forward(*args: CustomVJPPrimal) -> tuple[list[Value], tuple[PyTree, _Saved]]:
        live = tuple(i for i, arg in enumerate(args) if arg.perturbed)
        pull = lambda values: jax.vjp(*derivatives.restrict(_as_function(eqn), values, live))
        place, values = _derivative_place(eqn, at, at.origins), [arg.value for arg in args]
        (results, pull_back), jaxpr = _rewritten(rewrite, place, pull, values)
        found = result_origins(jaxpr, place.origins)
        return results, (pull_back, _Saved(found[len(results) :], live))

    def backward(residuals: tuple[PyTree, _Saved], cotangents: Sequence[Value]) -> PyTree:
        pull_back, saved = residuals
        # Under vmap, a rule may refuse any cotangent for a shared result but a symbolic zero.
        dense = derivatives.nonzero(cotangents)

        def pull(pull_back: Callable[..., PyTree], dense: ByPosition) -> PyTree:
            pairs = enumerate(cotangents)
            return pull_back([dense[i] if i in dense else ad.Zero(c.aval) for i, c in pairs])

        origins = (*saved.origins, *[Kind.ACTIVATION] * len(dense))
        destinations = tuple(at.origins[i] for i in saved.differentiated)
        place = Place(
            at.scope,
            origins,
            destinations,
            arithmetic=at.arithmetic,
            is_backward=not at.escapes_loss_scale,
            number=at.number,
            shares_number=True,
        )
        (grads,), jaxpr = _rewritten(rewrite, place, pull, pull_back, dense)
        for i in itertools.compress(saved.differentiated, _are_zero(jaxpr)):
            del grads[i]
        return tuple(grads.get(i) for i in range(len(eqn.invars)))

    wrapped = jax.custom_vjp(primal)
    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped
