"""Rematerialization: giving each straight run of equations a derivative with few residuals.

Such a run is a segment. It ends at anything that must not run twice or that has a backward pass of
its own: effects, control flow, checkpoints and `custom_vjp`. Its derivative is JAX's own, split
into the forward equations and the linear ones. `residuals.py` picks the values to save, and the
backward pass computes the others again. The forward equations are the same whatever is saved.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._autocast import broadcasts, masks, residuals
from jmp_scale._autocast.settings import Settings
from jmp_scale._autocast.siblings import Siblings
from jmp_scale._jaxpr import derivatives, picks, primitives as p, walk
from jmp_scale._jaxpr.derivatives import ByPosition
from jmp_scale._jaxpr.inline import inline, is_plain_jit
from jmp_scale._jaxpr.patterns import Producers
from jmp_scale._jaxpr.replay import Env, bind, checkpointed
from jmp_scale._jaxpr.slices import free_variables, needed_for, split_dependent
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value, Var, is_var, opened


@dataclasses.dataclass(frozen=True)
class Segment:
    eqns: list[Eqn]
    inputs: list[Var]
    outputs: list[Var]


def _is_straight(eqn: Eqn) -> bool:
    types = (v.aval for v in (*eqn.invars, *eqn.outvars))
    if eqn.effects or not all(isinstance(aval, jax.core.ShapedArray) for aval in types):
        return False
    if is_plain_jit(eqn) or walk.kind(eqn) == p.CUSTOM_JVP:
        return all(map(_body_is_straight, walk.bodies(eqn)))
    return walk.kind(eqn) not in (*p.BODY_PARAMS, p.HIGH_LEVEL)


@walk.per_jaxpr
def _body_is_straight(jaxpr: Jaxpr) -> bool:
    return all(map(_is_straight, jaxpr.eqns))


def split(jaxpr: Jaxpr) -> Iterator[Segment | Eqn]:
    """The segments of an open jaxpr, and the equations between them."""
    last_read = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if is_var(v)}
    last_read.update(dict.fromkeys(filter(is_var, jaxpr.outvars), len(jaxpr.eqns)))
    end = 0
    for is_straight, group in itertools.groupby(jaxpr.eqns, _is_straight):
        eqns = list(group)
        end += len(eqns)
        # A lone call, such as a jitted model, stays whole and gets segments of its own.
        if not is_straight or (len(eqns) == 1 and walk.bodies(eqns[0])):
            yield from eqns
        else:
            outputs = [v for eqn in eqns for v in eqn.outvars if last_read.get(v, -1) >= end]
            yield Segment(eqns, free_variables(eqns), outputs)


def run(
    segment: Segment,
    env: Env,
    apply: Callable[[Eqn, list[Value]], list[Value]],
    weights: frozenset[Var],
    settings: Settings,
    prevents_cse: bool,
) -> None:
    """Computes a segment's outputs in `env`.

    Args:
      segment: The equations.
      env: It holds their inputs.
      apply: Runs one equation.
      weights: The variables that stay in memory whatever is saved.
      settings: The arguments of `autocast`.
      prevents_cse: Whether something around the segment keeps XLA from merging recomputed work
        with the forward pass's, so that no barrier is needed.
    """

    def primal(*args: Value) -> list[Value]:
        inner = Env(zip(segment.inputs, args, strict=True))
        inner.run(segment.eqns, apply)
        return inner.read(segment.outputs)

    def rule(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        live = derivatives.nonzero(tangents)
        dtypes = (walk.aval_of(v).dtype for v in segment.outputs)
        inexact = [i for i, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.inexact)]
        jaxpr = _linearized(primal, args, live, inexact)
        resident = {opened(jaxpr).invars[i] for i, v in enumerate(segment.inputs) if v in weights}
        results, found = _run_linearized(
            jaxpr, args, live, inexact, resident, settings, prevents_cse
        )
        return results, derivatives.with_zeros(results, found)

    call = jax.custom_jvp(primal)
    call.defjvp(rule, symbolic_zeros=True)
    with segment.eqns[0].ctx.manager:
        env.write(segment.outputs, call(*env.read(segment.inputs)))


def _linearized(
    fun: Callable[..., list[Value]],
    args: Sequence[Value],
    tangents: ByPosition,
    inexact: Sequence[int],
) -> Jaxpr:
    """A jaxpr from `args` and `tangents` to the results and the tangents of those at `inexact`."""

    def with_aux(*args: Value) -> tuple[list[Value], list[Value]]:
        results = fun(*args)
        return [results[i] for i in inexact], results

    def both(args: Sequence[Value], tangents: ByPosition) -> tuple[list[Value], list[Value]]:
        restricted, primals = derivatives.restrict(with_aux, args, tangents)
        _, linear, results = jax.linearize(restricted, primals, has_aux=True)
        return results, linear(tangents)

    return jax.make_jaxpr(both)(args, tangents)


def _run_linear(env: Env, eqns: Sequence[Eqn], linear: set[Var], producers: Producers) -> None:
    siblings = Siblings(eqns, linear)

    def apply(eqn: Eqn, args: list[Value]) -> list[Value]:
        pick = picks.find(eqn, producers)
        if pick:
            return [pick(*args).reshape(walk.aval_of(eqn.outvars[0]).shape)]
        return bind(eqn, broadcasts.operands(eqn, siblings.operands(eqn, args), linear))

    env.run(eqns, apply)


def _run_linearized(
    jaxpr: Jaxpr,
    args: Sequence[Value],
    tangents: ByPosition,
    inexact: Sequence[int],
    resident: set[Var],
    settings: Settings,
    prevents_cse: bool,
) -> tuple[list[Value], ByPosition]:
    """Runs a `_linearized` jaxpr. Returns the results, and their tangents that are not zero."""
    inner, env = opened(jaxpr), Env.of(jaxpr, [*args, *tangents.values()])
    eqns, renamed = inline(inner.eqns, is_shared=residuals.is_shareable)
    outputs, tangents_in = renamed(inner.outvars), inner.invars[len(args) :]
    results = outputs[: len(outputs) - len(inexact)]
    forward, linear = split_dependent(needed_for(eqns, outputs), tangents_in)
    linear_vars = {*tangents_in, *(v for eqn in linear for v in eqn.outvars)}
    pairs = zip(inexact, outputs[len(results) :], strict=True)
    tangents_out = {i: v for i, v in pairs if is_var(v) and v in linear_vars}

    needed = [v for v in free_variables(linear) if v not in linear_vars]
    saved = residuals.choose(forward, needed, resident, settings, prevents_cse)
    recomputed = needed_for(forward, needed, known=saved)
    env.run(needed_for(forward, [*results, *saved]))
    packed = {v: axis for v in saved if (axis := masks.packed_axis(v)) is not None}
    stored = [masks.pack(env[v], packed[v]) if v in packed else env[v] for v in saved]

    def backward(*values: Value) -> list[Value]:
        env = Env(zip([*saved, *tangents_in], values, strict=True))
        # Without a barrier XLA would see the same work twice, and keep the first results. The
        # barrier of `jax.checkpoint` holds the cotangents too, which are then written in float32.
        for var in () if prevents_cse else dict.fromkeys([*free_variables(recomputed), *packed]):
            env[var] = lax.optimization_barrier(env[var]) if walk.size(var) > 1 else env[var]
        env.update((v, masks.unpack(env[v], axis)) for v, axis in packed.items())
        env.run(recomputed)
        _run_linear(env, linear, linear_vars, {v: e for e in eqns for v in e.outvars})
        return env.read(tangents_out.values())

    values = checkpointed(backward, [*stored, *tangents.values()])
    found = dict(zip(tangents_out.values(), values, strict=True))
    return env.read(results), {i: found[v] for i, v in tangents_out.items()}
