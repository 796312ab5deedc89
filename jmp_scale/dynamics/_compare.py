"""Whether a mixed-precision run tracks its float32 twin."""

import dataclasses
import math

import numpy as np

from jmp_scale._common.report import Report, printable
from jmp_scale.dynamics import _robust as robust
from jmp_scale.dynamics._run import RunLike, as_run


@dataclasses.dataclass(frozen=True)
class Comparison(Report):
    """What `compare` returns. It covers only the steps that both runs reached.

    Attributes:
      name: The run's name.
      reference: The name of the run that it is compared with.
      last_step: The last step that they share.
      tracks: Whether the run is within the tolerance of the reference at that step.
      from_step: If it is not, the step from which it stays outside the tolerance.
      final_gap: The relative difference of the losses at the end, which is positive if the run's is
        higher. It is infinite if the run's loss is not finite.
    """

    name: str
    reference: str
    last_step: float
    tracks: bool
    from_step: float | None
    final_gap: float

    def __str__(self) -> str:
        verb = "tracks" if self.tracks else f"parts at step {self.from_step:g} from"
        gap = f"{100 * self.final_gap:+.3g}% from it"
        gap = gap if math.isfinite(self.final_gap) else "not finite"
        return printable(
            f"{self.name} {verb} {self.reference}, and is {gap} at their last shared step, "
            f"{self.last_step:g}."
        )


def compare(run: RunLike, reference: RunLike, *, tolerance: float = 0.02) -> Comparison:
    """Tells whether a run's training loss follows a reference run's, and if not, from which step.

    Args:
      run: The mixed-precision run: one of the runs from `read_log`, a `History`, or a sequence of
        losses.
      reference: The float32 run, in any of those forms. It need not log the same steps or see the
        same batches, but it must count its steps in the same way.
      tolerance: The relative gap between the losses to allow, on top of their noise.

    Returns:
      A `Comparison`.

    Examples:
      >>> from jmp_scale import dynamics
      >>> reference = [0.5 + 2 * 0.98**step for step in range(100)]
      >>> dynamics.compare([1.01 * loss for loss in reference], reference).tracks
      True
      >>> stalled = reference[:60] + [reference[60]] * 40
      >>> report = dynamics.compare(stalled, reference)
      >>> report.tracks, report.from_step
      (False, 62.0)
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, got {tolerance}.")
    run, reference = as_run(run), as_run(reference, "reference")
    (steps, losses), exact = run.series["loss"], reference.series["loss"].finite()
    start, stop = exact.steps.min(initial=np.inf), exact.steps.max(initial=-np.inf)
    shared = (start <= steps) & (steps <= stop)
    if shared.sum() < 3:
        raise ValueError("run and reference share fewer than 3 steps. Do they count steps alike?")
    steps, losses = steps[shared], losses[shared]
    expected, finite = np.interp(steps, *exact), np.isfinite(losses)
    gap = np.where(finite, losses - expected, np.inf)
    size = int(np.clip(len(gap) // 20, 3, 101))
    unit = np.maximum(np.abs(robust.smooth(expected, size)), 0.01 * np.ptp(expected) or 1e-300)
    noise = robust.noise(gap[finite][-max(len(gap) // 2, 20) :])
    level = robust.smooth(gap, size)
    if finite[-1]:
        level[-(size // 2) :] = np.median(gap[-size:])  # The filter follows the very last point.
    # The wide filter would hide an explosion in the last few steps. A lone spike must be huge.
    last = gap[-1] if abs(gap[-1]) > 10 * unit[-1] else np.median(gap[-3:])
    recent = np.append(robust.smooth(gap, 3)[:-1], last)
    is_far = np.abs(recent) > max(tolerance, 0.25) * unit + 7 * noise
    level = np.where(np.logical_and.accumulate(is_far[::-1])[::-1] & finite, recent, level)
    apart = np.abs(level) > tolerance * unit + 4 * noise / math.sqrt(size)
    from_step = None
    if apart[-1]:
        # Back to where the gap was last within the tolerance itself.
        within = np.flatnonzero(np.abs(level) <= tolerance * unit + noise / math.sqrt(size))
        from_step = float(steps[within[-1] + 1 if len(within) else 0])
    final_gap = float(level[-1] / unit[-1])
    return Comparison(
        run.name, reference.name, float(steps[-1]), not apart[-1], from_step, final_gap
    )
