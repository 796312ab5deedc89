"""Telling from a column's name what it holds."""

import functools
import re

TRAINING = {"train", "training", "trn", "tr"}
VALIDATION = {"val", "valid", "validation", "eval", "evaluation", "dev"}
_FILLER = {"step", "epoch", "batch", "iter", "total", "avg", "average", "mean", "metrics", "metric"}
_NOT_A_CURVE = {"best", "min", "max", "std", "weight", "coef", "scale", "scaler", "fn", "type"}
_NOT_A_CURVE |= {"name", "ppl"}
_SHORT = {"trl": "train loss", "tel": "val loss", "gnorm": "grad norm", "grdn": "grad norm"}
_REWARDS = {"reward", "rewards", "rew", "return", "returns"}
# Preference training logs rewards too, but its loss is a real one.
_NO_PROGRESS = {"chosen", "rejected", "margin", "margins", "accuracies", "zero", "frac", "non"}
YOLO_PARTS = {"box", "cls", "dfl", "obj", "seg", "pose", "kobj", "giou", "l1", "sem", "angle"}

# Best first.
STEPS = (
    *("global step", "trainer global step", "train global step", "step", "steps", "train step"),
    *(
        "global step max steps",
        "current steps",
        "iteration",
        "iterations",
        "iter",
        "iter num",
        "it",
        "num updates",
    ),
    *("update", "batch", "batch idx", "epoch", "epochs", "train epoch"),
)
RUNS = ("run", "run name", "run id")
REPEATS = ("seed", "fold", "trial", "experiment")  # They part runs only if each has several rows.
PHASES = ("phase", "mode", "split", "stage", "set", "subset")  # They mark rows as validation.
TAGS = ("tag", "metric", "key", "name")  # In a long table, they say what `value` is.


@functools.lru_cache(maxsize=2**16)
def words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", _SHORT.get(name, name))
    joined = re.sub(r"\b(train|val|valid|eval|test)(loss)", r"\1 \2", spaced.lower())
    return tuple("loss" if w == "losses" else w for w in re.findall(r"[^\W_]+", joined))


def plain(name: str) -> str:
    return " ".join(words(name))


def split_run(name: str) -> tuple[str | None, str]:
    """A W&B export heads each column with `run - metric`."""
    run, dash, metric = name.rpartition(" - ")
    is_run = dash and not set(words(run)) <= {"loss", *TRAINING, *VALIDATION}
    return (run, metric) if is_run else (None, name)


def same(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


def answers(name: str, asked: str) -> bool:
    return same(name, asked) or same(split_run(name)[1], asked)


def qualifiers(name: str) -> frozenset[str]:
    """What sets a loss column apart from the plain loss, such as `box` in `train/box_loss`."""
    return frozenset(words(name)) - TRAINING - VALIDATION - _FILLER - {"loss", "test", "lm"}


@functools.lru_cache(maxsize=2**16)
def role(name: str) -> str | None:
    found, text = set(words(name)), plain(name)
    if text in (*STEPS, "value"):
        return "step" if text in STEPS else "value"
    if text in (*RUNS, *REPEATS, *PHASES, *TAGS):
        return "label"
    if (found & {"scale", "scaler"} and found & {"loss", "grad", "amp"}) or text == "scale":
        return "loss_scale"
    if found & _NOT_A_CURVE:
        return None
    if "loss" in found:
        return "val_loss" if found & VALIDATION else "test_loss" if "test" in found else "loss"
    if "lr" in found or "learning rate" in text:
        return None if "momentum" in found else "learning_rate"
    if text in ("norm", "gradnorm") or ("norm" in found and found & {"grad", "gradient", "grads"}):
        return "grad_norm"
    if found & {"acc", "accuracy", "top1", "acc1"}:
        return "accuracy"
    if found & _REWARDS and not found & {*_NO_PROGRESS, *VALIDATION, "test"}:
        return "reward"
    if found & {"skipped", "skips"} and "streak" not in found:
        return "skipped"
    return "overflow" if text in ("overflow", "found inf") else None


def is_held_out(name: str) -> bool:
    return bool(set(words(name)) & {*VALIDATION, "test"})
