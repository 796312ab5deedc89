"""The audit's trial of a format: `autocast`'s gradient beside float32's."""

import dataclasses
import math
from collections.abc import Sequence

from jmp_scale._diagnose.program import Program
from jmp_scale._diagnose.sites import own_format
from jmp_scale._diagnose.trials import Error, Experiment, Remedy
from jmp_scale._jaxpr.walk import Value
from jmp_scale._precision.policy import Policy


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
            is_leaf = not self.accurate and self.worst_leaf_error > 2 * self.gradient_error
            text += f", and that of {self.worst_leaf} {self.worst_leaf_error:.0%}" * is_leaf + "."
        if self.remedy is None:
            return f"{text} Nothing that was tried mends it."
        if self.remedy == Remedy():
            return f"{text} It needs no further overrides."
        return f"{text} {self.remedy} That was tried, and leaves {self.remedied_error:.2%}."


@dataclasses.dataclass(frozen=True)
class Subject:
    """What an audit keeps of its function, to try a format when it is asked about one.

    Attributes:
      given: The program as it was passed.
      plain: The same without the `autocast` around it, if it had one.
      reference: The float32 loss and gradients.
      tolerance: The largest error that counts as accurate.
    """

    given: Program
    plain: Program
    reference: list[Value]
    tolerance: float

    def trial(self, dtype: str, scale: float, out_of_range: Sequence[str]) -> Trial:
        """Tries a format. The patterns that are `out_of_range` are part of any remedy."""
        policy, inner = Policy("float32", dtype, "float32"), own_format(self.plain)
        is_given = self.given is not self.plain and own_format(self.given) == dtype
        program = self.given if is_given else self.plain.under(policy)
        recast = None if is_given or inner in (None, dtype) else policy
        experiment = Experiment(program, self.reference, recast)
        errors: dict[Remedy, Error] = {}

        def works(remedy: Remedy) -> bool:
            errors[remedy] = experiment.error(scale, remedy)
            return errors[remedy].within(self.tolerance)

        first = [
            name for name in out_of_range if any(m.answers_to(name) for m in experiment.matmuls)
        ]
        accurate = works(Remedy())
        remedy = Remedy() if accurate and not first else experiment.cure(works, first)
        if remedy and remedy.patterns and not is_given and not inner:
            # The search only stands in for overrides. Here autocast itself can be given them.
            real = Experiment(self.plain.under(policy, overrides=remedy.overrides), self.reference)
            errors[remedy] = real.error(scale, Remedy(lines=remedy.lines))
            remedy = remedy if errors[remedy].within(self.tolerance) else None
        remaining = errors[remedy].whole if remedy else None
        return Trial(dtype, accurate, *errors[Remedy()], remedy, remaining)
