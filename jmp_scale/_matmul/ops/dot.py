"""`dot_general`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from jmp_scale._jaxpr.walk import Eqn, aval_of, nominal
from jmp_scale._precision.recipes import Recipe, Role

# A number for each axis of the two operands and the result, like the letters of an einsum.
Names = tuple[tuple[int, ...], ...]


class Sizes(NamedTuple):
    """`batch` products of a `rows x depth` matrix and a `depth x columns` one."""

    batch: int
    rows: int
    depth: int
    columns: int

    @property
    def flops(self) -> int:
        return 2 * math.prod(self)


def length(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod(nominal(shape[i]) for i in axes)


def free_axes(numbers: lax.DotDimensionNumbers, side: int, ndim: int) -> list[int]:
    """The axes of one operand that are neither contracted nor batch axes."""
    contracted, batch = numbers
    return [i for i in range(ndim) if i not in (*contracted[side], *batch[side])]


def sizes(eqn: Eqn) -> Sizes:
    return sizes_along(eqn, eqn.params["dimension_numbers"])


def sizes_along(
    eqn: Eqn, numbers: lax.DotDimensionNumbers, right_groups: Sequence[int] = ()
) -> Sizes:
    """The sizes under these dimension numbers. The axes `right_groups` count for nothing."""
    contracted, batch = numbers
    left, right = (aval_of(v).shape for v in eqn.invars[:2])
    columns = [i for i in free_axes(numbers, 1, len(right)) if i not in right_groups]
    return Sizes(
        length(left, batch[0]),
        length(left, free_axes(numbers, 0, len(left))),
        length(left, contracted[0]),
        length(right, columns),
    )


def names(eqn: Eqn) -> Names:
    return names_along(eqn, eqn.params["dimension_numbers"])


def names_along(
    eqn: Eqn, numbers: lax.DotDimensionNumbers, right_groups: Sequence[int] = ()
) -> Names:
    (left_sum, right_sum), (left_batch, right_batch) = numbers
    ranks = [aval_of(v).ndim for v in (*eqn.invars[:2], eqn.outvars[0])]
    paired = dict(zip((*right_sum, *right_batch), (*left_sum, *left_batch), strict=True))
    right = [int(paired.get(i, ranks[0] + i)) for i in range(ranks[1])]
    result = [
        *map(int, left_batch),
        *free_axes(numbers, 0, ranks[0]),
        *(right[i] for i in free_axes(numbers, 1, ranks[1]) if i not in right_groups),
    ]
    groups = [ranks[0] + ranks[1]] * (ranks[2] - len(result))
    return tuple(range(ranks[0])), tuple(right), (*groups, *result)


def adapt(recipe: Recipe, eqn: Eqn, left: Role) -> Recipe:
    return recipe
