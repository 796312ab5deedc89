"""Reading the cost of each kernel. `Reader` serves a CPU; `gpu` and `tpu` have subclasses."""

from collections.abc import Mapping, Sequence

from jmp_scale._targets import links
from jmp_scale._targets.devices import Target
from jmp_scale._targets.hlo import Instruction, Module, bits
from jmp_scale._targets.products import HloProduct, family, xla_product
from jmp_scale._targets.schedule import Launch
from jmp_scale._targets.traffic import kernel_bytes, results_of

_COLLECTIVES = ("all-", "ragged-all-", "reduce-scatter", "collective-")


class Reader:
    def __init__(self, module: Module, target: Target, devices: int = 1) -> None:
        self.module, self.rates, self.devices = module, target.rates, devices

    def product(self, op: Instruction) -> HloProduct | None:
        """The matmul or convolution that an instruction is, if any."""
        return xla_product(op)

    def arithmetic(self, product: HloProduct) -> str:
        """The format in which the hardware multiplies the operands."""
        return family(max(product.operands, key=bits))

    def bytes_moved(self, op: Instruction) -> int:
        return kernel_bytes(self.module, op)

    def total_bytes(self, launches: Sequence[Launch], analysis: Mapping[str, float]) -> int:
        """The bytes that the program moves. `analysis` is the compiler's `cost_analysis()`."""
        return sum(self.bytes_moved(x.op) * x.runs for x in launches if x.counted)

    def products(self, op: Instruction) -> list[HloProduct]:
        return [product for x in self.module.fused(op) if (product := self.product(x))]

    def work(self, op: Instruction) -> list[tuple[str, int]]:
        """The arithmetic and the FLOPs of each matmul or convolution in a kernel."""
        return [(self.arithmetic(product), product.flops) for product in self.products(op)]

    def collectives(self, op: Instruction) -> list[Instruction]:
        inside = self.module.fused(op)
        return [x for x in inside if x.opcode.startswith(_COLLECTIVES) and "-done" not in x.opcode]

    def seconds(self, op: Instruction) -> float | None:
        """A kernel takes as long as the slowest of its memory, its arithmetic and its links."""
        if self.rates is None:
            return None
        peaks = self.rates.operations
        computing = sum(flops / peaks.get(unit, peaks["float32"]) for unit, flops in self.work(op))
        sending = sum(
            links.seconds(x.opcode, payload(x), links.first_group(x, self.devices), self.rates)
            for x in self.collectives(op)
        )
        return max(self.main_memory_bytes(op) / self.rates.memory, computing, sending)

    def main_memory_bytes(self, op: Instruction) -> int:
        """The part of `bytes_moved` that does not stay in memory on the chip."""
        return self.bytes_moved(op)


def payload(collective: Instruction) -> int:
    """The larger of what a collective takes and what it gives, on one device."""
    taken = sum(array.nbytes for x in collective.operands for array in x.results)
    return max(taken, sum(array.nbytes for array in results_of(collective)))
