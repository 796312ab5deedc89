"""Showing how far a long search has come."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")


class Stages:
    """A bar on a terminal. A log or a notebook gets only the line that starts each stage."""

    def __init__(self, name: str, bar: Progress) -> None:
        self._name, self._bar, self._task = name, bar, bar.add_task("")

    def start(self, text: str, steps: int = 1) -> None:
        self._bar.console.print(f"{self._name}: {text}", markup=False, highlight=False)
        self._bar.reset(self._task, total=steps)

    def advance(self, result: T) -> T:
        """Counts one step as done, and passes its result through."""
        self._bar.advance(self._task)
        return result


@contextlib.contextmanager
def stages_shown(name: str, is_shown: bool) -> Iterator[Stages]:
    console = Console(stderr=True, force_jupyter=False, quiet=not is_shown)
    # Jupyter sets FORCE_COLOR, which makes rich take its output for a terminal.
    is_live = is_shown and console.file.isatty()
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not is_live
    ) as bar:
        yield Stages(name, bar)
