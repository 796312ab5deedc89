"""Signs of trouble other than the trend: spikes, a poor fit, and faults of precision."""

import dataclasses
import math
from typing import Literal

import numpy as np

from jmp_scale.dynamics import _robust as robust
from jmp_scale.dynamics._advice import Finding
from jmp_scale.dynamics._failure import scale_collapse
from jmp_scale.dynamics._run import Run, Series
from jmp_scale.dynamics._trend import Curve, Plateau, Status

Stability = Literal["stable", "high variance", "unstable", "unknown"]


@dataclasses.dataclass(frozen=True)
class Efficiency:
    """How fast the training loss fell.

    Attributes:
      improvement: The fall from start to end, as a share of the larger of the two.
      per_1000_steps: That share for each 1000 steps.
      step_at_90_percent: The step by which 90% of the fall was done, or None if there was no fall.
    """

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
    size = len(y) // int(np.clip(len(y) // 50, 1, 200))
    noise = np.repeat(robust.noises(y[len(y) % size :].reshape(-1, size)), size)
    noise = np.pad(noise, (len(y) % size, 0), mode="edge")
    high = y - usual > np.maximum(7 * noise, 0.1 * np.maximum(np.abs(usual), 0.01 * curve.drop))
    return curve.steps[1:][high[1:] & ~high[:-1]]


def stability(curve: Curve, status: Status, spike_count: int) -> Stability:
    if status in ("diverging", "oscillating") or spike_count >= max(3, 0.01 * len(curve.y)):
        return "unstable"
    if len(curve.y) < 10:
        return "unknown"
    return "high variance" if curve.noise > 0.1 * max(curve.unit, 0.1 * curve.drop) else "stable"


def overfitting(
    curve: Curve, validation: Series | None, min_gap: float
) -> tuple[bool | None, Finding | None]:
    """Whether validation worsens while a gap to training widens; None if that cannot be told."""
    if validation is None or not math.isfinite(validation.values[-1]):
        return None, None
    steps, v = validation.finite()
    if len(v) < 4:
        return None, None
    v = np.clip(v, -1e100, 1e100)
    size = int(np.clip(len(v) // 10, 1, 101))
    level, noise = robust.smooth(v, size), robust.noise(v)
    best, end = int(np.argmin(level[: max(len(v) - size // 2, 1)])), float(np.median(v[-size:]))
    train = robust.smooth(curve.y, min(curve.block, 101))
    train_then = float(np.interp(steps[best], curve.steps, train))
    train_now = float(np.median(np.interp(steps[-size:], curve.steps, train)))
    gap = (end - train_now) / (abs(train_now) or abs(end) or 1.0)
    rise = end - level[best]
    if gap <= min_gap or rise <= max(4 * noise / math.sqrt(size), 0.01 * abs(level[best])):
        return False, None
    if len(v) - best < 8:  # Too few for a rank test, so the last two must both be worse.
        is_sustained = len(v) - best > 2 and min(v[-2:]) - level[best] > rise / 5
    else:
        is_sustained = robust.direction(v[best:]) > 0
    # If training has not gained meanwhile, only a wide gap is more than drift in validation.
    gain, chance = train_then - train_now, max(curve.noise, 0.01 * abs(train_then))
    if not is_sustained or gain < (-2 * chance if gap > 5 * min_gap else chance):
        return None, None
    return True, Finding(
        f"validation loss rose from {level[best]:.4g} at step {steps[best]:g} to {end:.4g}, and is "
        f"{gap:.0%} above the training loss of {train_now:.4g}",
        float(rise / max(abs(end), abs(level[best]))),
    )


def is_warming_up(run: Run) -> bool:
    """Whether the learning rate is at its highest so far, and still rising."""
    rates = run.values("learning_rate")
    return len(rates) > 1 and bool(rates.max() == rates[-1] > rates[-max(len(rates) // 20, 2)])


def underfitting(run: Run, curve: Curve, status: Status, plateau: Plateau | None) -> list[str]:
    signs = []
    if status not in ("unknown", "diverging") and curve.improvement < 0.05:
        signs.append(f"the loss hardly fell, from {curve.start:.4g} to {curve.end:.4g}")
    if status == "plateau" and plateau and plateau.points > len(curve.y) / 2:
        signs.append(f"it has stalled for {plateau.steps:g} steps")
    accuracy, rates = run.values("accuracy"), run.values("learning_rate")
    if len(accuracy):
        latest = np.median(accuracy[-max(len(accuracy) // 20, 1) :])
        share = latest / 100 if accuracy.max() > 1 else latest  # It may be in percent.
        if share < 0.5:
            signs.append(f"accuracy is {share:.0%}")
    # The peak, since a schedule may rightly start and end near zero.
    if len(rates) and rates.max() < 1e-6:
        signs.append(f"the learning rate never passes {rates.max():g}")
    return signs


def _skips(run: Run) -> tuple[float, float]:
    """How many steps were skipped, and out of how many."""
    counts = run.values("skipped")
    if len(counts) and (np.diff(counts) >= 0).all():  # A running total.
        return counts[-1], max(run.series["skipped"].steps[-1], len(counts))
    counts = counts if len(counts) else run.values("overflow")
    if len(counts) and counts.max() > 1:  # A total that restarted when the run was resumed.
        steps = max(run.series["loss"].steps[-1], len(counts))
        return np.diff(counts, prepend=0).clip(0).sum(), steps
    return counts.sum(), len(counts)  # A flag for each step.


def precision_faults(run: Run) -> list[Finding]:
    faults = []
    fall = scale_collapse(run)
    if fall:
        faults.append(Finding(fall.evidence, share_since(run, fall.step)))
    skipped, steps = _skips(run)
    if skipped > max(0.05 * steps, 16):  # From 65536, sixteen halvings reach 1.
        share = float(min(skipped / steps, 1))
        faults.append(Finding(f"{skipped:g} steps were skipped, {share:.0%} of all", share))
    elif "grad_norm" in run.series:
        is_bad = ~np.isfinite(run.series["grad_norm"].values)
        is_bad = is_bad[min(int(np.argmin(is_bad)), 32) :]  # At first a scale finds its level.
        if is_bad.sum() > max(0.05 * len(is_bad), 2):
            share = float(is_bad.mean())
            faults.append(Finding(f"{share:.0%} of the gradient norms are not finite", share))
    return faults


def share_since(run: Run, first_step: float) -> float:
    """The share of the run's losses that come from this step on."""
    return float(np.mean(run.series["loss"].steps >= first_step))


def not_finite(series: Series | None, name: str) -> Finding | None:
    if series is None or not (bad := ~np.isfinite(series.values)).any():
        return None
    evidence = f"{bad.sum()} {name} are not finite, the first at step {series.steps[bad][0]:g}"
    return Finding(evidence, float(bad.mean()))
