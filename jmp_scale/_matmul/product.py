"""What the matmul primitive computes: round the operands, multiply them, and undo their scales."""

import itertools

import jax

from jmp_scale._jaxpr.primitives import MATMULS
from jmp_scale._jaxpr.replay import Env, bind
from jmp_scale._jaxpr.walk import Eqn, opened
from jmp_scale._matmul.backends import Backend, block_scaled
from jmp_scale._matmul.backends.reference import Multiplication
from jmp_scale._matmul.ops import bilinear
from jmp_scale._matmul.rounding import Operand, decode, for_product, result_scales
from jmp_scale._matmul.spec import RESULT, Spec
from jmp_scale._precision.recipes import Role


def multiply(
    backend: Backend | None, spec: Spec, left: Operand, right: Operand, *groups: jax.Array
) -> jax.Array:
    """The product of two rounded operands without their `scale`, in the recipe's result dtype.

    With no backend, it is the hardware's block-scaled call.
    """
    if backend is None:
        return block_scaled.multiply(spec, left, right)
    a, b = left.within_blocks(), right.within_blocks()
    # Around the matmul, the float32 description only moves axes, which works on any dtype.
    jaxpr = bilinear.trace(spec.op, *map(jax.typeof, (a, b, *groups)))
    env = Env.of(jaxpr, (a, b, *groups))
    eqns: list[Eqn] = jaxpr.eqns
    is_gradient = spec.roles[RESULT] != Role.OUTPUT
    for eqn, consumer in itertools.zip_longest(eqns, eqns[1:]):
        args = env.read(eqn.invars)
        if eqn.primitive.name in MATMULS:
            kernel = Multiplication(eqn, spec.product, consumer, tuple(args[2:]), is_gradient)
            env[eqn.outvars[0]] = backend(kernel, *args[:2])
        else:
            env.write(eqn.outvars, bind(eqn, args))
    return env.read(opened(jaxpr).outvars)[0]


def compute(
    backend: Backend | None, spec: Spec, left: Operand, right: Operand, *groups: jax.Array
) -> jax.Array:
    """The product of two operands, in float32."""
    operands = for_product(spec, 0, left, right), for_product(spec, 1, right, left)
    raw = multiply(backend, spec, *operands, *groups)
    return decode(raw, *result_scales(spec, operands, raw.ndim))
