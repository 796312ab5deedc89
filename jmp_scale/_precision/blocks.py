"""Block scaling, in which short runs of elements share a scale. The last block may be short."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# The hardware ties a block's length to the dtype of its scale.
LENGTHS = {"float8_e8m0fnu": 32, "float8_e4m3fn": 16}
HADAMARD_SIZE = 16


def _split_axis(x: jax.Array, axis: int, length: int) -> jax.Array:
    """Pads an axis with zeros, and splits it into two: the blocks, and the elements of each."""
    missing = -x.shape[axis] % length
    if missing:
        x = jnp.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], x.shape[axis] // length, length, *x.shape[axis + 1 :])


def _merge_axes(x: jax.Array, axis: int) -> jax.Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def scale_shape(shape: Sequence[int], axes: Sequence[int], dtype: str) -> tuple[int, ...]:
    """The shape of the scales of an array whose blocks run along `axes`."""
    return tuple(-(-n // LENGTHS[dtype]) if i in axes else n for i, n in enumerate(shape))


def amax(x: jax.Array, axes: Sequence[int], dtype: str) -> jax.Array:
    """The largest magnitude in each block, for scales of this `dtype`."""
    x = jnp.abs(x.astype(jnp.float32))
    for axis in axes:
        x = _split_axis(x, axis, LENGTHS[dtype]).max(axis + 1)
    return x


def repeat_along(scales: jax.Array, axis: int, size: int, length: int) -> jax.Array:
    """Repeats each block's scale for its `length` elements, along an axis of `size` elements."""
    if scales.shape[axis] == size:
        return scales
    shape = *scales.shape[: axis + 1], length, *scales.shape[axis + 1 :]
    each = jnp.broadcast_to(jnp.expand_dims(scales, axis + 1), shape)
    return jax.lax.slice_in_dim(_merge_axes(each, axis), 0, size, axis=axis)


def per_element(scales: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The scale of each element's block, in float32, for an array of this shape."""
    length, wide = LENGTHS[scales.dtype.name], scales.astype(jnp.float32)
    for axis, size in enumerate(shape):
        wide = repeat_along(wide, axis, size, length)
    return wide


@functools.cache
def _hadamard() -> np.ndarray:
    """An orthogonal matrix of +-1/4. Its rows' signs were drawn once, and must not change."""
    signs = np.array([1 if 0x6B2D >> i & 1 else -1 for i in range(HADAMARD_SIZE)])
    plain = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4)
    return (signs[:, None] * plain / 4).astype(np.float32)


def rotate(x: jax.Array, axis: int, back: bool = False) -> jax.Array:
    """Applies the Hadamard transform, or its inverse, to each run of 16 along an axis.

    It is orthogonal, so rotating both operands along a contracted axis leaves a product unchanged.
    """
    matrix = _hadamard().T if back else _hadamard()
    runs = jnp.expand_dims(_split_axis(x.astype(jnp.float32), axis, HADAMARD_SIZE), axis + 2)
    # As a sum and not a matmul, it stays in float32 and fuses with the rounding.
    mixed = runs * matrix.reshape(*[1] * (axis + 1), *matrix.shape, *[1] * (x.ndim - axis - 1))
    return _merge_axes(mixed.sum(axis + 1), axis)
