"""Drawing analysed runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from jmp_scale._common.extras import new_figure
from jmp_scale._common.report import printable
from jmp_scale.dynamics._run import Run, Series
from jmp_scale.dynamics._trend import Plateau, Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANELS = 24


class Judged(Protocol):
    """What a plot shows of an `Analysis`."""

    @property
    def run(self) -> Run: ...
    @property
    def status(self) -> Status: ...
    @property
    def plateau(self) -> Plateau | None: ...
    @property
    def spikes(self) -> tuple[float, ...]: ...
    @property
    def diverged_at(self) -> float | None: ...


def _downsampled(series: Series) -> Series:
    """Keeps the low and the high of each of 2000 pieces, so that spikes still show."""
    steps, values = series.finite()
    values = np.clip(values, -1e100, 1e100)
    if len(values) <= 4000:
        return Series(steps, values)
    starts = np.linspace(0, len(values), 2000, endpoint=False).astype(int)
    ends = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return Series(np.repeat(steps[starts], 2), np.stack(ends, 1).ravel())


def _draw(axes: "Axes", analysis: Judged) -> None:
    series, name = analysis.run.series, printable(analysis.run.name)
    drawn = {role: _downsampled(series[role]) for role in ("loss", "val_loss") if role in series}
    for role, curve in drawn.items():
        axes.plot(*curve, linewidth=1, label={"loss": "training", "val_loss": "validation"}[role])
    losses = np.concatenate([curve.values for curve in drawn.values()])
    if len(losses) and 0 < 20 * losses.min() < losses.max():
        axes.set_yscale("log")
    steps, values = series["loss"]
    if analysis.plateau:
        axes.axvspan(analysis.plateau.first_step, steps[-1], color="0.92", label="flat")
    if analysis.spikes:
        heights = np.interp(analysis.spikes, *series["loss"].finite())
        axes.plot(analysis.spikes, heights, "x", color="C3", label="spike")
    if not np.isfinite(values).all():
        axes.axvline(steps[~np.isfinite(values)][0], color="C3", label="first not finite")
    elif analysis.diverged_at is not None:
        axes.axvline(analysis.diverged_at, color="C3", label="diverged")
    if "loss_scale" in series:
        scales = _downsampled(series["loss_scale"])
        twin = axes.twinx()
        twin.plot(scales.steps, np.log2(scales.values.clip(1e-45)), ":", color="0.5")
        twin.set_ylabel("log2 of the loss scale (dotted)")
    name = name if len(name) <= 50 else f"...{name[-47:]}"
    axes.set_title(f"{name}: {analysis.status}", parse_math=False, usetex=False, fontsize=10)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(loc="upper right", fontsize=8)


def plot_analyses(analyses: Sequence[Judged]) -> "Figure":
    if len(analyses) > _MAX_PANELS:
        raise ValueError(f"A plot holds {_MAX_PANELS} runs at most, not {len(analyses)}.")
    columns = min(len(analyses), 2)
    rows = -(-len(analyses) // columns)
    figure = new_figure(6.5 * columns, 3.5 * rows)
    for i, analysis in enumerate(analyses, 1):
        _draw(figure.add_subplot(rows, columns, i), analysis)
    return figure
