"""An embedding on several devices, whose table and gradient travel in bfloat16.

A bfloat16 sum stops growing after 256 terms, so each device adds up its own rows in float32. Only
the partitioner knows what a device holds, so that is where the way to exchange them is chosen.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh, NamedSharding

from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Aval, Eqn, Value
from jmp_scale._kernels.partition import with_devices


def _take(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _add_up(rows: jax.Array, ids: jax.Array, length: int) -> jax.Array:
    zeros = jnp.zeros((length, rows.shape[-1]), jnp.float32)
    total = zeros.at[ids].add(rows.astype(jnp.float32), mode="drop", wrap_negative_indices=False)
    return total.astype(jnp.bfloat16)


def _partition(length: int, mesh: Mesh, types: Sequence[Value], result: Value) -> tuple[Value, ...]:
    """Either the tokens' rows travel to the devices that hold the table, or the sums do."""
    rows, ids = types
    padded = lambda x: (*x.sharding.spec, *[None] * x.ndim)[: x.ndim]
    names = lambda spec: tuple(jax.tree.leaves(spec))
    count = lambda spec: math.prod(mesh.shape[name] for name in names(spec))
    on = lambda *spec: NamedSharding(mesh, jax.P(*spec))
    (words, width), tokens = padded(result), padded(rows)[:-1]
    words = None if length % count(words) else words
    width = None if rows.shape[-1] % count(width) else width
    is_even = all(n % count(spec) == 0 for n, spec in zip(ids.shape, tokens, strict=True))
    are_apart = set(names(tokens)).isdisjoint(names(width))
    if is_even and are_apart and names(tokens) and math.prod(ids.shape) > length:
        summed = lambda rows, ids: lax.psum(_add_up(rows, ids, length), names(tokens))
        return mesh, summed, on(None, width), (on(*tokens, width), on(*tokens))

    def own_words(rows: jax.Array, ids: jax.Array) -> jax.Array:
        own = length // count(words)
        return _add_up(rows, ids - (own * lax.axis_index(names(words)) if words else 0), own)

    return mesh, own_words, on(words, width), (on(*[None] * ids.ndim, width), on())


def _partitioned(rows: jax.Array, ids: jax.Array, length: int) -> jax.Array:
    run = custom_partitioning(lambda rows, ids: _add_up(rows, ids, length))
    tokens = " ".join(f"t{i}" for i in range(ids.ndim))
    rule = f"{tokens} width, {tokens} -> words width"
    run.def_partition(functools.partial(_partition, length), sharding_rule=rule)
    return run(rows, ids)


# Takes rows of a table, or `is_transposed`, adds rows up to a table of this `length`.
_rows_p = core.Primitive("embedding_rows")


def _plain(x: jax.Array, ids: jax.Array, *, length: int, is_transposed: bool) -> jax.Array:
    return _add_up(x, ids, length) if is_transposed else _take(x, ids)


@_rows_p.def_abstract_eval
def _abstract(x: Aval, ids: Aval, **params: Value) -> Aval:
    return jax.make_jaxpr(functools.partial(_plain, **params))(x, ids).out_avals[0]


def _transpose(
    cotangent: Value, _: Value, ids: Value, *, length: int, is_transposed: bool
) -> Value:
    dense = ad.instantiate_zeros(cotangent)
    return _rows_p.bind(dense, ids, length=length, is_transposed=not is_transposed), None


def _batch(args: Sequence[Value], axes: Sequence[int | None], **params: Value) -> tuple[Value, int]:
    return jax.vmap(functools.partial(_plain, **params), tuple(axes))(*args), 0


def _lower_plainly(context: mlir.LoweringRuleContext, *args: Value, **params: Value) -> Value:
    return mlir.lower_fun(_plain, multiple_results=False)(context, *args, **params)


def _lower(context: mlir.LoweringRuleContext, *args: Value, **params: Value) -> Value:
    is_exported = context.module_context.lowering_parameters.for_export
    if is_exported or not params["is_transposed"] or not context.avals_in[1].ndim:  # type: ignore[attr-defined]
        return _lower_plainly(context, *args, **params)
    try:
        context = with_devices(context)
    except NotImplementedError:
        return _lower_plainly(context, *args, **params)
    run = functools.partial(_partitioned, length=params["length"])
    return mlir.lower_fun(run, multiple_results=False)(context, *args)


_rows_p.def_impl(_plain)
ad.defjvp(_rows_p, lambda tangent, _, ids, **params: _rows_p.bind(tangent, ids, **params), None)
ad.primitive_transposes[_rows_p] = _transpose
batching.primitive_batchers[_rows_p] = _batch
mlir.register_lowering(_rows_p, _lower_plainly)
for _platform in ("cpu", "cuda"):  # No TPU's compiler has been tried with it.
    mlir.register_lowering(_rows_p, _lower, platform=_platform)


def look_up(eqn: Eqn, table: Value, indices: Value) -> Value:
    """Runs the gather. The table is rounded only if it is trained: otherwise it may be data."""
    gather = jax.custom_jvp(lambda table, indices: bind(eqn, (table, indices))[0])

    @gather.defjvp
    def _(primals: Sequence[Value], tangents: Sequence[Value]) -> tuple[Value, Value]:
        (table, indices), narrow = primals, lambda x: x.astype(jnp.bfloat16)
        ids = indices[..., 0].astype(jnp.int32)
        is_clipped = eqn.params["mode"] == lax.GatherScatterMode.CLIP
        ids = jnp.clip(ids, 0, len(table) - 1) if is_clipped else ids
        moved = _rows_p.bind(narrow(tangents[0]), ids, length=len(table), is_transposed=False)
        (rows,) = bind(eqn, (narrow(table), indices))
        return rows.astype(table.dtype), moved.astype(table.dtype)

    return gather(table, indices)
