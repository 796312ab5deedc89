"""Importing what an optional extra provides."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.split('.')[0]}, from the extra {extra!r}. In a clone of "
            f'jmp_scale, run: pip install ".[{extra}]"'
        ) from error


def new_figure(width: float, height: float) -> Any:
    """A figure that pyplot does not know of, so that it needs no display and is freed."""
    return require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
