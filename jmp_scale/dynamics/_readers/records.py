"""JSON lines, and JSON documents such as Hugging Face's `trainer_state.json`."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from jmp_scale.dynamics._readers import names, numbers
from jmp_scale.dynamics._readers.table import CHUNK_ROWS, NOT_CONSOLE, LogError, Table

DEEPEST = 32
_TOO_DEEP = f"it is nested over {DEEPEST} levels deep, which is the limit."
_BARE_WORDS = re.compile(r"(?<=[:\[,])\s*(-?)(nan|inf)\b")


def _loads(text: str) -> Any:
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            # Python's own spellings, from a log that was written with an f-string.
            spell = lambda m: "NaN" if m[2] == "nan" else f"{m[1]}Infinity"
            return json.loads(_BARE_WORDS.sub(spell, text))
    except RecursionError:
        raise LogError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise LogError("it has an integer with thousands of digits.") from None


def _flat(record: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    if depth > DEEPEST:
        raise LogError(_TOO_DEEP)
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/", depth + 1)
        else:
            yield prefix + key, value


def _number(value: Any) -> float | None:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return numbers.parse(value) if isinstance(value, str) else float(value)


def _add_records(
    table: Table, records: list[dict[str, Any]], rows: Sequence[int], unit: str
) -> None:
    """Adds flat records."""
    numbered = np.array(rows, np.int64)
    for name in filter(table.wants, dict.fromkeys(itertools.chain.from_iterable(records))):
        at, values = numbered, list(map(dict.get, records, itertools.repeat(name)))
        types = set(map(type, values))
        if type(None) in types:
            present = [i for i, value in enumerate(values) if value is not None]
            at, values = numbered[present], [values[i] for i in present]
        if names.role(name) == "label":
            table.add_labels(name, at, values)
            continue
        if types <= {float, int, bool, type(None)}:
            with contextlib.suppress(OverflowError):
                table.add(name, at, values)
                continue
        _add_mixed(table, name, at, values, unit)


def _add_mixed(table: Table, name: str, rows: np.ndarray, values: list[Any], unit: str) -> None:
    found = {}
    for row, value in zip(rows, values, strict=True):
        try:
            if (number := _number(value)) is not None:
                found[row] = number
        except (TypeError, ValueError, OverflowError):
            fault = f"{unit} {row} has {str(value)[:50]!r} as {name!r}, which is no number."
            table.faults.setdefault(name, fault)
            found[row] = float("nan")
    table.add(name, list(found), list(found.values()))


def _invalid(line: int, cause: str) -> LogError:
    hint = f" {NOT_CONSOLE}" * (line == 1)
    return LogError(f"line {line} is not valid JSON: {cause}.{hint}")


def read_lines(file: IO[str], table: Table) -> None:
    table.format = "JSON lines"
    broken, first = None, 1
    others: list[int] = []
    while lines := list(itertools.islice(file, CHUNK_ROWS)):
        rows: Any = range(first, first := first + len(lines))
        try:  # One call for the whole chunk is several times faster.
            records = json.loads(text := f"[{','.join(lines)}]")
        except (ValueError, RecursionError):
            records = []
        if broken or len(records) != len(lines) or set(map(type, records)) != {dict}:
            records, kept = [], []
            for row, line in zip(rows, map(str.strip, lines), strict=True):
                if not line.startswith("{"):
                    others += [row] * bool(line)
                elif broken:
                    raise _invalid(*broken)
                else:
                    try:
                        records.append(dict(_flat(_loads(line.rstrip(",")))))
                        kept.append(row)
                    except json.JSONDecodeError as error:
                        broken = row, error.msg
                        if line.endswith("}") and line.count("{") == line.count("}"):
                            raise _invalid(row, error.msg) from None
            rows = kept
        elif text.count("{") > len(lines):
            records = [dict(_flat(record)) for record in records]
        _add_records(table, records, rows, "line")
    if broken and not table.names:
        raise _invalid(*broken)
    if broken:
        table.notes.append(f"The last line ({broken[0]}) is cut short, and was left out.")
    if others:
        table.notes.append(
            f"Lines that are no records were left out: {len(others)}, first line {others[0]}."
        )


def read_document(text: str, table: Table) -> None:
    try:
        document = _loads(text)
    except json.JSONDecodeError as error:
        raise LogError(
            f"it is cut short or not valid JSON, at line {error.lineno}: {error.msg}."
        ) from None
    table.format = "JSON"
    if isinstance(document, dict) and "log_history" in document:
        table.format, document = "Hugging Face trainer state", document["log_history"]
        table.names["train_loss"] = False  # The mean over the whole run, and no point of the curve.
    elif isinstance(document, dict):
        lists = {key: value for key, value in _flat(document) if isinstance(value, list)}
        document = _from_lists(lists) if lists else [document]
    if not isinstance(document, list) or not all(isinstance(r, dict) for r in document):
        raise LogError("it is JSON, but holds no list of records.")
    for start in range(0, len(document), CHUNK_ROWS):
        chunk = [dict(_flat(record)) for record in document[start : start + CHUNK_ROWS]]
        _add_records(table, chunk, range(start + 1, start + 1 + len(chunk)), "record")


def _from_lists(lists: dict[str, list[Any]]) -> list[Any]:
    """One list of records under some key, or a list for each metric as in Keras's history."""
    of_records = [value for value in lists.values() if value and isinstance(value[0], dict)]
    if len(of_records) == 1:
        return of_records[0]
    lists = {key: value for key, value in lists.items() if names.role(key) and value}
    if len(set(map(len, lists.values()))) > 1:
        raise LogError("its lists differ in length, so their steps cannot be matched.")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
