"""The curves of one run."""

import dataclasses
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike


class Series(NamedTuple):
    """One curve of a run.

    Attributes:
      steps: The steps, in order.
      values: The value at each step.
    """

    steps: np.ndarray
    values: np.ndarray

    def finite(self) -> "Series":
        """Returns the curve without its NaN and infinite values."""
        keep = np.isfinite(self.values)
        return Series(self.steps[keep], self.values[keep])


@dataclasses.dataclass(frozen=True)
class Run:
    """The curves of one training run, and how `read_log` read them.

    Attributes:
      name: The run's name in the log, or else the file's name.
      series: The curves by role: `loss`, and any of `val_loss`, `accuracy`, `learning_rate`,
        `loss_scale`, `skipped`, `overflow`, `grad_norm` and `reward`. A `History` adds all that it
        records.
      points: How many training losses were read, counting any that a resumed run replaced.
      first_loss: The first of those losses.
      format: The file's format.
      columns: The column that was chosen for each role.
      notes: Anything unusual that was noticed while reading, such as a resumed run.
    """

    name: str
    series: dict[str, Series]
    points: int
    first_loss: float | None
    format: str | None = None
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def values(self, role: str) -> np.ndarray:
        """Returns the finite values of a curve, or an empty array if the run lacks that curve."""
        return self.series[role].finite().values if role in self.series else np.zeros(0)


@runtime_checkable
class _RunSource(Protocol):
    """A `History`, whose module imports this one."""

    def _to_run(self) -> Run: ...


RunLike = Run | _RunSource | ArrayLike


def as_run(source: RunLike, name: str = "run") -> Run:
    """Accepts a `Run`, a `History`, or a sequence of losses."""
    if isinstance(source, Run):
        return source
    if isinstance(source, _RunSource):
        return source._to_run()
    try:
        losses = np.asarray(source, np.float64)
    except (TypeError, ValueError):
        losses = np.zeros(())
    if losses.ndim != 1:
        raise TypeError(
            f"{name} must be one run, as read_log(path)[0], or a History or a list of losses."
        )
    series = {"loss": Series(np.arange(len(losses), dtype=float), losses)}
    return Run(name, series, len(losses), float(losses[0]) if len(losses) else None)
