"""Reading an amount of memory."""

import math
import numbers
import re

Size = int | float | str
_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)}
_UNITS |= {f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)}


def as_bytes(size: Size, name: str = "memory") -> int:
    """The bytes in a number, or in a text such as "12 GiB"."""
    count = math.nan
    if isinstance(size, str):
        found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
        if found and found[2] in _UNITS:
            count = float(found[1]) * _UNITS[found[2]]
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = size
    if not 1 <= count < math.inf:
        raise ValueError(
            f'{name} must be a positive number of bytes, or a text such as "12 GiB" or "500 MB"; '
            f"got {size!r}."
        )
    return int(count)
