"""Recording a run from inside its loop."""

import collections
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jmp_scale.dynamics._analysis import Analysis, analyze
from jmp_scale.dynamics._run import Run, Series

Record = dict[str, Any]

_MAX_PENDING = 256
_FROM_STATS = ("loss_scale", "skipped", "grad_norm")


class History:
    """Records a run from inside its training loop, in bounded memory.

    Pass device arrays as they are. They are read once they are ready, so recording does not make
    the loop wait for the device, unless it gets 256 records ahead.

    When the history is full it drops every other record, and from then on keeps half as many of the
    new ones. So it always spans the whole run, up to the latest record, but it may lose a one-step
    spike. A value that only a dropped record had, such as a validation loss, moves to the record
    before it.

    Args:
      capacity: The most records to keep.

    Attributes:
      verdicts: The step and status from each call of `analyze`, up to `capacity` of them.

    Examples:
      >>> from jmp_scale import dynamics
      >>> history = dynamics.History(capacity=100)
      >>> for step in range(1000):
      ...     history.record(step, 0.5 + 2 * 0.98**step)
      >>> len(history.records), round(history.best_loss, 3)
      (64, 0.5)
      >>> history.analyze().status
      'converged'
    """

    def __init__(self, capacity: int = 1000) -> None:
        if not isinstance(capacity, int) or capacity < 4:
            raise ValueError(f"capacity must be a whole number, 4 or more, got {capacity!r}.")
        self._capacity = capacity
        self.clear()

    def clear(self) -> None:
        """Forgets all records and verdicts."""
        self._pending: collections.deque[Record] = collections.deque()
        self._kept: list[Record] = []
        self._latest: Record | None = None
        self._best: Record | None = None
        self._count, self._stride = 0, 1
        self.verdicts: collections.deque[tuple[int, str]] = collections.deque(maxlen=self._capacity)

    def record(
        self,
        step: ArrayLike,
        loss: ArrayLike,
        *,
        val_loss: ArrayLike | None = None,
        accuracy: ArrayLike | None = None,
        learning_rate: ArrayLike | None = None,
        batch_size: ArrayLike | None = None,
        throughput: ArrayLike | None = None,
        memory: ArrayLike | None = None,
        utilization: ArrayLike | None = None,
        stats: Any = None,
        timestamp: ArrayLike | None = None,
    ) -> None:
        """Adds the scalars of one step. Call it outside `jax.jit`.

        Args:
          step: The step's number.
          loss: The training loss.
          val_loss: The validation loss, at the steps that have one.
          accuracy: The accuracy, from 0 to 1 or in percent.
          learning_rate: The learning rate, which shows whether the run is still warming up.
          batch_size: The batch size. Speed and memory are compared only at the latest batch size.
          throughput: The speed in any unit, such as tokens a second.
          memory: The memory in use, in any unit.
          utilization: The device's utilization. It is stored, but not analysed.
          stats: The result of `jmp_scale.stats(state)`, or a step's metrics. The loss scale, the
            count of skipped steps and the gradient norm are taken from it.
          timestamp: The time in seconds, as from `time.time()`. If there is no `throughput`, a
            slowdown is found from this.
        """
        if timestamp is not None and np.asarray(timestamp).dtype.kind not in "iuf":
            raise TypeError(f"timestamp must be in seconds, as time.time() is, got {timestamp!r}.")
        values = {
            "step": step,
            "loss": loss,
            "val_loss": val_loss,
            "accuracy": accuracy,
            "learning_rate": learning_rate,
            "batch_size": batch_size,
            "throughput": throughput,
            "memory": memory,
            "utilization": utilization,
            "timestamp": timestamp,
        }
        if stats is not None:
            fields = stats if isinstance(stats, dict) else stats._asdict()
            values.update({name: fields.get(name) for name in _FROM_STATS})
        given = {k: v for k, v in values.items() if v is not None or k in ("step", "loss")}
        self._pending.append({name: _checked_scalar(name, value) for name, value in given.items()})
        while self._pending and (len(self._pending) > _MAX_PENDING or _is_ready(self._pending[0])):
            self._read_oldest()

    def _read_oldest(self) -> None:
        record = {name: np.asarray(value).item() for name, value in self._pending.popleft().items()}
        if math.isfinite(record["loss"]) and (
            not self._best or record["loss"] < self._best["loss"]
        ):
            self._best = record
        if self._latest is not None:
            self._keep(self._latest, self._count - 1)
        self._latest, self._count = record, self._count + 1

    def _keep(self, record: Record, index: int) -> None:
        """Keeps one record in `_stride`, and merges each of the others into the last one kept."""
        if index % self._stride:
            self._kept[-1] = record | self._kept[-1]
            return
        self._kept.append(record)
        if len(self._kept) >= self._capacity:
            pairs = zip(self._kept[::2], [*self._kept[1::2], {}], strict=False)
            self._kept, self._stride = [second | first for first, second in pairs], 2 * self._stride

    def _read_all(self) -> None:
        while self._pending:
            self._read_oldest()

    @property
    def records(self) -> list[Record]:
        """The kept records, oldest first. Reading them waits for the device."""
        self._read_all()
        return [dict(r) for r in (*self._kept, self._latest) if r is not None]

    @property
    def best_loss(self) -> float | None:
        """The lowest finite loss that was ever recorded, even if its record was dropped."""
        self._read_all()
        return self._best["loss"] if self._best else None

    @property
    def steps_since_best(self) -> int | None:
        """The number of steps from the best loss to the latest record."""
        self._read_all()
        return self._latest["step"] - self._best["step"] if self._best and self._latest else None

    def _to_run(self) -> Run:
        records, series = self.records, {}
        for name in {"loss"}.union(*records) - {"step"}:
            pairs = np.array([(r["step"], r[name]) for r in records if name in r], float)
            series[name] = Series(*pairs.reshape(-1, 2).T)
        return Run("history", series, self._count, records[0]["loss"] if records else None)

    def analyze(self, **settings: Any) -> Analysis:
        """Calls `analyze` on the run so far with these settings, and adds to `verdicts`."""
        analysis = analyze(self, **settings)
        if self._latest:
            self.verdicts.append((self._latest["step"], analysis.status))
        return analysis

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the records as JSON lines, which `read_log` and `jmp-scale analyze` read."""
        Path(path).write_text("".join(json.dumps(record) + "\n" for record in self.records))


def _checked_scalar(name: str, value: Any) -> Any:
    jax = sys.modules.get("jax")  # If it is not loaded, no value can be its array.
    if jax and isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced. Return it from the jitted step, and record it outside.")
    if value is None or isinstance(value, str) or np.ndim(value) != 0:
        raise ValueError(f"{name} must be a single number, got {value!r}.")
    # A copy, as the next step may be given the original's buffer.
    return jax.numpy.copy(value) if jax and isinstance(value, jax.Array) else np.array(value)


def _is_ready(record: Record) -> bool:
    return all(value.is_ready() for value in record.values() if hasattr(value, "is_ready"))
