"""CSV and TSV."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from jmp_scale.dynamics._readers import names, numbers
from jmp_scale.dynamics._readers.table import CHUNK_ROWS, NOT_CONSOLE, LogError, Table

_DELIMITERS = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_LINES_BEFORE_HEADER = 100


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [
            c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return []


def _is_filler(row: list[str]) -> bool:
    return not "".join(row).strip() or row[0].lstrip().startswith(("#", "```"))


def _find_header(lines: list[str], is_loss: Callable[[str], bool]) -> tuple[int, str]:
    """The last line above the numbers that names a loss, and the delimiter that splits it best."""
    found, named = [], None
    for delimiter in _DELIMITERS:
        rows = [(i, _cells(line, delimiter)) for i, line in enumerate(lines)]
        rows = [(i, row) for i, row in rows if any(row)]
        for k, (i, row) in enumerate(rows):
            if any(map(numbers.is_number, row)) and sum(map(bool, row)) <= 2:
                continue  # A line of a preamble, such as `final loss,0.3`.
            if not any(map(is_loss, row)):
                continue
            named = i
            below = next((r for _, r in rows[k + 1 :] if not _is_filler(r)), [])
            if any(map(numbers.is_number, below)) and (len(row) > 1 or len(below) == 1):
                found.append((sum(map(bool, row)), -i, delimiter))
    if found:
        _, i, delimiter = max(found, key=lambda candidate: candidate[:2])
        return -i, delimiter
    if named is not None:
        raise LogError(
            f"line {named + 1} names a loss, but no row of numbers follows with the same delimiter "
            f"(a comma, tab, semicolon or bar). {NOT_CONSOLE}"
        )
    first = next((line.strip()[:200] for line in lines if line.strip()), "")
    raise LogError(
        f"no header names a loss column; it starts with {first!r}. Name one with --loss."
    )


def _regular_rows(
    rows: list[list[str]], lines: Iterable[int], header: list[str], short: list[int]
) -> Iterator[tuple[list[str], int]]:
    """Rows of the header's width. The lines of those that had to be padded go into `short`."""
    width = len(header)
    for row, line in zip(rows, lines, strict=True):
        # A resumed run may write its header again.
        if _is_filler(row) or [cell.strip() for cell in row] == header:
            continue
        if "".join(row[width:]).strip():
            raise LogError(
                f"line {line} has {len(row)} fields, but the header has {width}. Is a delimiter or "
                "a decimal comma not quoted?"
            )
        if len(row) < width:
            short.append(line)
        yield (row + [""] * width)[:width], line


def _chunks(
    reader: Any, header: list[str], offset: int, table: Table, is_cut: bool
) -> Iterator[Any]:
    """The cells by column, with their line numbers."""
    short: list[int] = []
    following, count = list(itertools.islice(reader, CHUNK_ROWS)), 0
    while rows := following:
        lines: Any = range(offset + reader.line_num - len(rows) + 1, offset + reader.line_num + 1)
        following, count = list(itertools.islice(reader, CHUNK_ROWS)), count + len(rows)
        columns = list(zip(*rows, strict=False)) if set(map(len, rows)) == {len(header)} else []
        starts = "".join(columns[0]) if columns else "#"
        if "#" in starts or header[-1] in "".join(columns[-1]):
            kept = list(_regular_rows(rows, lines, header, short))
            ends_short = kept and short[-1:] == [kept[-1][1]] and len(short) < max(count / 2, 2)
            if is_cut and not following and ends_short:
                table.notes.append(f"The last line ({short.pop()}) is cut short, and was left out.")
                kept.pop()
            columns, lines = list(zip(*(row for row, _ in kept), strict=True)), [n for _, n in kept]
        if columns:
            yield columns, lines
    if short:
        table.notes.append(f"{len(short)} rows lack their last fields, first on line {short[0]}.")


def read_delimited(
    file: IO[str], table: Table, is_loss: Callable[[str], bool], decimal: str | None, is_cut: bool
) -> None:
    head = list(itertools.islice(file, _LINES_BEFORE_HEADER))
    start, delimiter = _find_header(head, is_loss)
    header, table.format = _cells(head[start], delimiter), _DELIMITERS[delimiter]
    wanted = {i: name for i, name in enumerate(header) if table.wants(name)}
    for name in wanted.values():
        if header.count(name) > 1:
            table.faults[name] = f"the header has two columns named {name!r}. Rename one."
    reader = csv.reader(
        itertools.chain(head[start + 1 :], file), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for everything, lines in _chunks(reader, header, start + 1, table, is_cut):
            columns = {name: everything[i] for i, name in wanted.items()}
            for name in [name for name in columns if names.role(name) == "label"]:
                texts = columns.pop(name)
                table.add_labels(
                    name, list(itertools.compress(lines, texts)), list(filter(None, texts))
                )
            if decimal is None and any("," in "".join(cells) for cells in columns.values()):
                decimal = numbers.find_decimal_mark(
                    [*itertools.chain(*columns.values())], delimiter
                )
                table.notes += ["Commas are read as decimal marks."] * (decimal == ",")
            numbered = np.array(lines, np.int64)
            for name, cells in columns.items():
                _add(table, name, cells, numbered, decimal or ".")
    except csv.Error as error:
        raise LogError(f"line {start + 1 + reader.line_num} is not valid CSV: {error}.") from None


def _add(table: Table, name: str, cells: Sequence[str], lines: np.ndarray, decimal: str) -> None:
    try:
        positions, values = numbers.parse_column(cells, decimal)
    except ValueError as error:
        (i,) = error.args
        fault = f"line {lines[i]} has {cells[i][:50]!r} in the column {name!r}, which is no number."
        table.faults.setdefault(name, fault + " Mend or remove that line.")
        positions, values = np.arange(len(cells)), np.full(len(cells), np.nan)
    table.add(name, lines[positions], values)
