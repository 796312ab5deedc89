"""Signs of trouble other than the trend: spikes, a poor fit, and faults of precision."""

import dataclasses
import math
from typing import Literal

import numpy as np

from jmp_scale.dynamics import _robust as robust
from jmp_scale.dynamics._run import Run, Series
from jmp_scale.dynamics._trend import Curve, Plateau, Status

Stability = Literal["stable", "high variance", "unstable", "unknown"]


@dataclasses.dataclass(frozen=True)
class Efficiency:
    """The loss's fall as a share of its size, that for each 1000 steps, and when 90% was done."""

    improvement: float
    per_1000_steps: float
    step_at_90_percent: float | None


def efficiency(curve: Curve) -> Efficiency:
    done = None
    if curve.start > curve.end:
        reached = (
            robust.smooth(curve.y, min(curve.block, 101)) <= 0.1 * curve.start + 0.9 * curve.end
        )
        done = float(curve.steps[np.argmax(reached)])
    span = float(curve.steps[-1] - curve.steps[0]) or 1.0
    return Efficiency(curve.improvement, 1000 * curve.improvement / span, done)


def spikes(curve: Curve) -> np.ndarray:
    """The steps at which the loss leaps above its neighbours."""
    y = curve.y
    if len(y) < 10:
        return curve.steps[:0]
    usual = robust.smooth(y, 21)
    # Noise shrinks along with the loss, so it is measured piece by piece.
    pieces = np.array_split(y, np.clip(len(y) // 50, 1, 200))
    noise = np.concatenate([np.full(len(piece), robust.noise(piece)) for piece in pieces])
    high = y - usual > np.maximum(7 * noise, 0.1 * np.maximum(np.abs(usual), 0.01 * curve.drop))
    return curve.steps[1:][high[1:] & ~high[:-1]]


def stability(curve: Curve, status: Status, spike_count: int) -> Stability:
    if status in ("diverging", "oscillating") or spike_count >= max(3, 0.01 * len(curve.y)):
        return "unstable"
    if len(curve.y) < 10:
        return "unknown"
    return "high variance" if curve.noise > 0.1 * max(curve.unit, 0.1 * curve.drop) else "stable"


def overfitting(curve: Curve, held_out: Series | None, least_gap: float) -> tuple[bool | None, str]:
    """Whether validation worsens while a gap to training widens; None if that cannot be told."""
    if held_out is None or not math.isfinite(held_out.values[-1]):
        return None, ""
    steps, v = held_out.finite()
    if len(v) < 4:
        return None, ""
    v = np.clip(v, -1e100, 1e100)
    size = int(np.clip(len(v) // 10, 1, 101))
    level, noise = robust.smooth(v, size), robust.noise(v)
    best, end = int(np.argmin(level[: max(len(v) - size // 2, 1)])), float(np.median(v[-size:]))
    train = robust.smooth(curve.y, min(curve.block, 101))
    train_then = float(np.interp(steps[best], curve.steps, train))
    train_now = float(np.median(np.interp(steps[-size:], curve.steps, train)))
    gap = (end - train_now) / (abs(train_now) or abs(end) or 1.0)
    rise = end - level[best]
    if gap <= least_gap or rise <= max(4 * noise / math.sqrt(size), 0.01 * abs(level[best])):
        return False, ""
    if len(v) - best < 8:  # Too few for a rank test, so the last two must both be worse.
        is_sustained = len(v) - best > 2 and min(v[-2:]) - level[best] > rise / 5
    else:
        is_sustained = robust.direction(v[best:]) > 0
    # If training has not gained meanwhile, only a wide gap is more than drift in validation.
    gain, chance = train_then - train_now, max(curve.noise, 0.01 * abs(train_then))
    if not is_sustained or gain < (-2 * chance if gap > 5 * least_gap else chance):
        return None, ""
    return True, (
        f"validation loss rose from {level[best]:.4g} at step {steps[best]:g} to {end:.4g}, and is "
        f"{gap:.0%} above the training loss of {train_now:.4g}"
    )


def underfitting(run: Run, curve: Curve, status: Status, plateau: Plateau | None) -> list[str]:
    signs = []
    if status not in ("unknown", "diverging") and curve.improvement < 0.05:
        signs.append(f"the loss hardly fell, from {curve.start:.4g} to {curve.end:.4g}")
    if status == "plateau" and plateau and plateau.points > len(curve.y) / 2:
        signs.append(f"it has stalled for {plateau.steps:g} steps")
    accuracy, rates = _values(run, "accuracy"), _values(run, "learning_rate")
    if len(accuracy):
        share = np.median(accuracy[-max(len(accuracy) // 20, 1) :]) / (
            100 if accuracy.max() > 1 else 1
        )
        if share < 0.5:
            signs.append(f"accuracy is {share:.0%}")
    # The peak, since a schedule may rightly start and end near zero.
    if len(rates) and rates.max() < 1e-6:
        signs.append(f"the learning rate never passes {rates.max():g}")
    return signs


def _values(run: Run, role: str) -> np.ndarray:
    return run.series[role].finite().values if role in run.series else np.zeros(0)


def precision_faults(run: Run) -> list[str]:
    faults, scale = [], _values(run, "loss_scale")
    if len(scale) and scale[-1] <= scale.max() / 1024:
        # A fall at the very start is only the scale finding its level.
        settled = scale[min(20, len(scale) // 2) :].max()
        if scale[-1] <= max(settled / 32, 1):
            faults.append(f"the loss scale collapsed from {scale.max():g} to {scale[-1]:g}")
    counts = _values(run, "skipped")
    if len(counts) and (np.diff(counts) >= 0).all():  # A running total.
        skipped, steps = counts[-1], max(run.series["skipped"].steps[-1], len(counts))
    else:
        counts = counts if len(counts) else _values(run, "overflow")
        is_total = len(counts) and counts.max() > 1  # One that restarted when the run was resumed.
        skipped = np.diff(counts, prepend=0).clip(0).sum() if is_total else counts.sum()
        steps = max(run.series["loss"].steps[-1], len(counts)) if is_total else len(counts)
    if skipped > max(0.05 * steps, 16):  # From 65536, sixteen halvings reach 1.
        faults.append(f"{skipped:g} steps were skipped, {min(skipped / steps, 1):.0%} of all")
    return faults
