"""Supporting custom derivative rules that close over traced values.

JAX runs a rule only when it differentiates. By then the trace that made the jaxpr has ended, the
values that the rule closes over are gone, and no public API brings them back. So a function that
calls such a rule is wrapped whole in a rule of ours, which traces the function again and
differentiates it while those values are alive.
"""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend import source_info_util
from jax.interpreters.ad import zeros_like_aval as zeros
from jax.tree_util import Partial

from jmp_scale._common.trees import PyTree
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.derivatives import ByPosition, nonzero, restrict
from jmp_scale._jaxpr.patterns import producers_in
from jmp_scale._jaxpr.replay import Env, bind
from jmp_scale._jaxpr.slices import free_variables
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Value, Var, opened

Flat = Callable[..., list[Value]]

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _is_users_rule(eqn: Eqn) -> bool:
    file = walk.bodies(eqn)[0].debug_info.func_filename or ""
    rule = eqn.params.get("jvp_jaxpr_fun")
    files = [file, rule.debug_info.func_filename or ""] if rule else [""]
    return not file.startswith(_OURS) and not all(
        name.startswith(walk.JAX_FOLDER) for name in files
    )


class _Capture(NamedTuple):
    """A traced value that a rule closes over."""

    line: str  # Where the rule's function is called.
    var: Var | None  # Its variable, or None if it is a literal or its trace has already ended.


def _captures_of(eqn: Eqn) -> list[_Capture]:
    """Traces the equation's rule, to see what it reads besides its arguments."""
    avals, num_consts = [v.aval for v in eqn.invars], walk.params(eqn)["num_consts"]
    is_inexact = lambda a: isinstance(a, walk.Aval) and jnp.issubdtype(a.dtype, jnp.inexact)
    live = [i for i, aval in enumerate(avals) if i >= num_consts and is_inexact(aval)]

    def both_passes(*args: Value) -> PyTree:
        results, pull_back = jax.vjp(*restrict(lambda *values: bind(eqn, values), args, live))
        return results, pull_back([zeros(jax.typeof(x).to_tangent_aval()) for x in results])

    line = lambda: source_info_util.summarize(eqn.source_info)
    try:
        with eqn.ctx.manager:
            consts = jax.make_jaxpr(both_passes)(*avals).consts
    except jax.errors.UnexpectedTracerError:
        return [_Capture(line(), None)]
    except Exception:  # Any other error is for JAX to report, if the rule is ever run.
        return []
    atoms = (getattr(x, "val", None) for x in consts if isinstance(x, jax.core.Tracer))
    return [_Capture(line(), v if walk.is_var(v) else None) for v in atoms if isinstance(v, Atom)]


def _captures_in(jaxpr: Jaxpr, is_top: bool = False) -> list[_Capture]:
    found = []
    for eqn in jaxpr.eqns:
        # JAX remembers only the last layout of a rule's residuals. With symbolic zeros that
        # depends on what is differentiated, so tracing the rule could spoil a cached body.
        varies = walk.kind(eqn) == p.CUSTOM_VJP and walk.params(eqn)["symbolic_zeros"]
        if walk.kind(eqn) not in p.CUSTOM_RULES:
            found += [x for body in walk.bodies(eqn) for x in _captures_in_body(body)]
        elif _is_users_rule(eqn) and (is_top or not varies):
            found += _captures_of(eqn)
    return found


_captures_in_body = walk.per_jaxpr(_captures_in)


@dataclasses.dataclass(frozen=True)
class _Retraced:
    """A function and its jaxpr. The methods take the jaxpr's constants, and then its inputs."""

    fun: Flat
    jaxpr: Jaxpr
    problem: str

    def primal(self, *args: Value) -> list[Value]:
        count = len(self.jaxpr.consts)
        return jax.core.eval_jaxpr(opened(self.jaxpr), args[:count], *args[count:])

    def _restricted(self, args: Sequence[Value], live: Collection[int]) -> tuple[Flat, ByPosition]:
        count = len(self.jaxpr.consts)
        if any(i < count for i in live):
            raise TypeError(
                f"{self.problem}, and the function around it closes over a value that is "
                "differentiated. Pass either value as an argument."
            )
        warnings.warn(
            f"{self.problem}, so the whole function is differentiated first, and `recompute` saves "
            "no memory. Pass that value to the rule's function as an argument.",
            stacklevel=2,
        )
        return restrict(lambda *values: self.fun(*values[count:]), args, live)

    def _initial_env(self, derivative: Jaxpr, args: Sequence[Value]) -> Env:
        """The inputs of a traced derivative, with the function's constants taken from `args`."""
        inner, given = opened(derivative), dict(zip(map(id, self.jaxpr.consts), args, strict=False))
        consts = [given.get(id(x), x) for x in derivative.consts]
        return Env(zip([*inner.constvars, *inner.invars], [*consts, *args], strict=False))

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value]) -> PyTree:
        live = nonzero(tangents)

        def push(args: Sequence[Value], live: ByPosition) -> PyTree:
            # `jax.jvp` would leave the closed-over values inside the body of a scan.
            results, linear = jax.linearize(*self._restricted(args, live))
            return results, linear(live)

        derivative, shapes = jax.make_jaxpr(push, return_shape=True)(args, live)
        env = self._initial_env(derivative, [*args, *live.values()])
        env.run(derivative.eqns)
        return jax.tree.unflatten(jax.tree.structure(shapes), env.read(opened(derivative).outvars))

    def forward(self, *primals: CustomVJPPrimal) -> tuple[list[Value], Partial]:
        args, live = [x.value for x in primals], [i for i, x in enumerate(primals) if x.perturbed]

        # A backward rule can close over values too, so both passes are in one trace.
        def both_passes(args: Sequence[Value], cotangents: list[Value]) -> PyTree:
            results, pull_back = jax.vjp(*self._restricted(args, live))
            return results, pull_back(cotangents)

        types = [aval.to_tangent_aval() for aval in self.jaxpr.out_avals]
        derivative = jax.make_jaxpr(both_passes)(args, types)
        inner, env = opened(derivative), self._initial_env(derivative, args)
        seeds, grads = inner.invars[len(args) :], inner.outvars[len(types) :]
        # The backward pass starts at the first equation that reads a cotangent.
        is_forward = lambda eqn: set(seeds).isdisjoint(filter(walk.is_var, eqn.invars))
        forward_eqns = list(itertools.takewhile(is_forward, inner.eqns))
        backward_eqns = inner.eqns[len(forward_eqns) :]
        saved = [v for v in free_variables(backward_eqns, grads) if v not in seeds]
        env.run(forward_eqns)
        count = len(args)

        def backward(residuals: list[Value], cotangents: list[Value]) -> PyTree:
            dense = [zeros(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents]
            env = Env(zip([*saved, *seeds], [*residuals, *dense], strict=True))
            env.run(backward_eqns)
            return tuple(map(dict(zip(live, env.read(grads), strict=True)).get, range(count)))

        return env.read(inner.outvars[: len(types)]), Partial(backward, env.read(saved))


def with_live_rules(jaxpr: Jaxpr, fun: Flat) -> Jaxpr:
    """Returns `jaxpr`, which was traced from `fun`, wrapped if a rule in it needs that."""
    inner = opened(jaxpr)
    # Only this jaxpr's own values are dead. Those of an enclosing trace are still alive.
    is_dead = lambda v: v is None or v in inner.invars or v in producers_in(jaxpr)
    line = next((x.line for x in _captures_in(inner, is_top=True) if is_dead(x.var)), None)
    if line is None:
        return jaxpr
    whole = _Retraced(fun, jaxpr, f"The custom rule called at {line} closes over a traced value")
    call: jax.custom_vjp[list[Value]] | jax.custom_jvp[list[Value]]
    if any(walk.kind(eqn) == p.CUSTOM_VJP for eqn in walk.all_eqns(jaxpr)):
        call = jax.custom_vjp(whole.primal)
        call.defvjp(whole.forward, lambda pull_back, c: pull_back(c), symbolic_zeros=True)
    else:
        call = jax.custom_jvp(whole.primal)
        call.defjvp(whole.jvp, symbolic_zeros=True)
    return jax.make_jaxpr(lambda *inputs: call(*jaxpr.consts, *inputs))(*jaxpr.in_avals)
