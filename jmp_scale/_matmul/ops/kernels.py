"""Pallas and cuDNN kernels that the user calls. The plan lists them, but cannot rewrite them."""

import math

import jax.numpy as jnp

from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import Eqn, aval_of, nominal, size


def grid_steps(eqn: Eqn) -> int:
    """How often a Pallas kernel runs its body. A grid length set at run time counts as 1."""
    grid = eqn.params["grid_mapping"].grid if eqn.primitive.name == p.PALLAS else ()
    return math.prod(n for n in grid if isinstance(n, int))


def is_narrow_pallas_call(eqn: Eqn) -> bool:
    operands = map(aval_of, eqn.invars if eqn.primitive.name == p.PALLAS else ())
    return any(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 for x in operands)


def attention_flops(eqn: Eqn) -> int:
    """The FLOPs of the two matmuls in cuDNN's attention, with nothing taken off for a mask."""
    query, key, value = (aval_of(v).shape for v in eqn.invars[:3])
    keys = nominal(key[-2 if eqn.params["layout"] else -3])
    return 2 * size(eqn.invars[0]) // query[-1] * keys * (query[-1] + value[-1])
