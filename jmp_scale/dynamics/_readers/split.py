"""Splitting a table's columns by run, by metric and by phase."""

import numpy as np

from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.table import Column, Columns, LogError, Table

MOST_RUNS = 1000


def _only(columns: Columns, rows: np.ndarray, invert: bool = False) -> Columns:
    masks = ((n, c, np.isin(c.rows, rows, invert=invert)) for n, c in columns.items())
    return {name: Column(c.rows[mask], c.values[mask]) for name, c, mask in masks if mask.any()}


def _named(columns: Columns, keys: tuple[str, ...]) -> list[str]:
    return [name for key in keys for name in columns if names.plain(name) == key]


def _groups(columns: Columns, name: str, labels: list[str]) -> dict[str, np.ndarray]:
    """The rows for each label in a column."""
    rows, codes = columns[name]
    found = np.unique(codes)
    if len(found) > MOST_RUNS:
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
    curves = [name for name in columns if names.role(name) in ("loss", "accuracy", "value")]
    for phase in _named(columns, names.PHASES):
        is_phase = 1 < len(np.unique(columns[phase].values)) <= MOST_RUNS
        for label, rows in _groups(columns, phase, labels).items() if is_phase else ():
            if names.is_held_out(label):
                own = {n: columns[n] for n in curves if n in columns and not names.is_held_out(n)}
                columns = {name: column for name, column in columns.items() if name not in own}
                columns |= _only(own, rows, invert=True)
                columns |= {f"{label}/{name}": c for name, c in _only(own, rows).items()}
    return columns


def _by_label(columns: Columns, labels: list[str]) -> dict[str, np.ndarray]:
    """The rows of each run, if a column tells runs apart."""
    for name in _named(columns, names.RUNS):
        groups = _groups(columns, name, labels)
        if len(groups) > 1:
            return groups
    for name in _named(columns, names.REPEATS):
        if 1 < len(np.unique(columns[name].values)) <= len(columns[name].rows) / 5:
            return {f"{name} {key}": rows for key, rows in _groups(columns, name, labels).items()}
    return {}


def split_runs(table: Table) -> dict[str, Columns]:
    """The columns of each run. A log of one run gives it an empty name."""
    labels, asked = list(table.labels), (*table.asked["loss"], *table.asked["val_loss"])
    columns = _by_phase(_by_metric(table.take(), labels), labels)
    by_label = _by_label(columns, labels)
    if by_label:
        return {label: _only(columns, rows) for label, rows in by_label.items()}
    runs: dict[str, Columns] = {}
    for name, column in columns.items():
        run, metric = names.split_run(name)
        is_asked = any(names.same(name, wanted) for wanted in asked)
        runs.setdefault(run or "", {})[name if is_asked else metric] = column
    shared = runs.pop("", {})
    if len(runs) > MOST_RUNS:
        raise LogError(f"it has over {MOST_RUNS} runs, which is the limit.")
    return {run: {**own, **shared} for run, own in runs.items()} or {"": shared}
