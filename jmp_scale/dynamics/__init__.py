"""Telling whether a run is healthy, inside its loop or from its log."""

from jmp_scale.dynamics._analysis import analyze
from jmp_scale.dynamics._compare import compare
from jmp_scale.dynamics._history import History
from jmp_scale.dynamics._readers.read import read_log

__all__ = [
    "History",
    "analyze",
    "compare",
    "read_log",
]
