"""Opening a log: its encoding, its format, and the limits on its size."""

import codecs
import json
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from jmp_scale._common.settings import as_names
from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.assemble import Request, assemble
from jmp_scale.dynamics._readers.choose import same
from jmp_scale.dynamics._readers.delimited import read_delimited
from jmp_scale.dynamics._readers.events import read_events
from jmp_scale.dynamics._readers.records import read_document, read_lines
from jmp_scale.dynamics._readers.table import LogError, Table
from jmp_scale.dynamics._run import Run

FORMATS = ("csv", "jsonl", "json", "tensorboard")
# In MiB. A JSON document is parsed whole, and TensorBoard's reader is slow.
_LARGEST = {"csv": 1024, "jsonl": 1024, "json": 256, "tensorboard": 256}
_HEAD_BYTES = 2**20
_PACKED = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip or Excel",
    b"PAR1": "Parquet",
    b"\xd0\xcf": "Excel",
}


def _encoding(head: bytes) -> str:
    for mark, name in ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")):
        if head.startswith(mark):
            return name
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for half, name in ((head[1:200:2], "utf-16-le"), (head[0:200:2], "utf-16-be")):
        if half.count(0) > 0.8 * len(half):
            return name
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _text_format(head: str) -> str:
    lines = [line.strip() for line in head.splitlines() if line.strip()][:100]
    if not lines:
        raise LogError("it is empty.")
    if {"[", "{"} & set(lines[:3]) or lines[0].replace(" ", "").startswith(("[{", "[[", "[]")):
        return "json"
    if lines[0].startswith("{"):
        try:
            record = json.loads(lines[0].rstrip(","))
        except (ValueError, RecursionError):
            return (
                "jsonl"
                if lines[1:] and lines[1].startswith("{") and "[" not in lines[0]
                else "json"
            )
        return "json" if len(lines) == 1 or "log_history" in record else "jsonl"
    return "jsonl" if sum(line.startswith('{"') for line in lines) > len(lines) / 2 else "csv"


def _fill(
    table: Table, path: Path, format: str | None, request: Request, decimal: str | None
) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise LogError("it is not a regular file. Give the log file itself.")
    with path.open("rb") as raw:
        head = raw.read(_HEAD_BYTES)
        raw.seek(max(path.stat().st_size - 4, 0))
        is_cut = not raw.read().rstrip(b"\0").endswith((b"\n", b"\r"))
    if packing := next((name for mark, name in _PACKED.items() if head.startswith(mark)), None):
        raise LogError(f"it is a {packing} file. Unpack it, or export it as CSV.")
    encoding = _encoding(head)
    text = head.decode(encoding, "replace")
    if format is None and b"brain.Event" in head[:100]:
        format = "tensorboard"
    if format != "tensorboard" and "\0" in text.rstrip("\0"):
        raise LogError("it is binary, and not a TensorBoard event file.")
    format = format or _text_format(text)
    if path.stat().st_size > _LARGEST[format] * 2**20:
        raise LogError(
            f"it is over {_LARGEST[format]} MiB, the limit for {format}. Thin or split it."
        )
    if format == "tensorboard":
        return read_events(path, table)
    if format != "json" and len(head) == _HEAD_BYTES and "\n" not in text and "\r" not in text:
        raise LogError("its first line is over 1 MiB, which is the limit.")

    def is_loss(name: str) -> bool:
        spellings = (name, names.split_run(name)[1])
        is_named = any(same(s, wanted) for s in spellings for wanted in request.loss)
        return is_named or names.role(spellings[1]) in ("loss", "val_loss", "value")

    with path.open(encoding=encoding, errors="replace") as file:
        if format == "json":
            return read_document(file.read(), table)
        if format == "jsonl":
            return read_lines(file, table)
        return read_delimited(file, table, is_loss, decimal, is_cut)


def read_log(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    loss: str | Sequence[str] = (),
    val_loss: str | Sequence[str] = (),
    step: str | None = None,
    decimal: str | None = None,
) -> list[Run]:
    """Reads the runs in a training log. The format and columns are found unless given.

    Args:
      path: A CSV, TSV, JSON lines, JSON or TensorBoard event file.
      format: `"csv"`, `"jsonl"`, `"json"` or `"tensorboard"`.
      loss: The training loss's column. Several are summed.
      val_loss: The same for validation.
      step: The step's column.
      decimal: The decimal mark in a CSV file, `"."` or `","`.

    Returns:
      The runs, for `analyze` and `compare`. Each says what was chosen, in `format` and `columns`.

    Raises:
      ValueError: If the file is ambiguous, damaged or too large, with the cause.
    """
    if format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {FORMATS}, got {format!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
    request = Request(
        as_names(loss, "loss"), as_names(val_loss, "val_loss"), as_names(step or (), "step")
    )
    asked = (*request.loss, *request.val_loss, *request.step)

    def wanted(name: str) -> bool:
        metric = names.split_run(name)[1]
        return names.role(metric) is not None or any(
            same(s, a) for s in (name, metric) for a in asked
        )

    table = Table(wanted)
    try:
        _fill(table, Path(path), format, request, decimal)
        return assemble(table, Path(path).name, request)
    except (LogError, UnicodeError) as error:
        raise LogError(f"Cannot read {path}: {error}") from None
