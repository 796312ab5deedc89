"""Split master weights: a 16-bit float, and a remainder that holds 8 more bits of mantissa."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jmp_scale._scaling.storage import rounding

# A remainder's dtype records that of its parameter, because `sync_master_weights` may be given
# only float32 values. The byte itself is signed in both cases.
REMAINDERS = {np.dtype(jnp.bfloat16): np.dtype(np.int8), np.dtype(np.float16): np.dtype(np.uint8)}
PARAMETERS = {remainder: param for param, remainder in REMAINDERS.items()}


def _format(dtype: DTypeLike, extra_bits: int) -> tuple[int, int]:
    info = jnp.finfo(dtype)
    return info.minexp + 127, info.nmant + extra_bits


def _code(x: jax.Array, dtype: DTypeLike, extra_bits: int, noise: ArrayLike) -> jax.Array:
    largest = int(np.float32(jnp.finfo(dtype).max).view(np.int32))
    bits = jnp.minimum(rounding.magnitude_bits(x), largest)
    return rounding.encode(bits, *_format(dtype, extra_bits), noise)


def _code_of_param(param: jax.Array) -> jax.Array:
    return (lax.bitcast_convert_type(param, jnp.int16).astype(jnp.int32) & 0x7FFF) << 8


def _signed(code: jax.Array, x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The 16-bit float with this code and the sign of `x`. Infinity and NaN stay what they are."""
    bits = jnp.where(jnp.signbit(x), code | 0x8000, code).astype(jnp.uint16)
    return jnp.where(jnp.isfinite(x), lax.bitcast_convert_type(bits, dtype), x.astype(dtype))


def _as_byte(steps: jax.Array, dtype: DTypeLike) -> jax.Array:
    return lax.bitcast_convert_type(steps.astype(jnp.int8), REMAINDERS[np.dtype(dtype)])


def round_to(x: jax.Array, dtype: DTypeLike, noise: ArrayLike) -> jax.Array:
    """Rounds `x` to one of its two neighbours in `dtype`. It stops at the largest value."""
    return _signed(_code(x, dtype, 0, noise), x, dtype)


def split(x: jax.Array, dtype: DTypeLike, noise: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Rounds `x` to 24 bits. Returns the nearest in `dtype`, and the rest in 256ths of a step."""
    fine = _code(x, dtype, 8, noise)
    coarse = (fine + 128) >> 8
    return _signed(coarse, x, dtype), _as_byte(fine - (coarse << 8), dtype)


@jax.jit
def remainder_of(x: jax.Array, param: jax.Array) -> jax.Array:
    """The byte that brings `param`, which is `x` rounded, nearest to `x`."""
    steps = _code(x, param.dtype, 8, rounding.NEAREST) - _code_of_param(param)
    return _as_byte(jnp.where(jnp.isfinite(x), jnp.clip(steps, -128, 127), 0), param.dtype)


@jax.jit
def join(param: jax.Array, remainder: jax.Array) -> jax.Array:
    """The float32 value of a parameter and its remainder."""
    steps = lax.bitcast_convert_type(remainder, jnp.int8).astype(jnp.int32)
    code = jnp.maximum(_code_of_param(param) + steps, 0)
    wide, size = param.astype(jnp.float32), rounding.decode(code, *_format(param.dtype, 8))
    return jnp.where(jnp.isfinite(wide), jnp.copysign(size, wide), wide)


@jax.jit
def round_stochastically(
    x: jax.Array, param: jax.Array, remainder: jax.Array | None, count: jax.Array, stream: int
) -> tuple[jax.Array, jax.Array | None]:
    """Rounds the new weight `x` to the dtype of `param`, with a new remainder if it had one."""
    noise = rounding.white_noise(x.shape, count, stream)
    if remainder is None:
        return round_to(x, param.dtype, noise), None
    return split(x, param.dtype, noise)
