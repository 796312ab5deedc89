"""What every reader produces: sparse numeric columns."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

MOST_COLUMNS = 20_000
CHUNK_ROWS = 2000  # Rows held as Python objects at a time. More only feed the garbage collector.
NOT_CONSOLE = "Console output cannot be read: give a CSV, JSON or TensorBoard log."


class LogError(ValueError):
    """A log that cannot be read, with the cause."""


class Column(NamedTuple):
    rows: np.ndarray
    values: np.ndarray


@dataclasses.dataclass
class Table:
    """Collects the columns for which `wanted` is true. Text is kept as indices into `labels`."""

    wanted: Callable[[str], bool]
    format: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)
    names: dict[str, bool] = dataclasses.field(default_factory=dict)
    labels: dict[str, int] = dataclasses.field(default_factory=dict)
    # Why a column is unreadable. That matters only if the column is chosen.
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    _chunks: dict[str, list[Column]] = dataclasses.field(default_factory=dict)

    def wants(self, name: str) -> bool:
        if name not in self.names:
            if len(self.names) >= MOST_COLUMNS:
                raise LogError(f"it has over {MOST_COLUMNS} columns, which is the limit.")
            self.names[name] = self.wanted(name)
        return self.names[name]

    def add(self, name: str, rows: Any, values: Any) -> None:
        if len(rows):
            column = Column(np.asarray(rows, np.int64), np.asarray(values, np.float64))
            self._chunks.setdefault(name, []).append(column)

    def add_labels(self, name: str, rows: Any, texts: Sequence[Any]) -> None:
        self.add(
            name, rows, [self.labels.setdefault(str(t).strip(), len(self.labels)) for t in texts]
        )

    def columns(self) -> dict[str, Column]:
        return {
            name: Column(*map(np.concatenate, zip(*chunks, strict=True)))
            for name, chunks in self._chunks.items()
        }
