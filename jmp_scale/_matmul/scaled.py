"""Operands that were scaled and rounded once, so that no block has to do it again."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.interpreters import ad

from jmp_scale._jaxpr.derivatives import nonzero
from jmp_scale._matmul.primitive import matmul, tangent_terms
from jmp_scale._matmul.rounding import Operand
from jmp_scale._matmul.spec import Spec


class Scaled(NamedTuple):
    """An operand in two forms. A matmul reads `rounded`, and derivatives flow through `wide`."""

    wide: jax.Array
    rounded: Operand | None


def wide(x: jax.Array | Scaled) -> jax.Array:
    return x.wide if isinstance(x, Scaled) else x


def multiply(spec: Spec, *pair: jax.Array | Scaled) -> jax.Array:
    if not any(isinstance(x, Scaled) for x in pair):
        return matmul(spec, Operand(wide(pair[0])), Operand(wide(pair[1])))
    return _multiply(spec, *(x if isinstance(x, Scaled) else Scaled(x, None) for x in pair))


def _operand(x: Scaled) -> Operand:
    return x.rounded or Operand(x.wide)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _multiply(spec: Spec, left: Scaled, right: Scaled) -> jax.Array:
    return matmul(spec, _operand(left), _operand(right))


@functools.partial(_multiply.defjvp, symbolic_zeros=True)
def _(
    spec: Spec, primals: Sequence[Scaled], tangents: Sequence[Scaled]
) -> tuple[jax.Array, jax.Array]:
    result, live = _multiply(spec, *primals), nonzero([tangent.wide for tangent in tangents])
    terms = list(tangent_terms(spec, list(map(_operand, primals)), live))
    return result, functools.reduce(ad.add_tangents, terms or [0 * result])
