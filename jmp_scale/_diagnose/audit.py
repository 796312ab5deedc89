"""Whether a pytree, or a function's activations and gradients, fit a format."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._common.extras import new_figure
from jmp_scale._common.report import Report, jsonable, printable, table
from jmp_scale._common.trees import PyTree, is_inexact, path_name
from jmp_scale._diagnose.experiment import Remedy
from jmp_scale._diagnose.program import check_concrete, trace_loss, trace_without_autocast
from jmp_scale._diagnose.ranges import Range, RangeCounter, overflow_threshold
from jmp_scale._diagnose.recorder import record
from jmp_scale._diagnose.reference import TOLERANCE, check_tolerance
from jmp_scale._diagnose.trained import Argnums
from jmp_scale._diagnose.trial import (
    SCALED_FORMATS,
    AuditedFunction,
    Format,
    Trial,
    own_format,
    trial_name,
)
from jmp_scale._precision.formats import FORMATS, NumberFormat

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNDERFLOW = 0.01  # The share of a tensor's norm that underflow may cost.
_HEADROOM = 4  # Between the largest scaled gradient and the format's limit.
_SHOWN = 10  # Rows and names in the text.


class _Risk(NamedTuple):
    """What a format does to a row. A worse one compares greater."""

    rank: int
    size: float
    note: str = ""


def _risk(row: Range, f: NumberFormat, scale: float = 1.0) -> _Risk:
    if row.nonfinite:
        return _Risk(3, 0, "not finite")
    reach = row.largest * scale / overflow_threshold(f)
    if reach >= 1:
        return _Risk(2, reach, "overflow")
    # A value under the normal range is off by up to half a step, or by all of itself.
    small = ((1.5 * 2.0**e * scale, n) for e, n in row.histogram.items() if e < 0)
    lost = math.hypot(*(min(x, f.min_subnormal / 2) * n**0.5 for x, n in small if x < f.min_normal))
    share = lost / (row.norm * scale) if lost else 0.0
    if share > _UNDERFLOW:
        return _Risk(1, share, "underflow")
    # The scale is chosen to bring the gradients near the limit, so that is no sign of trouble.
    return _Risk(0, max(reach / max(scale, 1), share / _UNDERFLOW))


def _range_of(dtype: Format) -> NumberFormat:
    """The limits to judge ranges by. A format that scales its operands has bfloat16's range."""
    name = trial_name(dtype)
    return FORMATS["bfloat16" if name in SCALED_FORMATS else name]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return printable(", ".join(names[:_SHOWN])) + more


@dataclasses.dataclass(frozen=True)
class Audit(Report):
    """What `audit` and `audit_function` return: the ranges of some values, and verdicts on formats.

    Each method's `dtype` is the format to judge, and defaults to float16. It may be a dtype, a
    recipe such as `"int8"`, or a policy or its name, such as `"mixed"`. A format that scales its
    operands is judged to have the range of bfloat16.

    The audit of a function also runs the gradient in a format, the first time that you ask about
    that format. This run is called a trial.

    Attributes:
      ranges: One `Range` for each leaf of a pytree, or for each layer, depth and kind of value in a
        function.
      patterns: The names in `ranges` that `autocast`'s `overrides` can match.
    """

    ranges: tuple[Range, ...]
    patterns: tuple[str, ...] = ()

    # `audit_function` sets these on the instance. They are not fields, so that equality and JSON
    # leave them out.
    _function: ClassVar[AuditedFunction | None] = None
    _own_format: ClassVar[str | None] = None
    _trials: ClassVar[Mapping[str, Trial]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A program cannot be pickled, so the answers that it would give are stored instead.

        Recipes are slow to try, so only the function's own and those asked about are stored.
        """
        for name in (*FORMATS, *self._formats()):
            self.trial(name)
        return {**vars(self), "_function": None}

    def suggested_scale(self, dtype: Format = "float16") -> float:
        """Returns the largest loss scale at which the gradients stay under a quarter of the limit.

        It is a power of two, and at most 2**24. The values of a pytree are taken to be gradients.
        """
        rows = [row for row in self.ranges if row.kind.endswith(("gradient", "value"))]
        largest = max((row.largest for row in rows), default=0.0)
        if not largest:
            return 1.0
        room = math.log2(_range_of(dtype).max / _HEADROOM) - math.log2(largest)
        return 2.0 ** max(min(math.floor(room), 24), -126)

    def _risks(self, dtype: Format) -> list[tuple[Range, _Risk]]:
        f, scale = _range_of(dtype), self.suggested_scale(dtype)
        return [(r, _risk(r, f, scale if r.kind.endswith("gradient") else 1)) for r in self.ranges]

    def _worst_first(self, dtype: Format) -> list[tuple[Range, _Risk]]:
        return sorted(self._risks(dtype), key=lambda pair: pair[1], reverse=True)

    def _out_of_range(self, dtype: Format, kind: str = "") -> list[str]:
        rows = (row for row, risk in self._worst_first(dtype) if risk.rank)
        return list(dict.fromkeys(row.name for row in rows if row.kind.startswith(kind)))

    def trial(self, dtype: Format = "float16") -> Trial | None:
        """Compares the gradient under `autocast`, at the suggested scale, with float32's.

        It returns None for the audit of a pytree, and for a format that is as wide as float32.
        """
        name = trial_name(dtype)
        if name in self._trials or not _range_of(name).reduced:
            return self._trials.get(name)
        if self._function:
            required = [x for x in self._out_of_range(name, "matmul") if x in self.patterns]
            trial = self._function.trial(name, self.suggested_scale(name), required)
            vars(self)["_trials"] = {**self._trials, name: trial}
        elif name in SCALED_FORMATS and any(row.kind != "value" for row in self.ranges):
            raise ValueError(
                f"This audit was stored before {name} was tried, and ranges cannot judge a recipe. "
                f"Run audit_function again, and call trial({name!r}) before storing it."
            )
        return self._trials.get(name)

    def at_risk(self, dtype: Format = "float16") -> tuple[str, ...]:
        """Returns the names of the leaves or layers that the format would spoil, the worst first.

        These would overflow, lose over 1% of their norm to underflow, or be rounded so much that
        the gradient is out of tolerance. A function's gradients are judged at the suggested scale.
        """
        names = self._out_of_range(dtype)
        trial = self.trial(dtype)
        if trial and not trial.accurate:
            found = [*trial.remedy.patterns, *trial.remedy.lines] if trial.remedy else []
            names = (names + found) or [trial.worst_leaf or "(the gradient)"]
        return tuple(dict.fromkeys(names))

    def is_safe(self, dtype: Format = "float16") -> bool:
        """Whether every value is in the format's range, and its trial is accurate."""
        return not (self._out_of_range(dtype) or self.at_risk(dtype))

    def overrides(self, dtype: Format = "float16") -> dict[str, str]:
        """Returns the `overrides` that made the gradient accurate in the format's trial."""
        trial = self.trial(dtype)
        if trial:
            return trial.remedy.overrides if trial.remedy else {}
        # A stored audit may hold ranges only.
        names = (name for name in self._out_of_range(dtype, "matmul") if name in self.patterns)
        return Remedy(tuple(names)).overrides

    def _formats(self) -> list[str]:
        return list(dict.fromkeys([self._own_format or "float16", "float16"]))

    def to_dict(self) -> dict[str, Any]:
        verdicts = {
            name: {
                "at_risk": list(self.at_risk(name)),
                "suggested_scale": self.suggested_scale(name),
                "overrides": self.overrides(name),
                "trial": jsonable(self.trial(name)),
            }
            for name in self._formats()
        }
        return {**super().to_dict(), **verdicts}

    def _table(self) -> str:
        is_long, has_depth = len(self.ranges) > _SHOWN, any(row.depth for row in self.ranges)
        shown = self._worst_first("float16")[:_SHOWN] if is_long else self._risks("float16")
        rows = [
            (
                *(row.name, *([", ".join(map(str, row.depth))] if has_depth else [])),
                *(row.kind, row.min, row.max, row.norm),
                *(f"{share:.2%}" for share in row.shares["float16"].values()),
                risk.note or ("" if row.count else "empty"),
            )
            for row, risk in shown
        ]
        figures = ("min", "max", "norm", "overflow", "subnormal", "vanish")
        text = table(("name", *(["depth"] if has_depth else []), "kind", *figures, "note"), rows)
        if is_long:
            text += f"\nThese are the worst {_SHOWN} of the {len(self.ranges)} rows in `ranges`."
        return f"{text}\nThe shares are of non-zero values, unscaled, in float16."

    def __str__(self) -> str:
        lines = [self._table()]
        for name in self._formats():
            out_of_range = self._out_of_range(name)
            if out_of_range:
                lines.append(f"Not safe if cast wholly to {name}: {_listed(out_of_range)}.")
            elif at_risk := self.at_risk(name):
                lines.append(f"Not safe in {name}, because of rounding: {_listed(at_risk)}.")
            else:
                lines.append(f"Safe in {name}.")
            trial = self.trial(name)
            if trial:
                lines.append(printable(trial))
        has_values = any(row.kind == "value" for row in self.ranges)
        whose = ", if these are gradients" if has_values else ""
        lines.append(f"Suggested loss scale{whose}: {self.suggested_scale():g}.")
        return "\n".join(lines)

    def plot(
        self, formats: Sequence[Format] = ("float16", "float8_e4m3fn", "float8_e5m2")
    ) -> "Figure":
        """Returns a Matplotlib figure of the exponent histograms against the formats' ranges."""
        totals: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for row in self.ranges:
            totals[row.kind].update(row.histogram)
        figure = new_figure(8, 4.5)
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(8, len(formats)))
        for kind, counts in totals.items():
            if counts:
                edges = np.arange(min(counts), max(counts) + 2)
                shares = [counts[e] / counts.total() for e in edges[:-1].tolist()]
                top.stairs(shares, edges, fill=True, alpha=0.45, label=kind)
                top.legend()
        for name in map(trial_name, formats):
            f = _range_of(name)
            ends = np.log2([f.min_subnormal, f.min_normal, f.max])
            bottom.barh(name, np.diff(ends), left=ends[:2], color=("0.8", "0.45"))
        top.set_ylabel("share of non-zero values")
        bottom.set_xlabel("log2 of the magnitude (light: subnormal)")
        return figure


def audit(tree: PyTree) -> Audit:
    """Measures the range of each floating-point leaf of a pytree, to show which formats it fits.

    It runs on the host, so call it outside `jax.jit`. Ranges say nothing about rounding: to find
    out whether a format has enough digits for a model, use `audit_function`.

    Args:
      tree: Any pytree, such as parameters, gradients or a batch.

    Returns:
      An `Audit` with a row for each floating-point leaf.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> tree = {"huge": jnp.full(3, 1e5), "plain": jnp.ones(3), "tiny": jnp.full(3, 1e-9)}
      >>> report = jms.audit(tree)
      >>> report.at_risk("float16")
      ('huge', 'tiny')
      >>> report.is_safe("bfloat16")
      True
    """
    check_concrete(tree, "tree")
    rows = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        if is_inexact(leaf):
            counter = RangeCounter()
            counter.add(leaf)
            rows.append(counter.result(path_name(path) or "(root)", "value"))
    if not rows:
        raise ValueError("tree has no floating-point leaf. For a function, use audit_function.")
    return Audit(tuple(rows))


def audit_function(
    fun: Callable[..., PyTree],
    *args: PyTree,
    argnums: Argnums = 0,
    has_aux: bool = False,
    tolerance: float = TOLERANCE,
) -> Audit:
    """Finds out whether a loss is safe in a narrow format, and which layers must stay in float32.

    It measures the range of each layer's activations and gradients. These are computed in float32,
    whatever casts `fun` has, so that one overflow does not hide the others. Values under -1e37 are
    taken for masks and left out. When you ask the result about a format, it also runs the gradient
    in that format and compares it with float32's.

    It runs one operation at a time, so it is far slower than a training step. Call it outside
    `jax.jit`. The verdict holds for the weights and the batch that you give.

    Args:
      fun: The loss function. If it is a result of `autocast`, its own format is tried with the
        options that `autocast` was given.
      *args: Its arguments. The audit keeps a copy of them.
      argnums: Which arguments are differentiated. An `nnx.DiffState` picks a module's variables.
      has_aux: Whether `fun` returns `(loss, aux)`.
      tolerance: The largest relative error of the gradient that counts as safe.

    Returns:
      An `Audit` with rows for each layer.

    Examples:
      The input of this layer is beyond 65504, the largest float16.

      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> def loss(w, x):
      ...     with jax.named_scope("head"):
      ...         return jnp.mean(x @ w)
      >>> report = jms.audit_function(loss, jnp.ones((16, 16)), jnp.full((16, 16), 1e5))
      >>> report.is_safe("float16"), report.is_safe("bfloat16")
      (False, True)
      >>> report.overrides("float16")
      {'head': 'float32'}
    """
    check_tolerance(tolerance)
    given = trace_loss(fun, args, argnums, has_aux)
    # A step may donate the arguments before a format is tried.
    given = dataclasses.replace(given, inputs=list(map(jnp.copy, given.inputs)))
    plain = trace_without_autocast(given, fun, args, has_aux)
    rows, patterns, reference = record(plain)
    report, function = Audit(rows, patterns), AuditedFunction(given, plain, reference, tolerance)
    vars(report).update(_function=function, _own_format=own_format(given))
    return report
