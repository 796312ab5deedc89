"""JSON lines, and JSON documents such as Hugging Face's `trainer_state.json`."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jmp_scale.dynamics._readers import names, numbers
from jmp_scale.dynamics._readers.table import CHUNK_CHARACTERS, CHUNK_ROWS, LogError, Table

DEEPEST = 32
_TOO_DEEP = f"it is nested over {DEEPEST} levels deep, which is the limit."
_BARE_WORDS = re.compile(r"(?<=[:\[,])\s*(-?(nan|inf))\b")
_SPELLINGS = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def _loads(text: str) -> Any:
    try:
        with contextlib.suppress(ValueError):
            return json.loads(text)
        # Python's own spellings, from a log that was written with an f-string.
        return json.loads(_BARE_WORDS.sub(lambda m: _SPELLINGS[m[1]], text))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _flat(record: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    if depth > DEEPEST:
        raise LogError(_TOO_DEEP)
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/", depth + 1)
        else:
            yield prefix + key, value


def _add_flat_records(table: Table, records: list[dict[str, Any]], rows: Any, unit: str) -> None:
    numbered = np.array(rows, np.int64)
    for name in filter(table.wants, dict.fromkeys(itertools.chain.from_iterable(records))):
        at, values = numbered, list(map(dict.get, records, itertools.repeat(name)))
        if None in values:
            present = [i for i, value in enumerate(values) if value is not None]
            at, values = numbered[present], [values[i] for i in present]
        if names.role(name) == "label":
            table.add_labels(name, at, values)
        else:
            numbers.add_cells(table, name, at, values, unit)


def read_lines(file: IO[str], table: Table) -> None:
    table.format, table.decimal = "JSON lines", None
    broken, cause, first, others = 0, "", 1, list[int]()
    while lines := file.readlines(CHUNK_CHARACTERS):
        rows: Any = range(first, first := first + len(lines))
        try:  # One call for the whole chunk is several times faster.
            text = f"[{','.join(lines)}]"
            records = json.loads(text)
        except (ValueError, RecursionError):
            records = []
        if broken or len(records) != len(lines) or set(map(type, records)) != {dict}:
            records, rows = [], []
            for row, line in enumerate(map(str.strip, lines), first - len(lines)):
                if not line.startswith("{"):
                    others += [row] if line else []
                elif broken:
                    raise LogError(cause)
                else:
                    try:
                        records.append(_loads(line.rstrip(",")))
                        rows.append(row)
                    except ValueError as error:
                        broken = row
                        cause = f"line {row} is not valid JSON: {str(error).split(': ')[0]}."
                        if line.endswith("}") and line.count("{") == line.count("}"):
                            raise LogError(cause) from None
        if text.count("{") > len(records):
            records = [dict(_flat(record)) for record in records]
        _add_flat_records(table, records, rows, "line")
    if broken and not table.names:
        raise LogError(cause)
    if broken:
        table.notes.append(f"The last line ({broken}) is cut short, and was left out.")
    if others:
        table.notes.append(f"Lines left out as no records: {len(others)}, first line {others[0]}.")


def read_document(text: str, table: Table) -> None:
    try:
        document = _loads(text)
    except ValueError as error:
        raise LogError(f"it is cut short or not valid JSON: {error}.") from None
    table.format, table.decimal = "JSON", None
    if isinstance(document, dict) and "log_history" in document:
        table.format, document = "Hugging Face trainer state", document["log_history"]
        table.names["train_loss"] = False  # The mean over the whole run, and no point of the curve.
    elif isinstance(document, list) and list in map(type, document[:1]):
        document = _from_lists({"Value": document})
    elif isinstance(document, dict):
        lists = {key: value for key, value in _flat(document) if isinstance(value, list)}
        document = _from_lists(lists) if lists else [document]
    if not isinstance(document, list) or not all(isinstance(r, dict) for r in document):
        raise LogError("it is JSON, but holds no list of records.")
    for start in range(0, len(document), CHUNK_ROWS):
        chunk = [dict(_flat(record)) for record in document[start : start + CHUNK_ROWS]]
        _add_flat_records(table, chunk, range(start + 1, start + 1 + len(chunk)), "record")


def _from_lists(lists: dict[str, list[Any]]) -> list[Any]:
    """One list of records under some key, or a list for each metric as in Keras's history."""
    rows = [(tag, row) for tag, value in lists.items() for row in value]
    if rows and all(isinstance(row, list) and len(row) == 3 for _, row in rows):
        return [{"Step": step, tag: value} for tag, (_, step, value) in rows]  # From TensorBoard.
    found = [v for v in lists.values() if v and isinstance(v[0], dict)]
    if len(found) == 1:
        return found[0]
    lists = {key: value for key, value in lists.items() if names.role(key) and value}
    if len(set(map(len, lists.values()))) > 1:
        raise LogError("its lists differ in length, so their steps cannot be matched.")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
