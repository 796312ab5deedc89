"""Numerical failure, which a trainer may hide by logging a loss that looks finite."""

from typing import NamedTuple

import numpy as np

from jmp_scale.dynamics import _robust as robust
from jmp_scale.dynamics._run import Run, Series

_OTHER_CURVES = {"grad_norm": "the gradient norm", "val_loss": "the validation loss"}
_MAX_BACKOFFS = 32  # Some trainers start their loss scale at 2**32.


class Failure(NamedTuple):
    """The step from which a sign of failure lasts to the end of the log, and the sign."""

    step: float
    evidence: str


def _count_trailing(flags: np.ndarray) -> int:
    """How many of the last flags are all set."""
    return int(np.logical_and.accumulate(flags[::-1]).sum())


def _nonfinite_tail(series: Series | None) -> np.ndarray:
    """The steps of the values at the end that are not finite."""
    if series is None:
        return np.zeros(0)
    return series.steps[len(series.steps) - _count_trailing(~np.isfinite(series.values)) :]


def _falls_after(run: Run, step: float) -> bool:
    """Whether the loss plainly falls from this step on, which it could not in a broken run."""
    steps, losses = run.series["loss"].finite()
    return robust.direction(losses[(steps >= step) & (losses != 0)]) < 0


def _is_far_from_zero(before: np.ndarray) -> bool:
    """Whether these losses were too far from zero to have reached it by learning or by rounding."""
    recent = np.abs(before[-20:])
    if not len(recent) or not recent.all():
        return False
    level, last = float(np.median(recent[-3:])), recent[-6:]
    pace = -float(np.median(np.diff(last))) if len(last) > 1 else 0.0
    digits = np.diff(np.unique(recent))
    rounding = digits.min() if len(digits) else 0.0
    return bool(level > max(4 * pace, 4 * rounding, 1e-3 * abs(before[0])))


def _zero_loss(run: Run) -> list[Failure]:
    """Hugging Face's Trainer leaves NaN out of its mean loss, and so logs exactly 0."""
    steps, losses = run.series["loss"].finite()
    zeros = _count_trailing(losses == 0)
    if not zeros:
        return []
    step, found = float(steps[-zeros]), []
    for role, name in _OTHER_CURVES.items():
        series = run.series.get(role)
        bad = _nonfinite_tail(series)
        if series and 0 < (series.steps > step - (zeros == 1)).sum() <= len(bad):
            # One that was never finite says nothing of when the run broke.
            first = float(bad[0]) if len(bad) < len(series.steps) else max(float(bad[0]), step)
            found.append(Failure(first, f"{name} is not finite from step {bad[0]:g}"))
    # A policy's loss can rightly be 0.
    if found or (zeros > 1 and "reward" not in run.series and _is_far_from_zero(losses[:-zeros])):
        found.append(Failure(step, f"the loss is exactly 0 from step {step:g}"))
    return found


def _stays_nonfinite(run: Run, role: str, fewest: int) -> list[Failure]:
    """A few bad values are skipped steps or bad batches. Those that never end are a failure."""
    bad = _nonfinite_tail(run.series.get(role))
    if len(bad) < fewest or _falls_after(run, bad[0]):
        return []
    # If it was never finite, the scale may still be coming down, or the validation set is faulty.
    if len(bad) == len(run.series[role].steps) and (
        role == "val_loss" or bad[-1] - bad[0] <= _MAX_BACKOFFS
    ):
        return []
    return [Failure(float(bad[0]), f"{_OTHER_CURVES[role]} is not finite from step {bad[0]:g}")]


def scale_collapse(run: Run) -> Failure | None:
    """Where the loss scale began to fall a thousandfold, if it did."""
    scale = run.values("loss_scale")
    if not len(scale) or scale[-1] > scale.max() / 1024:
        return None
    # A fall at the very start is only the scale finding its level.
    settled = scale[min(20, len(scale) // 2) :].max()
    if scale[-1] > max(settled / 32, 1):
        return None
    level = settled if settled > scale[-1] else scale.max()
    first = len(scale) - max(_count_trailing(scale < level), 1)
    return Failure(
        float(run.series["loss_scale"].finite().steps[first]),
        f"the loss scale collapsed from {scale.max():g} to {scale[-1]:g}",
    )


def _fatal_collapse(run: Run) -> list[Failure]:
    """A collapse is a failure if the scale is still falling, or learning stops at a scale of 1."""
    found = scale_collapse(run)
    if not found:
        return []
    steps, scale = run.series["loss_scale"].finite()
    at_bottom = _count_trailing(scale <= 1)
    if at_bottom:
        return [] if _falls_after(run, steps[-at_bottom]) else [found]
    falls = _count_trailing(np.diff(scale) < 0)
    return [found] if 5 <= falls < len(scale) - 5 else []


def find_failure(run: Run) -> Failure | None:
    """The first step of a failure that the run never recovered from, with every sign of it."""
    found = [
        *(
            Failure(float(step), f"the loss is not finite from step {step:g}")
            for step in _nonfinite_tail(run.series["loss"])[:1]
        ),
        *_zero_loss(run),
        *_stays_nonfinite(run, "grad_norm", fewest=3),
        *_stays_nonfinite(run, "val_loss", fewest=2),
        *_fatal_collapse(run),
    ]
    if not found:
        return None
    found.sort()
    return Failure(found[0].step, "; ".join(dict.fromkeys(sign.evidence for sign in found)))
