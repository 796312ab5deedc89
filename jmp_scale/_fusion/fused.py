"""What a fused equation runs, put together from a region's program and its blocks."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scale._fusion import skipping
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.program import Input, Program
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels import primitive
from jmp_scale._kernels.schedule import PlatformKernel, Schedule
from jmp_scale._kernels.tiles import Tiling
from jmp_scale._matmul.spec import Spec


@dataclasses.dataclass(frozen=True)
class Fusion:
    """What the equation that replaces a region runs.

    Attributes:
      schedule: The region, and its blocks.
      inputs: The tiling of each operand, with any window that must first be sliced from it.
      dtypes: The dtype of each result, which the schedule may give in a narrower one.
      summed: The operand whose sum over the keys is one more input of the schedule.
    """

    schedule: Schedule
    inputs: tuple[Tiling, ...]
    dtypes: tuple[np.dtype, ...]
    summed: int | None = None

    def operands(self, args: Sequence[Value]) -> list[Value]:
        """The schedule's inputs."""
        inputs = list(args)
        for i, tiling in enumerate(self.inputs):
            for axis in tiling:
                if axis and (cut := axis.window):
                    inputs[i] = lax.slice_in_dim(inputs[i], cut.start, cut.stop, axis=axis.index)
        if self.summed is not None and (key := self.inputs[self.summed].key):
            inputs.append(inputs[self.summed].astype(jnp.float32).sum(key.index, keepdims=True))
        return inputs

    def restored(self, results: Sequence[Value]) -> list[Value]:
        return [x.astype(dtype) for x, dtype in zip(results, self.dtypes, strict=True)]

    def run(self, args: Sequence[Value], recompute: bool) -> list[Value]:
        return self.restored(primitive.run(self.schedule, self.operands(args), recompute))


def _rounded(program: Program, position: int) -> tuple[Spec, int] | None:
    """The matmul that reads an input, and its side, if all passes round that input alike."""
    for node in program.nodes:
        spec = node.op
        if not isinstance(spec, Spec):
            continue
        for side, arg in enumerate(node.args):
            if program.nodes[arg].op == Input(position):
                backward = spec.recipe.quantizer(spec.roles[side], spec.roles[1 - side])
                is_alike = backward == spec.quantizer(side) and backward.group in (None, "tensor")
                return (spec, side) if is_alike else None
    return None


def fusion_of(
    program: Program,
    blocking: skipping.Blocking,
    kernels: tuple[PlatformKernel, ...] = (),
) -> Fusion:
    for side in range(2):
        if len({axis.length for node in program.nodes if (axis := node.tiling[side])}) > 1:
            raise UnfusableError("only a part of it is sliced")
    given = tuple(node.tiling for node in program.inputs)
    summed = blocking.summed_input
    whole = lambda axis: axis and dataclasses.replace(axis, window=None)
    extra = () if summed is None else (Tiling(),)
    block = blocking.block
    sums: tuple[Tiling, ...] = ()
    results = [program.nodes[i] for i in program.outputs]
    shardings = [node.aval.sharding for node in results]
    if block and kernels:
        shardings += [program.nodes[block.softmax.shift].aval.sharding] * 2
        block = dataclasses.replace(block, gives_sums=True)
        sums = (Tiling(program.nodes[block.softmax.logits].tiling.row),) * 2
    schedule = Schedule(
        block=block or program,
        groups=blocking.groups,
        inputs=(*(Tiling(*map(whole, tiling)) for tiling in given), *extra),
        outputs=(*(node.tiling for node in results), *sums),
        rounded=tuple(_rounded(program, i) for i in range(len(given) + len(extra))),
        shardings=tuple(shardings),
        kernels=kernels,
        sums=len(sums),
    )
    return Fusion(schedule, given, tuple(node.aval.dtype for node in results), summed)
