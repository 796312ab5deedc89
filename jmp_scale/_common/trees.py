"""Classifying and casting pytree leaves, and naming them by path."""

import fnmatch
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any

# The keys of a quantized weight's arrays. Checkpoints hold them, so they name the format's version.
QUANTIZED_PARTS = {
    name: (f"{name}_codes_v1", "block_scales_v1", "group_exponents_v1") for name in ("nf4", "int8")
}
_PART_KEYS = {key for keys in QUANTIZED_PARTS.values() for key in keys}


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def is_floating(leaf: Any) -> bool:
    """Whether `leaf` is an array of real floating-point numbers."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def is_inexact(leaf: Any) -> bool:
    """Whether `leaf` holds real or complex floating-point numbers, as a gradient does."""
    if is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def is_narrow(leaf: Any) -> bool:
    """Whether `leaf` is a floating-point array narrower than float32."""
    return is_floating(leaf) and leaf.dtype.itemsize < 4


def widen(leaf: Any) -> Any:
    """Returns a narrow array as float32, and anything else as it is."""
    return leaf.astype(jnp.float32) if is_narrow(leaf) else leaf


def cast_like(new: PyTree, old: PyTree) -> PyTree:
    """Gives each array its old dtype, without a weak type, so that a step is traced once."""

    def cast(x: Any, like: Any) -> Any:
        if not (is_array(like) or isinstance(like, bool | int | float)):
            return x
        dtype = jax.typeof(like).dtype
        is_key = jnp.issubdtype(dtype, jax.dtypes.extended)
        return x if is_key else jax.lax.convert_element_type(x, dtype)

    return jax.tree.map(cast, new, old)


def path_name(path: Sequence[Any]) -> str:
    """Spells a pytree key path as `params/Dense_0/kernel`."""
    if path and getattr(path[-1], "key", None) in _PART_KEYS:
        path = path[:-1]
    # NNX keeps each array in a Variable's `value`, which is no part of the name users know.
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def path_matches(pattern: str, path: str) -> bool:
    """Whether the glob `pattern` matches a run of whole `/`-separated parts of `path`."""
    return fnmatch.fnmatchcase(f"/{path}/", f"*/{pattern.strip('/')}/*")


def holds_equinox_module(tree: PyTree) -> bool:
    module = getattr(sys.modules.get("equinox"), "Module", ())
    is_module = lambda node: isinstance(node, module)
    return bool(module) and any(map(is_module, jax.tree.leaves(tree, is_leaf=is_module)))
