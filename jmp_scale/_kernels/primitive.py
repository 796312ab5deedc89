"""The primitive that runs a fused region, its tangent, or its backward pass.

All three work block by block, from the region's rounded inputs. Being a primitive, it can take a
platform's own kernel when it is lowered, and still be differentiated to any order.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scale._common.trees import is_inexact
from jmp_scale._jaxpr.derivatives import nonzero, with_zeros
from jmp_scale._jaxpr.walk import Aval, Value
from jmp_scale._kernels.blocks import Group, over_blocks
from jmp_scale._kernels.tiles import Tile, Tiling
from jmp_scale._matmul import rounding
from jmp_scale._matmul.primitive import MappedAxis
from jmp_scale._matmul.rounding import Operand
from jmp_scale._matmul.scaled import Scaled, wide
from jmp_scale._matmul.spec import Spec

fused_p = core.Primitive("mixed_blocks")
fused_p.multiple_results = True

# Gives a region's results from its inputs, and from those results if they were kept. Only the
# derivative then costs anything.
Attend = Callable[[Sequence[Value], Sequence[Value]], list[Value]]
Compute = Callable[..., list[Value]]  # Takes an `Attend`, and then the primitive's operands.


class Kernel(Protocol):
    """A platform's own code for a whole region. It is hashable, and has a backward pass."""

    @property
    def platform(self) -> str: ...

    def lower(self, context: mlir.LoweringRuleContext, fun: Compute, *args: Value) -> Value | None:
        """Lowers `fun` with the kernel, or gives None if that cannot run there."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How a region is run.

    Attributes:
      block: Gives a block of each result from a block of each input. It is hashable.
      groups: The blocks.
      inputs: The tiling of each input.
      outputs: The tiling of each result.
      rounded: For each input that can be rounded once for all blocks, the matmul that reads it
        and which operand it is.
      kernels: What some platforms run instead.
      sums: How many of the last results only a kernel's backward pass reads.
      kept: How many of the last inputs are the forward pass's own results. The blocks do not read
        them: a logit that is computed again may be rounded differently, and could then exceed the
        row's maximum by any amount.
    """

    block: Callable[[Tile, Sequence[Value]], list[Value]]
    groups: tuple[Group, ...]
    inputs: tuple[Tiling, ...]
    outputs: tuple[Tiling, ...]
    rounded: tuple[tuple[Spec, int] | None, ...]
    kernels: tuple[Kernel, ...] = ()
    sums: int = 0
    kept: int = 0

    def with_results_kept(self) -> "Schedule":
        return dataclasses.replace(
            self,
            inputs=self.inputs + self.outputs,
            rounded=self.rounded + (None,) * len(self.outputs),
            kept=len(self.outputs),
        )


class Mode(enum.Enum):
    FORWARD = enum.auto()  # Takes the residuals, which are the rounded inputs.
    TANGENT = enum.auto()  # Takes those, and the tangents.
    BACKWARD = enum.auto()  # Takes those, zeros in place of the tangents, and the cotangents.


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's parameter.

    Attributes:
      schedule: The region.
      mode: What to compute.
      scaled: For each input, whether a scale follows it among the residuals.
      live: The inputs that have tangents.
      inexact: The results that have tangents.
      mapped: For each vmap, innermost first: which residuals and tangents have its axis.
    """

    schedule: Schedule
    mode: Mode
    scaled: tuple[bool, ...]
    live: tuple[int, ...] = ()
    inexact: tuple[int, ...] = ()
    mapped: tuple[tuple[bool, ...], ...] = ()

    def __repr__(self) -> str:
        return self.mode.name.lower()

    @property
    def saved(self) -> int:
        """The number of residuals."""
        return len(self.scaled) + sum(self.scaled)

    def tilings(self) -> tuple[list[Tiling], list[Tiling]]:
        """The tilings of the primitive's operands, and those of its results."""
        pairs = zip(self.schedule.inputs, self.scaled, strict=True)
        given = [x for tiling, scaled in pairs for x in (tiling, Tiling())[: 1 + scaled]]
        given += [self.schedule.inputs[i] for i in self.live]
        given = [x.shifted(sum(level[i] for level in self.mapped)) for i, x in enumerate(given)]
        results = [x.shifted(len(self.mapped)) for x in self.schedule.outputs]
        if self.mode is Mode.FORWARD:
            return given, results
        results = [results[i] for i in self.inexact]
        if self.mode is Mode.TANGENT:
            return given, results
        return given + results, given[self.saved :]


def _on_block(
    call: _Call, run: Callable[[list[Value]], list[Value]], args: list[Value]
) -> list[Value]:
    """Computes the call's mode for one block, given `run`, the block's forward pass.

    Rounded inputs have no useful derivative. So each is dequantized, a zero perturbation is added
    to it, and the derivatives are taken with respect to the perturbations.
    """

    def perturbed(*values: Value) -> list[Value]:
        remaining = iter(values)
        inputs, operands = [], []
        for is_scaled, rounded in zip(call.scaled, call.schedule.rounded, strict=True):
            x = Operand(next(remaining), next(remaining) if is_scaled else None)
            operands.append(x)
            inputs.append(x.exact() if rounded else x.values)
        for i, perturbation in zip(call.live, remaining, strict=True):
            inputs[i] = inputs[i] + perturbation
        pairs = zip(inputs, operands, strict=True)
        return run([x if operand.scale is None else Scaled(x, operand) for x, operand in pairs])

    fun: Callable[..., list[Value]] = perturbed
    for level in call.mapped:
        fun = jax.vmap(fun, [0 if is_mapped else None for is_mapped in level])
    if call.mode is Mode.FORWARD:
        return fun(*args)
    saved, rest = args[: call.saved], args[call.saved :]
    zeros = [ad.zeros_like_aval(jax.typeof(x)) for x in rest[: len(call.live)]]

    def inexact_results(*perturbations: Value) -> list[Value]:
        results = fun(*saved, *perturbations)
        return [results[i] for i in call.inexact]

    if call.mode is Mode.TANGENT:
        return jax.jvp(inexact_results, zeros, rest)[1]
    results, pull_back = jax.vjp(inexact_results, *zeros)
    cotangents = zip(rest[len(zeros) :], results, strict=True)
    grads = pull_back([c.astype(x.dtype) for c, x in cotangents])
    return [
        _in_result_dtype(x, call.schedule.rounded[i]) for x, i in zip(grads, call.live, strict=True)
    ]


def _in_result_dtype(grad: Value, consumer: tuple[Spec, int] | None) -> Value:
    """Casts a block's gradient to the dtype that its matmul wrote, until it is joined."""
    if consumer is None:
        return grad
    spec, side = consumer
    return grad.astype(spec.recipe.product(spec.roles[side]).result)


def _compute(*args: Value, call: _Call, kernel: Attend | None = None) -> list[Value]:
    count = len(call.schedule.inputs) - call.schedule.kept
    if kernel:
        whole = lambda xs: kernel([*map(wide, xs[:count])], xs[count:])
        return _in_tangent_dtypes(call, args, _on_block(call, whole, list(args)))
    if call.mode is Mode.BACKWARD:  # Or XLA would keep the forward pass's blocks, to use them here.
        args = *map(lax.optimization_barrier, args[: call.saved]), *args[call.saved :]
    on_tile = lambda tile: lambda xs: call.schedule.block(tile, xs[:count])
    block = lambda tile, parts: _on_block(call, on_tile(tile), parts)
    results = over_blocks(
        block, call.schedule.groups, list(args), *call.tilings(), any(call.scaled)
    )
    return _in_tangent_dtypes(call, args, results)


def _in_tangent_dtypes(call: _Call, args: Sequence[Value], results: list[Value]) -> list[Value]:
    if call.mode is not Mode.BACKWARD:
        return results
    return [x.astype(like.dtype) for x, like in zip(results, args[call.saved :], strict=False)]


@functools.lru_cache(maxsize=256)
def _result_types(call: _Call, avals: tuple[Aval, ...], mesh: object) -> list[Aval]:
    return jax.make_jaxpr(functools.partial(_compute, call=call))(*avals).out_avals


@fused_p.def_abstract_eval
def _abstract_eval(*avals: Aval, call: _Call) -> Sequence[Aval]:
    if call.mode is Mode.BACKWARD:
        return avals[call.saved : call.saved + len(call.live)]
    if (
        call.mode is Mode.TANGENT and not call.mapped
    ):  # It is usually transposed, so skip tracing it.
        forward = _Call(call.schedule, Mode.FORWARD, call.scaled)
        types = _abstract_eval(*avals[: call.saved], call=forward)
        return [types[i] for i in call.inexact]
    return _result_types(call, avals, jax.sharding.get_abstract_mesh())


def _lower(
    platform: str | None, context: mlir.LoweringRuleContext, *args: Value, call: _Call
) -> Value:
    kernels = () if call.mode is Mode.TANGENT else call.schedule.kernels
    fun = lambda attend, *operands: _compute(*operands, call=call, kernel=attend)
    for kernel in (each for each in kernels if each.platform == platform):
        if (results := kernel.lower(context, fun, *args)) is not None:
            return results
    return mlir.lower_fun(functools.partial(_compute, call=call))(context, *args)


for _platform in (None, "cuda", "tpu"):
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)

_bind = jax.jit(lambda *args, call: fused_p.bind(*args, call=call), static_argnames="call")


@fused_p.def_impl
def _impl(*args: Value, call: _Call) -> Sequence[Value]:
    with jax.disable_jit(False):
        return _bind(*args, call=call)


def _jvp(primals: Sequence[Value], tangents: Sequence[Value], *, call: _Call) -> Value:
    """Only higher derivatives come here. JAX differentiates the blocks, and keeps them all."""
    dense = list(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_compute, call=call), list(primals), dense)


def _transpose(cotangents: Sequence[Value], *args: Value, call: _Call) -> list[Value | None]:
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
    axis: MappedAxis, args: Sequence[Value], dims: Sequence[int | None], *, call: _Call
) -> tuple[Sequence[Value], list[int | None]]:
    if all(dim is None for dim in dims):
        results = fused_p.bind(*args, call=call)
        return results, [None] * len(results)
    # Each example of a backward pass has gradients of its own, even for an input that all share.
    shared = call.saved if call.mode is Mode.BACKWARD else len(args)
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


def run(schedule: Schedule, inputs: Sequence[Value], recompute: bool) -> list[Value]:
    """The region's results. With `recompute`, the backward pass gets only the inputs."""
    count = len(schedule.outputs) - schedule.sums
    if not recompute:
        tilings = schedule.inputs, schedule.outputs
        return over_blocks(schedule.block, schedule.groups, list(inputs), *tilings)[:count]

    def forward(args: Sequence[Value]) -> tuple[list[Value], list[Value], _Call]:
        operands = [
            rounding.quantize(*rounded, Operand(x)) if rounded else Operand(x)
            for x, rounded in zip(args, schedule.rounded, strict=True)
        ]
        saved = [x for operand in operands for x in operand if x is not None]
        call = _Call(schedule, Mode.FORWARD, tuple(x.scale is not None for x in operands))
        return fused_p.bind(*saved, call=call), saved, call

    def rule(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        results, saved, call = forward(args)
        if schedule.kernels:
            saved += map(lax.stop_gradient, results)
            scaled = call.scaled + (False,) * len(results)
            call = _Call(schedule.with_results_kept(), Mode.FORWARD, scaled)
        results = results[:count]
        live = {
            i: t.astype(jnp.float32) if schedule.rounded[i] else t
            for i, t in nonzero(tangents).items()
            if is_inexact(t)
        }
        inexact = tuple(i for i, x in enumerate(results) if is_inexact(x) and live)
        call = dataclasses.replace(call, mode=Mode.TANGENT, live=tuple(live), inexact=inexact)
        found = fused_p.bind(*saved, *live.values(), call=call) if inexact else []
        return results, with_zeros(results, dict(zip(inexact, found, strict=True)))

    wrapped = jax.custom_jvp(lambda *args: forward(args)[0][:count])
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped(*inputs)
