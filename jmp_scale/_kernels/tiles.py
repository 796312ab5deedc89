"""Where the rows and the keys of a large matrix lie in an array, and a block of them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jmp_scale._jaxpr.walk import Value

Shape = Sequence[int]


@dataclasses.dataclass(frozen=True)
class Axis:
    """Where the rows, or the keys, lie in an array.

    Attributes:
      index: The array's axis. A reshape may have merged others in: `outer x length x inner`.
      length: The number of rows or keys.
      inner: The size of what was merged in after them.
      window: The part of the axis that is meant, if a later slice drops the rest.
    """

    index: int
    length: int
    inner: int = 1
    window: range | None = None

    def at(self, index: int) -> "Axis":
        return dataclasses.replace(self, index=index)

    def multiple(self, shape: Shape) -> int:
        """How many places on the axis each row or key takes."""
        return (len(self.window) if self.window else shape[self.index]) // self.length


class Tiling(NamedTuple):
    """The axes of an array along which blocks are cut. An array may lack either or both."""

    row: Axis | None = None
    key: Axis | None = None

    def shifted(self, count: int) -> "Tiling":
        return Tiling(*(axis and axis.at(axis.index + count) for axis in self))


class Span(NamedTuple):
    start: Value  # A loop's rows start at a traced value.
    length: int


class Tile(NamedTuple):
    rows: Span
    keys: Span
