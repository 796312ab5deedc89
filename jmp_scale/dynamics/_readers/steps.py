"""Step counts that are written for people: `12K`, `1.00M`, `10/438`."""

import re

import numpy as np
from scipy import interpolate

from jmp_scale.dynamics._readers.table import Column

SUFFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
_COUNT = re.compile(r"\[?\s*(\d+(?:\.\d+)?)\s*([kKMB]?)\s*(?:/\s*[\d.]+\s*[kKMB]?\s*)?\]?")


def parse(cell: str) -> tuple[float, bool] | None:
    """The count, and whether it was rounded."""
    found = _COUNT.fullmatch(cell.strip())
    if not found:
        return None
    count, suffix = float(found[1]), found[2]
    return (round(count * SUFFIXES[suffix]), True) if suffix else (count, False)


def spread(column: Column) -> Column:
    """Gives each row a step of its own, where rounding gave several rows the same one."""
    rows, values = column
    starts = np.flatnonzero(np.diff(values, prepend=np.nan) != 0)
    if len(starts) in (1, len(values)) or not np.isfinite(values).all():
        return column
    middles = (starts + np.append(starts[1:], len(values)) - 1) / 2
    # The log may end anywhere among the rows of the last count.
    known = slice(-1 if len(starts) > 2 else None)
    line = interpolate.make_interp_spline(middles[known], values[starts][known], k=1)
    return Column(rows, np.round(line(np.arange(len(values)))))
