"""Building runs from a table, with each run's records in order."""

import functools
from collections.abc import Iterator

import numpy as np

from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.choose import Selection, choose
from jmp_scale.dynamics._readers.split import split_runs
from jmp_scale.dynamics._readers.steps import spread
from jmp_scale.dynamics._readers.table import Column, Columns, LogError, Table
from jmp_scale.dynamics._run import Run, Series


def _steps_at(column: Column, rows: np.ndarray) -> np.ndarray | None:
    """The column's values in these rows, if it has a usable step in each."""
    at = np.searchsorted(column.rows, rows).clip(max=len(column.rows) - 1)
    steps = column.values[at]
    return steps if (column.rows[at] == rows).all() and (np.abs(steps) < 1e18).all() else None


def _step_column(columns: Columns, rows: np.ndarray, table: Table, notes: list[str]) -> str | None:
    for asked in table.asked["step"]:
        name = next((name for name in columns if names.same(name, asked)), None)
        if name is None or _steps_at(columns[name], rows) is None:
            raise LogError(f"the column {asked!r} lacks a step for some of the losses.")
        return name
    ranked = [n for key in names.STEPS for n in columns if names.plain(n) == key]
    found = {n: steps for n in ranked if (steps := _steps_at(columns[n], rows)) is not None}
    epochs = next((steps for n, steps in found.items() if "epoch" in names.plain(n)), None)
    for name, steps in found.items():
        moves = np.diff(steps)
        restarts = epochs is not None and ((moves < 0) & (np.diff(epochs) > 0)).any()
        if (moves == 0).sum() >= max(len(steps) / 3, 2):
            notes.append(f"{name!r} mostly repeats, so it is not used as the step.")
        elif restarts and moves.max() > 0:
            notes.append(f"{name!r} starts again in each epoch, so it is not used as the step.")
        else:
            return name
    return None


def _in_time_order(steps: np.ndarray) -> tuple[np.ndarray | slice, list[str]]:
    moves = np.diff(steps)
    backs = (moves < 0).sum()
    if backs and (moves <= 0).all():
        return slice(None, None, -1), ["The rows are newest first, and were reversed."]
    if backs > max(len(moves) / 5, 2) or (backs > 1 and len(np.unique(steps)) == len(steps)):
        return np.argsort(steps, kind="stable"), ["The rows are out of order, and were sorted."]
    return slice(None), []


def _latest(series: Series) -> Series:
    """Drops what a resumed run went back over."""
    ahead = np.minimum.accumulate(series.steps[::-1])[::-1]
    keep = np.append(series.steps[:-1] < ahead[1:], True)
    return series if keep.all() else Series(series.steps[keep], series.values[keep])


def _raw(column: Column, step: Column | None, loss_rows: np.ndarray) -> Series:
    """A row with no step of its own takes the last one before it."""
    known = step or Column(loss_rows, np.arange(len(loss_rows), dtype=float))
    steps = known.values[(np.searchsorted(known.rows, column.rows, "right") - 1).clip(0)]
    usable = np.abs(steps) < 1e18
    return Series(steps[usable], column.values if usable.all() else column.values[usable])


def _combined(choice: Selection, parts: list[Series]) -> Series:
    if len(parts) == 1:
        return parts[0]
    if not all(np.array_equal(part.steps, parts[0].steps) for part in parts):
        parts = [_latest(part) for part in parts]
        steps = functools.reduce(np.intersect1d, (part.steps for part in parts))
        parts = [Series(steps, part.values[np.isin(part.steps, steps)]) for part in parts]
    with np.errstate(all="ignore"):
        total = np.sum([part.values for part in parts], axis=0)
    return Series(parts[0].steps, total / len(parts) if choice.mean else total)


def _losses_notes(steps: np.ndarray, kept: np.ndarray, later: np.ndarray) -> Iterator[str]:
    """What was repeated among the losses' steps, and what is missing from the `later` rows."""
    dropped = f"{len(steps) - len(kept)} records at repeated steps give way to later ones."
    if ((np.diff(steps) < 0) & (steps[1:] <= steps[0])).any():
        yield f"The steps start over: {dropped} Tell separate runs apart in a column named 'run'."
    elif len(steps) > len(kept):
        yield f"The run was resumed: {dropped}"
    # pandas writes NaN as an empty cell and strict JSON as null, which hides a divergence.
    if len(kept) > 1 and len(later) > 2 and later[-1] - kept[-1] > 2 * np.diff(kept).max():
        ending = f"The losses end at step {kept[-1]:g}, but {len(later)} more rows follow."
        yield f"{ending} If their empty losses stand for NaN, the run has diverged."


def _run(name: str, file: str, columns: Columns, chosen: dict[str, Selection], table: Table) -> Run:
    notes, rows = list(table.notes), columns[chosen["loss"].columns[0]].rows
    faults = {names.split_run(key)[1]: fault for key, fault in table.faults.items()} | table.faults
    for rounded in table.rounded & columns.keys():
        columns = {**columns, rounded: spread(columns[rounded])}
        notes.append(f"{rounded!r} is rounded, as in 12K, so the steps between are estimates.")
    step = _step_column(columns, rows, table, notes)
    if step is None and (faulty := [name for name in faults if names.role(name) == "step"]):
        raise LogError(faults[faulty[0]])
    series, points, first = {}, 0, None
    for role, choice in chosen.items():
        fault = next((faults[column] for column in choice.columns if column in faults), None)
        if fault:
            if role.endswith("loss"):
                raise LogError(fault)
            notes.append(f"The {role} is ignored: {fault}")
            continue
        parts = [_raw(columns[c], columns[step] if step else None, rows) for c in choice.columns]
        if not all(len(p.steps) for p in parts) or not len((raw := _combined(choice, parts)).steps):
            continue
        order, note = _in_time_order(raw.steps)
        series[role] = _latest(Series(raw.steps[order], raw.values[order]))
        if role == "loss":
            points, first = len(raw.steps), float(raw.values[order][0])
            # Runs that share their rows, as in a W&B export, simply differ in length.
            later = columns[step].values[columns[step].rows > rows[-1]] if step and not name else ()
            notes += [*note, *_losses_notes(raw.steps[order], series[role].steps, np.array(later))]
    if "loss" not in series:
        raise LogError(f"the parts of the loss ({chosen['loss']}) share no step.")
    if "val_loss" not in series and (left := [n for n in columns if names.role(n) == "val_loss"]):
        notes.append(f"No validation loss is used. Choose one with --val-loss, from {left[:10]}.")
    if "reward" in series:
        notes.append(
            "It is judged by its reward. To judge its loss instead, name that with --loss."
        )
    used = {"step": step or "the row number", **{role: str(chosen[role]) for role in series}}
    return Run(name or file, series, points, first, table.format, used, tuple(notes))


def assemble(table: Table, file_name: str) -> list[Run]:
    known = [*table.names, *table.labels]
    listing = ", ".join(map(repr, known[:20])) + (", ..." if len(known) > 20 else "")
    for wanted in (name for asked in table.asked.values() for name in asked):
        if not any(names.answers(name, wanted) for name in known):
            raise LogError(f"it has no column {wanted!r}. It has: {listing}.")
    runs = []
    for name, columns in split_runs(table).items():
        chosen = choose(columns, table.asked["loss"], table.asked["val_loss"])
        if chosen:
            runs.append(_run(name, file_name, columns, chosen, table))
    if not runs:
        raise LogError(f"it holds no training loss. Choose a column with --loss, from: {listing}.")
    return runs
