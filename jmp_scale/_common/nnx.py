"""Recognising Flax NNX objects without importing Flax."""

import sys
from typing import Any

import jax


def loaded() -> Any:
    """Returns `flax.nnx` if the program has imported it. If not, no NNX object can exist."""
    return sys.modules.get("flax.nnx")


def is_node(value: object) -> bool:
    """Whether `value` is a mutable NNX object, such as a module or an `Rngs`."""
    nnx = loaded()
    return nnx is not None and isinstance(value, nnx.Pytree)


def is_mutable(value: object) -> bool:
    """Whether `value` is such an object, or a bare variable."""
    nnx = loaded()
    return nnx is not None and isinstance(value, (nnx.Pytree, nnx.Variable))


def holds_node(tree: object) -> bool:
    return loaded() is not None and any(map(is_node, jax.tree.leaves(tree, is_leaf=is_node)))
