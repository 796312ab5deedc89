"""The audit's trial of a format: `autocast`'s gradient beside float32's."""

import dataclasses
import math
from collections.abc import Sequence

from jax.typing import DTypeLike

from jmp_scale._diagnose.experiment import Experiment, GradientError, Remedy
from jmp_scale._diagnose.matmuls import coarsest_format, recipes_of
from jmp_scale._diagnose.program import TracedLoss
from jmp_scale._diagnose.reference import Reference
from jmp_scale._precision.policy import Policy, as_policy, format_of
from jmp_scale._precision.recipes import NAMED, format_name

Format = DTypeLike | Policy

# What "mixed" means on a GPU with no bfloat16. It has the digits of float16, but not its range.
_SCALED_FLOAT16 = "scaled float16"
SCALED_FORMATS = (*NAMED, _SCALED_FLOAT16)


def trial_name(given: Format) -> str:
    """The name under which a dtype, a recipe or a policy is tried."""
    if isinstance(given, str) and given == _SCALED_FLOAT16:
        return given
    if isinstance(given, Policy) or (isinstance(given, str) and (given == "mixed" or "=" in given)):
        policy = as_policy(given)
        name = format_of(policy)
        return _SCALED_FLOAT16 if name == "float16" and policy.per_matmul_scale else name
    return format_name(given)


def _policy(name: str) -> Policy:
    if name == _SCALED_FLOAT16:
        return Policy("float32", "float16", "float32", per_matmul_scale=True)
    return Policy("float32", name, "float32")


def own_format(program: TracedLoss) -> str | None:
    """The trial name of the format that a program already runs in, if it has one."""
    name = coarsest_format(program)
    is_scaled = name == "float16" and any(recipe.scaled for recipe in recipes_of(program))
    return _SCALED_FLOAT16 if is_scaled else name


@dataclasses.dataclass(frozen=True)
class Trial:
    """The result of running an audited gradient in one format. Errors are relative to float32.

    Attributes:
      dtype: The format's name.
      accurate: Whether the gradient is within the tolerance, and each leaf is within ten times
        the tolerance.
      gradient_error: The whole gradient's error. It is infinite if the gradient or the loss is not
        finite.
      worst_leaf: The leaf with the largest error, among those with over 0.1% of the whole norm.
      worst_leaf_error: That leaf's error.
      remedy: What to keep in float32, or None if nothing that was tried made the gradient accurate.
      remedied_error: The gradient's error with that remedy.
    """

    dtype: str
    accurate: bool
    gradient_error: float
    worst_leaf: str | None
    worst_leaf_error: float
    remedy: Remedy | None
    remedied_error: float | None

    def __str__(self) -> str:
        if not math.isfinite(self.gradient_error):
            text = f"In {self.dtype} the gradient is not finite."
        else:
            text = f"In {self.dtype} the gradient is {self.gradient_error:.2%} from float32's"
            if not self.accurate and self.worst_leaf_error > 2 * self.gradient_error:
                text += f", and that of {self.worst_leaf} {self.worst_leaf_error:.0%}"
            text += "."
        if self.remedy is None:
            return f"{text} Nothing that was tried mends it."
        if self.remedy == Remedy():
            return f"{text} It needs no further overrides."
        return f"{text} {self.remedy} That was tried, and leaves {self.remedied_error:.2%}."


@dataclasses.dataclass(frozen=True)
class AuditedFunction:
    """What an audit keeps of its function, to try a format when it is asked about one.

    Attributes:
      given: The program as it was passed.
      plain: The same without the `autocast` around it, if it had one.
      reference: The float32 gradient.
      tolerance: The largest error that counts as accurate.
    """

    given: TracedLoss
    plain: TracedLoss
    reference: Reference
    tolerance: float

    def trial(self, name: str, scale: float, out_of_range: Sequence[str]) -> Trial:
        """Tries a format. The patterns that are `out_of_range` are part of any remedy."""
        policy = _policy(name)
        # The outer autocast is tried as it stands, with its own options, if it has this format.
        own = coarsest_format(self.given), own_format(self.given)
        is_given = self.given is not self.plain and name in own
        program = self.given if is_given else self.plain.autocast(policy)
        # Casts or an autocast inside the function would overrule the policy, so they are recast.
        inner = coarsest_format(self.plain)
        recast = None if is_given or inner in (None, name) else policy
        experiment = Experiment(program, self.reference, recast)
        errors: dict[Remedy, GradientError] = {}

        def works(remedy: Remedy) -> bool:
            errors[remedy] = experiment.error(scale, remedy)
            return errors[remedy].within(self.tolerance)

        required = [x for x in out_of_range if any(m.matches(x) for m in experiment.matmuls)]
        accurate = works(Remedy())
        remedy = Remedy() if accurate and not required else experiment.find_remedy(works, required)
        if remedy and remedy.patterns and not is_given and not inner:
            # The search only imitates overrides, so its result is confirmed with real ones.
            real = Experiment(self.plain.autocast(policy, remedy.overrides), self.reference)
            errors[remedy] = real.error(scale, Remedy(lines=remedy.lines))
            remedy = remedy if errors[remedy].within(self.tolerance) else None
        remaining = errors[remedy].whole if remedy else None
        return Trial(name, accurate, *errors[Remedy()], remedy, remaining)
