"""What `calibrate` found."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jmp_scale._autocast.api import Autocast, autocast
from jmp_scale._calibrate.call import Overrides
from jmp_scale._common.extras import new_figure, require
from jmp_scale._common.report import Report, printable, table
from jmp_scale._precision.policy import Policy, format_of
from jmp_scale._precision.recipes import PASSES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 10
_LAYER = re.compile(r"[^\d]*\d+")  # A name up to its first number.


@dataclasses.dataclass(frozen=True)
class Contribution:
    """The error that one pass of one matmul adds.

    Attributes:
      pattern: The key that selects this matmul in `overrides`.
      module: Its scope or its weight's path, or an empty string if it has neither.
      line: Its `file:line` in your code.
      pass_name: `"forward"`, `"input_grad"` or `"weight_grad"`.
      flops: The operations in this pass, over all iterations of a scan.
      error: The relative error if this pass alone ran in the policy's format. The squares of these
        errors add up to about the square of the whole error.
      format: The format that was chosen for it.
    """

    pattern: str
    module: str
    line: str
    pass_name: str
    flops: int
    error: float
    format: str

    @property
    def name(self) -> str:
        """The module, with the matmul's number if the module has several."""
        is_known = self.module and self.pattern.startswith("#")
        return f"{self.module} {self.pattern}" if is_known else self.module or self.pattern

    @property
    def layer(self) -> str:
        """The name up to its first number, such as `blocks/3`. The report groups by this."""
        found = _LAYER.match(self.name)
        return found[0] if found else self.name


def _percent(error: float) -> str:
    return f"{100 * error:.3g}%" if math.isfinite(error) else "not finite"


def _combined_error(parts: Sequence[Contribution]) -> float:
    return math.hypot(*(part.error for part in parts))


@dataclasses.dataclass(frozen=True)
class Calibration(Report):
    """What `calibrate` returns: a format for each pass of each matmul, which together are the mix.

    Printing it shows the passes that add the most error, and a table of the error by layer and
    pass. Every error is relative to a run with all operations in float32.

    Attributes:
      error: The error of the mix, run under `autocast`. It is infinite if a result is not finite.
      share: The share of the FLOPs of all three passes that run in the policy's format.
      overrides: The mix, as the `overrides` of `autocast` or `Config`. It is plain JSON.
      shares: The share of the FLOPs that run in each format.
      policy_error: The error of the policy with no overrides.
      tolerance: The largest error that was allowed.
      judged_by: Whose error was measured: the `"gradient"` or the `"output"`.
      policy: The policy that was calibrated.
      contributions: Each pass of each matmul that the policy changes, in program order.
    """

    error: float
    share: float
    overrides: Overrides
    shares: dict[str, float]
    policy_error: float
    tolerance: float
    judged_by: str
    policy: Policy
    contributions: tuple[Contribution, ...]

    @property
    def met(self) -> bool:
        """Whether the error is within the tolerance. If not, the mix is the widest there is."""
        return self.error <= self.tolerance

    def autocast(self, fun: Callable[..., Any], **options: Any) -> Autocast:
        """Applies the mix, as `autocast(fun, policy, overrides=overrides, **options)` does."""
        return autocast(fun, self.policy, overrides=self.overrides, **options)

    def to_dict(self) -> dict[str, Any]:
        # A policy's text gives only its formats.
        policy = {"policy": str(self.policy), "per_matmul_scale": self.policy.per_matmul_scale}
        return {**super().to_dict(), **policy, "met": self.met}

    def verdict(self) -> str:
        """Returns the result in a sentence or two. The printed report starts with it."""
        error, tolerance = _percent(self.error), _percent(self.tolerance)
        if not self.met:
            return (
                f"No mix meets the tolerance of {tolerance}: with the widest formats, the "
                f"{self.judged_by}'s error is still {error}. The rest comes from what no override "
                "changes, such as the function's own dtypes or the policy's output dtype."
            )
        return (
            f"{self.share:.1%} of the FLOPs run in {format_of(self.policy)}. The "
            f"{self.judged_by}'s error is {error}, within the tolerance of {tolerance}."
        )

    def _cells(self) -> tuple[list[str], dict[str, list[list[Contribution]]]]:
        """The passes, and for each layer its contributions in each of them."""
        passes = [x for x in PASSES if any(c.pass_name == x for c in self.contributions)]
        cells: dict[str, list[list[Contribution]]] = {}
        for part in self.contributions:
            row = cells.setdefault(part.layer, [[] for _ in passes])
            row[passes.index(part.pass_name)].append(part)
        return passes, cells

    def _label(self, parts: Sequence[Contribution]) -> str:
        if not parts:
            return "-"
        kept = sum(part.flops for part in parts if part.format == format_of(self.policy))
        return (
            f"{_percent(_combined_error(parts))} ({kept / max(sum(x.flops for x in parts), 1):.0%})"
        )

    def _legend(self) -> str:
        return f"Error under the policy (and FLOPs left in {format_of(self.policy)})"

    def __str__(self) -> str:
        lines = [self.verdict()]
        if not self.contributions:
            return f"{lines[0]}\nThe policy changes no matmul, so there is nothing to choose."
        if self.overrides:
            mix = ", ".join(f"{share:.1%} {name}" for name, share in self.shares.items())
            lines += [f"The mix is {mix}. Without it the error is {_percent(self.policy_error)}."]
        worst = sorted(self.contributions, key=lambda part: -part.error)[:_SHOWN]
        rows = [(x.name, x.pass_name, _percent(x.error), x.format, x.line) for x in worst]
        lines += ["\nThe worst offenders:"]
        lines += [table(("module", "pass", "error", "now in", "line"), rows)]
        passes, cells = self._cells()
        layers = [(name, *map(self._label, row)) for name, row in cells.items()]
        return "\n".join([*lines, f"\n{self._legend()}:", table(("layer", *passes), layers)])

    def plot(self) -> "Figure":
        """Returns a Matplotlib map of the error by layer and pass. It needs the extra `plot`."""
        if not self.contributions:
            raise ValueError("The policy changes no matmul, so there is nothing to draw.")
        passes, cells = self._cells()
        figure = new_figure(8, min(1.6 + 0.26 * len(cells), 60))
        axes = figure.subplots()
        # The colours run from harmless to what would break the tolerance by itself.
        ends = self.tolerance / 100, self.tolerance
        errors = np.clip([list(map(_combined_error, row)) for row in cells.values()], *ends)
        norm = require("matplotlib.colors", "plot").LogNorm(*ends)
        image = axes.imshow(errors, norm=norm, cmap="YlOrRd", aspect="auto")
        for i, row in enumerate(cells.values()):
            for j, parts in enumerate(row):
                colour = "white" if norm(errors[i, j]) > 0.65 else "black"
                axes.text(j, i, self._label(parts), ha="center", va="center", color=colour)
        axes.set_xticks(range(len(passes)), passes)
        axes.set_yticks(range(len(cells)), list(map(printable, cells)), parse_math=False)
        axes.set_title(self._legend())
        figure.colorbar(image, label=f"error of the {self.judged_by}", extend="both")
        return figure
