"""What an array's type says of its devices, and running code that knows nothing of them."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.extend
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.walk import Aval, Eqn, Jaxpr, Value, aval_of

Function = Callable[..., Sequence[Value]]
_LEAST_TABLE = 2**22
_LEAST_WIDTH = 32  # Shorter rows are more likely coordinates than an embedding.
_ROWS = {"collapsed_slice_dims": (0,), "start_index_map": (0,), "operand_batching_dims": ()}


def mesh_of(avals: Sequence[Aval]) -> AbstractMesh:
    """The mesh of some arrays. One that was never placed has an empty mesh."""
    return max((aval.sharding.mesh for aval in avals), key=lambda mesh: mesh.size)


def device_count(mesh: AbstractMesh) -> int:
    """How many devices the compiler may split an array between."""
    return math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)


def is_sharded_lookup(eqn: Eqn) -> bool:
    """Whether `eqn` takes whole rows of a large table, on a mesh whose axes are all automatic."""
    if walk.kind(eqn) != p.GATHER:
        return False
    table, indices = types = list(map(aval_of, eqn.invars))
    mesh, numbers = mesh_of(types), eqn.params["dimension_numbers"]
    is_static = all(isinstance(n, int) for n in (*table.shape, *indices.shape))
    if mesh.size <= 1 or mesh.explicit_axes or mesh.manual_axes or not is_static:
        return False
    return (
        table.dtype in (jnp.float32, jnp.bfloat16)
        and table.size >= _LEAST_TABLE
        and table.shape[-1] >= _LEAST_WIDTH
        and tuple(eqn.params["slice_sizes"]) == (1, table.shape[-1])
        and numbers.offset_dims == (indices.ndim - 1,)
        and all(getattr(numbers, name) == value for name, value in _ROWS.items())
    )


def automatically(fun: Function, shardings: Callable[[], Sequence[NamedSharding]]) -> Function:
    """`fun`, with any explicit mesh axes left to the compiler inside it.

    `shardings` gives those of the results, and is called only if there are such axes.
    """

    def run(*args: Value) -> list[Value]:
        mesh = mesh_of(list(map(jax.typeof, args)))
        if not mesh.explicit_axes:
            return list(fun(*args))
        results = [NamedSharding(mesh, x.spec) for x in shardings()]
        as_list = lambda *args: list(fun(*args))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(as_list, axes=mesh.explicit_axes, out_sharding=results)(
                *args
            )

    return run


_unchecked_p = core.Primitive("unchecked_call")
_unchecked_p.multiple_results = True


@_unchecked_p.def_abstract_eval
def _varying_as_first(first: Aval, *_: Aval, body: Jaxpr) -> list[Aval]:
    whole = first.sharding.update(spec=jax.P())
    return [first.update(shape=x.shape, dtype=x.dtype, sharding=whole) for x in body.out_avals]


def _lower_unchecked(context: mlir.LoweringRuleContext, *args: Value, body: Jaxpr) -> Value:
    plain = context.replace(avals_in=body.in_avals, avals_out=body.out_avals)
    return mlir.lower_fun(jax.extend.core.jaxpr_as_fun(body))(plain, *args)


mlir.register_lowering(_unchecked_p, _lower_unchecked)


def unchecked(fun: Function, *args: Value) -> Sequence[Value]:
    """Calls a kernel that `shard_map`'s check of varying axes would refuse. It has no derivative.

    Each result varies over the same devices as the first argument.
    """
    if not any(jax.typeof(x).manual_axis_type.varying for x in args):
        return fun(*args)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
    return _unchecked_p.bind(*args, body=jax.make_jaxpr(fun)(*types))
