"""Opening a log: its format, and the limits on its size."""

import os
from collections.abc import Sequence
from pathlib import Path

from jmp_scale._common.settings import as_names
from jmp_scale._common.text import as_text
from jmp_scale.dynamics._readers.assemble import assemble
from jmp_scale.dynamics._readers.console import read_console
from jmp_scale.dynamics._readers.delimited import LOSS_AND_VALUE, find_header, read_delimited
from jmp_scale.dynamics._readers.events import read_events
from jmp_scale.dynamics._readers.records import read_document, read_lines
from jmp_scale.dynamics._readers.table import LogError, Table
from jmp_scale.dynamics._run import Run

# In MiB. A JSON document is parsed whole, and TensorBoard's reader is slow.
_LARGEST = {"csv": 1024, "jsonl": 1024, "json": 256, "tensorboard": 256, "console": 1024}
_HEAD, _HEAD_LINES = 2**20, 100
_PACKED = {b"\x1f\x8b": "gzip", b"PK\3\4": "zip or Excel", b"PAR1": "Parquet", b"\xd0\xcf": "Excel"}


def _json_format(head: str) -> str | None:
    lines = [line.strip() for line in head.splitlines() if line.strip()]
    if not lines:
        raise LogError("it is empty.")
    # A trainer may print its settings as JSON before it prints its losses as text.
    quoted = [s.lstrip("[{, \t").startswith('"') for s in lines if LOSS_AND_VALUE.search(s)]
    if sum(quoted) < len(quoted) / 4:
        return None
    first, second, *_ = lines = [*lines[:_HEAD_LINES], ""]
    if {"[", "{"} & set(lines[:3]) or first.replace(" ", "").startswith(("[{", "[[", "[]")):
        return "json"
    if not first.startswith("{"):
        return "jsonl" if sum(line.startswith('{"') for line in lines) >= len(lines) / 2 else None
    is_whole = first.count("{") == first.count("}") and '"log_history"' not in first
    return "jsonl" if (second and is_whole) or (second[:1] == "{" and "[" not in first) else "json"


def _check_size(files: list[Path], format: str) -> None:
    if sum(file.stat().st_size for file in files) > (most := _LARGEST[format]) * 2**20:
        raise LogError(f"it is over {most} MiB, the limit for {format}. Thin or split it.")


def _fill(table: Table, path: Path, format: str | None) -> None:
    if path.is_dir() and format in (None, "tensorboard"):
        files = sorted(filter(Path.is_file, path.rglob("*tfevents*")), key=lambda f: (f.parent, f))
        if not files:
            raise LogError("it is a folder with no TensorBoard events. Give the log file itself.")
        _check_size(files, "tensorboard")
        return read_events(files, path, table)
    if path.exists() and not path.is_file():
        raise LogError("it is not a regular file. Give the log file itself.")
    with path.open("rb") as raw:
        start = raw.read(100)
        for mark in filter(start.startswith, _PACKED):
            raise LogError(f"it is a {_PACKED[mark]} file. Unpack it, or export it as CSV.")
        if format == "tensorboard" or (format is None and b"brain.Event" in start):
            _check_size([path], "tensorboard")
            return read_events([path], path.parent, table)
        raw.seek(max(path.stat().st_size - 4, 0))
        is_cut = not raw.read().rstrip(b"\0").endswith((b"\n", b"\r"))
        file = as_text(raw)
        head = file.read(_HEAD)
        file.seek(0)
        format = format or _json_format(head)
        _check_size([path], format or "csv")
        if format == "json":
            return read_document(file.read(), table)
        if len(head) == _HEAD and "\n" not in head:
            raise LogError("its first line is over 1 MiB, which is the limit.")
        if format == "jsonl":
            return read_lines(file, table)
        lines = [file.readline() for _ in range(_HEAD_LINES) if format != "console"]
        file.seek(0)
        header = find_header(lines, table.asked["loss"])
        if header:
            return read_delimited(file, table, *header, is_cut)
        if format == "csv" or not read_console(file, table):
            raise LogError(
                "no header names a loss, or no row of numbers follows it, and no lines have a pair "
                f"such as 'loss: 2.5'. It starts with {head.strip()[:100]!r}. Name one with --loss."
            )


def read_log(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    loss: str | Sequence[str] = (),
    val_loss: str | Sequence[str] = (),
    step: str | None = None,
    decimal: str | None = None,
) -> list[Run]:
    r"""Reads the runs in a training log. The format and columns are detected unless you give them.

    Args:
      path: A CSV, TSV, JSON lines, JSON or console log, or a TensorBoard file or folder.
      format: `"csv"`, `"jsonl"`, `"json"`, `"console"` or `"tensorboard"`.
      loss: The name of the training loss's column, or several names whose columns are summed.
      val_loss: The name or names of the validation loss's columns, in the same way.
      step: The name of the column that counts the steps.
      decimal: The decimal mark in a CSV or console log, `"."` or `","`.

    Returns:
      A list with a `Run` for each run in the log. Pass one of them to `analyze` or `compare`.

    Raises:
      ValueError: If the file is ambiguous, damaged or too large. The message gives the cause.

    Examples:
      >>> import pathlib, tempfile, jmp_scale as jms
      >>> path = pathlib.Path(tempfile.mkdtemp(), "log.csv")
      >>> _ = path.write_text("iter,train/loss,eval_loss\n0,2.5,2.6\n10,1.5,1.7\n")
      >>> jms.dynamics.read_log(path)[0].columns
      {'step': 'iter', 'loss': 'train/loss', 'val_loss': 'eval_loss'}
    """
    if format not in (None, *_LARGEST):
        raise ValueError(f"format must be one of {tuple(_LARGEST)}, got {format!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
    asked = {"loss": loss, "val_loss": val_loss, "step": step or ()}
    table = Table({role: as_names(value, role) for role, value in asked.items()}, decimal)
    try:
        _fill(table, Path(path), format)
        return assemble(table, Path(path).absolute().name)
    except (LogError, UnicodeError) as error:
        raise LogError(f"Cannot read {path}: {error}") from None
