"""The backward matmuls of layers that read one activation, as q, k and v do.

Their input gradients are summed in the bfloat16 that they are written in, so each is added by the
matmul that computes it. Widened first, all would be read again by every kernel that needs the sum.
Their weight gradients are kept apart, as XLA would copy the cotangents together to merge them.
"""

import collections
from collections.abc import Callable, Container, Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from jmp_scale._jaxpr.walk import Eqn, Value, Var, aval_of, is_var, size
from jmp_scale._matmul.primitive import by_operand, matmul_p
from jmp_scale._precision.recipes import Role

_MOST_TERMS = 4  # Each adds one rounding.
_LEAST_SIZE = 2**22  # Under this, one matmul fewer is worth more than the copy costs.


def _shareable(eqn: Eqn, linear: Container[Var]) -> Iterator[Var]:
    """A matmul's input, or the tangent of that, if it is worth treating with its siblings'."""
    if eqn.primitive is not matmul_p:
        return
    spec, operands = eqn.params["spec"], by_operand(eqn.invars, eqn.params["scaled"])
    for role, (x, *_) in zip(spec.roles, operands, strict=False):
        if role != Role.INPUT or not is_var(x):
            continue
        if x in linear:
            if aval_of(x).dtype == jnp.float32 and spec.recipe.product(role).result == "bfloat16":
                yield x
        elif size(x) >= _LEAST_SIZE and not spec.recipe.scaled:
            yield x


class Siblings:
    """The matmuls of a derivative that share an operand with a few others."""

    def __init__(self, eqns: Sequence[Eqn], linear: Container[Var]) -> None:
        readers = collections.defaultdict(list)
        for eqn in eqns:
            for var in _shareable(eqn, linear):
                readers[var].append(eqn)
        self._linear = linear
        self._readers = {v: each for v, each in readers.items() if 1 < len(each) <= _MOST_TERMS}
        self._shared = {eqn: var for var, each in self._readers.items() for eqn in each}
        self._own: dict[Eqn, Value] = {}

    def operands(self, eqn: Eqn, args: Sequence[Value]) -> list[Value]:
        """An equation's operands, with a copy of its own for a shared one."""
        if eqn not in self._shared:
            return list(args)
        var = self._shared[eqn]
        place = eqn.invars.index(var)
        if eqn not in self._own:
            # Transposed, a chain of copies puts each matmul on the left of its sum, as XLA needs.
            is_tangent = var in self._linear
            copy: Callable[[Value], Value] = jnp.copy if is_tangent else lax.optimization_barrier
            x = args[place].astype(jnp.bfloat16) if is_tangent else args[place]
            for reader in self._readers[var]:
                self._own[reader] = x = copy(x)
        return [*args[:place], self._own[eqn], *args[place + 1 :]]
