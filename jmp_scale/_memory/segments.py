"""Rematerialization: giving each straight run of equations a derivative with few residuals.

Such a run is a segment. It ends at anything that must not run twice or that has a backward pass of
its own: effects, control flow, checkpoints and `custom_vjp`. Its derivative is JAX's own, split
into the forward equations and the linear ones. `residuals.py` picks the values to save, and the
backward pass computes the others again. The forward equations are the same whatever is saved.
"""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jmp_scale._jaxpr import derivatives, picks, primitives as p, walk
from jmp_scale._jaxpr.derivatives import ByPosition
from jmp_scale._jaxpr.inline import inline, is_plain_jit
from jmp_scale._jaxpr.patterns import Producers
from jmp_scale._jaxpr.replay import Env, bind, checkpointed
from jmp_scale._jaxpr.slices import free_variables, needed_for, split_dependent
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value, Var, is_var, opened
from jmp_scale._memory import broadcasts, masks, residuals, sharded
from jmp_scale._memory.residuals import Keeping
from jmp_scale._memory.siblings import Siblings

Apply = Callable[[Eqn, list[Value]], list[Value]]


@dataclasses.dataclass(frozen=True)
class Segment:
    eqns: list[Eqn]
    inputs: list[Var]
    outputs: list[Var]


@dataclasses.dataclass(frozen=True)
class SegmentOptions:
    """How a segment is differentiated.

    Attributes:
      keeping: What the user asked for.
      resident: The positions of the inputs that stay in memory whatever is saved.
      prevents_cse: Whether something around the segment keeps XLA from merging recomputed work
        with the forward pass's, so that no barrier is needed.
      narrow_inputs: The positions of the inputs that are rounded to bfloat16.
      narrow_outputs: Those of such results.
      host: Whether a recomputed layer's inputs wait in the host's memory.
    """

    keeping: Keeping
    resident: tuple[int, ...]
    prevents_cse: bool
    narrow_inputs: tuple[int, ...]
    narrow_outputs: tuple[int, ...]
    host: bool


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


def split(jaxpr: Jaxpr, starts: Container[int]) -> Iterator[Segment | Eqn]:
    """The segments of an open jaxpr, and the equations between. One begins at each of `starts`."""
    last_read = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if is_var(v)}
    last_read.update(dict.fromkeys(filter(is_var, jaxpr.outvars), len(jaxpr.eqns)))
    end = 0
    layers = itertools.accumulate(i in starts for i in range(len(jaxpr.eqns)))
    for (is_straight, _), group in itertools.groupby(
        jaxpr.eqns, lambda x: (_is_straight(x), next(layers))
    ):
        eqns = list(group)
        end += len(eqns)
        # A lone call, such as a jitted model, stays whole and gets segments of its own.
        if not is_straight or (len(eqns) == 1 and walk.bodies(eqns[0])):
            yield from eqns
        else:
            outputs = [v for eqn in eqns for v in eqn.outvars if last_read.get(v, -1) >= end]
            yield Segment(eqns, free_variables(eqns), outputs)


def cast(values: Sequence[Value], places: Container[int], dtype: DTypeLike) -> list[Value]:
    return [x.astype(dtype) if i in places else x for i, x in enumerate(values)]


def run(
    segment: Segment, args: Sequence[Value], apply: Apply, options: SegmentOptions
) -> list[Value]:
    """A segment's outputs, given a function that runs one equation."""

    def primal(*args: Value) -> list[Value]:
        env = Env(zip(segment.inputs, cast(args, options.narrow_inputs, jnp.float32), strict=True))
        env.run(segment.eqns, apply)
        return cast(env.read(segment.outputs), options.narrow_outputs, jnp.bfloat16)

    def rule(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        live = derivatives.nonzero(tangents)
        inexact = [i for i, v in enumerate(segment.outputs) if walk.is_float(v)]
        jaxpr = _linearized(primal, args, live, inexact)
        results, found = _run_linearized(jaxpr, args, live, inexact, options)
        return results, derivatives.with_zeros(results, found)

    call = jax.custom_jvp(primal)
    call.defjvp(rule, symbolic_zeros=True)
    with segment.eqns[0].ctx.manager:
        args = cast(args, options.narrow_inputs, jnp.bfloat16)
        for i in () if options.prevents_cse else options.narrow_inputs:
            args[i] = lax.optimization_barrier(args[i])  # Or XLA may skip the rounding in one pass.
        return cast(call(*args), options.narrow_outputs, jnp.float32)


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
    options: SegmentOptions,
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
    resident = {inner.invars[i] for i in options.resident}
    keeping, is_in_loop = options.keeping, options.prevents_cse
    is_default = keeping.recompute == "elementwise" and not any(
        map(residuals.is_recomputed, forward)
    )
    gathered = sharded.kept_gathered(forward, resident) if is_default and not is_in_loop else set()
    saved = residuals.choose(forward, needed, resident - gathered, keeping, is_in_loop)
    recomputed = needed_for(forward, needed, known=saved)
    env.run(needed_for(forward, [*results, *saved]))
    packed = {v: axis for v in saved if (axis := masks.packed_axis(v)) is not None}
    stored = [masks.pack(env[v], packed[v]) if v in packed else env[v] for v in saved]
    is_bfloat16 = keeping.recipe is not None and keeping.recipe.in_16_bits().element == "bfloat16"
    streams = [v for v in saved if v in inner.invars and v not in resident and is_bfloat16]
    rounded = sharded.rounded_streams(streams, recomputed)
    stored = cast(stored, [i for i, v in enumerate(saved) if v in rounded], jnp.bfloat16)
    is_layer = any(map(residuals.is_recomputed, recomputed))
    # Such work must not start before the backward pass gets to it.
    waits = is_layer and not options.prevents_cse
    away = {inner.invars[i] for i in tangents} - resident if is_layer and options.host else set()
    away = {v for v in away if v in saved and walk.aval_of(v).ndim > 1}
    stored = [
        jax.device_put(x, jax.memory.Space.Host) if v in away else x
        for v, x in zip(saved, stored, strict=True)
    ]

    def backward(*values: Value) -> list[Value]:
        env = Env(zip([*saved, *tangents_in], values, strict=True))
        env.update((v, jax.device_put(env[v], jax.memory.Space.Device)) for v in saved if v in away)
        # Without a barrier XLA would see the same work twice, and keep the first results. The
        # barrier of `jax.checkpoint` holds the cotangents too, which are then written in float32.
        held = dict.fromkeys([*free_variables(recomputed), *packed])
        for var in () if options.prevents_cse or waits else held:
            env[var] = lax.optimization_barrier(env[var]) if walk.size(var) > 1 else env[var]
        env.update((v, masks.unpack(env[v], axis)) for v, axis in packed.items())
        env.update((v, env[v].astype(jnp.float32)) for v in saved if v in rounded)
        env.run(recomputed)
        _run_linear(env, linear, linear_vars, {v: e for e in eqns for v in e.outvars})
        return env.read(tangents_out.values())

    values = checkpointed(backward, [*stored, *tangents.values()], waits)
    found = dict(zip(tangents_out.values(), values, strict=True))
    return env.read(results), {i: found[v] for i, v in tangents_out.items()}
