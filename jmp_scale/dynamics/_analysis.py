"""`analyze` and its report."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jmp_scale._common.report import Report, jsonable, printable
from jmp_scale.dynamics import _resources as resources, _reward as reward, _signs as signs
from jmp_scale.dynamics._advice import CATEGORIES, Advice, Finding, advise
from jmp_scale.dynamics._failure import find_failure
from jmp_scale.dynamics._plot import plot_analyses
from jmp_scale.dynamics._run import Run, RunLike, Series, as_run
from jmp_scale.dynamics._trend import Curve, Plateau, Status, judge

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_SPIKES = 100


@dataclasses.dataclass(frozen=True)
class Analysis(Report):
    """What `analyze` returns. Printing it shows the verdict and the advice.

    Attributes:
      run: The curves that were judged, and how they were read.
      status: `"converging"` if the loss is falling, `"converged"` if it is flat after a real fall,
        `"plateau"` if it is flat without one, `"oscillating"`, `"diverging"`, or `"unknown"` if
        there are too few points to tell. A run with a reward is judged by the rise of that instead.
      last_loss: The last training loss.
      best_loss: The lowest training loss, leaving out any zeros that follow a numerical failure.
      nonfinite: How many training losses are NaN or infinite.
      stability: `"stable"`, `"high variance"`, `"unstable"` or `"unknown"`.
      spike_count: How often the loss leapt above its neighbours.
      spikes: The steps of the first hundred spikes.
      efficiency: How fast the loss fell.
      plateau: The flat stretch at the end, if there is one.
      overfitting: Whether the validation loss keeps rising above the training loss. It is None if
        there is no validation loss, or if that is inconclusive.
      underfitting: A phrase for each sign of underfitting that was found.
      precision_faults: A phrase for a collapsing loss scale, and one for many skipped steps.
      advice: What to do, most urgent first.
      diverged_at: The first step of a numerical failure that lasts to the end of the log.
      nonfinite_validation: How many validation losses are NaN or infinite.
      warming_up: Whether the learning rate is still rising.
      slowdown: The share of its early speed that the run has lost, or None if there are too few
        measurements.
      memory_growth: The relative growth of memory use that keeps rising, or None if there are too
        few measurements.
      healthy: Whether the run is converging or has converged, and no fault was found.
    """

    run: Run
    status: Status
    last_loss: float | None = None
    best_loss: float | None = None
    nonfinite: int = 0
    stability: signs.Stability = "unknown"
    spike_count: int = 0
    spikes: tuple[float, ...] = ()
    efficiency: signs.Efficiency | None = None
    plateau: Plateau | None = None
    overfitting: bool | None = None
    underfitting: tuple[str, ...] = ()
    precision_faults: tuple[str, ...] = ()
    advice: tuple[Advice, ...] = ()
    diverged_at: float | None = None
    nonfinite_validation: int = 0
    warming_up: bool = False
    slowdown: float | None = None
    memory_growth: float | None = None
    healthy: bool = False

    def to_dict(self) -> dict[str, Any]:
        fields = {**vars(self.run), **vars(self)}
        return jsonable({k: v for k, v in fields.items() if k not in ("run", "series")})

    def __str__(self) -> str:
        run, flat, fall = self.run, self.plateau, self.efficiency
        losses = (run.first_loss, self.last_loss, self.best_loss)
        first, last, best = ("none" if x is None else f"{x:.4g}" for x in losses)
        columns = ", ".join(f"{role} = {name}" for role, name in run.columns.items())
        rows = [
            ("read as", run.format and f"{run.format}, with {columns}"),
            *(("note", note) for note in run.notes),
            ("loss", f"{first} to {last} over {run.points} points; best {best}"),
            (
                "fall",
                fall and f"{fall.improvement:.1%}, or {fall.per_1000_steps:.3g} in 1000 steps",
            ),
            (
                "flat",
                flat and f"at {flat.level:.4g} from step {flat.first_step:g}, {flat.points} points",
            ),
            ("stability", f"{self.stability}, {self.spike_count} spikes"),
            ("overfitting", {True: "yes", False: "no", None: "unknown"}[self.overfitting]),
            ("healthy", "yes, no fault was found" if self.healthy else None),
        ]
        for advice in self.advice:
            rows.append((advice.category, f"priority {advice.priority}: {advice.evidence}."))
            impact = f" Impact: up to {100 * advice.impact:.3g}%." if advice.impact else ""
            rows += [("", advice.action), ("", f"Expect: {advice.effect}{impact}")]
        lines = (f"  {key:<13} {printable(value)}" for key, value in rows if value)
        since = "" if self.diverged_at is None else f" from step {self.diverged_at:.10g}"
        return "\n".join([f"{printable(run.name)}: {self.status}{since}", *lines])

    def plot(self) -> "Figure":
        """Returns a Matplotlib figure of the curves, with the plateau and spikes marked."""
        return plot_analyses([self])


def _trend_finding(run: Run, curve: Curve, status: Status, plateau: Plateau | None) -> Finding:
    if plateau:
        evidence = f"the loss has stayed at {plateau.level:.4g} since step {plateau.first_step:g}"
        return Finding(evidence, signs.share_since(run, plateau.first_step))
    late = curve.y[len(curve.y) // 2 :]
    level = max(curve.end, curve.y[-1]) if status == "diverging" else late.mean()
    low = min(curve.best, float(np.percentile(late, 5)))
    return Finding(
        f"the loss ends at {curve.y[-1]:.4g} against a best level of {curve.best:.4g}, and ranges "
        f"from {late.min():.4g} to {late.max():.4g} in the second half",
        float(level - low) / (float(max(abs(level), abs(low))) or 1.0),
    )


def _curve_findings(report: Analysis, curve: Curve) -> dict[str, Finding | None]:
    """The findings that follow from the shape of the training loss."""
    run, status, findings = report.run, report.status, dict[str, Finding | None]()
    if report.diverged_at is None:
        category = CATEGORIES.get(status, status)
        category = "warm-up" if report.plateau and report.warming_up else category
        findings[category] = _trend_finding(run, curve, status, report.plateau)
        findings["nonfinite"] = signs.not_finite(run.series["loss"], "losses")
    if report.underfitting:
        findings["underfitting"] = Finding("; ".join(report.underfitting), 1 - curve.improvement)
    count = report.spike_count
    if count:
        evidence = f"{count} of them, the first at step {report.spikes[0]:g}"
        findings["spikes"] = Finding(evidence, count / len(curve.y))
    if report.stability == "high variance":
        evidence = f"the noise is {curve.noise:.3g} at a loss of {curve.end:.4g}"
        findings["noise"] = Finding(evidence, curve.noise / curve.unit)
    return findings


def _partial_report(run: Run) -> tuple[Analysis, dict[str, Finding | None]]:
    """A report that lacks only the shape of the training loss, and the findings so far."""
    losses, validation = run.series["loss"].values, run.series.get("val_loss")
    failed, faults = find_failure(run), signs.precision_faults(run)
    lost, growth = resources.slowdown(run), resources.memory_growth(run)
    report = Analysis(
        run,
        "diverging" if failed else "unknown",
        last_loss=float(losses[-1]),
        nonfinite=int((~np.isfinite(losses)).sum()),
        stability="unstable" if failed else "unknown",
        precision_faults=tuple(fault.evidence for fault in faults),
        diverged_at=failed.step if failed else None,
        nonfinite_validation=int((~np.isfinite(validation.values)).sum()) if validation else 0,
        warming_up=signs.is_warming_up(run),
        slowdown=lost,
        memory_growth=growth,
    )
    findings = {"validation": signs.not_finite(validation, "validation losses")}
    if failed:
        findings["divergence"] = Finding(failed.evidence, 1.0)
    if faults:
        impact = max(fault.impact for fault in faults)
        findings["precision"] = Finding("; ".join(report.precision_faults), impact)
    if lost:
        findings["slowdown"] = Finding(f"the run is {lost:.0%} slower than it was early on", lost)
    if growth:
        evidence = f"memory use keeps rising, by {growth:.1%} so far"
        findings["memory"] = Finding(evidence, growth / (1 + growth))
    return report, findings


def _trend(
    curve: Curve, validation: Series | None, window: int, min_improvement: float, min_plateau: int
) -> tuple[Status, Plateau | None]:
    status, plateau = judge(curve, window, min_improvement, min_plateau)
    # The batches' noise can hide a fall that the validation loss shows.
    held_out = validation.finite() if validation else None
    if plateau is None or held_out is None or len(held_out.values) < 3:
        return status, plateau
    other, _ = judge(Curve.of(held_out), window, min_improvement, min_plateau)
    last = np.clip(held_out.values[-3:], -1e100, 1e100)
    falls_lately = other == "unknown" and (np.diff(last) < -0.01 * np.abs(last[1:])).all()
    return ("converging", None) if other == "converging" or falls_lately else (status, plateau)


def _finished(report: Analysis, findings: Mapping[str, Finding | None]) -> Analysis:
    advice, is_good = advise(findings), report.status in ("converging", "converged")
    healthy = is_good and all(each.priority == 4 for each in advice)
    return dataclasses.replace(report, advice=advice, healthy=healthy)


def analyze(
    run: RunLike,
    *,
    window: int = 20,
    min_improvement: float = 0.001,
    min_plateau: int = 10,
    overfit_gap: float = 0.05,
) -> Analysis:
    """Judges a training run's trend, stability, fit and precision, and gives advice.

    Every threshold on the loss is relative, so its unit does not matter.

    Args:
      run: One of the runs from `read_log`, a `History`, or a sequence of losses.
      window: The fewest points over which the recent trend is measured, unless that is more than
        half of the run. A run shorter than this gets a verdict only if its trend is plain.
      min_improvement: The smallest relative fall of the loss that counts as progress.
      min_plateau: The fewest points that make a plateau. A run shorter than `window` needs fewer,
        in proportion.
      overfit_gap: How far the validation loss must be above the training loss, as a share of the
        training loss, to count as overfitting.

    Returns:
      An `Analysis`.

    Examples:
      >>> from jmp_scale import dynamics
      >>> losses = [0.5 + 2 * 0.98**step for step in range(100)]
      >>> report = dynamics.analyze(losses)
      >>> report.status, report.healthy
      ('converging', True)
      >>> report = dynamics.analyze(losses + [float("nan")] * 5)
      >>> report.status, report.diverged_at
      ('diverging', 100.0)
    """
    for name, value, least in (
        ("window", window, 8),
        ("min_plateau", min_plateau, 1),
        ("min_improvement", min_improvement, 0),
        ("overfit_gap", overfit_gap, 0),
    ):
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, got {value}.")
    run = as_run(run)
    steps, losses = run.series["loss"]
    if not len(losses):
        return Analysis(run, "unknown")
    report, findings = _partial_report(run)
    # A zero that is logged after a failure stands for NaN, and is not a real loss.
    valid = np.isfinite(losses)
    if report.diverged_at is not None:
        valid &= (steps < report.diverged_at) | (losses != 0)
    if not valid.any():
        return dataclasses.replace(report, advice=advise(findings))
    rewards = reward.curve_of(run)
    if rewards and report.diverged_at is None:
        status, flat = judge(rewards, window, min_improvement, min_plateau)
        report = dataclasses.replace(report, status=status, best_loss=float(losses[valid].min()))
        findings["nonfinite"] = signs.not_finite(run.series["loss"], "losses")
        return _finished(report, findings | reward.findings(run, rewards, status, flat))
    curve = Curve.of(Series(steps[valid], losses[valid]))
    status, plateau, overfits = report.status, None, None
    if report.diverged_at is None:
        validation = run.series.get("val_loss")
        status, plateau = _trend(curve, validation, window, min_improvement, min_plateau)
        overfits, findings["overfitting"] = signs.overfitting(curve, validation, overfit_gap)
    spikes = signs.spikes(curve)
    is_too_early = report.warming_up or report.diverged_at is not None
    report = dataclasses.replace(
        report,
        status=status,
        best_loss=float(curve.y.min()),
        stability=signs.stability(curve, status, len(spikes) + report.nonfinite),
        spike_count=len(spikes),
        spikes=tuple(spikes[:_MAX_SPIKES].tolist()),
        efficiency=signs.efficiency(curve),
        plateau=plateau,
        overfitting=overfits,
        underfitting=() if is_too_early else tuple(signs.underfitting(run, curve, status, plateau)),
    )
    return _finished(report, findings | _curve_findings(report, curve))
