"""What to do about each finding."""

import dataclasses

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
    "noise": (4, "Use larger batches, or accumulate gradients.", "The curve is smoother."),
    "convergence": (4, "Stop, or decay the learning rate for a last gain.", "Time is saved."),
}


@dataclasses.dataclass(frozen=True)
class Advice:
    """One recommendation. Priority 1 is the most urgent."""

    priority: int
    category: str
    evidence: str
    action: str
    effect: str


def advise(findings: dict[str, str]) -> tuple[Advice, ...]:
    """Turns the evidence for each category, where there is any, into advice by priority."""
    return tuple(
        Advice(priority, category, findings[category], action, effect)
        for category, (priority, action, effect) in _ADVICE.items()
        if findings.get(category)
    )
