"""`analyze` and its report."""

import dataclasses
import math
from typing import Any

import numpy as np

from jmp_scale._common.report import Report, jsonable, printable
from jmp_scale.dynamics import _signs as signs
from jmp_scale.dynamics._advice import Advice, advise
from jmp_scale.dynamics._plot import plot_analyses
from jmp_scale.dynamics._run import Run, as_run
from jmp_scale.dynamics._trend import Curve, Plateau, Status, judge

_MOST_SPIKES = 100


@dataclasses.dataclass(frozen=True)
class Analysis(Report):
    """The verdict on a run.

    Attributes:
      run: The curves, and how they were read.
      status: Converging, converged, plateau, oscillating, diverging or unknown.
      last_loss: The last training loss.
      best_loss: The lowest one.
      nonfinite: How many of the losses are NaN or infinite.
      stability: Stable, high variance, unstable or unknown.
      spike_count: How often the loss leapt above its neighbours.
      spikes: The steps of the first hundred.
      efficiency: How fast the loss fell.
      plateau: The flat stretch at the end, if there is one.
      overfitting: None without validation data, or if that is inconclusive.
      underfitting: The signs of it.
      precision_faults: A collapsing loss scale, or many skips.
      advice: What to do, most urgent first.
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
        ]
        for advice in self.advice:
            rows.append((advice.category, f"priority {advice.priority}: {advice.evidence}."))
            rows += [("", advice.action), ("", f"Expect: {advice.effect}")]
        lines = (f"  {key:<13} {printable(value)}" for key, value in rows if value)
        return "\n".join([f"{printable(run.name)}: {self.status}", *lines])

    def plot(self) -> Any:
        """Returns a Matplotlib figure of the curves, with the plateau and spikes marked."""
        return plot_analyses([self])


def _trend_evidence(run: Run, curve: Curve, plateau: Plateau | None) -> str:
    steps, losses = run.series["loss"]
    if not math.isfinite(losses[-1]):
        return f"the loss is not finite after step {curve.steps[-1]:g}, up to step {steps[-1]:g}"
    if plateau:
        return f"the loss has stayed at {plateau.level:.4g} since step {plateau.first_step:g}"
    late = curve.y[len(curve.y) // 2 :]
    return (
        f"the loss ends at {losses[-1]:.4g} against a best level of {curve.best:.4g}, and ranges "
        f"from {late.min():.4g} to {late.max():.4g} in the second half"
    )


def analyze(
    run: Any,
    *,
    window: int = 20,
    min_improvement: float = 0.001,
    min_plateau: int = 10,
    overfit_gap: float = 0.05,
) -> Analysis:
    """Judges a run's trend, stability, fit and precision, and gives advice.

    Args:
      run: One of the runs from `read_log`, a `History`, or a sequence of losses.
      window: The fewest points over which the recent trend is measured. A shorter run gets a
        verdict only if its trend is plain.
      min_improvement: The smallest relative fall that counts as progress.
      min_plateau: The fewest points that make a plateau.
      overfit_gap: How far validation loss must be above training loss to count as overfitting.
    """
    for name, value, least in (
        *(("window", window, 8), ("min_plateau", min_plateau, 1)),
        *(("min_improvement", min_improvement, 0), ("overfit_gap", overfit_gap, 0)),
    ):
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, got {value}.")
    run = as_run(run)
    losses = run.series["loss"].values
    if not len(losses):
        return Analysis(run, "unknown")
    faults, last = tuple(signs.precision_faults(run)), float(losses[-1])
    findings = {"precision": "; ".join(faults)}
    bad_steps = run.series["loss"].steps[~np.isfinite(losses)]
    if len(bad_steps) == len(losses):
        advice = advise({**findings, "divergence": f"all {len(losses)} losses are not finite"})
        return Analysis(
            run,
            "diverging",
            last_loss=last,
            nonfinite=len(losses),
            stability="unstable",
            precision_faults=faults,
            advice=advice,
        )
    curve = Curve.of(run.series["loss"])
    status: Status = "diverging"
    plateau, overfits = None, None
    if math.isfinite(last):
        status, plateau = judge(curve, window, min_improvement, min_plateau)
        overfits, findings["overfitting"] = signs.overfitting(
            curve, run.series.get("val_loss"), overfit_gap
        )
    spikes = signs.spikes(curve)
    stability = signs.stability(curve, status, len(spikes) + len(bad_steps))
    underfitting = tuple(signs.underfitting(run, curve, status, plateau))
    category = {"diverging": "divergence", "oscillating": "oscillation", "converged": "convergence"}
    findings[category.get(status, status)] = _trend_evidence(run, curve, plateau)
    findings["underfitting"] = "; ".join(underfitting)
    if len(bad_steps) and math.isfinite(last):
        findings["nonfinite"] = (
            f"{len(bad_steps)} losses are not finite, the first at step {bad_steps[0]:g}"
        )
    if len(spikes):
        findings["spikes"] = f"{len(spikes)} of them, the first at step {spikes[0]:g}"
    if stability == "high variance":
        findings["noise"] = f"the noise is {curve.noise:.3g} at a loss of {curve.end:.4g}"
    return Analysis(
        run=run,
        status=status,
        last_loss=last,
        best_loss=float(curve.y.min()),
        nonfinite=len(bad_steps),
        stability=stability,
        spike_count=len(spikes),
        spikes=tuple(spikes[:_MOST_SPIKES].tolist()),
        efficiency=signs.efficiency(curve),
        plateau=plateau,
        overfitting=overfits,
        underfitting=underfitting,
        precision_faults=faults,
        advice=advise(findings),
    )
