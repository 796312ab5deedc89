"""Reading a TPU program. Its bytes are counted as the compiler's own `cost_analysis()` does."""

import re
from collections.abc import Mapping, Sequence

from jmp_scale._targets.hlo import Instruction
from jmp_scale._targets.products import HloProduct
from jmp_scale._targets.reader import Reader
from jmp_scale._targets.schedule import Launch
from jmp_scale._targets.traffic import kernel_bytes

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def _declared(op: Instruction, cost: str) -> int | None:
    """A figure from the `cost_estimate` of a Pallas kernel."""
    found = op.find(rf'"cost_estimate":\{{[^}}]*"{cost}":"?(\d+)')
    return None if found is None else int(found)


def _has_no_declared_cost(op: Instruction) -> bool:
    return op.call_target == "tpu_custom_call" and _declared(op, "bytes_accessed") is None


class TpuReader(Reader):
    def arithmetic(self, product: HloProduct) -> str:
        unit = super().arithmetic(product)
        if unit == "float32":
            return unit if product.is_exact else "bfloat16"
        # Whatever the matrix unit has no format for is converted on its way in.
        return unit if self.rates is None or unit in self.rates.operations else "bfloat16"

    def bytes_moved(self, op: Instruction) -> int:
        declared = _declared(op, "bytes_accessed")
        if declared is not None:
            return declared
        # The compiler counts an asynchronous transfer at both its start and its end.
        return kernel_bytes(self.module, op) * (2 if op.opcode.endswith("-start") else 1)

    def total_bytes(self, launches: Sequence[Launch], analysis: Mapping[str, float]) -> int:
        if analysis.get("bytes accessed", -1) < 0:
            return super().total_bytes(launches, analysis)
        # The compiler counts a loop's body once, and nothing for a kernel of undeclared cost.
        uncounted = sum(
            self.bytes_moved(x.op) * (x.runs if _has_no_declared_cost(x.op) else x.runs - 1)
            for x in launches
            if x.counted
        )
        return int(analysis["bytes accessed"]) + uncounted

    def work(self, op: Instruction) -> list[tuple[str, int]]:
        flops = _declared(op, "flops")
        return [("bfloat16", flops)] if flops else super().work(op)

    def main_memory_bytes(self, op: Instruction) -> int:
        declared = _declared(op, "bytes_accessed")
        if declared is not None:
            return declared
        # A layout with `S(n)` is in one of the memories on the chip.
        return kernel_bytes(self.module, op, lambda x: 0 if "S(" in x.layout else x.nbytes)


def bytes_refused(error: Exception) -> int | None:
    """How much memory a program needed, if the compiler refused it as too large for the device."""
    text = str(error)
    if "RESOURCE_EXHAUSTED" not in text or "hbm" not in text.lower().partition("\n")[0]:
        return None
    found = re.search(r"(?:temporaries \(|Used )([\d.]+)([BKMGT])", text)
    if found:
        return round(float(found[1]) * _UNITS[found[2]])
    found = re.search(r"Allocation \(size=(\d+)\)", text)
    return int(found[1]) if found else None
