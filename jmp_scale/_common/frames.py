"""Telling a user's source files from those of the frameworks."""

import functools
import importlib.util
import sysconfig
from pathlib import PurePath

_FRAMEWORKS = ("jax", "flax", "optax", "equinox", "haiku", "jaxtyping", "jmp", "jmp_scale")


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file is outside the standard library, JAX and the libraries built on it."""
    path = PurePath(file)
    for spec in map(importlib.util.find_spec, _FRAMEWORKS):
        if spec and spec.origin and path.is_relative_to(PurePath(spec.origin).parent):
            return False
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return "-packages" in file
    return not file.startswith("<frozen")
