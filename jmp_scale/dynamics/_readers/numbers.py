"""Reading numbers as people and spreadsheets write them."""

import contextlib
import itertools
import re
from collections.abc import Sequence

import numpy as np

from jmp_scale.dynamics._readers.table import LogError

_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "-", "--", "—", "–", "<na>"})
_WORDS = {"true": 1.0, "false": 0.0, "#num!": np.nan, "∞": np.inf}
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_DECIMAL_COMMA = re.compile(r"[-+−]?[\d. \u00a0\u202f']*,\d+([eE][-+]?\d+)?\s*%?")
_TENSOR = re.compile(r"(?:tensor|Array|np\.float\d+)\(([^,)]*).*\)")
_TIDY = str.maketrans({"−": "-", **dict.fromkeys(" \u00a0\u202f\u2009\u200b\ufeff'’")})


def find_decimal_mark(cells: Sequence[str], delimiter: str) -> str | None:
    """The decimal mark that these cells prove, or None if they have no comma to explain."""
    with_comma = [c.strip() for c in cells if "," in c and _DECIMAL_COMMA.fullmatch(c.strip())]
    if not with_comma:
        return None
    if not all(map(_GROUPED["."].fullmatch, with_comma)):
        return ","
    if any("." in cell for cell in cells):
        return "."
    if delimiter == ";":
        return ","
    raise LogError(
        f"the comma in {with_comma[0]!r} could mark decimals or thousands. Say which, with "
        "--decimal ',' or --decimal '.'."
    )


def parse(cell: str, decimal: str = ".") -> float | None:
    """A cell's number, or None if it is empty. Raises ValueError if it is neither."""
    text = cell.strip().translate(_TIDY)
    if text.lower() in _MISSING:
        return None
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if match := _TENSOR.fullmatch(text):
        return float(match.group(1))
    if text.endswith("%"):
        value = parse(text.rstrip("%"), decimal)
        return None if value is None else value / 100
    if _GROUPED[decimal].fullmatch(text):
        text = text.replace("," if decimal == "." else ".", "")
    return float(text.replace(",", ".") if decimal == "," else text)


def is_number(cell: str) -> bool:
    for decimal in ".,":
        try:
            return parse(cell, decimal) is not None
        except ValueError:
            pass
    return False


def parse_column(cells: Sequence[str], decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The positions that hold numbers, and the numbers. A ValueError carries a bad position."""
    filled = list(filter(None, cells))
    positions = np.arange(len(cells))
    if len(filled) < len(cells):
        positions = np.fromiter(itertools.compress(range(len(cells)), cells), np.int64)
    if decimal == "." or "." not in "".join(filled):
        with contextlib.suppress(ValueError):
            texts = filled if decimal == "." else (cell.replace(",", ".") for cell in filled)
            return positions, np.fromiter(map(float, texts), np.float64, len(filled))
    found = {}
    for i in positions.tolist():
        try:
            if (value := parse(cells[i], decimal)) is not None:
                found[i] = value
        except ValueError:
            raise ValueError(i) from None
    return np.array(list(found), np.int64), np.array(list(found.values()))
