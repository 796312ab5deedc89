"""Reading a GPU program, whose products are mostly calls to cuBLAS and cuDNN."""

import re

from jmp_scale._jaxpr.primitives import BLOCK_SCALED_DOT
from jmp_scale._kernels.stand_in_calls import TARGET as STAND_IN
from jmp_scale._targets.hlo import Instruction
from jmp_scale._targets.products import HloProduct, convolution_flops, dot_flops
from jmp_scale._targets.reader import Reader


class GpuReader(Reader):
    def product(self, op: Instruction) -> HloProduct | None:
        if op.call_target.startswith("__cublas$") and "solve" not in op.call_target.lower():
            contracted = op.find(r'"lhs_contracting_dimensions":\[(.*?)\]')
            return HloProduct(op, "matmul", dot_flops(op, contracted))
        if op.call_target in (BLOCK_SCALED_DOT, "__cudnn$blockScaledDot"):
            return HloProduct(
                op, "matmul", 2 * op.results[0].size * op.operands[0].results[0].shape[-1]
            )
        if op.call_target.startswith("__cudnn$conv"):
            # cuDNN describes a backward convolution by the forward one that it differentiates.
            first, second, result = (x.results[0] for x in (*op.operands[:2], op))
            image, kernel, output = {
                "__cudnn$convBackwardInput": (result, second, first),
                "__cudnn$convBackwardFilter": (first, result, second),
            }.get(op.call_target, (first, second, result))
            return HloProduct(op, "convolution", convolution_flops(op, image, kernel, output))
        if op.call_target.startswith(("__cudnn$fmha", STAND_IN)):
            return HloProduct(op, "attention", _attention_flops(op))
        return super().product(op)

    def arithmetic(self, product: HloProduct) -> str:
        unit = super().arithmetic(product)
        return "tf32" if unit == "float32" and not product.is_exact else unit


def _attention_flops(op: Instruction) -> int:
    """Two matmuls forward and five backward, on the scores that a causal mask or a window leaves.

    Padding and a dense mask are known only at run time, so they save nothing here.
    """
    listed = op.find(r'"intermediate_tensor_shape": ?\{.*?"dimensions": ?\[(.*?)\]') or ""
    batch, heads, queries, keys = map(int, re.findall(r"\d+", listed))
    window = int(op.find(r'"sliding_window_length": ?"?(\d+)') or 0)
    scores: float = queries * keys
    if window:
        scores = _under_diagonal(queries, keys) - _under_diagonal(max(queries - window, 0), keys)
    elif "CAUSAL" in (op.find(r'"mask_type": ?"(\w+)"') or ""):
        scores = _under_diagonal(queries, keys)
    matmuls = 5 if "Backward" in op.call_target else 2
    width = op.operands[0].results[0].shape[-1]
    return round(matmuls * 2 * batch * heads * scores * width)


def _under_diagonal(rows: int, columns: int) -> float:
    """The area of a rectangle below the diagonal from its top left corner."""
    side = min(rows, columns)
    return side**2 / 2 + (rows - side) * columns
