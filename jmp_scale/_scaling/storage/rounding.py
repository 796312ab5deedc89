"""Rounding float32 values to small floating-point codes, stochastically or to the nearest.

A code counts the values of a format from zero upwards, as the bits of any positive float do. The
format has `mantissa` bits, and its lowest normal binade has the float32 exponent field `lowest`.
The work is done on integers, where XLA cannot skip a rounding.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

FRACTION = 23  # float32's mantissa bits.
INFINITY = 0xFF << FRACTION
NEAREST = np.uint32(2**31)  # As noise, it rounds to the nearest code.

_ONE = 1 << FRACTION
_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio.


def _hash(x: jax.Array) -> jax.Array:
    """An integer hash in which each bit of `x` affects the high bits of the result."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


def _hashed_positions(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    # Far cheaper than jax.random, and every device computes its own shard with no communication.
    positions = lax.broadcast(_hash(seed), shape)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        positions += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return _hash(positions)


def _hidden(stream: ArrayLike) -> jax.Array:
    """As a constant it would give each leaf kernels of its own, which are slow to compile."""
    return lax.optimization_barrier(jnp.uint32(stream))


def white_noise(shape: tuple[int, ...], count: jax.Array, stream: ArrayLike) -> jax.Array:
    """Uniform 32-bit noise that is unrelated between steps, elements and streams."""
    return _hashed_positions(shape, _hash(count) + _hidden(stream) * _GOLDEN)


def low_discrepancy_noise(shape: tuple[int, ...], count: jax.Array, stream: ArrayLike) -> jax.Array:
    """Uniform noise in which each element's successive values are spread as evenly as can be.

    A slowly decaying value then stays within about one code of its exact path. With white noise
    the mean would still be exact, but each element would stray by several codes.
    """
    return _hashed_positions(shape, _hidden(stream)) + count * _GOLDEN


def magnitude_bits(x: jax.Array) -> jax.Array:
    """The bits of `abs(x)`, which order as the values do, with NaN last."""
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def _as_float(bits: ArrayLike) -> jax.Array:
    return lax.bitcast_convert_type(jnp.int32(bits), jnp.float32)


def above(bits: jax.Array, lowest: jax.Array | int) -> jax.Array:
    """A magnitude's bits in a format with float32's mantissa, and that `lowest` binade."""
    edge = lowest << FRACTION
    subnormal = magnitude_bits(_as_float(bits) + _as_float(edge)) - edge
    return jnp.where(bits < edge, subnormal, bits - (edge - _ONE))


def encode(bits: jax.Array, lowest: jax.Array | int, mantissa: int, noise: ArrayLike) -> jax.Array:
    """The code just below or above a magnitude. With uniform `noise`, the mean is exact."""
    if not (isinstance(lowest, int) and lowest == 1):
        bits = above(bits, lowest)
    dropped = FRACTION - mantissa
    return (bits + (jnp.asarray(noise) >> (32 - dropped)).astype(jnp.int32)) >> dropped


def decode(code: jax.Array, lowest: jax.Array | int, mantissa: int) -> jax.Array:
    """The magnitude that `code` stands for, as float32."""
    bits, edge = code << (FRACTION - mantissa), lowest << FRACTION
    if isinstance(lowest, int) and lowest == 1:
        return _as_float(bits)
    subnormal = _as_float(bits + edge) - _as_float(edge)
    return jnp.where(bits < _ONE, subnormal, _as_float(bits + (edge - _ONE)))
