"""Whether a run is slowing down, or its memory is creeping up."""

import numpy as np
from scipy import stats

from jmp_scale.dynamics import _robust as robust
from jmp_scale.dynamics._run import Run, Series

_MIN_POINTS = 20
_MIN_SLOWDOWN, _MIN_GROWTH = 0.1, 0.02  # Smaller shares are reported as 0.


def _speed(run: Run) -> Series | None:
    """The throughput, or else steps a second from the timestamps."""
    if "throughput" in run.series or "timestamp" not in run.series:
        return run.series.get("throughput")
    steps, times = run.series["timestamp"].finite()
    seconds = np.diff(times)
    return Series(steps[1:][seconds > 0], np.diff(steps)[seconds > 0] / seconds[seconds > 0])


def _quarters(run: Run, series: Series | None) -> list[np.ndarray]:
    """Quarters of the values at the present batch size, without the first tenth, which compiles."""
    if series is None:
        return []
    steps, values = series.finite()
    sizes = run.values("batch_size")
    if len(sizes):
        # Medians, since the last batch of an epoch is often short.
        differs = robust.smooth(sizes, 5)[:-2] != np.median(sizes[-5:])
        other = run.series["batch_size"].finite().steps[:-2][differs]
        values = values[steps > other.max(initial=-np.inf)]
    return np.array_split(values[len(values) // 10 :], 4) if len(values) >= _MIN_POINTS else []


def _is_above(high: np.ndarray, low: np.ndarray) -> bool:
    return bool(stats.mannwhitneyu(high, low, alternative="greater").pvalue < 0.01)


def slowdown(run: Run) -> float | None:
    """The share of its speed that the run has lost: 0 if none, and None if that cannot be told."""
    parts = _quarters(run, _speed(run))
    if not parts or not (early := np.median(parts[0])) > 0:
        return None
    lost = float(1 - np.median(parts[-1]) / early)
    return lost if lost > _MIN_SLOWDOWN and _is_above(parts[0], parts[-1]) else 0.0


def memory_growth(run: Run) -> float | None:
    """The relative growth of memory that keeps rising. One jump, as at an evaluation, is none."""
    parts = _quarters(run, run.series.get("memory"))
    if not parts:
        return None
    levels = np.median(parts[0]), np.median(parts[-1])
    growth = float(levels[1] / levels[0] - 1) if levels[0] > 0 else 0.0
    rises = np.diff([np.median(part) for part in parts]) > 0.1 * (levels[1] - levels[0])
    return (
        growth if growth > _MIN_GROWTH and rises.all() and _is_above(parts[-1], parts[0]) else 0.0
    )
