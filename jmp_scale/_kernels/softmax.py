"""A softmax whose derivative reads the rounded weights that the next matmul reads too.

JAX's own would have the backward pass write them in float32 as well, or read the scores again.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._matmul import rounding
from jmp_scale._matmul.rounding import Operand
from jmp_scale._matmul.scaled import Scaled
from jmp_scale._matmul.spec import Spec

Consumer = tuple[Spec, int] | None  # The matmul that takes the weights, and their side of it.
Parts = tuple[Scaled, jax.Array, jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def softmax(logits: jax.Array, axis: int, consumer: Consumer) -> Parts:
    """The weights, and two terms that add up to the logarithm of the sum of exponentials.

    They stay apart because the first may be a mask's -1e38, in which the second would be lost.
    """
    shift = logits.max(axis, keepdims=True)
    exponentials = jnp.exp(logits - shift)
    total = exponentials.sum(axis, keepdims=True)
    weights = exponentials / total
    rounded = consumer and rounding.quantize(*consumer, Operand(weights))
    return Scaled(weights, rounded), shift, jnp.log(total)


@softmax.defjvp
def _(
    axis: int, consumer: Consumer, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[Parts, Parts]:
    (weights, rounded), shift, rest = softmax(*primals, axis, consumer)
    if rounded:
        rounded = rounded._replace(values=lax.optimization_barrier(rounded.values))
        weights = rounded.exact()
    # Rounded weights do not add up to 1. Uncorrected, keys that share an offset would amplify that.
    mean = (weights * tangents[0]).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True)
    moved, zeros = weights * (tangents[0] - mean), jax.tree.map(jnp.zeros_like, rounded)
    # Only a second derivative reads the tangent of the rounded weights.
    change = Scaled(moved, zeros and zeros._replace(values=moved.astype(zeros.values.dtype)))
    return (Scaled(weights, rounded), shift, rest), (change, jnp.zeros_like(shift), mean)
