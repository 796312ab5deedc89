"""Telling from a column's name what it holds."""

import functools
import re

_TRAINING = frozenset({"train", "training", "trn", "tr"})
_VALIDATION = frozenset({"val", "valid", "validation", "eval", "evaluation", "dev"})
_FILLER = frozenset(
    {"step", "epoch", "batch", "iter", "total", "avg", "average", "mean", "metrics", "metric", "lm"}
)
_NOT_A_CURVE = frozenset(
    {"best", "min", "max", "std", "weight", "coef", "scale", "scaler", "fn", "type", "name"}
)
YOLO_PARTS = frozenset(
    {"box", "cls", "dfl", "obj", "seg", "pose", "kobj", "giou", "l1", "sem", "angle"}
)

# Best first.
STEPS = (
    *("global step", "trainer global step", "train global step", "step", "steps", "train step"),
    *("current steps", "iteration", "iterations", "iter", "iter num", "it", "num updates"),
    *("update", "batch", "batch idx", "epoch", "epochs", "train epoch"),
)
RUNS = ("run", "run name", "run id")
REPEATS = ("seed", "fold", "trial", "experiment")  # They part runs only if each has several rows.
PHASES = ("phase", "mode", "split", "stage", "set", "subset")  # They mark rows as validation.
TAGS = ("tag", "metric", "key", "name")  # In a long table, they say what `value` is.


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)
    joined = re.sub(r"\b(train|val|valid|eval|test)(loss)", r"\1 \2", spaced.lower())
    return tuple("loss" if w == "losses" else w for w in re.findall(r"[^\W_]+", joined))


def plain(name: str) -> str:
    return " ".join(words(name))


def split_run(name: str) -> tuple[str | None, str]:
    """A W&B export heads each column with `run - metric`."""
    run, dash, metric = name.rpartition(" - ")
    return (
        (run, metric)
        if dash and not set(words(run)) <= {"loss", *_TRAINING, *_VALIDATION}
        else (None, name)
    )


def qualifiers(name: str) -> frozenset[str]:
    """What sets a loss column apart from the plain loss, such as `box` in `train/box_loss`."""
    return frozenset(words(name)) - _TRAINING - _VALIDATION - _FILLER - {"loss", "test"}


def role(name: str) -> str | None:
    found, text = set(words(name)), plain(name)
    if text in STEPS:
        return "step"
    if text in (*RUNS, *REPEATS, *PHASES, *TAGS):
        return "label"
    if text == "value":
        return "value"
    if (found & {"scale", "scaler"} and found & {"loss", "grad", "amp"}) or text == "scale":
        return "loss_scale"
    if found & _NOT_A_CURVE:
        return None
    if "loss" in found:
        return "val_loss" if found & _VALIDATION else "test_loss" if "test" in found else "loss"
    if "lr" in found or "learning rate" in text:
        return None if "momentum" in found else "learning_rate"
    if found & {"acc", "accuracy", "top1", "acc1"}:
        return "accuracy"
    if found & {"skipped", "skips"} and "streak" not in found:
        return "skipped"
    return "overflow" if text in ("overflow", "found inf") else None


def is_held_out(name: str) -> bool:
    return bool(set(words(name)) & {*_VALIDATION, "test"})
