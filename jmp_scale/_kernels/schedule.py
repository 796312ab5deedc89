"""How a fused region runs, and what it computes there: its results, or their derivatives."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
from jax import lax
from jax.interpreters import ad, mlir

from jmp_scale._jaxpr.meshes import automatically, device_count
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels.blocks import Group, over_blocks
from jmp_scale._kernels.tiles import Tile, Tiling
from jmp_scale._matmul import rounding
from jmp_scale._matmul.rounding import Operand
from jmp_scale._matmul.scaled import Scaled, wide
from jmp_scale._matmul.spec import Spec

# Gives a region's results from its inputs, and from those results if they were kept. Only the
# derivative then costs anything.
Attend = Callable[[Sequence[Value], Sequence[Value]], list[Value]]
Compute = Callable[..., Sequence[Value]]  # Takes an `Attend`, and the primitive's operands.


class PlatformKernel(Protocol):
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
      shardings: Those of the results, which count on a mesh with explicit axes.
      kernels: What some platforms run instead.
      spread: What runs instead on several devices. XLA gathers a sharded weight, and
        reduces its gradient, in each trip of a loop, but only once for unrolled blocks.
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
    shardings: tuple[jax.NamedSharding, ...]
    kernels: tuple[PlatformKernel, ...] = ()
    spread: "Schedule | None" = None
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
    BOTH = enum.auto()  # Takes what BACKWARD does, and gives the results before the gradients.


@dataclasses.dataclass(frozen=True)
class Invocation:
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
        inexact = [results[i] for i in self.inexact]
        if self.mode is Mode.TANGENT:
            return given, inexact
        return given + inexact, [*(results if self.mode is Mode.BOTH else ()), *given[self.saved :]]


def _on_block(
    call: Invocation, run: Callable[[list[Value]], list[Value]], args: list[Value]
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

    def inexact_results(*perturbations: Value) -> tuple[list[Value], list[Value]]:
        results = fun(*saved, *perturbations)
        return [results[i] for i in call.inexact], results

    if call.mode is Mode.TANGENT:
        return jax.jvp(inexact_results, zeros, rest, has_aux=True)[1]
    inexact, pull_back, results = jax.vjp(inexact_results, *zeros, has_aux=True)
    cotangents = zip(rest[len(zeros) :], inexact, strict=True)
    grads = pull_back([c.astype(x.dtype) for c, x in cotangents])
    narrow = map(_in_result_dtype, grads, (call.schedule.rounded[i] for i in call.live))
    return [*(results if call.mode is Mode.BOTH else ()), *narrow]


def _in_result_dtype(grad: Value, consumer: tuple[Spec, int] | None) -> Value:
    """Casts a block's gradient to the dtype that its matmul wrote, until it is joined."""
    if consumer is None:
        return grad
    spec, side = consumer
    return grad.astype(spec.recipe.product(spec.roles[side]).result)


def _result_shardings(call: Invocation, args: Sequence[Value]) -> list[jax.NamedSharding]:
    given = [jax.typeof(x).sharding for x in args]
    mapped = []  # From the outermost vmap in.
    for depth, level in reversed(list(enumerate(call.mapped))):
        i = level.index(True)
        mapped.append(given[i].spec[sum(outer[i] for outer in call.mapped[depth + 1 :])])
    results = [x.update(spec=jax.P(*mapped, *x.spec)) for x in call.schedule.shardings]
    if call.mode is Mode.TANGENT:
        return [results[i] for i in call.inexact]
    gradients = given[call.saved : call.saved + len(call.live)]
    return [*(() if call.mode is Mode.BACKWARD else results), *gradients]


def compute(
    *args: Value, call: Invocation, kernel: Attend | None = None, is_sharded: bool = False
) -> Sequence[Value]:
    """Gives the call's results. `is_sharded` says that it is being lowered for several devices."""
    spread = call.schedule.spread if is_sharded else None
    blocked = dataclasses.replace(call, schedule=spread or call.schedule)

    def run(*args: Value) -> list[Value]:
        gathered = list(map(_whole, args, call.tilings()[0])) if is_sharded and not spread else args
        return _compute(gathered, blocked, kernel, is_spread=spread is not None)

    return automatically(run, lambda: _result_shardings(call, args))(*args)


def _whole(x: Value, tiling: Tiling) -> Value:
    """Gathers any sharded rows and keys once. XLA would gather them for each block."""
    mesh, cut = jax.typeof(x).sharding.mesh, [axis.index for axis in tiling if axis]
    if not cut or device_count(mesh) == 1:
        return x
    spec = jax.P(*(None if i in cut else jax.P.UNCONSTRAINED for i in range(x.ndim)))
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))


def _compute(
    args: Sequence[Value], call: Invocation, kernel: Attend | None, is_spread: bool
) -> list[Value]:
    count = len(call.schedule.inputs) - call.schedule.kept
    if kernel:
        whole = lambda xs: kernel([*map(wide, xs[:count])], xs[count:])
        return _in_tangent_dtypes(call, args, _on_block(call, whole, list(args)))
    if call.mode is Mode.BACKWARD:  # Or XLA would keep the forward pass's blocks, to use them here.
        args = *map(lax.optimization_barrier, args[: call.saved]), *args[call.saved :]
    on_tile = lambda tile: lambda xs: call.schedule.block(tile, xs[:count])
    block = lambda tile, parts: _on_block(call, on_tile(tile), parts)
    inputs, outputs = call.tilings()
    gives_gradients = call.mode in (Mode.BACKWARD, Mode.BOTH)
    gradients = range(len(outputs) - len(call.live), len(outputs)) if gives_gradients else ()
    free = gradients if is_spread or any(call.scaled) else ()
    narrow = gradients if is_spread else ()
    results = over_blocks(block, call.schedule.groups, list(args), inputs, outputs, free, narrow)
    return _in_tangent_dtypes(call, args, results)


def _in_tangent_dtypes(
    call: Invocation, args: Sequence[Value], results: list[Value]
) -> list[Value]:
    if call.mode not in (Mode.BACKWARD, Mode.BOTH):
        return results
    first = len(results) - len(call.live)
    pairs = zip(results[first:], args[call.saved :], strict=False)
    return [*results[:first], *(x.astype(like.dtype) for x, like in pairs)]


def prepare(schedule: Schedule, inputs: Sequence[Value]) -> tuple[list[Value], Invocation]:
    """The residuals, which are the rounded inputs and their scales, and the forward call."""
    operands = [
        rounding.quantize(*rounded, Operand(x)) if rounded else Operand(x)
        for x, rounded in zip(inputs, schedule.rounded, strict=True)
    ]
    saved = [x for operand in operands for x in operand if x is not None]
    return saved, Invocation(schedule, Mode.FORWARD, tuple(x.scale is not None for x in operands))
