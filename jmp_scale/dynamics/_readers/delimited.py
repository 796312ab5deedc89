"""CSV and TSV."""

import csv
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from jmp_scale.dynamics._readers import names, numbers
from jmp_scale.dynamics._readers.table import CHUNK_ROWS, LogError, Table

_DELIMITERS = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_MOST_CELLS = 200_000  # Held at a time.
LOSS_AND_VALUE = re.compile(r"(?i)(loss|trl)['\"]?[\s:=]+(['\"]|\S+?\()?(-?\d*[.,]\d|nan)")


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in row]


def _is_filler(row: list[str]) -> bool:
    return not "".join(row).strip() or row[0].lstrip().startswith(("#", "```"))


def _is_units(row: list[str], width: int) -> bool:
    return len(row) == width and not any(map(numbers.is_number, row))


def find_header(lines: list[str], loss: Sequence[str]) -> tuple[int, str] | None:
    """The widest line that names a loss above a row of numbers, and its delimiter."""

    def is_loss(name: str) -> bool:
        is_curve = names.role(names.split_run(name)[1]) in ("loss", "val_loss", "value")
        is_named = is_curve or any(names.answers(name, asked) for asked in loss)
        return is_named and not LOSS_AND_VALUE.search(name)

    hint = re.compile("|".join(["loss|value|trl", *(re.escape(n.strip()) for n in loss)]), re.I)
    found = {}
    for i in (i for i, line in enumerate(lines) if hint.search(line)):
        # csv.Sniffer fails on one column, on a short row and on decimal commas.
        for delimiter in _DELIMITERS:
            filled = [*filter(None, row := _cells(lines[i], delimiter))]
            is_preamble = len(filled) <= 2 and any(map(numbers.is_number, row))  # `final loss,0.3`
            if any(map(is_loss, row)) and not is_preamble:
                rest = (_cells(line, delimiter) for line in lines[i + 1 :])
                rows = itertools.filterfalse(_is_filler, rest)
                below = next(rows, [])
                has_units = len(row) > 1 and _is_units(below, len(row))
                below = next(rows, []) if has_units else below
                if any(map(numbers.is_number, below)) and (len(row) > 1 or len(below) == 1):
                    found[i, delimiter] = len(filled), not has_units
    return max(found, key=found.__getitem__, default=None)


def _rows(
    file: IO[str], start: int, delimiter: str, header: list[str], table: Table, is_cut: bool
) -> Iterator[Sequence[object]]:
    """Rows of the header's width, each followed by its line number."""
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    width, short, held = len(header), [], None
    try:
        for row in reader:
            line = start + reader.line_num
            if len(row) != width or row[0].lstrip()[:1] in "#`" or row[-1].strip() == header[-1]:
                # A resumed run may write its header again.
                if _is_filler(row) or [cell.strip() for cell in row] == header:
                    continue
                if "".join(row[width:]).strip():
                    cause = f"line {line} has {len(row)} fields, but the header has {width}."
                    raise LogError(f"{cause} Is a delimiter or a decimal comma not quoted?")
                if len(row) < width:
                    short.append(line)
                row = (row + [""] * width)[:width]
            if held:
                yield held
            elif _is_units(row, width):
                table.notes.append(f"Line {line} has no number, and was taken for a row of units.")
                continue
            held = [*row, line]
    except csv.Error as error:
        raise LogError(f"line {start + reader.line_num} is not valid CSV: {error}.") from None
    if held and is_cut and held[-1] in short[-1:] and len(short) < max(reader.line_num / 2, 2):
        table.notes.append(f"The last line ({short.pop()}) is cut short, and was left out.")
    elif held:
        yield held
    if short:
        table.notes.append(f"{len(short)} rows lack their last fields, first on line {short[0]}.")


def read_delimited(file: IO[str], table: Table, start: int, delimiter: str, is_cut: bool) -> None:
    header = _cells(next(itertools.islice(file, start, None)), delimiter)
    table.format, wanted = _DELIMITERS[delimiter], dict[str, int]()
    for i, name in enumerate(header):
        if table.wants(name) and wanted.setdefault(name, i) != i:
            table.faults[name] = f"the header has two columns named {name!r}. Rename one."
    pick = operator.itemgetter(-1, *wanted.values())
    rows = map(pick, _rows(file, start + 1, delimiter, header, table, is_cut))
    while chunk := list(itertools.islice(rows, min(CHUNK_ROWS, _MOST_CELLS // len(wanted)))):
        lines, *everything = zip(*chunk, strict=True)
        columns = {}
        for name, cells in zip(wanted, everything, strict=True):
            filled = np.fromiter(itertools.compress(lines, cells), int)
            columns[name] = filled, list(filter(None, cells))
            if names.role(name) == "label":
                table.add_labels(name, *columns.pop(name))
        numbers.add_texts(table, columns, "," if delimiter == ";" else None)
