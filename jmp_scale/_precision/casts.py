"""Casts of whole pytrees."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._common.trees import is_floating, path_matches, path_name, widen
from jmp_scale._precision.formats import half_dtype, number_format

T = TypeVar("T")


def saturating_cast(x: Any, dtype: Any) -> Any:
    """Casts, turning finite values beyond the range into its ends. Infinity stays non-finite."""
    limit = number_format(dtype).max
    x = widen(x)
    if limit >= float(jnp.finfo(x.dtype).max):
        return x.astype(dtype)
    xp: Any = jnp if isinstance(x, jax.Array) else np
    return xp.where(xp.isfinite(x), xp.clip(x, -limit, limit), x).astype(dtype)


def cast_floating(tree: T, dtype: Any, exempt: Sequence[str] = ()) -> T:
    """Casts the floating-point arrays of `tree` whose paths match no pattern in `exempt`."""
    target = number_format(dtype)

    def cast(path: Any, leaf: Any) -> Any:
        if not is_floating(leaf) or any(path_matches(p, path_name(path)) for p in exempt):
            return leaf
        # A plain cast to e4m3fn turns 465 into NaN.
        if target.bytes == 1 and leaf.dtype != target.dtype:
            return saturating_cast(leaf, target.dtype)
        return leaf.astype(target.dtype)

    return jax.tree.map_with_path(cast, tree)


def cast_to_full(tree: T) -> T:
    """Casts the floating-point arrays of `tree` to float32."""
    return cast_floating(tree, jnp.float32)


def cast_to_half(tree: T) -> T:
    """Casts the floating-point arrays of `tree` to `half_dtype()`."""
    return cast_floating(tree, half_dtype())
