"""`ragged_dot_general`, which `ragged_dot` calls. Its third operand holds the group sizes.

One axis of the left operand is cut into groups. If that axis is free, each group has its own slice
of the right operand. If it is contracted, each group has its own slice of the result. If it is a
batch axis, the groups change nothing.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jmp_scale._jaxpr.walk import Eqn
from jmp_scale._matmul.ops import dot
from jmp_scale._precision.recipes import Recipe, Role


def sizes(eqn: Eqn) -> dot.Sizes:
    """Each row is in one group, so the number of groups adds no work."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    return dot.sizes_along(eqn, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)


def names(eqn: Eqn) -> dot.Names:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    return dot.names_along(eqn, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)


def adapt(recipe: Recipe, eqn: Eqn, left: Role) -> Recipe:
    """Drops any Hadamard rotation, which would mix the rows of neighbouring groups."""
    return recipe.map(lambda quantizer, _: dataclasses.replace(quantizer, is_rotated=False))


def _grouped_axes(eqn: Eqn, left_rank: int) -> list[tuple[int, ...]]:
    """For each operand and the result: the leading axes of the group sizes, then the ragged one."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (contracted, batch), (ragged,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    if ragged in batch[0]:
        return [(), (), ()]
    if ragged in contracted[0]:
        count = contracted[0].index(ragged) + 1
        return [*((*batch[side], *contracted[side][:count]) for side in (0, 1)), ()]
    free = dot.free_axes(numbers.dot_dimension_numbers, 0, left_rank)
    left = *batch[0], *free[: free.index(ragged) + 1]
    return [left, (), tuple(range(len(left)))]


# It is jitted so that two maskings of one value are equal equations, which are then merged.
@functools.partial(jax.jit, static_argnums=0)
def _masked(axes: tuple[int, ...], x: jax.Array, group_sizes: jax.Array) -> jax.Array:
    total = group_sizes.sum(-1, keepdims=True, dtype=jnp.int32)
    inside = jnp.arange(x.shape[axes[-1]], dtype=jnp.int32)[(None,) * (total.ndim - 1)] < total
    axes = axes[-inside.ndim :]
    inside = jnp.expand_dims(inside, range(inside.ndim, x.ndim))
    return jnp.where(jnp.moveaxis(inside, range(len(axes)), axes), x, 0)


def without_padding(
    eqn: Eqn, product: Callable[..., jax.Array], a: jax.Array, b: jax.Array, group_sizes: jax.Array
) -> jax.Array:
    """Runs `product` with zeros past the last group, in its operands and in its cotangent.

    The product ignores those rows, so they may hold anything, and must not decide a scale.
    """
    left, right, result = _grouped_axes(eqn, a.ndim)
    mask = lambda axes, x: _masked(axes, x, group_sizes) if axes else x
    return mask(result, product(mask(left, a), mask(right, b), group_sizes))
