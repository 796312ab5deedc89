"""The samples that the tuners are given, and the recent ones that each tuner keeps."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """One measurement of a run, for a tuner. Leave out what was not measured.

    Attributes:
      memory: The share of the memory that is in use, as from `memory_use`.
      throughput: The number of examples processed per second.
      skipped: Whether the step was skipped, or the share skipped since the last sample.
      loss: The training loss.
    """

    memory: float | None = None
    throughput: float | None = None
    skipped: float = 0.0
    loss: float | None = None

    def __post_init__(self) -> None:
        vars(self).update({k: float(v) for k, v in vars(self).items() if v is not None})
        for name, most in (("memory", 100), ("throughput", math.inf), ("skipped", 1)):
            if not 0 <= (getattr(self, name) or 0) <= most:
                unit = "a rate, 0 or more" if most == math.inf else "a share, such as 0.5"
                raise ValueError(f"{name} must be {unit}, got {getattr(self, name)}.")


def mean(samples: Sequence[Sample], field: str) -> float | None:
    values = [value for sample in samples if (value := getattr(sample, field)) is not None]
    return statistics.fmean(values) if values else None


def quality(samples: Sequence[Sample]) -> float:
    """The share of steps that were applied, times one minus the loss's relative rise.

    The rise is from the median of the window's first half to that of its second, less three
    standard errors, over the larger of the two. A loss that is not finite counts as a skip.
    """
    bad = [s.skipped if s.loss is None or math.isfinite(s.loss) else 1.0 for s in samples]
    applied = 1 - statistics.fmean(bad) if bad else 1.0
    losses = np.array([s.loss for s in samples if s.loss is not None and math.isfinite(s.loss)])
    if len(losses) < 6:
        return applied
    early, late = map(np.median, np.array_split(losses, 2))
    # For normal noise, the median step is 0.95 deviations, and the medians differ by 2.5/sqrt(n).
    standard_error = np.median(np.abs(np.diff(losses))) / 0.95 * 2.5 / math.sqrt(len(losses))
    rise = (late - early - 3 * standard_error) / (max(abs(early), abs(late)) or 1.0)
    return applied * float(1 - np.clip(rise, 0, 1))


@dataclasses.dataclass(frozen=True)
class Change:
    """An entry in a tuner's log. `sample` counts from 1."""

    sample: int
    old: str | int
    new: str | int
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuner:
    """The part that both tuners share."""

    window: int
    cool_down: int = 20
    min_samples: int = 20
    seen: int = 0
    samples: tuple[Sample, ...] = dataclasses.field(default=(), repr=False)
    changes: tuple[Change, ...] = ()

    def __post_init__(self) -> None:
        if self.cool_down < 0 or not 1 <= self.min_samples <= self.window:
            raise ValueError(
                f"cool_down ({self.cool_down}) must be 0 or more, and min_samples "
                f"({self.min_samples}) from 1 to window ({self.window})."
            )

    def _require_shares(self, *names: str) -> None:
        for name in names:
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be a share from 0 to 1, got {getattr(self, name)}.")

    def _since_change(self) -> int:
        return self.seen - (self.changes[-1].sample if self.changes else 0)

    def _add_sample(self, sample: Sample) -> Self:
        # Samples in a cool-down show compilation and a settling loss scale, so they are dropped.
        since = self._since_change()
        samples = (*self.samples, sample)[-self.window :] if since >= self.cool_down else ()
        return dataclasses.replace(self, seen=self.seen + 1, samples=samples)

    def _change(self, field: str, new: Any, reason: str, **more: Any) -> Self:
        changes = (*self.changes, Change(self.seen, getattr(self, field), new, reason))
        return dataclasses.replace(self, **{field: new}, samples=(), changes=changes, **more)
