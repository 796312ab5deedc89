"""Emulating a narrow matmul in float32, by rounding its operands and its result."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._diagnose.reference import call_at_highest_precision
from jmp_scale._matmul.backends.reference import rounded
from jmp_scale._matmul.rounding import Operand, for_product, quantize
from jmp_scale._matmul.spec import Spec
from jmp_scale._precision.recipes import FLOAT32


def _round_trip(x: jax.Array, dtype: str) -> jax.Array:
    # Without the barrier, XLA may drop a cast that is widened again.
    narrow = rounded(x, dtype)
    return (lax.optimization_barrier(narrow) if dtype == "float16" else narrow).astype(x.dtype)


def _rounded_operand(spec: Spec, side: int, sides: Sequence[jax.Array]) -> jax.Array:
    """The float32 value that an operand has once it is rounded."""
    quantizer, x = spec.quantizer(side), sides[side]
    if quantizer.group is None:
        return _round_trip(x, quantizer.element)
    narrow = for_product(spec, side, Operand(x), Operand(sides[1 - side]))
    narrow = narrow._replace(values=lax.optimization_barrier(narrow.values))
    wide = dataclasses.replace(spec, recipe=FLOAT32).with_rotated(side, quantizer.is_rotated)
    return lax.slice(quantize(wide, side, narrow).values, [0] * x.ndim, x.shape)  # Rotation pads.


def _rounded_result(spec: Spec, x: jax.Array) -> jax.Array:
    dtype = spec.product.result
    if dtype == "float16":  # Such a result is scaled into range, so it only loses digits.
        return lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)
    return _round_trip(x, dtype)


# Jitted, so that layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=0)
def selected(specs: tuple[Spec, ...], choice: jax.Array, *args: jax.Array) -> jax.Array:
    """The product under `specs[choice]`, or in float32 if `choice` is past the last."""
    sides = list(args[:2])
    for i, spec in enumerate(specs):
        sides = [
            jnp.where(choice == i, _rounded_operand(spec, j, args), x) for j, x in enumerate(sides)
        ]
    result = exact = call_at_highest_precision(specs[0].op, *sides, *args[2:])
    for i, spec in enumerate(specs):
        result = jnp.where(choice == i, _rounded_result(spec, exact), result)
    return result


@jax.custom_vjp
def _observed(x: jax.Array, error: jax.Array, sink: jax.Array) -> jax.Array:
    """The identity. Its backward rule sends the effect of `error` to the cotangent of `sink`."""
    return x


def _observed_bwd(error: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None, jax.Array]:
    return cotangent, None, jnp.sum(jnp.square(error * cotangent))


_observed.defvjp(lambda x, error, sink: (x, error), _observed_bwd)


@functools.partial(jax.jit, static_argnums=0)
def with_sensitivity(spec: Spec, sink: jax.Array, *args: jax.Array) -> jax.Array:
    """The float32 product. The gradient of `sink` is the variance that rounding would add.

    That is the sum, over the elements, of the square of the rounding error times the cotangent.
    """
    fixed = lax.stop_gradient(args[:2])
    sides = [
        _observed(args[j], _rounded_operand(spec, j, fixed) - fixed[j], sink) for j in range(2)
    ]
    result = call_at_highest_precision(spec.op, *sides, *args[2:])
    if spec.product.bytes == 1:  # The result has many more digits than the operands.
        return result
    value = lax.stop_gradient(result)
    return _observed(result, _rounded_result(spec, value) - value, sink)
