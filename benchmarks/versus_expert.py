"""Our default beside an expert's rewrite, compiled for an H100. Nothing is run."""

from typing import NamedTuple

from benchmarks import compiled, llama, models
from benchmarks.compiled import EXPERT, GIB, pair, verdict
from benchmarks.harness import show
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import named

TARGET, ROOMY = "h100", "1 TiB"


class Row(NamedTuple):
    """A model under one policy, with the most that its time and memory may be over the expert's."""

    model: type[models.Model]
    policy: str
    time: float | None = None
    memory: float | None = None

    def reports(self):
        """The card gets more memory, since XLA would recompute to fit the 8B's float32 weights."""
        names = self.policy, EXPERT
        return [compiled.gradient(self.model(), name, TARGET, card=ROOMY) for name in names]

    def ratios(self):
        ours, theirs = self.reports()
        return ours.seconds / theirs.seconds, ours.temporary_bytes / theirs.temporary_bytes


ROWS = (
    Row(llama.Llama1B, "bfloat16", 1.0, 1.1),
    Row(llama.Llama8B, "bfloat16", 1.0, 1.1),
    Row(llama.Llama8B, "float8", 0.75, 1.25),
    Row(models.VisionTransformer, "bfloat16", 1.1, 1.0),
    Row(models.Encoder, "bfloat16", 1.1, 1.0),
    Row(models.Scanned, "bfloat16"),
    Row(models.Unrolled, "bfloat16"),
)


def main():
    missing = missing_compiler(named(TARGET))
    if missing:
        print(f"\nversus_expert: left out. {missing}")
        return
    lines = []
    for row in ROWS:
        figures, limits = row.ratios(), (row.time, row.memory)
        costs = (x for r in row.reports() for x in (1000 * r.seconds, r.temporary_bytes / GIB))
        judged = pair(figures), pair(limits), verdict(figures, limits)
        lines.append((row.model.__name__, row.policy, *judged, *costs))
    header = ("model", "policy", "ratio", "at most", "", "ms", "GiB", "expert's ms", "expert's GiB")
    title = "A gradient's roofline time / temporary memory, over the expert's (compiled, not run)"
    show(title, header, lines)
