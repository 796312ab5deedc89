"""Running a kernel on each device's own examples and heads, and under vmap.

An array's axes are spelled in letters: `b` for the batch, `n` for the queries' heads, `k` for the
keys' heads, and `.` for an axis that the kernel needs whole. The first operand is the queries, and
the second the keys.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jmp_scale._jaxpr.lowering import is_local
from jmp_scale._jaxpr.walk import Value

Function = Callable[..., Sequence[Value]]
QUERIES, KEYS, BIAS, SUMS, LENGTHS = "b.n.", "b.k.", "bn..", "bn.", "b"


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


def _rule(axes: Sequence[str], count: int, groups: int) -> str:
    """Shardy's rule, given the axes of `count` operands and then those of the results."""
    whole = (f"whole{i}" for i in itertools.count())
    factors = {"b": "b", "k": "k", "n": "(k g)" if groups > 1 else "k"}
    arrays = [" ".join(factors.get(axis) or next(whole) for axis in array) for array in axes]
    return f"{', '.join(arrays[:count])} -> {', '.join(arrays[count:])}"


def _partitioned(fun: Function, operands: Sequence[str], results: Sequence[str]) -> Function:
    def partition(mesh: Mesh, types: Sequence[Value], _: object) -> tuple[object, ...]:
        def split(letter: str) -> tuple[str, ...]:
            """The mesh axes that the queries are split over, as far as the keys can be too."""
            if letter not in operands[1]:
                return ()
            index = operands[1].index(letter)
            spec = types[0].sharding.spec[index] or ()
            names = (spec,) if isinstance(spec, str) else tuple(spec)
            while types[1].shape[index] % math.prod(mesh.shape[name] for name in names):
                names = names[:-1]
            return names

        names = {"b": split("b"), "n": split("k"), "k": split("k"), ".": ()}

        def on_device(*args: Value) -> list[Value]:
            shared = [{*names["b"], *names["k"]}.difference(*map(names.get, x)) for x in results]  # type: ignore[arg-type]
            pairs = zip(fun(*args), shared, strict=True)
            return [jax.lax.psum(x, tuple(sorted(over))) if over else x for x, over in pairs]

        sharding = lambda axes: NamedSharding(
            mesh, PartitionSpec(*(names[axis] or None for axis in axes))
        )
        return mesh, on_device, list(map(sharding, results)), tuple(map(sharding, operands))

    def run(*args: Value) -> Sequence[Value]:
        groups = args[0].shape[2] // args[1].shape[2] if "k" in operands[1] else 1
        wrapped = custom_partitioning(lambda *args: list(fun(*args)))
        rule = _rule([*operands, *results], len(operands), groups)
        sizes = {"g": groups} if groups > 1 else {}
        wrapped.def_partition(partition, sharding_rule=rule, **sizes)
        return wrapped(*args)

    return run


def _spelled(axes: str, x: Value) -> str:
    """Nothing is split along an axis of 1."""
    return "".join(axis if n > 1 else "." for axis, n in zip(axes, x.shape, strict=True))


def call(
    fun: Function, args: Sequence[Value], axes: Sequence[str], like: Sequence[tuple[str, Value]]
) -> Sequence[Value]:
    """`fun(*args)`, where each array starts with the batch, or with 1 if all examples share it.

    Args:
      fun: The kernel. It closes over no array.
      args: Its operands.
      axes: Their axes.
      like: Each result's axes, and the position of an operand that is split as that result is.
        None stands for one that has all of the batch and the heads.
    """

    @jax.custom_batching.custom_vmap
    def run(*args: Value) -> list[Value]:
        batch, _, heads, _ = args[1].shape
        sizes = {"b": batch, "n": heads, "k": heads}
        unsplit = str.maketrans({letter: "." for letter, n in sizes.items() if n == 1})
        operands = [_spelled(own, x).translate(unsplit) for own, x in zip(axes, args, strict=True)]
        results = [own.translate(unsplit) if i is None else operands[i] for own, i in like]
        return list(_partitioned(fun, operands, results)(*args))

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
