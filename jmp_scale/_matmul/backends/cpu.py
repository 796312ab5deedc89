"""The forms that XLA's fast CPU kernels accept."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._jaxpr.primitives import DOT
from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Eqn
from jmp_scale._matmul.backends import reference
from jmp_scale._matmul.ops import dot

_SMALLEST_NATIVE = 16  # Smaller bfloat16 dots gain nothing, and XLA may rearrange them.


@functools.cache
def has_bfloat16() -> bool:
    """Whether this CPU has bfloat16 matmul instructions, as far as Linux tells."""
    try:
        with open("/proc/cpuinfo") as info:
            return "bf16" in info.read()
    except OSError:
        return False


def multiply(kernel: reference.Multiplication, a: jax.Array, b: jax.Array) -> jax.Array:
    # XLA widens the operands for every format but bfloat16, whose own kernel is slower than
    # float32's unless the CPU has the instructions.
    if jnp.issubdtype(a.dtype, jnp.integer):
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    eqn, is_dot = kernel.eqn, kernel.eqn.primitive.name == DOT
    fits = all(jnp.finfo(x.dtype).nmant <= jnp.finfo(jnp.bfloat16).nmant for x in (a, b))
    if is_dot and fits and has_bfloat16() and min(dot.sizes(eqn)[1:]) >= _SMALLEST_NATIVE:
        result = _dot_for_consumer(
            eqn, a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), kernel.consumer
        )
    elif a.dtype == b.dtype == jnp.float16 and not kernel.groups:
        # Not a ragged product: with a ragged batch axis, JAX drops the request for float32.
        result = kernel.run(a, b)
    else:
        result = kernel.run(a.astype(jnp.float32), b.astype(jnp.float32))
    return reference.rounded(result, kernel.product.result)


def _dot_for_consumer(eqn: Eqn, a: jax.Array, b: jax.Array, consumer: Eqn | None) -> jax.Array:
    """JAX transposes a weight's gradient after the dot. Swapping the operands spares that copy."""
    (a_sum, b_sum), (a_batch, b_batch) = eqn.params["dimension_numbers"]
    start, end = len(a_batch), a.ndim - len(a_sum)  # The result's axes that come from `a`.
    if (
        consumer is None
        or consumer.primitive.name != "transpose"
        or not start <= consumer.params["permutation"][-1] < end
        or eqn.params["out_sharding"] is not None
    ):
        return _native_dot(eqn, a, b, (a_sum, b_sum), (a_batch, b_batch))
    result = _native_dot(eqn, b, a, (b_sum, a_sum), (b_batch, a_batch))
    middle = b.ndim - len(b_sum)
    return result.transpose(*range(start), *range(middle, result.ndim), *range(start, middle))


Axes = tuple[tuple[int, ...], tuple[int, ...]]


def _native_dot(eqn: Eqn, a: jax.Array, b: jax.Array, contracted: Axes, batch: Axes) -> jax.Array:
    """On jax 0.10, the bfloat16 kernel needs the left operand contracted on its last axes.

    The barrier stops XLA from folding a transpose back into the dot, which fails at run time.
    """
    free = dot.free_axes((contracted, batch), 0, a.ndim)
    a, axes = a.transpose(*batch[0], *free, *contracted[0]), tuple(range(a.ndim))
    numbers = (
        (axes[a.ndim - len(contracted[0]) :], contracted[1]),
        (axes[: len(batch[0])], batch[1]),
    )
    (result,) = bind(eqn, (_row_major(a), _row_major(b)), dimension_numbers=numbers)
    return lax.optimization_barrier(result)


def _row_major(x: jax.Array) -> jax.Array:
    """Hides that `x` may be a transpose, for which XLA would widen the whole dot to float32.

    A barrier alone passes its operand's layout on. The reshape after it has the default one.
    """
    return lax.squeeze(lax.optimization_barrier(lax.expand_dims(x, [0])), [0])
