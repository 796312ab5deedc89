"""Accumulating a 16-bit parameter's gradient in float32 where the parameter is read many times.

JAX would sum it in the parameter's own dtype, and a bfloat16 sum stops growing after 256 terms.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jmp_scale._jaxpr import derivatives, primitives as p, walk
from jmp_scale._jaxpr.meshes import is_sharded_lookup
from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Value


def is_16_bit(atom: Atom) -> bool:
    return getattr(atom.aval, "dtype", None) in (jnp.bfloat16, jnp.float16)


def is_lookup(eqn: Eqn) -> bool:
    """Whether `eqn` reads from a narrow table, perhaps the same row more than once."""
    is_gather = walk.kind(eqn) == p.GATHER
    return is_gather and is_16_bit(eqn.invars[0]) and not eqn.params["unique_indices"]


def holds_lookup(eqn: Eqn) -> bool:
    is_rewritable = walk.kind(eqn) in p.BODY_PARAMS.keys() - p.CUSTOM_RULES
    is_inside = is_rewritable and any(map(_body_holds_lookup, walk.bodies(eqn)))
    return is_inside or is_lookup(eqn) or is_sharded_lookup(eqn)


@walk.per_jaxpr
def _body_holds_lookup(jaxpr: Jaxpr) -> bool:
    return any(map(holds_lookup, jaxpr.eqns))


def look_up(eqn: Eqn, table: Value, indices: Value) -> Value:
    """Runs a gather. Only its derivative is widened, so the forward pass copies no table."""
    gather = jax.custom_jvp(lambda table, indices: bind(eqn, (table, indices))[0])

    @gather.defjvp
    def _(primals: Sequence[Value], tangents: Sequence[Value]) -> tuple[Value, Value]:
        result = gather(*primals)
        (wide,) = bind(eqn, (tangents[0].astype(jnp.float32), primals[1]), fill_value=0)
        return result, wide.astype(result.dtype)

    return gather(table, indices)


def over_scan(
    scan: Callable[[tuple[int, ...], Sequence[Value]], list[Value]],
    shared: tuple[int, ...],
    args: Sequence[Value],
) -> list[Value]:
    """Runs a scan whose iterations all read the 16-bit weights at the positions `shared`.

    `scan(wide, values)` runs it with the operands at the positions `wide` in float32. Those are the
    shared weights that are differentiated, so a plain forward pass widens nothing.
    """
    if not shared:
        return scan((), args)

    def rule(primals: Sequence[Value], tangents: Sequence[Value]) -> tuple[Value, Value]:
        live = derivatives.nonzero(tangents)
        wide = tuple(i for i in shared if i in live)

        def widened(*values: Value) -> list[Value]:
            cast = [x.astype(jnp.float32) if i in wide else x for i, x in enumerate(values)]
            return scan(wide, cast)

        return derivatives.jvp(widened, primals, live)

    call = jax.custom_jvp(lambda *values: scan((), values))
    call.defjvp(rule, symbolic_zeros=True)
    return call(*args)
