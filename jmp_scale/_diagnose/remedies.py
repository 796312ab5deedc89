"""Trying remedies for an overflow, so that only those that work are offered."""

import dataclasses
import math

from jmp_scale._diagnose.experiment import Experiment, Remedy
from jmp_scale._diagnose.matmuls import recipes_of
from jmp_scale._diagnose.program import TracedLoss
from jmp_scale._diagnose.reference import TOLERANCE, Reference
from jmp_scale._precision.policy import get_policy

# Policies in order of preference, each with its `per_matmul_scale`.
_ALTERNATIVES = (("mixed_bfloat16", False), ("mixed_float16", False), ("mixed_float16", True))


def other_policy(given: TracedLoss, plain: TracedLoss, reference: Reference, scale: float) -> str:
    """Advice on the first other policy that gives an accurate gradient, or an empty string."""
    if given is plain:  # The function is no result of autocast, so it has no policy to change.
        return ""
    in_use = recipes_of(given)
    for name, scaled in _ALTERNATIVES:
        program = plain.autocast(dataclasses.replace(get_policy(name), per_matmul_scale=scaled))
        if recipes_of(program) <= in_use:
            continue
        error = Experiment(program, reference).error_after_backoff(scale)
        if error.within(TOLERANCE):
            call = f"autocast(fun, {name!r}{', per_matmul_scale=True' * scaled})"
            return f"{call} was tried too, and is {error.whole:.2%} from float32."
    return ""


def keep_in_float32(
    given: TracedLoss, reference: Reference, scale: float
) -> tuple[str, tuple[str, ...]]:
    """Advice on what to keep in float32, and the names of the matmuls among that."""
    experiment = Experiment(given, reference)

    def is_finite(remedy: Remedy) -> bool:
        return math.isfinite(experiment.error(min(scale, 1), remedy).whole)

    remedy = experiment.find_remedy(is_finite)
    if remedy is None:
        return "No smaller part of it was found that is enough to keep in float32.", ()
    error = experiment.error_after_backoff(scale, remedy)
    advice = f"{remedy} That was tried: the gradient is then {error.whole:.2%} from float32."
    names = (
        " at ".join(filter(None, (matmul.pattern, matmul.where.line)))
        for matmul in experiment.matmuls
        if matmul.pattern in remedy.patterns or matmul.where.line in remedy.lines
    )
    return advice, tuple(dict.fromkeys(names))
