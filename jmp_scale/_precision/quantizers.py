"""How a tensor is rounded to a narrow format, with or without scales."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scale._precision import blocks

_MANTISSA = 2**23 - 1
_SMALLEST = 2.0**-126


def _is_integer(element: str) -> bool:
    return jnp.issubdtype(jnp.dtype(element), jnp.integer)


def largest_of(element: str) -> float:
    return float(jnp.iinfo(element).max if _is_integer(element) else jnp.finfo(element).max)


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """How a tensor is stored: as `elements * scale`, times each block's scale in a block format.

    Attributes:
      element: The elements' dtype.
      group: Which values share a scale, or None for a plain cast. Rows and blocks run along the
        contracted axes.
      headroom: How many bits to leave free above a group's largest value.
      block_scale: The dtype of the blocks' scales, which also sets their length.
      is_square: Whether blocks are square, so that the transpose can use the same scales.
      is_stochastic: Whether it rounds at random, so that the rounding has no bias.
      is_rotated: Whether each block is first mixed by a Hadamard matrix, which spreads outliers.
    """

    element: str
    group: Literal["tensor", "row", "block"] | None = None
    headroom: int = 0
    block_scale: str | None = None
    is_square: bool = False
    is_stochastic: bool = False
    is_rotated: bool = False

    @property
    def bytes(self) -> int:
        return jnp.dtype(self.element).itemsize

    @property
    def bound(self) -> int:
        """A tensor's scale keeps every element within `2**bound`, so that none needs clipping."""
        return math.floor(math.log2(min(largest_of(self.element), 2.0**15))) - self.headroom

    @property
    def _limit(self) -> float:
        """The most that the largest value of a row or a block may be scaled to."""
        return largest_of(self.element) / 2**self.headroom

    @property
    def _is_coarse(self) -> bool:
        """Whether the format has too few values to waste half of them on a power-of-two scale."""
        return _is_integer(self.element) or jnp.finfo(self.element).bits < 8

    def scale(self, x: jax.Array, axes: Sequence[int]) -> jax.Array:
        """The scale of each group, with `axes` reduced to length 1.

        NaN and infinity come through: in the elements if those can hold them, or else in the scale.
        """
        if self.block_scale and not self._is_coarse:  # The blocks' scales cover the whole range.
            return jnp.ones([1] * x.ndim, jnp.float32)
        magnitudes = jnp.abs(x.astype(jnp.float32))
        if self._is_coarse:
            # A CPU's maximum can drop a NaN. Read as an integer, NaN is above every magnitude.
            bits = (_bits(magnitudes) & (2**31 - 1)).max(tuple(axes), initial=0, keepdims=True)
            limit = self._limit * (largest_of(self.block_scale) if self.block_scale else 1)
            scale = lax.bitcast_convert_type(bits, jnp.float32) / limit
            return jnp.where(scale < _SMALLEST, _SMALLEST, scale)
        largest = magnitudes.max(tuple(axes), initial=0, keepdims=True)
        if self.group == "row":
            return _power_of_two(largest, self._limit)
        return _from_exponent(largest, (_bits(largest) >> 23) + 1 - self.bound)

    def block_scales(self, x: jax.Array, scale: jax.Array, axes: Sequence[int]) -> jax.Array:
        """The scale of each block along `axes`, to be multiplied by the tensor's `scale`."""
        assert self.block_scale
        largest = blocks.amax(x, axes, self.block_scale)
        if not self._is_coarse:  # Rounded up, as rounding down would clip.
            exponent = _bits(_power_of_two(largest, self._limit)) >> 23
            return lax.bitcast_convert_type(exponent.astype(jnp.uint8), jnp.dtype(self.block_scale))
        wanted = jnp.minimum(largest / scale / self._limit, largest_of(self.block_scale))
        if self.is_stochastic:  # Clipping the largest value would bias it.
            step = _spacing(wanted, self.block_scale)
            wanted = jnp.ceil(wanted / step) * step
        return lax.optimization_barrier(wanted.astype(self.block_scale))

    def elements(
        self,
        x: jax.Array,
        scale: jax.Array,
        block_scales: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """Divides `x` by its scales and rounds it, at random if a `key` is given."""
        x = x.astype(jnp.float32)
        own = None if block_scales is None else blocks.per_element(block_scales, x.shape)
        if not self._is_coarse:
            return (x * inverse(scale if own is None else own)).astype(self.element)
        x = x / scale if own is None else jnp.where(own > 0, x / scale / own, 0)
        if key is not None:
            step = _spacing(x, self.element)
            x = jnp.floor(x / step + jax.random.uniform(key, x.shape)) * step
        x = jnp.clip(x, -largest_of(self.element), largest_of(self.element))
        return (jnp.round(x) if _is_integer(self.element) else x).astype(self.element)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _from_exponent(largest: jax.Array, biased: jax.Array) -> jax.Array:
    """The power of two with this biased float32 exponent, or 1 where `largest` is not finite."""
    biased = jnp.where(jnp.isfinite(largest), jnp.clip(biased, 1, 253), 127)
    return lax.bitcast_convert_type(biased << 23, jnp.float32)


def _power_of_two(largest: jax.Array, limit: float) -> jax.Array:
    """2**ceil(log2(largest / limit)), found from the bits, as a division may be inexact."""
    difference = _bits(largest) - int(np.float32(limit).view(np.int32))
    return _from_exponent(largest, ((difference + _MANTISSA) >> 23) + 127)


def _spacing(x: jax.Array, dtype: str) -> jax.Array:
    """The gap between the two values of `dtype` that `x` lies between."""
    info = jnp.finfo(dtype)
    binade = lax.bitcast_convert_type(_bits(jnp.abs(x)) & ~_MANTISSA, jnp.float32)
    return jnp.maximum(binade, float(info.smallest_normal)) * 2.0**-info.nmant


def inverse(power_of_two: jax.Array) -> jax.Array:
    """The exact reciprocal of a power of two. An accelerator's division may be inexact."""
    return lax.bitcast_convert_type((254 << 23) - _bits(power_of_two), jnp.float32)
