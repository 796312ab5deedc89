"""One report on both tuners."""

import dataclasses

from jmp_scale._common.report import Report, table
from jmp_scale._common.trees import PyTree
from jmp_scale._diagnose.layers import LayerReport, layer_report
from jmp_scale._scaling.lookup import find_guard
from jmp_scale._scaling.stats import stats
from jmp_scale.tuning._batch import BatchTuner
from jmp_scale.tuning._measure import Change, mean, quality
from jmp_scale.tuning._precision import PrecisionTuner

_ROWS = (
    *("dtype", "batch_size", "memory", "headroom", "throughput", "overflow_rate", "quality"),
    *("precision_steps", "batch_steps", "steps_since_change"),
)


@dataclasses.dataclass(frozen=True)
class TuningReport(Report):
    """What `report` returns. Print it for a table. A value that was not measured is None.

    Attributes:
      dtype: The precision tuner's current format.
      batch_size: The batch-size tuner's current size.
      memory: The mean share of the memory in use, since the last change.
      headroom: `1 - memory`.
      throughput: The mean number of examples per second, since the last change.
      overflow_rate: The share of steps that were skipped: in the whole run if `state` was given,
        and otherwise in the recent samples.
      quality: The share of recent steps that were applied, times one minus the loss's relative
        rise.
      changes: Every change, in order, each with `sample`, `old`, `new` and `reason`.
      layers: The `layer_report` of `state`, if that has a monitor.
      advice: A suggestion for each limit that was passed.
      precision_steps: The number of samples that the precision tuner was given.
      batch_steps: The number of samples that the batch-size tuner was given.
      steps_since_change: The number of samples since either tuner last changed.
      settled: Whether there is no advice, and every tuner has had enough samples to decide and has
        changed nothing.
    """

    dtype: str | None
    batch_size: int | None
    memory: float | None
    headroom: float | None
    throughput: float | None
    overflow_rate: float | None
    quality: float | None
    changes: tuple[Change, ...]
    layers: LayerReport | None
    advice: tuple[str, ...]
    precision_steps: int | None = None
    batch_steps: int | None = None
    steps_since_change: int | None = None
    settled: bool = False

    def __str__(self) -> str:
        parts = [table(("", "now"), [(n.replace("_", " "), getattr(self, n)) for n in _ROWS])]
        if self.changes:
            parts.append(
                table(("sample", "from", "to", "why"), map(dataclasses.astuple, self.changes))
            )
        verdict = "Nothing to change." if self.settled else "Too few samples to decide yet."
        parts += [str(self.layers or ""), "\n".join(self.advice) or verdict]
        return "\n\n".join(filter(None, parts))


def report(
    precision: PrecisionTuner | None = None,
    batch: BatchTuner | None = None,
    state: PyTree = None,
    *,
    max_overflow_rate: float = 0.1,
    max_memory: float = 0.9,
    min_quality: float = 0.5,
    max_switches: int = 10,
) -> TuningReport:
    """Sums up what one tuner or both have measured and changed, and gives advice.

    Args:
      precision: The precision tuner.
      batch: The batch-size tuner.
      state: The optimizer state, for the whole run's overflow rate and any per-layer counts.
      max_overflow_rate: Advice is given if a larger share of the steps were skipped.
      max_memory: Advice is given if mean memory use is above this share.
      min_quality: Advice is given if the quality score is under this.
      max_switches: Advice is given if there were more changes than this.

    Examples:
      >>> from jmp_scale import tuning
      >>> tuner = tuning.BatchTuner(size=8, devices=1, cool_down=0)
      >>> tuner = tuning.tune_batch_size(tuner, tuning.Sample(memory=0.95))
      >>> tuning.report(batch=tuner).advice
      ('Memory use is 0.95. Allow smaller batches, and accumulate them.',)
    """
    tuners = [tuner for tuner in (precision, batch) if tuner is not None]
    if not tuners:
        raise TypeError("Pass a tuner: report(precision=...), report(batch=...), or both.")
    # Each tuner forgets only at its own changes, so the shorter window is the current one.
    samples = min((tuner.samples for tuner in tuners), key=len)
    memory, recent = mean(samples, "memory"), tuners[0].samples
    rate = mean(recent, "skipped") if state is None else float(stats(state).overflow_rate)
    score = quality(recent) if recent else None
    changes = tuple(sorted((c for t in tuners for c in t.changes), key=lambda c: c.sample))
    advice = []
    if (rate or 0) > max_overflow_rate:
        advice.append(f"{rate:.0%} of steps overflow. Run explain_overflow, or scale per matmul.")
    if (memory or 0) > max_memory:
        advice.append(f"Memory use is {memory:.2f}. Allow smaller batches, and accumulate them.")
    if score is not None and score < min_quality:
        advice.append(f"Quality is {score:.2f}. Lower the learning rate, or check the data.")
    if len(changes) > max_switches:
        advice.append(f"There were {len(changes)} switches. Lengthen cool_down, or allow fewer.")
    has_monitor = state is not None and find_guard(state).monitor is not None
    return TuningReport(
        dtype=precision.dtype if precision else None,
        batch_size=batch.size if batch else None,
        memory=memory,
        headroom=None if memory is None else 1 - memory,
        throughput=mean(samples, "throughput"),
        overflow_rate=rate,
        quality=score,
        changes=changes,
        layers=layer_report(state) if has_monitor else None,
        advice=tuple(advice),
        precision_steps=precision.seen if precision else None,
        batch_steps=batch.seen if batch else None,
        steps_since_change=min(tuner._since_change() for tuner in tuners),
        settled=not advice and all(len(t.samples) >= t.min_samples for t in tuners),
    )
