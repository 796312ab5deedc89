"""The primitive that runs a fused region, its tangent, or its backward pass.

All three work block by block, from the region's rounded inputs. Being a primitive, it can take a
platform's own kernel when it is lowered, and still be differentiated to any order.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scale._common.trees import is_inexact
from jmp_scale._jaxpr.derivatives import nonzero, with_zeros
from jmp_scale._jaxpr.lowering import is_local
from jmp_scale._jaxpr.meshes import automatically
from jmp_scale._jaxpr.walk import Aval, Value
from jmp_scale._kernels.blocks import over_blocks
from jmp_scale._kernels.schedule import Invocation, Mode, Schedule, compute, prepare
from jmp_scale._matmul.primitive import MappedAxis

fused_p = core.Primitive("mixed_blocks")
fused_p.multiple_results = True


@functools.lru_cache(maxsize=256)
def _result_types(call: Invocation, avals: tuple[Aval, ...], mesh: object) -> list[Aval]:
    return jax.make_jaxpr(functools.partial(compute, call=call))(*avals).out_avals


@fused_p.def_abstract_eval
def _abstract_eval(*avals: Aval, call: Invocation) -> Sequence[Aval]:
    if call.mode is Mode.BACKWARD:
        return avals[call.saved : call.saved + len(call.live)]
    if (
        call.mode is Mode.TANGENT and not call.mapped
    ):  # It is usually transposed, so skip tracing it.
        forward = Invocation(call.schedule, Mode.FORWARD, call.scaled)
        types = _abstract_eval(*avals[: call.saved], call=forward)
        return [types[i] for i in call.inexact]
    return _result_types(call, avals, jax.sharding.get_abstract_mesh())


def _lower(
    platform: str | None, context: mlir.LoweringRuleContext, *args: Value, call: Invocation
) -> Value:
    kernels = () if call.mode is Mode.TANGENT else call.schedule.kernels
    fun = lambda attend, *operands: compute(*operands, call=call, kernel=attend)
    for kernel in (each for each in kernels if each.platform == platform):
        results = kernel.lower(context, fun, *args)
        if results is not None:
            return results
    blocks = functools.partial(compute, call=call, is_sharded=not is_local(context))
    return mlir.lower_fun(blocks)(context, *args)


for _platform in (None, "cuda", "tpu"):
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)

_bind = jax.jit(lambda *args, call: fused_p.bind(*args, call=call), static_argnames="call")


@fused_p.def_impl
def _impl(*args: Value, call: Invocation) -> Sequence[Value]:
    with jax.disable_jit(False):
        return _bind(*args, call=call)


def _jvp(primals: Sequence[Value], tangents: Sequence[Value], *, call: Invocation) -> Value:
    """Only higher derivatives come here. JAX differentiates the blocks, and keeps them all."""
    dense = list(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(compute, call=call), list(primals), dense)


def _transpose(cotangents: Sequence[Value], *args: Value, call: Invocation) -> list[Value | None]:
    saved, tangents = args[: call.saved], args[call.saved :]
    if all(isinstance(x, ad.Zero) for x in cotangents):
        return [None] * len(args)
    types = [t.aval if ad.is_undefined_primal(t) else jax.typeof(t) for t in tangents]
    found = fused_p.bind(
        *saved,
        *map(ad.zeros_like_aval, types),
        *map(ad.instantiate_zeros, cotangents),
        call=dataclasses.replace(call, mode=Mode.BACKWARD),
    )
    pairs = zip(found, tangents, strict=True)
    return [None] * len(saved) + [x if ad.is_undefined_primal(t) else None for x, t in pairs]


def _batch(
    axis: MappedAxis, args: Sequence[Value], dims: Sequence[int | None], *, call: Invocation
) -> tuple[Sequence[Value], list[int | None]]:
    if all(dim is None for dim in dims):
        results = fused_p.bind(*args, call=call)
        return results, [None] * len(results)
    # Each example of a backward pass has gradients of its own, even for an input that all share.
    shared = call.saved if call.mode in (Mode.BACKWARD, Mode.BOTH) else len(args)
    level = tuple(dim is not None or i >= shared for i, dim in enumerate(dims))
    args = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if is_mapped else x
        for x, dim, is_mapped in zip(args, dims, level, strict=True)
    ]
    mapped = (*call.mapped, level[: call.saved + len(call.live)])
    results = fused_p.bind(*args, call=dataclasses.replace(call, mapped=mapped))
    return results, [0] * len(results)


ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.fancy_primitive_batchers[fused_p] = _batch


def live_tangents(schedule: Schedule, tangents: Sequence[Value]) -> dict[int, Value]:
    return {
        i: t.astype(jnp.float32) if schedule.rounded[i] else t
        for i, t in nonzero(tangents).items()
        if is_inexact(t)
    }


def push_forward(
    call: Invocation, saved: Sequence[Value], results: Sequence[Value], live: dict[int, Value]
) -> list[Value]:
    """The tangents of a forward call's results. Transposed, this computes each block again."""
    inexact = tuple(i for i, x in enumerate(results) if is_inexact(x) and live)
    call = dataclasses.replace(call, mode=Mode.TANGENT, live=tuple(live), inexact=inexact)
    found = fused_p.bind(*saved, *live.values(), call=call) if inexact else []
    return with_zeros(results, dict(zip(inexact, found, strict=True)))


def run(schedule: Schedule, inputs: Sequence[Value], recompute: bool) -> list[Value]:
    """The region's results. With `recompute`, the backward pass gets only the inputs."""
    count = len(schedule.outputs) - schedule.sums
    if not recompute:
        tilings = schedule.inputs, schedule.outputs
        blocks = lambda *args: over_blocks(schedule.block, schedule.groups, list(args), *tilings)
        return list(automatically(blocks, lambda: schedule.shardings)(*inputs))[:count]

    @jax.custom_jvp
    def region(*args: Value) -> list[Value]:
        saved, call = prepare(schedule, args)
        return fused_p.bind(*saved, call=call)[:count]

    def rule(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        saved, call = prepare(schedule, args)
        results = fused_p.bind(*saved, call=call)
        if schedule.kernels:
            saved += map(lax.stop_gradient, results)
            scaled = call.scaled + (False,) * len(results)
            call = Invocation(schedule.with_results_kept(), Mode.FORWARD, scaled)
        results = results[:count]
        return results, push_forward(call, saved, results, live_tangents(schedule, tangents))

    region.defjvp(rule, symbolic_zeros=True)
    return region(*inputs)
