"""The backend that defines the values: exact products, summed in float32 and rounded once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Eqn
from jmp_scale._precision.recipes import Product

HIGHEST = (lax.Precision.HIGHEST,) * 2


class Multiplication(NamedTuple):
    """A matmul to compute."""

    eqn: Eqn  # It is written for float32.
    product: Product
    consumer: Eqn | None  # The equation that moves the result's axes, if there is one.
    groups: tuple[jax.Array, ...] = ()  # The group sizes of a ragged product.
    is_gradient: bool = False

    def run(self, a: jax.Array, b: jax.Array, **changes: object) -> jax.Array:
        """The equation on these operands, with some parameters changed."""
        return bind(self.eqn, (a, b, *self.groups), **changes)[0]


def rounded(x: jax.Array, dtype: str) -> jax.Array:
    """Casts a result so that every consumer sees the same value.

    A compiler may drop a cast to bfloat16 that is widened again, and may do so for only some of
    the readers. It must keep `reduce_precision`.
    """
    info = jnp.finfo(dtype)
    if info.nexp == 8 and info.bits < 32:
        x = lax.reduce_precision(x, info.nexp, info.nmant)
    return x.astype(dtype)


def multiply(kernel: Multiplication, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = a.astype(jnp.float32), b.astype(jnp.float32)
    return rounded(kernel.run(*wide, precision=HIGHEST), kernel.product.result)
