"""Summing the input gradients of matmuls that read one activation, as q, k and v do.

Summed in the bfloat16 that they are written in, each is added by the matmul that computes it.
Widened first, all of them would be read again by every kernel that needs the sum.
"""

import collections
from collections.abc import Container, Iterator, Sequence

import jax.numpy as jnp

from jmp_scale._jaxpr.walk import Eqn, Value, Var, aval_of, is_var
from jmp_scale._matmul.primitive import by_operand, matmul_p
from jmp_scale._precision.recipes import Role

_MOST_TERMS = 4  # Each adds one rounding.


def _tangents(eqn: Eqn, linear: Container[Var]) -> Iterator[Var]:
    """The float32 tangent that a matmul reads as its input, if its gradient is in bfloat16."""
    if eqn.primitive is not matmul_p:
        return
    spec, operands = eqn.params["spec"], by_operand(eqn.invars, eqn.params["scaled"])
    for role, (x, *_) in zip(spec.roles, operands, strict=False):
        is_tangent = is_var(x) and x in linear and aval_of(x).dtype == jnp.float32
        if is_tangent and role == Role.INPUT and spec.recipe.product(role).result == "bfloat16":
            yield x


class Siblings:
    """The matmuls of a derivative that share a tangent with a few others."""

    def __init__(self, eqns: Sequence[Eqn], linear: Container[Var]) -> None:
        readers = collections.defaultdict(list)
        for eqn in eqns:
            for var in _tangents(eqn, linear):
                readers[var].append(eqn)
        self._readers = {v: each for v, each in readers.items() if 1 < len(each) <= _MOST_TERMS}
        self._shared = {eqn: var for var, each in self._readers.items() for eqn in each}
        self._narrow: dict[Eqn, Value] = {}

    def operands(self, eqn: Eqn, args: Sequence[Value]) -> list[Value]:
        """An equation's operands, with any shared tangent in bfloat16."""
        if eqn not in self._shared:
            return list(args)
        place = eqn.invars.index(self._shared[eqn])
        if eqn not in self._narrow:
            # Transposed, a chain of copies puts each matmul on the left of its sum, as XLA needs.
            tangent = args[place].astype(jnp.bfloat16)
            for reader in self._readers[self._shared[eqn]]:
                self._narrow[reader] = tangent = jnp.copy(tangent)
        return [*args[:place], self._narrow[eqn], *args[place + 1 :]]
