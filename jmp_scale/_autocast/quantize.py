"""Rounding matmul operands, with or without a power-of-two scale of their own."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._precision.formats import FORMATS


class Operand(NamedTuple):
    """A matmul operand, as its own value, as a rounded copy, or as both.

    With both, the matmul reads the copy and derivatives flow through the value. The backward pass
    then keeps only the copy, while cotangents stay in float32.
    """

    value: Any = None
    rounded: Any = None
    exponent: Any = None  # If scaled, `rounded` is the value times 2**exponent.

    @property
    def array(self) -> Any:
        return self.rounded if self.value is None else self.value


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Exactly 2**exponent in float32, for exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def choose_exponent(x: jax.Array, name: str, margin: int, axes: Any = None) -> jax.Array:
    """The exponent that lifts the largest value to just under the format's last binade.

    Rounding up then cannot overflow, so nothing needs clipping. A tensor that holds NaN or infinity
    is left unscaled, and they come through.
    """
    top = math.floor(math.log2(min(FORMATS[name].max, 2.0**15))) - 1 - margin
    largest = jnp.abs(x.astype(jnp.float32)).max(axes, initial=0)
    biased = lax.bitcast_convert_type(largest, jnp.int32) >> 23
    return jnp.where(jnp.isfinite(largest), jnp.clip(top + 127 - biased, -126, 126), 0)


def times_power(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent` in float32."""
    return x.astype(jnp.float32) * power_of_two(exponent)


def shift(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """As `times_power`, for an exponent up to twice what one float32 can hold."""
    half = exponent >> 1
    return times_power(times_power(x, half), exponent - half)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
@functools.partial(jax.jit, static_argnums=(1, 2))
def _scaled_copy(x: jax.Array, name: str, margin: int) -> tuple[jax.Array, jax.Array]:
    exponent = choose_exponent(x, name, margin)
    return times_power(x, exponent).astype(name), exponent


@functools.partial(_scaled_copy.defjvp, symbolic_zeros=True)
def _scaled_copy_jvp(name: str, margin: int, primals: Any, tangents: Any) -> Any:
    # Only second derivatives use this tangent. It is left unscaled, because the value's scale says
    # nothing about the tangent's size; the matmul's own rule reads it that way.
    rounded, exponent = _scaled_copy(primals[0], name, margin)
    no_tangent = jax.custom_derivatives.zero_from_primal(exponent, symbolic_zeros=True)
    return (rounded, exponent), (tangents[0].astype(name), no_tangent)


def with_copy(x: Any, name: str, scaled: bool, margin: int) -> Operand:
    """Returns `x` together with its rounded copy."""
    if scaled:
        return Operand(x, *_scaled_copy(x, name, margin))
    return Operand(x, lax.convert_element_type(x, jnp.dtype(name)))
