"""The form for GPUs and TPUs, whose matrix units take narrow operands as they are."""

import jax
import jax.numpy as jnp

from jmp_scale._jaxpr.lowering import row_major
from jmp_scale._matmul.backends.reference import HIGHEST, Multiplication, rounded
from jmp_scale._matmul.ops import OPERATIONS

_LONGEST_IN_INT32 = 2**31 // 127**2  # A longer sum could wrap around.


def multiply(kernel: Multiplication, a: jax.Array, b: jax.Array) -> jax.Array:
    product = kernel.product
    if jnp.issubdtype(a.dtype, jnp.integer):
        if OPERATIONS[kernel.eqn.primitive.name].sizes(kernel.eqn).depth <= _LONGEST_IN_INT32:
            exact = kernel.run(a, b, preferred_element_type=jnp.dtype("int32"))
            return rounded(exact.astype(jnp.float32), product.result)
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    if (
        b.dtype.itemsize == 1
        and product.fast_accumulation
        and product.operands[1].group == "tensor"
    ):
        # cuBLAS wants the weight transposed. XLA would do that to a scan's float32 stack of them.
        b = row_major(b, if_sharded=True)
    # XLA reads HIGHEST on a float8 matmul as "no fast accumulation".
    precision = None if product.fast_accumulation else HIGHEST
    dtype = jnp.dtype(product.result)
    result = kernel.run(a, b, preferred_element_type=dtype, precision=precision)
    # No second pass must agree with a gradient, and a matmul with no scales can add to it.
    if kernel.is_gradient and a.dtype.itemsize > 1:
        return result.astype(product.result)
    return rounded(result, product.result)
