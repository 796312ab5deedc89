"""What to do about each finding."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

CATEGORIES = {"diverging": "divergence", "oscillating": "oscillation", "converged": "convergence"}
# For each category: its priority, the action, and the effect to expect.
_ADVICE = {
    "divergence": (
        1,
        "Go back to a checkpoint from before it, lower the learning rate and clip gradients. If "
        "the loss is not finite, run explain_overflow on the first bad batch.",
        "The loss stays finite and falls again.",
    ),
    "precision": (
        1,
        "Run explain_overflow on a skipped step, and use per-matmul scaling or bfloat16.",
        "Few steps or none are skipped.",
    ),
    "validation": (
        1,
        "Run explain_overflow on a validation batch. Check that each has labels, and that any "
        "batch statistics are finite.",
        "The validation loss can be read.",
    ),
    "nonfinite": (2, "Run explain_overflow on one of those batches.", "No batch is lost."),
    "oscillation": (2, "Halve the learning rate, or lengthen the warm-up.", "The swings shrink."),
    "overfitting": (
        2,
        "Keep the checkpoint with the best validation loss. Add data, weight decay or dropout.",
        "The gap to validation narrows.",
    ),
    "underfitting": (
        2,
        "Check that gradients reach the parameters, then raise the learning rate or model size.",
        "The training loss falls further.",
    ),
    "spikes": (3, "Clip gradients, and look at the batches at those steps.", "The spikes go."),
    "plateau": (3, "Change the learning rate, or stop.", "The loss moves, or time is saved."),
    "reward": (
        3,
        "Check that the samples of a batch differ in reward, then change the learning rate.",
        "The reward rises.",
    ),
    "memory": (
        3,
        "Look for arrays that the loop keeps, and for new shapes that compile again.",
        "Memory use levels off.",
    ),
    "slowdown": (
        3,
        "Profile a late step: look at the input pipeline, recompilation and the device's clock.",
        "The early speed returns.",
    ),
    "warm-up": (4, "Let the warm-up finish before judging the run.", "The loss falls faster."),
    "noise": (4, "Use larger batches, or accumulate gradients.", "The curve is smoother."),
    "convergence": (4, "Stop, or decay the learning rate for a last gain.", "Time is saved."),
}


class Finding(NamedTuple):
    """What was seen, and the share of the loss, steps, speed or memory that is at stake."""

    evidence: str
    impact: float


@dataclasses.dataclass(frozen=True)
class Advice:
    """One recommendation of an `Analysis`.

    Attributes:
      priority: From 1, the most urgent, to 4, which is a remark and not a fault.
      category: What it is about, such as `"divergence"` or `"overfitting"`.
      evidence: What the log shows.
      action: What to do.
      effect: What to expect from that.
      impact: The share of the loss, the steps, the speed or the memory that the finding costs in
        this run, from 0 to 1. The action can gain at most this much.
    """

    priority: int
    category: str
    evidence: str
    action: str
    effect: str
    impact: float


def advise(findings: Mapping[str, Finding | None]) -> tuple[Advice, ...]:
    """Turns the finding for each category, where there is one, into advice by priority."""
    return tuple(
        Advice(priority, category, found.evidence, action, effect, min(max(found.impact, 0.0), 1.0))
        for category, (priority, action, effect) in _ADVICE.items()
        if (found := findings.get(category))
    )
