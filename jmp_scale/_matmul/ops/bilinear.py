"""Hashable descriptions of a float32 matmul, its transposes and its batched forms.

JAX's own rules work out the dimension numbers: each description is just a function to trace.
It is linear in its first two arguments. A ragged product has a third, its group sizes.
"""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.extend import core

from jmp_scale._jaxpr.primitives import MATMULS
from jmp_scale._jaxpr.walk import Aval, Eqn, Jaxpr


@dataclasses.dataclass(frozen=True)
class Forward:
    """The matmul that the user wrote."""

    primitive: core.Primitive
    params: tuple[tuple[str, Hashable], ...]

    @classmethod
    def of(cls, eqn: Eqn) -> "Forward":
        params = {**eqn.params, "precision": None, "preferred_element_type": jnp.dtype("float32")}
        return cls(eqn.primitive, tuple(params.items()))

    def __call__(self, a: jax.Array, b: jax.Array, *groups: jax.Array) -> jax.Array:
        return self.primitive.bind(a, b, *groups, **dict(self.params))


@dataclasses.dataclass(frozen=True)
class Transposed:
    """Takes the cotangent in place of operand `side`, and returns that operand's cotangent."""

    op: "Bilinear"
    side: int
    aval: Aval

    def __call__(self, a: jax.Array, b: jax.Array, *groups: jax.Array) -> jax.Array:
        if self.side == 0:
            return jax.linear_transpose(lambda x: self.op(x, b, *groups), self.aval)(a)[0]
        return jax.linear_transpose(lambda x: self.op(a, x, *groups), self.aval)(b)[0]


@dataclasses.dataclass(frozen=True)
class Batched:
    """`op` over a leading axis of one operand or both, and of any group sizes."""

    op: "Bilinear"
    in_axes: tuple[int | None, ...]

    def __call__(self, a: jax.Array, b: jax.Array, *groups: jax.Array) -> jax.Array:
        return jax.vmap(self.op, (*self.in_axes, *[0] * len(groups)))(a, b, *groups)


Bilinear = Forward | Transposed | Batched


def as_float32(aval: Aval) -> Aval:
    return aval.update(dtype=jnp.dtype("float32"), weak_type=False)


def trace(op: Bilinear, a: Aval, b: Aval, *groups: Aval) -> Jaxpr:
    """The jaxpr of `op` on float32 arrays shaped like the types `a` and `b`."""
    return _trace(op, (as_float32(a), as_float32(b), *groups), jax.sharding.get_abstract_mesh())


@functools.lru_cache(maxsize=4096)
def _trace(op: Bilinear, avals: tuple[Aval, ...], mesh: jax.sharding.AbstractMesh) -> Jaxpr:
    return jax.make_jaxpr(lambda *args: op(*args))(*avals)


def core_equation(jaxpr: Jaxpr) -> Eqn:
    """The one matmul in a traced description. The other equations only move axes."""
    return next(eqn for eqn in jaxpr.eqns if eqn.primitive.name in MATMULS)
