"""Building runs from a table, with each run's records in order."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.choose import Choice, choose, same
from jmp_scale.dynamics._readers.split import Columns, split_runs
from jmp_scale.dynamics._readers.table import Column, LogError, Table
from jmp_scale.dynamics._run import Run, Series


@dataclasses.dataclass(frozen=True)
class Request:
    """The columns that the user named."""

    loss: Sequence[str] = ()
    val_loss: Sequence[str] = ()
    step: Sequence[str] = ()


def _steps_at(column: Column, rows: np.ndarray) -> np.ndarray | None:
    """The column's values in these rows, if it has a usable step in each."""
    at = np.searchsorted(column.rows, rows).clip(max=len(column.rows) - 1)
    steps = column.values[at]
    return steps if (column.rows[at] == rows).all() and (np.abs(steps) < 1e18).all() else None


def _step_column(
    columns: Columns, rows: np.ndarray, request: Request, notes: list[str]
) -> str | None:
    if request.step:
        name = next((name for name in columns if same(name, request.step[0])), None)
        if name is None or _steps_at(columns[name], rows) is None:
            raise LogError(f"the column {request.step[0]!r} lacks a step for some of the losses.")
        return name
    ranked = [n for key in names.STEPS for n in columns if names.plain(n) == key]
    found = {n: steps for n in ranked if (steps := _steps_at(columns[n], rows)) is not None}
    epochs = next((steps for n, steps in found.items() if "epoch" in names.plain(n)), None)
    for name, steps in found.items():
        moves = np.diff(steps)
        if (moves == 0).sum() >= max(len(steps) / 3, 2):
            notes.append(f"{name!r} mostly repeats, so it is not used as the step.")
        elif (
            epochs is not None
            and ((moves < 0) & (np.diff(epochs) > 0) & (moves.max(initial=0) > 0)).any()
        ):
            notes.append(f"{name!r} starts again in each epoch, so it is not used as the step.")
        else:
            return name
    return None


def _in_time_order(steps: np.ndarray) -> tuple[np.ndarray, str | None]:
    moves = np.diff(steps)
    if (moves < 0).any() and (moves <= 0).all():
        return np.arange(len(steps))[::-1], "The rows are newest first, and were reversed."
    if (moves < 0).sum() > max(len(moves) / 5, 2) or (
        (moves < 0).any() and len(np.unique(steps)) == len(steps) and (moves < 0).sum() > 1
    ):
        return np.argsort(steps, kind="stable"), "The rows are out of order, and were sorted."
    return np.arange(len(steps)), None


def _latest(series: Series) -> Series:
    """Drops what a resumed run went back over."""
    ahead = np.minimum.accumulate(series.steps[::-1])[::-1]
    keep = np.append(series.steps[:-1] < ahead[1:], True)
    return Series(series.steps[keep], series.values[keep])


def _raw(column: Column, step: Column | None, loss_rows: np.ndarray) -> Series:
    """A row with no step of its own takes the last one before it."""
    known = step or Column(loss_rows, np.arange(len(loss_rows), dtype=float))
    steps = known.values[(np.searchsorted(known.rows, column.rows, "right") - 1).clip(0)]
    usable = np.abs(steps) < 1e18
    return Series(steps[usable], column.values[usable])


def _combined(choice: Choice, parts: list[Series]) -> Series:
    if len(parts) == 1:
        return parts[0]
    if not all(np.array_equal(part.steps, parts[0].steps) for part in parts):
        parts = [_latest(part) for part in parts]
        steps = functools.reduce(np.intersect1d, (part.steps for part in parts))
        parts = [Series(steps, part.values[np.isin(part.steps, steps)]) for part in parts]
    with np.errstate(all="ignore"):
        total = np.sum([part.values for part in parts], axis=0)
    return Series(parts[0].steps, total / len(parts) if choice.mean else total)


def _repeats_note(steps: np.ndarray, kept: np.ndarray) -> str | None:
    if not (repeated := len(steps) - len(kept)):
        return None
    if ((np.diff(steps) < 0) & (steps[1:] <= steps[0])).any():
        return (
            f"The steps start over, so {repeated} records give way to the last attempt. If these "
            "are separate runs, tell them apart in a column named 'run'."
        )
    return f"The run was resumed: {repeated} records at repeated steps give way to later ones."


def _missing_note(columns: Columns, step: str, rows: np.ndarray, steps: np.ndarray) -> str | None:
    """pandas writes NaN as an empty cell and strict JSON as null, which hides a divergence."""
    later = columns[step].values[columns[step].rows > rows[-1]]
    if len(steps) < 2 or len(later) < 3 or not later[-1] - steps[-1] > 2 * np.diff(steps).max():
        return None
    return (
        f"The losses end at step {steps[-1]:g}, but {len(later)} more rows follow. If their empty "
        "losses stand for NaN, the run has diverged."
    )


def _run(
    name: str, columns: Columns, chosen: dict[str, Choice], table: Table, request: Request
) -> Run:
    notes, rows = list(table.notes), columns[chosen["loss"].columns[0]].rows
    faults = {names.split_run(key)[1]: fault for key, fault in table.faults.items()} | table.faults
    for role, choice in list(chosen.items()):
        if fault := next((faults[column] for column in choice.columns if column in faults), None):
            if role.endswith("loss"):
                raise LogError(fault)
            notes.append(f"The {role} is ignored: {fault}")
            del chosen[role]
    step = _step_column(columns, rows, request, notes)
    if step is None and (
        fault := next((f for n, f in faults.items() if names.role(n) == "step"), None)
    ):
        raise LogError(fault)
    series, points, first = {}, 0, None
    for role, choice in chosen.items():
        parts = [
            _raw(columns[column], columns[step] if step else None, rows)
            for column in choice.columns
        ]
        if not all(len(part.steps) for part in parts) or not len(
            (raw := _combined(choice, parts)).steps
        ):
            continue
        order, note = _in_time_order(raw.steps)
        series[role] = _latest(Series(raw.steps[order], raw.values[order]))
        if role == "loss":
            points, first = len(order), float(raw.values[order[0]])
            notes += filter(None, [note, _repeats_note(raw.steps[order], series[role].steps)])
    if "loss" not in series:
        raise LogError(f"the parts of the loss ({chosen['loss']}) share no step.")
    # Runs that share their rows, as in a W&B export, simply differ in length.
    if step and not name and (note := _missing_note(columns, step, rows, series["loss"].steps)):
        notes.append(note)
    used = {"step": step or "the row number", **{role: str(chosen[role]) for role in series}}
    return Run(name, series, points, first, table.format, used, tuple(notes))


def assemble(table: Table, file_name: str, request: Request) -> list[Run]:
    known = [*table.names, *table.labels]
    listing = ", ".join(map(repr, known[:20])) + ", ..." * (len(known) > 20)
    for wanted in (*request.loss, *request.val_loss, *request.step):
        if not any(same(wanted, n) or same(wanted, names.split_run(n)[1]) for n in known):
            raise LogError(f"it has no column {wanted!r}. It has: {listing}.")
    parts = split_runs(table.columns(), list(table.labels), (*request.loss, *request.val_loss))
    runs = [
        dataclasses.replace(_run(name, columns, chosen, table, request), name=name or file_name)
        for name, columns in parts.items()
        if (chosen := choose(columns, request.loss, request.val_loss))
    ]
    if not runs:
        raise LogError(f"it holds no training loss. Choose a column with --loss, from: {listing}.")
    return runs
