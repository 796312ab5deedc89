"""Splitting a table's columns by run, by metric and by phase."""

from collections.abc import Sequence

import numpy as np

from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.choose import same
from jmp_scale.dynamics._readers.table import Column, LogError

MOST_RUNS = 1000
Columns = dict[str, Column]


def _only(columns: Columns, rows: np.ndarray, invert: bool = False) -> Columns:
    masks = {name: np.isin(column.rows, rows, invert=invert) for name, column in columns.items()}
    return {
        n: Column(columns[n].rows[m], columns[n].values[m]) for n, m in masks.items() if m.any()
    }


def _named(columns: Columns, keys: Sequence[str]) -> list[str]:
    return [name for key in keys for name in columns if names.plain(name) == key]


def _groups(columns: Columns, name: str, labels: list[str]) -> dict[str, np.ndarray]:
    """The rows for each label in a column."""
    rows, codes = columns[name]
    if len(found := np.unique(codes)) > MOST_RUNS:
        raise LogError(f"the column {name!r} has over {MOST_RUNS} labels, which is the limit.")
    return {labels[int(code)]: rows[codes == code] for code in found}


def _by_metric(columns: Columns, labels: list[str]) -> Columns:
    """Widens a long table, which has one row for each step and metric."""
    value = next((name for name in columns if names.role(name) == "value"), None)
    if not value or not (tags := _named(columns, names.TAGS)):
        return columns
    wide = {name: column for name, column in columns.items() if name != value}
    for tag, rows in _groups(columns, tags[0], labels).items():
        wide.update(_only({tag: columns[value]}, rows))
    return wide


def _by_phase(columns: Columns, labels: list[str]) -> Columns:
    """Moves the losses in validation rows to columns of their own, such as `val/loss`."""
    mixed = [
        name
        for name in columns
        if names.role(name) in ("loss", "accuracy", "value") and not names.is_held_out(name)
    ]
    for phase in _named(columns, names.PHASES):
        rows, codes = columns[phase]
        found = np.unique(codes)
        for code in found if 1 < len(found) <= MOST_RUNS else ():
            if names.is_held_out(label := labels[int(code)]):
                own = {name: columns[name] for name in mixed if name in columns}
                held = _only(own, rows[codes == code])
                columns = {
                    **{name: column for name, column in columns.items() if name not in own},
                    **_only(own, rows[codes == code], invert=True),
                    **{f"{label}/{name}": column for name, column in held.items()},
                }
    return columns


def _by_label(columns: Columns, labels: list[str]) -> dict[str, np.ndarray]:
    """The rows of each run, if a column tells runs apart."""
    for name in _named(columns, names.RUNS):
        if len(groups := _groups(columns, name, labels)) > 1:
            return groups
    for name in _named(columns, names.REPEATS):
        if 1 < len(np.unique(columns[name].values)) <= len(columns[name].rows) / 5:
            return {f"{name} {key}": rows for key, rows in _groups(columns, name, labels).items()}
    return {}


def split_runs(columns: Columns, labels: list[str], asked: Sequence[str]) -> dict[str, Columns]:
    """The columns of each run. A log of one run gives it an empty name."""
    columns = _by_phase(_by_metric(columns, labels), labels)
    if by_label := _by_label(columns, labels):
        return {label: _only(columns, rows) for label, rows in by_label.items()}
    runs: dict[str, Columns] = {}
    for name, column in columns.items():
        run, metric = names.split_run(name)
        is_asked = any(same(name, wanted) for wanted in asked)
        runs.setdefault(run or "", {})[name if is_asked else metric] = column
    shared = runs.pop("", {})
    if len(runs) > MOST_RUNS:
        raise LogError(f"it has over {MOST_RUNS} runs, which is the limit.")
    return {run: {**own, **shared} for run, own in runs.items()} or {"": shared}
