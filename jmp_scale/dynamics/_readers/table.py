"""What every reader produces: sparse numeric columns."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jmp_scale.dynamics._readers import names

MOST_COLUMNS, MOST_ALIKE = 20_000, 100
# How much is held as Python objects at a time. More only feeds the garbage collector.
CHUNK_ROWS, CHUNK_CHARACTERS = 2000, 2**18
Columns = dict[str, "Column"]


class LogError(ValueError):
    """A log that cannot be read, with the cause."""


class Column(NamedTuple):
    rows: np.ndarray
    values: np.ndarray


class Table:
    """Collects the columns that have a role or were asked for. Text is an index into `labels`."""

    def __init__(self, asked: dict[str, Sequence[str]], decimal: str | None) -> None:
        self.asked, self.decimal, self.format = asked, decimal, ""
        self.notes: list[str] = []
        self.names: dict[str, bool] = {}
        self.labels: dict[str, int] = {}
        self.faults: dict[str, str] = {}  # Why a column is unreadable, in case it is chosen.
        self.rounded: set[str] = set()  # The columns of steps that are written as `12K`.
        self._chunks: dict[str, list[Column]] = collections.defaultdict(list)
        self._alike: collections.Counter[object] = collections.Counter()

    def is_asked(self, name: str) -> bool:
        return any(names.answers(name, each) for asked in self.asked.values() for each in asked)

    def wants(self, name: str) -> bool:
        if name not in self.names:
            if len(self.names) >= MOST_COLUMNS:
                raise LogError(f"it has over {MOST_COLUMNS} columns, which is the limit.")
            run, metric = names.split_run(name)
            kind = run, (role := names.role(metric)), len(names.words(metric))
            # One of a loss or a norm for each layer is used at most. Validation sets are averaged.
            self._alike[kind] += 1
            is_spare = role != "val_loss" and self._alike[kind] > MOST_ALIKE
            is_used = role is not None and not (is_spare and names.qualifiers(metric))
            self.names[name] = is_used or self.is_asked(name)
        return self.names[name]

    def add(self, name: str, rows: Any, values: Any) -> None:
        if len(rows):
            self._chunks[name].append(Column(np.asarray(rows, np.int32), np.asarray(values, float)))

    def add_labels(self, name: str, rows: Any, texts: Sequence[Any]) -> None:
        codes = [self.labels.setdefault(str(text).strip(), len(self.labels)) for text in texts]
        self.add(name, rows, codes)

    def take(self) -> Columns:
        """Empties the table, so that a large log is not held twice."""
        parts = ((name, zip(*self._chunks.pop(name), strict=True)) for name in list(self._chunks))
        return {name: Column(*map(np.concatenate, pair)) for name, pair in parts}
