"""Proving at trace time that a mask is causal, or a window."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jmp_scale._fusion.bounds import Bounds, Spans
from jmp_scale._kernels.masks import UNLIMITED, Window

Probe = Callable[[Spans], Bounds]


class Band(NamedTuple):
    """A window in a matrix of queries and keys."""

    shape: tuple[int, int]
    window: Window = UNLIMITED

    def _ends(self) -> tuple[NDArray[np.int_], NDArray[np.int_]]:
        """Each row's first key, and the one after its last."""
        (queries, keys), (left, right) = self
        rows = np.arange(queries)
        first = np.clip(rows - (queries if left is None else left), 0, keys)
        return first, np.clip(rows + (keys if right is None else right) + 1, first, keys)

    @property
    def has_empty_rows(self) -> bool:
        return bool(np.equal(*self._ends()).any())

    def inside(self) -> Spans:
        return _runs(np.arange(self.shape[0]), *self._ends())

    def outside(self) -> Spans:
        (first, stop), rows = self._ends(), np.tile(np.arange(self.shape[0]), 2)
        return _runs(rows, np.r_[0 * stop, stop], np.r_[first, 0 * first + self.shape[1]])

    def within(self, other: "Band") -> "Band":
        nearer = lambda *limits: min((n for n in limits if n is not None), default=None)
        left, right = map(nearer, self.window, other.window)
        return Band(self.shape, (left, right))


def _runs(rows: NDArray[np.int_], first: NDArray[np.int_], stop: NDArray[np.int_]) -> Spans:
    some = first < stop
    return Bounds.of(rows[some], rows[some]), Bounds.of(first[some], stop[some] - 1)


def guess(shape: tuple[int, int], may_be_seen: Callable[[Spans], NDArray[np.bool_]]) -> Band:
    """The band that shows on the first row and column, which cross every diagonal."""
    offsets = np.arange(1 - shape[0], shape[1])
    rows, keys = np.maximum(-offsets, 0), np.maximum(offsets, 0)
    seen = offsets[may_be_seen((Bounds.of(rows, rows), Bounds.of(keys, keys)))].tolist()
    if not seen:
        return Band(shape)
    left = None if seen[0] == offsets[0] else -seen[0]
    return Band(shape, (left, None if seen[-1] == offsets[-1] else seen[-1]))


def of_condition(shape: tuple[int, int], probe: Probe, wanted: bool) -> tuple[Band, bool]:
    """A band outside which a node's truth is never `wanted`, and whether it always is inside."""

    def may_be(truth: bool, spans: Spans) -> NDArray[np.bool_]:
        low, high = probe(spans)
        return (low != 0) | (high != 0) if truth else (low <= 0) & (high >= 0)

    band = guess(shape, lambda spans: may_be(wanted, spans))
    if may_be(wanted, band.outside()).any():
        return Band(shape), False
    return band, not may_be(not wanted, band.inside()).any()
