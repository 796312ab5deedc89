"""Importing what an optional extra provides."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require(module: str, extra: str) -> ModuleType:
    """Imports a module, or raises an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.split('.')[0]}, from the extra {extra!r}. In a clone of "
            f'jmp_scale, run: pip install ".[{extra}]"'
        ) from error


def new_figure(width: float, height: float) -> "Figure":
    """A figure that pyplot does not know of, so that it needs no display and is freed."""
    return require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
