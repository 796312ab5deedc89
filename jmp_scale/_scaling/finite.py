"""Finite checks and selection over pytrees, for loops written by hand."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jmp_scale._common.trees import PyTree, is_inexact

T = TypeVar("T")


def all_finite(tree: PyTree) -> jax.Array:
    """Returns a boolean scalar: whether no floating-point leaf holds NaN or infinity."""
    checks = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    return jnp.stack(checks).all() if checks else jnp.array(True)


def select_tree(pred: Any, a: T, b: T) -> T:
    """Returns `a` if the boolean scalar `pred` is true, else `b`. The trees must match."""
    if jnp.ndim(pred) != 0 or jnp.result_type(pred) != jnp.bool_:
        raise ValueError(
            f"pred must be a boolean scalar, such as all_finite(grads), got {jax.typeof(pred)}."
        )
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(pred, x, y), a, b)
