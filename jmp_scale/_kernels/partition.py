"""Running a kernel on each device's own examples and heads, and under vmap.

An array's axes are spelled in letters: `b` for the batch, `n` for the queries' heads, `k` for the
keys' heads, `s` and `t` for the sequences of queries and keys, and `.` for any other. The first
operand is the queries, and the second the keys.

The kernel needs whole sequences. So devices that share a sequence swap their parts of it for parts
of the heads, which moves fewer bytes than gathering the keys, and balances a causal mask.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jmp_scale._jaxpr.lowering import is_local
from jmp_scale._jaxpr.meshes import Function, unchecked
from jmp_scale._jaxpr.walk import Value

AnyMesh = Mesh | AbstractMesh
QUERIES, KEYS, BIAS, SUMS, LENGTHS = "bsn.", "btk.", "bn..", "bns", "b"


def with_devices(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """A context in which `custom_partitioning` can be lowered, or a `NotImplementedError`.

    JAX gives that primitive the devices only if it saw it while tracing. It needs them just for a
    mesh on which to spell the compiler's shardings, so any mesh that can spell them will do.
    """
    module = context.module_context
    given: Value = module.axis_context
    if hasattr(given, "mesh"):
        if not is_local(context):
            raise NotImplementedError("its shard_map leaves some axes to the compiler")
        return context
    count = given.num_devices
    if count & (count - 1) == 0:
        sizes = (2,) * (count.bit_length() - 1) or (1,)
    else:
        meshes = (aval.sharding.mesh for aval in context.avals_in)  # type: ignore[attr-defined]
        sizes = next((mesh.axis_sizes for mesh in meshes if mesh.size == count), ())
    if not sizes:
        raise NotImplementedError("its mesh is not known")
    spelling = AbstractMesh(sizes, tuple(f"axis_{i}" for i in range(len(sizes))))
    devices = (jax.devices()[0],) * count
    given = dataclasses.replace(given, device_assignment=devices, abstract_mesh=spelling)
    return context.replace(module_context=module.replace(axis_context=given))


def _rule(axes: Sequence[str], count: int, heads: str) -> str:
    """Shardy's rule, given the axes of `count` operands and then those of the results."""
    whole = (f"whole{i}" for i in itertools.count())
    factors = {"b": "b", "k": "k", "s": "s", "t": "t", "n": heads}
    arrays = [" ".join(factors.get(axis) or next(whole) for axis in array) for array in axes]
    return f"{', '.join(arrays[:count])} -> {', '.join(arrays[count:])}"


def _split(mesh: AnyMesh, spec: jax.P, q: Value, key_heads: int) -> dict[str, tuple[str, ...]]:
    """The mesh axes of each letter, from the `spec` that the queries come with."""
    batch, rows, given = (tuple(jax.tree.leaves(names)) for names in (*spec, None, None, None)[:3])
    count = lambda names: math.prod(mesh.shape[name] for name in names)
    names: dict[str, tuple[str, ...]] = {"b": (), "n": (), "k": ()}
    for name in (*batch, *given, *rows):
        heads = count((*names["n"], name))
        # A device has whole groups of heads, or a part of one group.
        is_aligned = key_heads % heads == 0 or heads % key_heads == 0
        if name not in batch and q.shape[2] % heads == 0 and is_aligned:
            names["n"] += (name,)
            names["k"] = names["n"] if key_heads % heads == 0 else names["k"]
        elif name not in given and q.shape[0] % count((*names["b"], name)) == 0:
            names["b"] += (name,)
    return names


def _partitioned(
    fun: Function, operands: Sequence[str], results: Sequence[str], spec: jax.P | None
) -> Function:
    def partition(mesh: AnyMesh, types: Sequence[Value], _: object) -> tuple[Value, ...]:
        given = types[0].sharding.spec if spec is None else spec
        names = _split(mesh, given, types[0], types[1].shape[2])
        of = lambda letter: names.get(letter, ())
        sharing = names["n"][len(names["k"]) :]  # The devices along these get the same keys.

        def on_device(q: Value, k: Value, v: Value, *rest: Value) -> list[Value]:
            heads = k.shape[2]
            if not sharing or heads == 1:
                found = fun(q, k, v, *rest)
            else:
                own = lax.axis_index(sharing) * heads // lax.axis_size(sharing)
                found = fun(q, *(lax.dynamic_slice_in_dim(x, own, 1, 2) for x in (k, v)), *rest)
                placed = lambda x: jnp.where(jnp.arange(heads)[:, None] == own, x, 0)
                found = [placed(x) if "k" in y else x for x, y in zip(found, results, strict=True)]
            shared = [{*names["b"], *names["n"]}.difference(*map(of, x)) for x in results]
            pairs = zip(found, shared, strict=True)
            return [lax.psum(x, tuple(sorted(over))) if over else x for x, over in pairs]

        sharding = lambda axes: NamedSharding(mesh, PartitionSpec(*(of(x) or None for x in axes)))
        return mesh, on_device, list(map(sharding, results)), tuple(map(sharding, operands))

    def run(*args: Value) -> Sequence[Value]:
        mesh = jax.sharding.get_abstract_mesh()
        if spec is not None and mesh.auto_axes:
            _, on_device, *shardings = partition(mesh, args, None)
            outputs, inputs = jax.tree.map(lambda x: x.spec, shardings)
            return jax.shard_map(on_device, in_specs=inputs, out_specs=outputs, check_vma=False)(
                *args
            )
        if mesh.manual_axes:
            return unchecked(fun, *args)
        heads, groups = args[1].shape[2], args[0].shape[2] // args[1].shape[2]
        factors = "k" if groups == 1 else "g" if heads == 1 else "(k g)"
        wrapped = custom_partitioning(lambda *args: list(fun(*args)))
        rule = _rule([*operands, *results], len(operands), factors)
        sizes = {"g": groups} if "(" in factors else {}
        wrapped.def_partition(partition, sharding_rule=rule, **sizes)
        return wrapped(*args)

    return run


def _spelled(axes: str, x: Value) -> str:
    """Nothing is split along an axis of 1."""
    return "".join(axis if n > 1 else "." for axis, n in zip(axes, x.shape, strict=True))


def call(
    fun: Function,
    args: Sequence[Value],
    axes: Sequence[str],
    like: Sequence[tuple[str, Value]],
    spec: jax.P | None,
) -> Sequence[Value]:
    """`fun(*args)`, where each array starts with the batch, or with 1 if all examples share it.

    Args:
      fun: The kernel. It closes over no array.
      args: Its operands.
      axes: Their axes.
      like: Each result's axes, and the position of an operand that is split as that result is.
        None stands for one that has all of the batch and the heads.
      spec: The sharding of the queries, if it is known before the partitioner runs.
    """

    @jax.custom_batching.custom_vmap
    def run(*args: Value) -> list[Value]:
        operands = list(map(_spelled, axes, args))
        sizes = dict(zip(QUERIES, args[0].shape, strict=True))
        full = lambda own: "".join(x if sizes[x] > 1 else "." for x in own)
        results = [full(own) if i is None else operands[i] for own, i in like]
        return list(_partitioned(fun, operands, results, spec)(*args))

    @run.def_vmap
    def _(size: int, mapped: Sequence[bool], *args: Value) -> tuple[list[Value], list[bool]]:
        """The new axis joins the batch."""
        own = [x.shape[is_mapped:] for x, is_mapped in zip(args, mapped, strict=True)]
        batch, differentiated = own[0][0], {i for _, i in like}

        def folded(i: int) -> Value:
            is_shared = axes[i] == BIAS and not mapped[i] and own[i][0] == 1
            if is_shared and i not in differentiated:
                return args[i]
            return jnp.broadcast_to(args[i], (size, batch, *own[i][1:])).reshape(-1, *own[i][1:])

        found = [x.reshape(size, batch, *x.shape[1:]) for x in run(*map(folded, range(len(args))))]
        for position, (_, i) in enumerate(like):
            if i is not None and own[i][0] < batch:
                found[position] = found[position].sum(1, keepdims=True)
        return found, [True] * len(found)

    return run(*args)
