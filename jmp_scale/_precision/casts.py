"""Casts of whole pytrees."""

import types
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jmp_scale._common.trees import is_floating, path_matches, path_name, widen
from jmp_scale._precision.formats import half_dtype, number_format

T = TypeVar("T")


def saturating_cast(x: Any, dtype: DTypeLike) -> Any:
    """Casts, and clips finite values to the dtype's range. Infinity and NaN stay non-finite."""
    limit = number_format(dtype).max
    x = widen(x)
    if limit >= float(jnp.finfo(x.dtype).max):
        return x.astype(dtype)
    xp: types.ModuleType = jnp if isinstance(x, jax.Array) else np
    return xp.where(xp.isfinite(x), xp.clip(x, -limit, limit), x).astype(dtype)


def cast_floating(tree: T, dtype: DTypeLike, exempt: Sequence[str] = ()) -> T:
    """Casts the floating-point arrays of `tree` whose paths match no pattern in `exempt`."""
    target = number_format(dtype)

    def cast(path: KeyPath, leaf: Any) -> Any:
        if not is_floating(leaf) or any(path_matches(p, path_name(path)) for p in exempt):
            return leaf
        # A plain cast to e4m3fn turns 465 into NaN.
        if target.bytes == 1 and leaf.dtype != target.dtype:
            return saturating_cast(leaf, target.dtype)
        return leaf.astype(target.dtype)

    return jax.tree.map_with_path(cast, tree)


def cast_to_full(tree: T) -> T:
    """Casts the floating-point arrays of a pytree to float32.

    Args:
      tree: Any pytree. Its other leaves, such as integer arrays, are left as they are.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> x, labels = jms.cast_to_full((jnp.ones(2, jnp.bfloat16), jnp.arange(2)))
      >>> print(x.dtype, labels.dtype)
      float32 int32
    """
    return cast_floating(tree, jnp.float32)


def cast_to_half(tree: T) -> T:
    """Casts the floating-point arrays of a pytree to `half_dtype()`.

    That is float16 on all but TPUs, and a value beyond float16's range of 65,504 becomes infinite.

    Args:
      tree: Any pytree. Its other leaves, such as integer arrays, are left as they are.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> x, labels = jms.cast_to_half((jnp.array([0.5, 1e5]), jnp.arange(2)))
      >>> print(x.dtype, x.tolist(), labels.dtype)
      float16 [0.5, inf] int32
    """
    return cast_floating(tree, half_dtype())
