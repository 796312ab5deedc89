"""The operations in a matmul or a convolution, and the types that it takes."""

import dataclasses
import math
import re

import numpy as np

from jmp_scale._targets.hlo import Array, Instruction


@dataclasses.dataclass(frozen=True)
class HloProduct:
    """A compiled matmul, convolution or attention kernel. `kind` says which."""

    op: Instruction
    kind: str
    flops: int

    @property
    def operands(self) -> tuple[str, str]:
        left, right = (x.results[0].dtype for x in self.op.operands[:2])
        return left, right

    @property
    def is_exact(self) -> bool:
        """Whether it asks for more than the default precision."""
        return self.op.find(r'operand_precision"?[=:][{\["]*(?i:(high))') is not None


def family(dtype: str) -> str:
    """The formats of one width share a matrix unit: `float8_e5m2` is `float8`."""
    return dtype.partition("_")[0].removeprefix("u")


def xla_product(op: Instruction) -> HloProduct | None:
    """Reads one of XLA's own instructions."""
    if op.opcode in ("dot", "scaled-dot"):
        return HloProduct(op, "matmul", dot_flops(op, op.find(r"lhs_contracting_dims=\{(.*?)\}")))
    if op.opcode == "ragged-dot":
        return HloProduct(op, "matmul", ragged_flops(op))
    if op.opcode == "convolution":
        # A TPU runs every matmul as a convolution.
        kind = "matmul" if "dot_general" in op.op_name else "convolution"
        image, kernel = (x.results[0] for x in op.operands)
        return HloProduct(op, kind, convolution_flops(op, image, kernel, op.results[0]))
    return None


def _axes(listed: str | None) -> list[int]:
    return [int(axis) for axis in re.findall(r"\d+", listed or "")]


def dot_flops(op: Instruction, contracted: str | None) -> int:
    left = op.operands[0].results[0].shape
    return 2 * op.results[0].size * math.prod(left[axis] for axis in _axes(contracted))


def ragged_flops(op: Instruction) -> int:
    """Each element of the left operand meets one group's columns."""
    left, right = (x.results[0] for x in op.operands[:2])
    roles = ("contracting", "batch", "group")
    taken = [a for role in roles for a in _axes(op.find(rf"rhs_{role}_dims=\{{(.*?)\}}"))]
    return 2 * left.size * math.prod(n for axis, n in enumerate(right.shape) if axis not in taken)


def convolution_flops(op: Instruction, image: Array, kernel: Array, result: Array) -> int:
    """Leaves out products with padding or a dilation's zeros, which a TPU uses for batching."""
    labels = re.split("_|->", op.find(r"dim_labels=([\w>\-]+)") or "")
    inputs, taps, outputs = (
        dict(zip(names, array.shape, strict=True))
        for names, array in zip(labels, (image, kernel, result), strict=True)
    )
    window = dict(re.findall(r"(\w+)=(\S+)", op.find(r"window=\{(.*?)\}") or ""))

    def setting(name: str, axis: str, default: int) -> int:
        return int(window[name].split("x")[int(axis)].split("_")[0]) if name in window else default

    flops = 2 * outputs["b"] * outputs["f"] * taps["i"]
    for axis in filter(str.isdigit, labels[0]):
        starts = np.arange(outputs[axis]) * setting("stride", axis, 1) - setting("pad", axis, 0)
        spacing, hits = setting("lhs_dilate", axis, 1), 0
        for tap in range(taps[axis]):
            index, hole = np.divmod(starts + tap * setting("rhs_dilate", axis, 1), spacing)
            hits += int(np.sum((hole == 0) & (index >= 0) & (index < inputs[axis])))
        flops *= hits
    return flops
