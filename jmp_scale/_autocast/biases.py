"""Adding a bias so that the cotangent of the sum is written only in bfloat16.

Both the bias's gradient and the layer before it read that cotangent. After an activation such as
GELU, XLA does not compute it twice, and would write it in float32.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._autocast.rules import FULL_PRECISION
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.slices import Dataflow
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value, Var, aval_of, size
from jmp_scale._precision.recipes import Recipe

_COSTLY = {"tanh", "logistic", "exp", "erf", "erfc", "expm1"}


@jax.custom_jvp
def _with_narrow_tangent(x: jax.Array) -> jax.Array:
    return x


@_with_narrow_tangent.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # Without the barrier XLA would drop both casts.
    narrow = lax.optimization_barrier(tangents[0].astype(jnp.bfloat16))
    return primals[0], narrow.astype(primals[0].dtype)


@dataclasses.dataclass(frozen=True)
class BiasAdd:
    """Runs in place of the `add`."""

    def run(self, args: Sequence[Value], recompute: bool) -> list[Value]:
        return [_with_narrow_tangent(lax.add(*args))]


def _is_costly(eqn: Eqn) -> bool:
    inner = (step for body in walk.bodies(eqn) for step in body.eqns)
    return eqn.primitive.name in _COSTLY or any(map(_is_costly, inner))


def _adds_bias(eqn: Eqn) -> bool:
    is_add = eqn.primitive.name == "add" and aval_of(eqn.outvars[0]).dtype == jnp.float32
    return is_add and 1 < min(map(size, eqn.invars)) < size(eqn.outvars[0])


def _following(flow: Dataflow, start: Eqn, ends: Callable[[Eqn], bool]) -> list[Eqn]:
    """What reads an equation's result, or is made from it element by element, up to the `ends`."""

    def goes_on(var: Var) -> bool:
        eqn = flow.producers[var]
        is_passed = eqn.primitive.name in p.ELEMENTWISE and not ends(eqn)
        return eqn is start or (is_passed and size(var) == size(start.outvars[0]))

    return flow.after(start.outvars, goes_on)


def find(jaxpr: Jaxpr, recipes: Mapping[Eqn, Recipe]) -> dict[Eqn, BiasAdd]:
    """The last bias between a matmul whose gradients are in bfloat16 and a costly function."""
    flow, found = Dataflow(jaxpr.eqns), {}
    is_stream = lambda eqn: eqn.primitive.name == "add" and not _adds_bias(eqn)
    for eqn, recipe in recipes.items():
        if eqn in flow.order and all(product.result == "bfloat16" for product in recipe.products):
            for add in filter(_adds_bias, _following(flow, eqn, is_stream)):
                is_exact = FULL_PRECISION in walk.scopes(add)
                if not is_exact and any(map(_is_costly, _following(flow, add, _adds_bias))):
                    found[add] = BiasAdd()
    return found
