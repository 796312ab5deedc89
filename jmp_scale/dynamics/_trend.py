"""Where the training loss is heading. Every threshold is relative, so units do not matter."""

import dataclasses
import math
from typing import Literal

import numpy as np
from scipy import signal, stats

from jmp_scale.dynamics import _robust as robust
from jmp_scale.dynamics._run import Series

Status = Literal["converging", "converged", "plateau", "oscillating", "diverging", "unknown"]

_SIGNIFICANT = 3.0  # Standard errors.
_SUGGESTIVE = 2.0  # Enough for the last half, if the whole run has the same slope.
_SHORTEST_TAIL = 10
_LEARNED = 0.25  # A flat run has converged if its loss fell by this share, and has stalled if not.


@dataclasses.dataclass(frozen=True)
class Plateau:
    """The flat stretch at the end of a run.

    Attributes:
      first_step: The step at which it begins.
      steps: Its length in steps.
      points: The number of logged losses in it.
      level: Their median.
      variance: Their variance.
    """

    first_step: float
    steps: float
    points: int
    level: float
    variance: float


@dataclasses.dataclass(frozen=True)
class Curve:
    """A run's finite losses `y`, and the summary statistics that several tests need."""

    steps: np.ndarray
    y: np.ndarray
    block: int  # How many points a level is the median of.
    start: float
    best: float
    end: float
    noise: float  # In the second half.

    @classmethod
    def of(cls, series: Series) -> "Curve":
        steps, y = series.finite()
        y = np.clip(y, -1e100, 1e100)  # So that squares stay finite.
        block = max(len(y) // 20, 3) if len(y) >= 20 else 1
        levels = robust.blocks(y, block)
        noise = robust.noise(y[-max(len(y) // 2, 20) :])
        # The first loss is the start if it stands out from the noise, as it does in a steep fall.
        opening = float(np.median(y[:block]))
        start = float(y[0]) if y[0] > opening + 4 * noise else opening
        return cls(steps, y, block, start, float(levels.min()), float(levels[-1]), noise)

    @property
    def drop(self) -> float:
        return max(self.start - self.best, 0.0)

    @property
    def unit(self) -> float:
        """What changes are relative to: the level, unless that is close to zero."""
        return max(abs(self.end), 0.01 * self.drop) or 1.0

    @property
    def improvement(self) -> float:
        """The fall from start to end, as a share of the larger."""
        return (self.start - self.end) / (max(abs(self.start), abs(self.end)) or 1.0)

    @property
    def has_learned(self) -> bool:
        return self.improvement > _LEARNED and self.drop > 4 * self.noise

    def rose(self, of_best: float, of_drop: float) -> bool:
        """Whether the end is above the best level by these shares, and beyond the noise."""
        rise = self.end - self.best
        if rise <= max(of_best * abs(self.best), of_drop * self.drop):
            return False
        return rise > 8 * max(self.noise, robust.noise(self.y)) / math.sqrt(self.block)


def _is_periodic(y: np.ndarray, unit: float) -> bool:
    """Whether regular swings outweigh both the noise and the progress."""
    x = np.linspace(-1, 1, len(y))
    y = np.clip(y, *np.percentile(y, [2, 98])) / unit
    trend = np.polyval(np.polyfit(x, y, 2), x)
    swings = y - trend
    if swings.std() < max(0.005, abs(trend[0] - trend[-1]) / 8):
        return False
    correlation = signal.correlate(swings, swings, method="fft")[len(y) - 1 :]
    correlation = correlation[: len(y) // 2] / correlation[0]
    threshold = max(0.4, 3 / math.sqrt(len(y)))
    trough = int(np.argmin(correlation[: len(y) // 4 + 1]))
    return bool(correlation[trough] < -threshold and correlation[trough:].max() > 0.8 * threshold)


def _oscillates(curve: Curve, window: int) -> bool:
    y, count = curve.y, len(curve.y)
    size = max(abs(curve.end), 0.1 * curve.drop) or 1.0
    return any(_is_periodic(y[-max(n, window) :], size) for n in (count // 2, count * 3 // 4))


def _count_excursions(curve: Curve) -> int:
    """How often, lately, the loss went far above its best for more than a point."""
    y = robust.smooth(robust.blocks(curve.y, math.ceil(len(curve.y) / 400)), 3)
    far = max(8 * curve.noise, 0.15 * abs(curve.best), 0.05 * curve.drop)
    above = (y - np.minimum.accumulate(y))[len(y) // 3 :]
    # An excursion ends only when the loss is most of the way back.
    is_out = above[(above > far) | (above < far / 2)] > far
    return int(is_out[:1].sum() + (is_out[1:] & ~is_out[:-1]).sum())


def _falls_at_the_end(curve: Curve, window: int, min_improvement: float) -> bool:
    """Whether the last few points fall so steadily that what came before them does not matter."""
    size = max(3 * window // 5, 8)
    tail, before = curve.y[-size:], curve.y[-5 * size : -size]
    if len(tail) < size or robust.direction(tail, chance=0.005) >= 0:
        return False
    # A smoothed log drifts by chance. Only a long one shows how far.
    drift = robust.spread(before) if len(before) == 4 * size else 0.0
    fall = -robust.slope(tail).value * size
    half = curve.y[len(curve.y) // 2 :]
    if len(half) < size and -robust.slope(half).value * size < fall / 3:
        return False  # The fall was over before the last half began.
    return fall > max(max(min_improvement, 0.02) * curve.unit, 3.5 * curve.noise, 3.5 * drift)


def _flat_tail(y: np.ndarray) -> float:
    """The length of a last stretch that shows no fall, after one that fell far faster than it may.

    A loss that follows a power law never slows so quickly. If there is none, it is infinite.
    """
    for size in (3 * len(y) // 10, 2 * len(y) // 5):
        if size < _SHORTEST_TAIL:
            continue
        tail, before = robust.slope(y[-size:]), robust.slope(y[-2 * size : -size])
        steepest = min(tail.value, 0) - _SUGGESTIVE * tail.error
        if tail.value > -_SIGNIFICANT * tail.error and before.value < 4 * steepest:
            return size
    return math.inf


def _recent_change(curve: Curve, window: int, min_improvement: float) -> float:
    """The slope of the shortest recent window that shows one, or 0 if the loss is flat.

    Longer windows see through more noise, but count only while the shorter ones agree with them.
    None reaches into the first half, where an early fall would pass for a recent one.
    """
    count = len(curve.y)
    sizes = sorted({min(max(count // share, window), count // 2) for share in (20, 8, 4, 2)})
    fits = [robust.slope(curve.y[-size:]) for size in sizes]
    threshold, flat = min_improvement * curve.unit, _flat_tail(curve.y)
    for i, (size, fit) in enumerate(zip(sizes, fits, strict=True)):
        if size >= flat and fit.value < 0:  # It reaches back to a fall that is over.
            return 0.0
        if any(
            abs(fit.value - short.value) > 2.5 * (short.error + fit.error) for short in fits[:i]
        ):
            return 0.0
        is_clear = abs(fit.value) > _SIGNIFICANT * fit.error
        # A fall too slow to show within the window still counts, if it has hardly slowed.
        is_steady = fit.value < fits[-1].value / 3 < 0 and -fit.value * count > threshold
        if is_clear and (abs(fit.value) * size > threshold or is_steady):
            return fit.value
        if (abs(fit.value) + 2 * fit.error) * size < threshold and not is_steady:
            return 0.0
    if abs(fits[-1].value) <= _SUGGESTIVE * fits[-1].error:
        return 0.0
    whole = robust.slope(curve.y)
    agrees = all(abs(whole.value - fit.value) < 2.5 * fit.error for fit in fits)
    is_clear = abs(whole.value) > max(1.5 * _SIGNIFICANT * whole.error, threshold / count)
    return whole.value if agrees and is_clear else 0.0


def _find_plateau(curve: Curve, window: int, min_improvement: float, *, is_flat: bool) -> Plateau:
    """The flat stretch at the end. `is_flat` says that the last half is known to be."""
    y, size = curve.y, int(np.clip(len(curve.y) // 50, 3, 101))
    window = min(window, len(y) // 2)
    level = float(np.median(y[-max(len(y) // 20, window // 2, 1) :]))
    offset = np.abs(robust.smooth(y, size) - level)
    # In a smoothed log, the scatter is larger than the steps between points suggest.
    noise = max(curve.noise, robust.spread(y[-max(len(y) // 20, window) :]))
    close = max(min_improvement * curve.unit, 1.25 * noise / math.sqrt(size))
    # It begins where the loss first comes close, after the last time that it was clearly away.
    away = np.flatnonzero(offset[: -size or None] > max(close, 4 * noise))
    after = away[-1] + 1 if len(away) else 0
    first = after + int(np.argmax(offset[after:] <= close))
    if is_flat:
        first = min(first, len(y) // 2)  # Or one stray value could cut a short stretch to nothing.
    steps, flat = float(curve.steps[-1] - curve.steps[first]), y[first:]
    return Plateau(
        float(curve.steps[first]), steps, len(flat), float(np.median(flat)), float(flat.var())
    )


def _has_settled(curve: Curve, min_improvement: float) -> bool:
    """Whether a short log's last half is flat, and precise enough to show that the fall ended."""
    half = curve.y[len(curve.y) // 2 :]
    # The slope that the run would have if it fell evenly all along.
    pace = (curve.start - float(np.median(half))) / (0.75 * len(curve.y))
    if len(half) < 5 or pace <= 0:
        return False
    if np.ptp(half) <= min_improvement * curve.unit:
        return True
    # So few points have no robust measure of noise, but Student's t allows for that.
    fit = stats.linregress(np.arange(len(half)), half / pace, alternative="less")
    # Stopping too soon is the costlier mistake, so a steep slope needs less proof.
    chance = 0.05 if fit.slope < -1 / 3 else 0.015
    return bool(fit.pvalue > chance and fit.slope > 1.5 * fit.stderr - 1)


def _flat_status(curve: Curve) -> Status:
    return "converged" if curve.has_learned and not curve.rose(0.05, 0.02) else "plateau"


def _judge_short(
    curve: Curve, window: int, min_improvement: float, min_plateau: int
) -> tuple[Status, Plateau | None]:
    y = curve.y
    if curve.rose(0.25, 0.25) and y[-2] > (y[-1] + 3 * curve.best) / 4:
        return "diverging", None
    if _falls_at_the_end(curve, window, min_improvement):
        return "converging", None
    direction = robust.direction(y) if abs(curve.improvement) > min_improvement else 0
    if direction > 0:
        return "diverging", None
    if _has_settled(curve, min_improvement):
        plateau = _find_plateau(curve, window, min_improvement, is_flat=True)
        is_long = plateau.points >= min_plateau * len(y) / window
        return (_flat_status(curve), plateau) if is_long else ("unknown", None)
    return ("converging" if direction else "unknown"), None


def judge(
    curve: Curve, window: int, min_improvement: float, min_plateau: int
) -> tuple[Status, Plateau | None]:
    """The status of a curve whose last loss is finite."""
    y = curve.y
    if len(y) < 5:
        return "unknown", None
    if y[-1] > curve.start + 10 * max(abs(curve.start), curve.noise):
        return "diverging", None
    if len(y) < window:
        return _judge_short(curve, window, min_improvement, min_plateau)
    if _oscillates(curve, window):
        return "oscillating", None
    change, excursions = _recent_change(curve, window, min_improvement), _count_excursions(curve)
    # A run that never went anywhere can wander up from its lowest point by chance.
    has_moved = curve.drop > 0.1 * abs(curve.start) or curve.improvement < -0.05
    is_rising = change > 0 and has_moved and curve.rose(0.05, 0.02)
    is_falling = _falls_at_the_end(curve, window, min_improvement)
    if curve.rose(0.25, 0.1) or (is_rising and excursions < 2 and not is_falling):
        return "diverging", None
    if excursions >= 2 and curve.rose(0.05, 0.02):
        return "oscillating", None
    if change < 0 or is_falling:
        return "converging", None
    is_flat = len(y) < 2 * window and _has_settled(curve, min_improvement)
    plateau = _find_plateau(curve, window, min_improvement, is_flat=is_flat)
    # A clear upward slope needs no allowance for noise, unless it shows in only a few points.
    half = y[len(y) // 2 :]
    creeps_up = (
        change > 0 and has_moved and len(half) >= window and robust.direction(half, 0.001) > 0
    )
    if creeps_up and curve.end - curve.best > 0.05 * max(curve.unit, curve.drop):
        return "diverging", None
    if plateau.points < min_plateau:
        return (
            "oscillating" if excursions >= 2 else "converging" if curve.has_learned else "unknown"
        ), None
    return _flat_status(curve), plateau
