"""The arithmetic of quantized weights. It is a stored format, so none of it may change.

A weight is three integer arrays of its own rank, so that whatever slices or shards its leading axes
does the same to them. Each block of 64 weights in the last two axes has one scale, and each group
of 8 scales has one exponent. A weight is `level(code) * (scale / 256)**3 * 2**(exponent - 126)`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FORMATS = ("nf4", "int8")
NOT_FINITE = 255  # The exponent of a group that holds a NaN or an infinity.
# Quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
NF4_LEVELS = np.concatenate(
    [
        [-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0],
        [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0],
    ]
).astype(np.float32)
_BLOCKS = (64, 1), (1, 64), (32, 2), (2, 32), (16, 4), (4, 16), (8, 8)
_GROUPS = (1, 8), (2, 4), (4, 2), (8, 1)
_HEADROOM = (256 / 255) ** 3  # The largest scale is this far under twice its power of two.

Pair = tuple[int, int]
Parts = tuple[jax.Array, jax.Array, jax.Array]  # The codes, the scales and the exponents.


def _grid(shape: Sequence[int], tile: Pair) -> Pair:
    return -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1])


class Form(NamedTuple):
    """All that is known of a quantized weight without its arrays.

    Attributes:
      format: One of `FORMATS`.
      dtype: The name of the original's dtype.
      matrix: The lengths of the original's last two axes.
    """

    format: str
    dtype: str
    matrix: Pair

    @property
    def block(self) -> Pair:
        """Runs along a Flax kernel's inputs, unless another shape leaves fewer blocks unfilled."""
        return min(_BLOCKS, key=lambda tile: math.prod(_grid(self.matrix, tile)))

    @property
    def group(self) -> Pair:
        grid = _grid(self.matrix, self.block)
        options = _GROUPS if grid[1] >= grid[0] else _GROUPS[::-1]
        return min(options, key=lambda tile: math.prod(_grid(grid, tile)))

    def shape_of(self, codes: Sequence[int]) -> tuple[int, ...]:
        """The shape that codes of this shape stand for. Under `shard_map` it is one shard's."""
        columns = codes[-1] if self.format == "int8" else 2 * codes[-1] - self.matrix[1] % 2
        return *codes[:-1], columns

    def can_split(self, axis: int, count: int) -> bool:
        """Whether each of so many shards along axis -2 or -1 has whole groups."""
        least = math.lcm(self.block[axis] * self.group[axis], 2 if axis == -1 else 1)
        return count == 1 or self.matrix[axis] % (count * least) == 0


def _largest(x: jax.Array, tile: Pair) -> jax.Array:
    rows, columns = _grid(x.shape, tile)
    extra = rows * tile[0] - x.shape[-2], columns * tile[1] - x.shape[-1]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, n) for n in extra])
    return x.reshape(*x.shape[:-2], rows, tile[0], columns, tile[1]).max((-3, -1))


def _spread(x: jax.Array, tile: Pair, shape: Sequence[int]) -> jax.Array:
    *lead, rows, columns = x.shape
    x = jnp.broadcast_to(x[..., :, None, :, None], (*lead, rows, tile[0], columns, tile[1]))
    return x.reshape(*lead, rows * tile[0], columns * tile[1])[..., : shape[-2], : shape[-1]]


def _powers(exponents: jax.Array, form: Form, shape: Sequence[int]) -> jax.Array:
    powers = lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)
    return _spread(powers, form.group, shape)


def _scale(codes: jax.Array, powers: jax.Array) -> jax.Array:
    """Exact in float32, so that every platform gives the same weights."""
    return (codes.astype(jnp.float32) / 256) ** 3 * 2 * powers


def encode(weight: jax.Array, form: Form) -> Parts:
    x = weight.astype(jnp.float32)
    largest = _largest(jnp.where(jnp.isfinite(x), jnp.abs(x), jnp.inf), form.block)
    top = _largest(largest, form.group)
    exponents = jnp.clip(lax.bitcast_convert_type(top * _HEADROOM, jnp.uint32) >> 23, 1, 254)
    exponents = jnp.where(jnp.isfinite(top), exponents, NOT_FINITE).astype(jnp.uint8)
    powers = _powers(exponents, form, largest.shape)

    # A scale that is rounded down would clip by more than one of int8's steps.
    rounded = jnp.ceil if form.format == "int8" else jnp.round
    steps = jnp.clip(rounded(256 * jnp.cbrt(largest / powers / 2)), 0, 255)
    limit = min(float(jnp.finfo(form.dtype).max), float(jnp.finfo(jnp.float32).max))
    scales = jnp.where(_scale(steps, powers) > limit, steps - 1, steps).astype(jnp.uint8)
    divisors = _spread(_scale(scales, powers), form.block, x.shape)
    unit = jnp.where(divisors > 0, x / divisors, 0)

    if form.format == "int8":
        return jnp.clip(jnp.round(127 * unit), -127, 127).astype(jnp.int8), scales, exponents
    codes = jnp.zeros_like(unit, jnp.uint8)
    for midpoint in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2:
        codes += (unit > midpoint).astype(jnp.uint8)
    codes = jnp.pad(codes, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)])
    return codes[..., ::2] | codes[..., 1::2] << 4, scales, exponents


def decode(codes: jax.Array, scales: jax.Array, exponents: jax.Array, *, form: Form) -> jax.Array:
    shape = form.shape_of(codes.shape)
    if form.format == "int8":
        levels = codes.astype(jnp.float32) * np.float32(1 / 127)
    else:
        pairs = _spread(codes, (1, 2), shape).astype(jnp.int32)
        shifts = 4 * (lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) & 1)
        # Unlike a lookup in a table, selects fuse with whatever reads them on every platform.
        choices = (jnp.full(shape, level) for level in NF4_LEVELS)
        levels = lax.select_n(pairs >> shifts & 15, *choices)
    block_scales = _scale(scales, _powers(exponents, form, scales.shape))
    return (levels * _spread(block_scales, form.block, shape)).astype(form.dtype)
