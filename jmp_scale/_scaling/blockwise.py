"""Block-wise quantization: one byte an element, and an exponent for each group of neighbours."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jmp_scale._scaling import rounding

Shape = tuple[int, ...]

_MANTISSA = 4
_STEP = 1 << (rounding.FRACTION - _MANTISSA)
_SMALLEST_GROUP, _LARGEST_GROUP = 8, 32
# The numbers of shards that an axis must allow, and should allow, without cutting a group.
_MIN_SHARDS, _PREFERRED_SHARDS = 8, 32


def _max_shards(length: int, side: int) -> int:
    """The most shards, as a power of two, into which an axis divides between groups of `side`."""
    groups = length // side
    if side % 3 == 0 and groups % 3:  # That would rule out 3, 6 or 12 shards.
        return 0
    return _PREFERRED_SHARDS if side % 2 else min(groups & -groups, _PREFERRED_SHARDS)


@functools.cache
def group_shape(shape: Shape, shard: Shape) -> Shape | None:
    """The block of elements that share an exponent. None if no block is safe from sharding.

    Under jit the sharding is unknown, and a checkpoint may be restored with another. So the choice
    follows from `shape`, and `shard` only rules out blocks that it is known to cut.
    """
    sides = [
        [
            n
            for n in range(1, _LARGEST_GROUP + 1)
            if part % n == 0 and _max_shards(length, n) >= _MIN_SHARDS
        ]
        for length, part in zip(shape, shard, strict=True)
    ]
    blocks = itertools.product(*sides)
    return max(
        (block for block in blocks if _SMALLEST_GROUP <= math.prod(block) <= _LARGEST_GROUP),
        key=lambda block: (min(map(_max_shards, shape, block)), -math.prod(block), block[::-1]),
        default=None,
    )


def _reshaped(x: jax.Array, shape: Shape, spec: tuple[object, ...]) -> jax.Array:
    sharding = jax.typeof(x).sharding.update(spec=PartitionSpec(*spec)) if any(spec) else None
    return lax.reshape(x, shape, out_sharding=sharding)


def _in_groups(x: jax.Array, counts: Shape) -> jax.Array:
    """Splits each axis in two: the groups along it, and the places in a group."""
    shape = [
        n for length, count in zip(x.shape, counts, strict=True) for n in (count, length // count)
    ]
    spec = [part for axes in jax.typeof(x).sharding.spec for part in (axes, None)]
    return _reshaped(x, tuple(shape), tuple(spec))


def _broadcast_exponents(exponents: jax.Array, like: jax.Array) -> jax.Array:
    """Each element's exponent."""
    grouped = _in_groups(like, exponents.shape)
    each = jnp.expand_dims(exponents.astype(jnp.int32), range(1, grouped.ndim, 2))
    each = each + jnp.zeros_like(grouped, jnp.int32)
    return _reshaped(each, like.shape, tuple(jax.typeof(like).sharding.spec))


def _magnitudes(x: jax.Array) -> jax.Array:
    """The bits of `abs(x)`, capped so that no finite value can round up to infinity."""
    bits = rounding.magnitude_bits(x)
    limit = jnp.where(bits < rounding.INFINITY, rounding.INFINITY - _STEP, rounding.INFINITY)
    return jnp.minimum(bits, limit)


def exponents_for(x: jax.Array, dtype: DTypeLike, counts: Shape) -> jax.Array:
    """Each group's exponent, with `counts` groups along each axis. They span float32's range."""
    highest = (_magnitudes(x) + (_STEP - 1)) >> rounding.FRACTION  # It leaves room to round up.
    binades = jnp.iinfo(dtype).max >> _MANTISSA
    # Reduced as bytes, the exponents leave the kernel in their final form.
    needed = jnp.maximum(highest - (binades - 1), 1).astype(jnp.uint8)
    return _in_groups(needed, counts).max(range(1, 2 * x.ndim, 2))


def quantize(x: jax.Array, dtype: DTypeLike, exponents: jax.Array, noise: ArrayLike) -> jax.Array:
    """Returns a code for each element.

    int8 has a sign and spans 11 binades. uint8, which is for squares, spans 19. An exponent only
    shifts the grid by a power of two, so a value that has not changed stays exactly as it was.
    """
    bits = _magnitudes(x)
    code = rounding.encode(bits, _broadcast_exponents(exponents, x), _MANTISSA, noise)
    code = jnp.minimum(code, jnp.iinfo(dtype).max)  # The exponents' kernel may round differently.
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return jnp.where(x < 0, -code, code).astype(dtype)
    # Adam divides by the root of its squares, so one that is not zero must never become zero.
    return jnp.maximum(code, jnp.minimum(bits, 1)).astype(dtype)


@jax.jit
def dequantize(code: jax.Array, exponents: jax.Array) -> jax.Array:
    """The float32 values of codes from `quantize`."""
    wide = code.astype(jnp.int32)
    size = rounding.decode(jnp.abs(wide), _broadcast_exponents(exponents, code), _MANTISSA)
    return jnp.where(wide < 0, -size, size)
