"""Finite checks and selection over pytrees, for loops written by hand."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmp_scale._common.trees import PyTree, is_inexact

T = TypeVar("T")


def all_finite(tree: PyTree) -> jax.Array:
    """Returns a boolean scalar that is true if no leaf holds NaN or infinity.

    Args:
      tree: Any pytree. Leaves that are not floating-point or complex are ignored.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> bool(jms.all_finite({"w": jnp.ones(2), "b": jnp.array(jnp.inf)}))
      False
    """
    checks = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    return jnp.stack(checks).all() if checks else jnp.array(True)


def select_tree(pred: ArrayLike, a: T, b: T) -> T:
    """Returns `a` if `pred` is true, and otherwise `b`. It works under `jit`.

    Args:
      pred: A boolean scalar, such as `all_finite(grads)`.
      a: A pytree.
      b: A pytree with the same structure.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> old, new = {"w": jnp.array(1.0)}, {"w": jnp.array(jnp.nan)}
      >>> float(jms.select_tree(jms.all_finite(new), new, old)["w"])
      1.0
    """
    if jnp.ndim(pred) != 0 or jnp.result_type(pred) != jnp.bool_:
        raise ValueError(
            f"pred must be a boolean scalar, such as all_finite(grads), got {jax.typeof(pred)}."
        )
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(pred, x, y), a, b)
