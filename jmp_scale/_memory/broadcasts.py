"""Broadcasting tangents so that the sums which they become in the backward pass are cheap."""

from collections.abc import Container, Sequence

import jax.numpy as jnp
from jax import lax

from jmp_scale._jaxpr.lowering import row_major
from jmp_scale._jaxpr.walk import Eqn, Value, Var, aval_of, is_var
from jmp_scale._memory.group_sums import is_large_and_plain


def _spread(x: Value, shape: tuple[int, ...]) -> Value:
    # A statistic of each image is summed in two steps, as in `group_sums`.
    if len(shape) > 3 and x.shape == (shape[0], *[1] * (len(shape) - 2), shape[-1]):
        return lax.optimization_barrier(jnp.broadcast_to(x, (*shape[:2], *x.shape[2:])))
    # To sum the gradient of learned positions, XLA may lay the whole residual stream out with the
    # batch last, and then transpose it for every matmul.
    if len(shape) == 3 and shape[0] > 1 and x.shape == (1, *shape[1:]):
        return row_major(jnp.broadcast_to(x, shape), if_sharded=False)
    return x


def operands(eqn: Eqn, args: Sequence[Value], linear: Container[Var]) -> list[Value]:
    """The operands of an equation of a derivative, with such tangents broadcast beforehand."""
    if eqn.primitive.name not in ("add", "sub", "mul", "broadcast_in_dim"):
        return list(args)
    result = aval_of(eqn.outvars[0])
    is_tangent = lambda atom: is_var(atom) and atom in linear and is_large_and_plain(result)
    pairs = zip(eqn.invars, args, strict=True)
    return [_spread(x, result.shape) if is_tangent(atom) else x for atom, x in pairs]
