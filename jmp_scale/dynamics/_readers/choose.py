"""Choosing which of a run's columns play which role."""

import dataclasses
from collections.abc import Sequence

from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.table import Column, LogError


@dataclasses.dataclass(frozen=True)
class Choice:
    """Columns that make one curve, by their sum or their mean."""

    columns: tuple[str, ...]
    mean: bool = False

    def __str__(self) -> str:
        return f"the mean of {', '.join(self.columns)}" if self.mean else " + ".join(self.columns)


def same(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


def _named(wanted: Sequence[str], columns: dict[str, Column]) -> Choice | None:
    found = [w if w in columns else next((n for n in columns if same(n, w)), None) for w in wanted]
    return Choice(tuple(filter(None, found))) if all(found) else None


def _of_role(role: str, columns: dict[str, Column]) -> list[str]:
    """The fullest column first."""
    return sorted(
        (n for n in columns if names.role(n) == role), key=lambda n: -len(columns[n].rows)
    )


def _plain(found: list[str]) -> Choice | None:
    return next((Choice((name,)) for name in found if not names.qualifiers(name)), None)


def _are_parts(found: list[str]) -> bool:
    return all(names.qualifiers(name) <= names.YOLO_PARTS for name in found)


def _training(columns: dict[str, Column]) -> Choice | None:
    found = _of_role("loss", columns) or _of_role("value", columns)
    if not found or (plain := _plain(found)):
        return plain if found else None
    if len(found) > 1 and not _are_parts(found):
        raise LogError(
            f"several columns could be the training loss: {', '.join(map(repr, found[:10]))}. "
            "Choose with --loss, and repeat it to sum parts."
        )
    return Choice(tuple(found))


def _validation(columns: dict[str, Column], training: Choice) -> Choice | None:
    # A test loss that is logged all along is used as validation. One final score is not.
    tests = [name for name in _of_role("test_loss", columns) if len(columns[name].rows) > 3]
    found = [
        name for name in _of_role("val_loss", columns) or tests if name not in training.columns
    ]
    parts = set(map(names.qualifiers, training.columns)) - {frozenset(), frozenset({"value"})}
    if parts:
        twins = [name for name in found if names.qualifiers(name) in parts]
        return Choice(tuple(twins)) if len(twins) == len(parts) else _plain(found)
    # Without a plain one, these are either several validation sets, or parts of the loss.
    others = set(map(names.qualifiers, _of_role("loss", columns)))
    sets = tuple(name for name in found if names.qualifiers(name) not in others)
    return _plain(found) or (Choice(sets, mean=len(sets) > 1) if sets else None)


def choose(
    columns: dict[str, Column], loss: Sequence[str], val_loss: Sequence[str]
) -> dict[str, Choice]:
    """The columns for each role. It is empty if there is no training loss."""
    if not (training := _named(loss, columns) if loss else _training(columns)):
        return {}
    validation = _named(val_loss, columns) if val_loss else _validation(columns, training)
    chosen = {"loss": training, **({"val_loss": validation} if validation else {})}
    for role in ("accuracy", "learning_rate", "loss_scale", "skipped", "overflow"):
        if found := sorted(_of_role(role, columns), key=names.is_held_out):
            chosen[role] = Choice((found[0],))
    return chosen
