"""Console output: names with values, or JSON after a prefix, among other text."""

import functools
import re
import unicodedata
from typing import IO

import numpy as np

from jmp_scale.dynamics._readers import names, numbers
from jmp_scale.dynamics._readers.steps import SUFFIXES
from jmp_scale.dynamics._readers.table import CHUNK_CHARACTERS, Column, Columns, Table

Spans = dict[str, tuple[int, int]]
_PAIR = re.compile(
    r"""(?<![\w.])
    (?:(?P<name>[a-z_][\w./@-]*+(?:[ ][a-z_][\w./@-]*+){0,5}?) ["']?(?:[ ]?\([a-z/]+\))?
       (?=[\s:=\[])\s*+[:=]?[\s\["']*+(?:[\w.]*(?:tensor|array|float\d+)\()?)?
    (?P<value>[-+]?(?:\d+(?:,\d+)*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?%?
              |(?<!of[ ])-?(?:nan|inf(?:inity)?)\b)
    (?:[ ]*+/[ ]*+(?P<total>\d++)(?![/.]|[ ]\d+:))?[a-z]*+""",
    re.IGNORECASE | re.VERBOSE,
)
_PHASES = "|".join(sorted({*names.TRAINING, *names.VALIDATION, "test", "validating", "evaluating"}))
_PHASE = re.compile(rf"(?<![\w./-])({_PHASES})(?![\w./-])", re.IGNORECASE)
_PHASE_FIELD = re.compile(rf"\b(?:{'|'.join(names.PHASES)})['\"]?[:=]\s*['\"]?({_PHASES})\b")
_NOISE = re.compile(r"^((INFO|DEBUG|WARNING|m?s|\w+/s) )+|(?<=loss) value$")
_BRACKETED = re.compile(r"(?<!\S)\[(0)\] +[a-z_][\w/.]*[=:]", re.IGNORECASE)
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
# One log may count its steps under several of these names.
_COUNTERS = dict.fromkeys(("iteration", "iter", "it", "s"), "step")


def _column(name: str) -> str:
    """One column for the many ways in which a sentence names a step or the loss scale."""
    words = name.split()
    for tail in (name, " ".join(words[-2:]), "" if name.endswith("s") else words[-1]):
        key = re.sub(rf"^({_PHASES}) ", "", names.plain(tail))
        if (key in names.STEPS or key in _COUNTERS) and "per" not in words:
            return _COUNTERS.get(key, key.replace(" ", "_"))
    return "loss_scale" if names.role(name) == "loss_scale" else name


def _parse(shape: str, table: Table) -> Spans:
    """Where the wanted values lie. Settings and other talk give none."""
    spans: Spans = {}
    phase, end = (field[1] if (field := _PHASE_FIELD.search(shape)) else ""), 0
    is_overflow = re.search(r"(?i)overflow(!|\.| detected)", shape)
    for pair in _PAIR.finditer(shape):
        name = _NOISE.sub("", pair["name"] or "")
        name = name if not name or table.is_asked(name) else _column(name)
        role, before = names.role(name), shape[end : pair.start("value")]
        # In "eval time 3, loss 2", the word belongs to the time alone.
        phase = [phase, *_PHASE.findall(before if role == "step" else before.replace(name, ""))][-1]
        is_held_out, end = bool(phase) and phase.lower() not in names.TRAINING, pair.end()
        if pair["total"] and name != "epoch" and role in ("step", None):
            if is_held_out or "step" in spans:  # Validation counts its own batches.
                continue
            name, spans["of"] = name if role else "step", pair.span("total")
        elif is_held_out and not set(names.words(name)) & {*names.TRAINING, *names.VALIDATION}:
            label = "test" if phase.lower() == "test" else "validation"
            name = f"{label} {name}" if role in ("loss", "accuracy") else name
        if names.role(name) not in (None, "label", "value") or table.is_asked(name):
            is_short = role == "step" and shape[pair.end("value") : end] in SUFFIXES
            span = pair.start("value"), end if is_short else pair.end("value")
            spans[name] = span if is_overflow else spans.get(name, span)
    if is_overflow and "loss_scale" in spans:
        return dict.fromkeys(("loss_scale", "overflow lines"), spans["loss_scale"])
    roles = {"loss" if table.is_asked(name) else names.role(name) for name in spans.keys() - {"of"}}
    is_record = roles & {"loss", "val_loss", "test_loss"} or ("step" in roles and len(roles) > 1)
    bracketed = _BRACKETED.search(shape)
    if is_record and bracketed and "step" not in roles:
        spans["bracketed"] = bracketed.span(1)
    return spans if is_record else {name: spans[name] for name in spans.keys() & {"epoch"}}


def _shapes(text: str) -> tuple[list[str], np.ndarray]:
    """The lines with each run of digits as one 0, and where each character of them came from."""
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8)
    is_digit, in_name = codes - 48 < 10, ((codes | 32) - 97 < 26) | (codes == 95)
    for _ in range(3):  # `loss1` is not `loss2`.
        in_name[1:] |= in_name[:-1] & is_digit[1:]
    is_digit &= ~in_name
    is_dropped = is_digit & np.roll(is_digit, 1)
    # This turns digits into 0, and marks those to drop, faster than a mask would.
    marked = codes & ~(is_digit * np.uint8(15)) | is_dropped * np.uint8(255)
    shapes = marked.tobytes().translate(None, b"\xff").decode().split("\n")[:-1]
    return shapes, np.flatnonzero(~is_dropped)


def _count(columns: Columns, table: Table) -> None:
    """Makes steps and skips count over the whole run, and not within an epoch or a line."""
    of, step, epoch = columns.pop("of", None), columns.get("step"), columns.get("epoch")
    if of and step and epoch:
        steps = step.values[at := np.searchsorted(step.rows, of.rows).clip(max=len(step.rows) - 1)]
        epochs = epoch.values[(np.searchsorted(epoch.rows, of.rows, "right") - 1).clip(0)]
        if ((np.diff(steps) <= 0) & (np.diff(epochs) > 0)).any():
            step.values[at] += (epochs - min(epochs.min(), 1)) * of.values
            table.notes.append("The steps start again in each epoch, and were counted through.")
    for name in [n for n in columns if names.role(n) == "skipped" and n.startswith("number of")]:
        np.cumsum(columns[name].values, out=columns[name].values)
    lines = columns.pop("overflow lines", None)
    if lines and "skipped" not in map(names.role, columns):
        rows = functools.reduce(np.union1d, (column.rows for column in columns.values()))
        columns["skipped by overflow"] = Column(rows, np.searchsorted(lines.rows, rows, "right"))


def read_console(file: IO[str], table: Table) -> bool:
    """Returns whether two lines or more had a loss."""
    table.format, first = "console output", 1
    # Lines that differ only in their digits have one shape, and each shape is parsed once.
    parse = functools.lru_cache(2**14)(functools.partial(_parse, table=table))
    while text := file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS):
        text = _COLOURS.sub("", unicodedata.normalize("NFKC", text)).replace("−", "-")
        shapes, kept = _shapes(text.removesuffix("\n") + "\n")
        ids = {shape: i for i, shape in enumerate(dict.fromkeys(shapes))}
        if text[-1:] != "\n" and any(s.startswith(shapes[-1]) and s != shapes[-1] for s in ids):
            table.notes.append("The last line is cut short, and was left out.")
            shapes.pop()
        layouts, kinds = list(map(parse, ids)), np.fromiter(map(ids.get, shapes), int)
        lengths = np.fromiter(map(len, shapes), int) + 1
        starts, texts = np.cumsum(lengths) - lengths, {}
        for name in dict.fromkeys(name for layout in layouts for name in layout):
            spans = np.array([layout.get(name, (0, 0)) for layout in layouts])[kinds]
            rows = np.flatnonzero(spans[:, 1])
            left, right = kept[spans[rows].T + starts[rows]].tolist()
            texts[name] = rows + first, [text[i:j] for i, j in zip(left, right, strict=True)]
        numbers.add_texts(table, texts)
        first += len(shapes)
    columns, losses = table.take(), 0
    # CLU starts a line with `[300]`. Launchers put a process's rank there, which repeats.
    bracketed = columns.pop("bracketed", None)
    if bracketed and len(np.unique(bracketed.values)) > len(bracketed.rows) / 4:
        columns.setdefault("step", bracketed)
    # Where updates are counted, `12/1000` is only the place within an epoch.
    steps = columns.pop("step", None) if "num_updates" in columns else columns.get("step")
    _count(columns, table)
    for name, (rows, values) in columns.items():
        if table.wants(name) and (names.role(name) == "loss" or table.is_asked(name)):
            losses, keep = losses + len(rows), np.isin(rows, steps.rows if steps else rows)
            if len(rows) / 2 < keep.sum() < len(rows):  # The others sum up an epoch or the run.
                table.notes.append(f"Left out as they have no step: {(~keep).sum()} of {name!r}.")
                rows, values = rows[keep], values[keep]
        table.add(name, rows, values)
    return losses > 1
