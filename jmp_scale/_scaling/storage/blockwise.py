"""Block-wise quantization: one byte an element, and an exponent for each group of neighbours."""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jmp_scale._scaling.storage import rounding

Shape = tuple[int, ...]

_MANTISSA = 4
_STEP = 1 << (rounding.FRACTION - _MANTISSA)
# The bits of mantissa in each binade, from a group's highest down. Far under its largest value, an
# element needs only to be right on average. Squares, which are unsigned, span twice the binades.
_BITS = {
    "int8": (4,) * 3 + (3,) * 4 + (2,) * 4 + (1,) * 8 + (0,) * 15,
    "uint8": (4,) * 7 + (3,) * 7 + (2,) * 8 + (1,) * 14 + (0,) * 27,
}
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


def exponents_for(x: jax.Array, counts: Shape) -> jax.Array:
    """Each group's exponent, with `counts` groups along each axis. They span float32's range."""
    highest = (_magnitudes(x) + (_STEP - 1)) >> rounding.FRACTION  # It leaves room to round up.
    # Reduced as bytes, the exponents leave the kernel in their final form.
    return _in_groups(highest.astype(jnp.uint8), counts).max(range(1, 2 * x.ndim, 2))


def _lines(dtype: DTypeLike) -> Iterator[tuple[int, int]]:
    """For each run of even steps, the shift and offset in `bits = (code << shift) + offset`.

    Steps get finer going up, so the lowest line gives a code's bits, and the highest its inverse.
    """
    start = first = 0
    for bits, run in itertools.groupby((0, *reversed(_BITS[jnp.dtype(dtype).name]))):
        binades, shift = len(list(run)), rounding.FRACTION - bits
        yield shift, start - (first << shift)
        start, first = start + (binades << rounding.FRACTION), first + (binades << bits)


def _lowest(exponents: jax.Array, like: jax.Array, dtype: DTypeLike) -> jax.Array:
    return _broadcast_exponents(exponents, like) - (len(_BITS[jnp.dtype(dtype).name]) - 1)


def quantize(x: jax.Array, dtype: DTypeLike, exponents: jax.Array, noise: ArrayLike) -> jax.Array:
    """Returns a code for each element. int8 has a sign, and uint8 is for squares."""
    bits, point = _magnitudes(x), rounding.FRACTION - _MANTISSA  # Codes have a fraction at first.
    place = rounding.above(bits, _lowest(exponents, x, dtype))
    lines = ((place - offset) >> (shift - point) for shift, offset in _lines(dtype))
    fraction = (jnp.asarray(noise) >> (32 - point)).astype(jnp.int32)
    steps = (functools.reduce(jnp.maximum, lines) + fraction) >> point
    # The exponents' kernel may round differently.
    code = jnp.where(bits == 0, 0, jnp.minimum(steps, jnp.iinfo(dtype).max))
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return jnp.where(x < 0, -code, code).astype(dtype)
    # Adam divides by the root of its squares, so one that is not zero must never become zero.
    return jnp.maximum(code, jnp.minimum(bits, 1)).astype(dtype)


@jax.jit
def dequantize(code: jax.Array, exponents: jax.Array, version: jax.Array) -> jax.Array:
    """The float32 values of codes from `quantize`, in the format of that `version`."""
    wide = code.astype(jnp.int32)
    steps, floor = jnp.abs(wide), _lowest(exponents, code, code.dtype) - 1
    lines = ((steps << shift) + offset for shift, offset in _lines(code.dtype))
    place = (floor << rounding.FRACTION) + functools.reduce(jnp.minimum, lines)
    bits = jnp.where(steps == 0, 0, jnp.maximum(place, 0))
    # In format 2 every binade has four bits, and the exponent is that of the lowest.
    even = rounding.decode(steps, _broadcast_exponents(exponents, code), _MANTISSA)
    size = jnp.where(version == 2, even, lax.bitcast_convert_type(bits, jnp.float32))
    return jnp.where(wide < 0, -size, size)
