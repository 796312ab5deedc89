"""Choosing which of a run's columns play which role."""

from collections.abc import Sequence
from typing import NamedTuple

from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.table import Columns, LogError


class Selection(NamedTuple):
    """Columns that make one curve, by their sum or their mean."""

    columns: tuple[str, ...]
    mean: bool = False

    def __str__(self) -> str:
        return f"the mean of {', '.join(self.columns)}" if self.mean else " + ".join(self.columns)


def _named(asked: Sequence[str], known: Columns) -> Selection | None:
    found = [a if a in known else next((n for n in known if names.same(n, a)), "") for a in asked]
    return Selection(tuple(found)) if all(found) else None


def _of_role(role: str, columns: Columns) -> list[str]:
    """The fullest column first, and then the one with the plainest name."""
    found = [name for name in columns if names.role(name) == role]
    return sorted(found, key=lambda name: (-len(columns[name].rows), len(names.qualifiers(name))))


def _plain(found: list[str]) -> Selection | None:
    return next((Selection((name,)) for name in found if not names.qualifiers(name)), None)


def _training(columns: Columns) -> Selection | None:
    found = _of_role("loss", columns) or _of_role("value", columns)
    if not found or (plain := _plain(found)):
        return plain if found else None
    # A sum may be named for its group, as `learning/loss` is beside `learning/mtp_loss`.
    shared = frozenset.intersection(*map(names.qualifiers, found))
    whole = [name for name in found if names.qualifiers(name) == shared]
    if len(whole) == 1 or _of_role("reward", columns):
        return Selection(((whole or found)[0],))
    if len(found) > 1 and not all(names.qualifiers(name) <= names.YOLO_PARTS for name in found):
        advice = "Choose with --loss, and repeat it to sum parts."
        raise LogError(f"several columns could be the training loss: {found[:10]}. {advice}")
    return Selection(tuple(found))


def _validation(columns: Columns, training: Selection) -> Selection | None:
    # A test loss that is logged all along is used as validation. One final score is not.
    tests = [name for name in _of_role("test_loss", columns) if len(columns[name].rows) > 3]
    found = [n for n in _of_role("val_loss", columns) or tests if n not in training.columns]
    parts = set(map(names.qualifiers, training.columns)) - {frozenset(), frozenset({"value"})}
    if parts:
        twins = [name for name in found if names.qualifiers(name) in parts]
        return Selection(tuple(twins)) if len(twins) == len(parts) else _plain(found)
    # Without a plain one, these are either several validation sets, or parts of the loss.
    # One that stands alone is all that the log says about validation, whatever its name.
    others = set(map(names.qualifiers, _of_role("loss", columns)))
    sets = tuple(name for name in found if names.qualifiers(name) not in others or len(found) == 1)
    return _plain(found) or (Selection(sets, mean=len(sets) > 1) if sets else None)


def _plainest_reward(name: str) -> tuple[bool, int]:
    """The rewards' parts may be logged beside them, and so may a value function's returns."""
    return "returns" in names.words(name), len(names.qualifiers(name))


def choose(columns: Columns, loss: Sequence[str], val_loss: Sequence[str]) -> dict[str, Selection]:
    """The columns for each role. It is empty if there is no training loss."""
    training = _named(loss, columns) if loss else _training(columns)
    if not training:
        return {}
    validation = _named(val_loss, columns) if val_loss else _validation(columns, training)
    chosen = {"loss": training, **({"val_loss": validation} if validation else {})}
    for role in ("accuracy", "learning_rate", "loss_scale", "skipped", "overflow", "grad_norm"):
        found = sorted(_of_role(role, columns), key=names.is_held_out)
        if found:
            chosen[role] = Selection((found[0],))
    rewards = sorted(_of_role("reward", columns), key=_plainest_reward)
    if rewards and not loss:
        chosen["reward"] = Selection((rewards[0],))
    return chosen
