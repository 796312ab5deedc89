"""Adding a head's bias so that the logits' cotangent is written only in bfloat16.

The bias's gradient sums that cotangent, and the head's backward matmuls read it rounded. With both
consumers, XLA would write it in float32 as well.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.search import Dot
from jmp_scale._jaxpr.walk import Eqn, Value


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


def find(graph: Graph, head: Dot) -> dict[Eqn, BiasAdd]:
    """The addition that alone reads a head's bfloat16 logits, if there is one."""
    consumer, *others = graph.consumers[head.eqn.outvars[0]]
    is_narrow = head.spec and head.spec.recipe.forward.result == "bfloat16"
    is_bias = consumer.primitive.name == "add" and not others
    return {consumer: BiasAdd()} if is_narrow and is_bias else {}
