"""Reading a GPU program, whose products are mostly calls to cuBLAS and cuDNN."""

from jmp_scale._jaxpr.primitives import BLOCK_SCALED_DOT
from jmp_scale._targets.hlo import Instruction
from jmp_scale._targets.products import Product, convolution_flops, dot_flops
from jmp_scale._targets.reader import Reader


class GpuReader(Reader):
    def product(self, op: Instruction) -> Product | None:
        if op.call_target.startswith("__cublas$") and "solve" not in op.call_target.lower():
            contracted = op.find(r'"lhs_contracting_dimensions":\[(.*?)\]')
            return Product(op, "matmul", dot_flops(op, contracted))
        if op.call_target in (BLOCK_SCALED_DOT, "__cudnn$blockScaledDot"):
            return Product(
                op, "matmul", 2 * op.results[0].size * op.operands[0].results[0].shape[-1]
            )
        if op.call_target.startswith("__cudnn$conv"):
            # cuDNN describes a backward convolution by the forward one that it differentiates.
            first, second, result = (x.results[0] for x in (*op.operands[:2], op))
            image, kernel, output = {
                "__cudnn$convBackwardInput": (result, second, first),
                "__cudnn$convBackwardFilter": (first, result, second),
            }.get(op.call_target, (first, second, result))
            return Product(op, "convolution", convolution_flops(op, image, kernel, output))
        return super().product(op)

    def arithmetic(self, product: Product) -> str:
        unit = super().arithmetic(product)
        return "tf32" if unit == "float32" and not product.is_exact else unit
