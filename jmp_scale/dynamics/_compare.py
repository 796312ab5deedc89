"""Whether a mixed-precision run tracks its float32 twin."""

import dataclasses
import math
from typing import Any

import numpy as np

from jmp_scale._common.report import Report, printable
from jmp_scale.dynamics import _robust as robust
from jmp_scale.dynamics._run import as_run


@dataclasses.dataclass(frozen=True)
class Comparison(Report):
    """Two runs over the steps that they share.

    Attributes:
      name: The run.
      reference: The run that it is compared with.
      last_step: The last step that they share.
      tracks: Whether it is still within the tolerance there.
      from_step: If not, the step from which it stays outside.
      final_gap: Its loss over the reference's at the end, less one; infinite if it is not finite.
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


def compare(run: Any, reference: Any, *, tolerance: float = 0.02) -> Comparison:
    """Compares two runs' training losses. Each is a run from `read_log`, a `History`, or losses.

    Args:
      run: The mixed-precision run.
      reference: The float32 run. It need not log the same steps, or see the same batches.
      tolerance: The relative gap to allow, on top of the noise.
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, got {tolerance}.")
    run, reference = as_run(run), as_run(reference, "reference")
    (steps, losses), exact = run.series["loss"], reference.series["loss"].finite()
    shared = (steps >= exact.steps.min(initial=np.inf)) & (
        steps <= exact.steps.max(initial=-np.inf)
    )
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
    wild = np.abs(recent) > max(tolerance, 0.25) * unit + 7 * noise
    level = np.where(np.logical_and.accumulate(wild[::-1])[::-1] & finite, recent, level)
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
