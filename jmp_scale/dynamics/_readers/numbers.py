"""Reading numbers as people and spreadsheets write them."""

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from jmp_scale.dynamics._readers import names, steps
from jmp_scale.dynamics._readers.table import LogError, Table

Texts = dict[str, tuple[np.ndarray, list[str]]]
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "-", "--", "—", "–", "<na>")
_WORDS = {"true": 1.0, "false": 0.0, "#num!": np.nan, "∞": np.inf} | dict.fromkeys(_MISSING)
_GROUPED = {a: re.compile(rf"[-+]?[1-9]\d?\d?([{b}]\d{{3}})+([{a}]\d*)?") for a, b in (".,", ",.")}
_DECIMAL_COMMA = re.compile(r"[-+−]?[\d. \u00a0\u202f']*,\d+([eE][-+]?\d+)?\s*%?")
_TENSOR = re.compile(r"(?:tensor|Array|np\.float\d+)\(([^,)]*).*\)")
_TIDY = str.maketrans({"−": "-", **dict.fromkeys(" \u00a0\u202f\u2009\u200b\ufeff'’")})


def _decimal_mark(cells: Sequence[str], default: str | None) -> str | None:
    """The decimal mark that these cells prove, or None if they have no comma to explain."""
    with_comma = [c.strip() for c in cells if "," in c and _DECIMAL_COMMA.fullmatch(c.strip())]
    if not with_comma:
        return None
    if not all(map(_GROUPED["."].fullmatch, with_comma)):
        return ","
    mark = "." if any("." in cell for cell in cells) else default
    if mark:
        return mark
    advice = "Say which, with --decimal ',' or --decimal '.'."
    raise LogError(f"the comma in {with_comma[0]!r} could mark decimals or thousands. {advice}")


def parse(cell: str, decimal: str = ".") -> float | None:
    """A cell's number, or None if it is empty. Raises ValueError if it is neither."""
    text = unicodedata.normalize("NFKC", cell).strip().translate(_TIDY)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    match = _TENSOR.fullmatch(text)
    if match:
        return float(match.group(1))
    if text.endswith("%"):
        value = parse(text.rstrip("%"), decimal)
        return None if value is None else value / 100
    if _GROUPED[decimal].fullmatch(text):
        text = text.replace("," if decimal == "." else ".", "")
    return float(text.replace(",", ".") if decimal == "," else text)


def is_number(cell: str) -> bool:
    for decimal in ".,":
        with contextlib.suppress(ValueError):
            return parse(cell, decimal) is not None
    return False


def add_cells(table: Table, name: str, rows: np.ndarray, cells: Sequence[Any], unit: str) -> None:
    """Adds a column of texts or JSON values. One that is no number is recorded as a fault."""
    decimal = table.decimal or "."
    with contextlib.suppress(TypeError, ValueError, OverflowError):  # All at once is faster.
        if decimal == "." or "." not in "".join(cells):
            texts = cells if decimal == "." else (cell.replace(",", ".") for cell in cells)
            return table.add(name, rows, np.fromiter(map(float, texts), np.float64, len(cells)))
    found, is_step = (
        {},
        names.role(names.split_run(name)[1]) == "step" or name in table.asked["step"],
    )
    for row, cell in zip(rows, cells, strict=True):
        value = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
        count = steps.parse(value) if is_step and isinstance(value, str) else None
        if count and (count[1] or "." not in value):
            found[row], is_rounded = count
            if is_rounded:
                table.rounded.add(name)
            continue
        try:
            number = parse(value, decimal) if isinstance(value, str) else float(value)
            if number is not None:
                found[row] = number
        except (TypeError, ValueError, OverflowError):
            fault = f"{unit} {row} has {str(cell)[:50]!r} as {name!r}, which is no number."
            table.faults.setdefault(name, f"{fault} Mend or remove that {unit}.")
            found[row] = np.nan
    table.add(name, list(found), list(found.values()))


def add_texts(table: Table, columns: Texts, default_mark: str | None = None) -> None:
    """Adds columns of line numbers and texts, which decide the decimal mark between them."""
    if table.decimal is None and any("," in "".join(cells) for _, cells in columns.values()):
        table.decimal = _decimal_mark([c for _, cs in columns.values() for c in cs], default_mark)
        if table.decimal == ",":
            table.notes.append("Commas are read as decimal marks.")
    for name, (lines, cells) in columns.items():
        add_cells(table, name, lines, cells, "line")
