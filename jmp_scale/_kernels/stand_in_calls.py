"""The stand-in's two passes: custom calls that keep their buffers and compile to nothing.

Both take the queries, keys and values, then any bias and any two lengths. The backward pass also
takes the log-sum-exp, the result and its cotangent. An array's *roles* are a letter for each axis:
`b` for the batch, `n` for the queries' heads, `k` for the keys', and a dot if it is never split.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmp_scale._jaxpr.primitives import CUDNN_ATTENTION
from jmp_scale._jaxpr.walk import Jaxpr, Value, opened

TARGET = "stand_in$fmha"  # The backward pass's ends in "Backward", as cuDNN's does.

_QUERIES, _KEYS, _SUMS = "b.n.", "b.k.", "bn."
_BIAS = 3  # Its place among the operands, and its gradient's among the backward pass's results.


@dataclasses.dataclass(frozen=True)
class Variant:
    """What kind of attention it is. A `window` of 0 is none."""

    is_causal: bool
    is_padded: bool
    window: int
    has_bias: bool
    has_bias_gradient: bool


@dataclasses.dataclass(frozen=True)
class _Pass:
    variant: Variant
    is_backward: bool = False
    gives_sums: bool = False

    @property
    def gives_bias_gradient(self) -> bool:
        return self.is_backward and self.variant.has_bias_gradient

    def roles(self, operands: Sequence[Value]) -> tuple[list[str], list[str]]:
        """Those of the operands, and those of the results."""
        taken = [_QUERIES, _KEYS, _KEYS]
        if self.variant.has_bias:
            (batch, _, heads, _), bias = operands[0].shape, operands[_BIAS].shape
            taken.append(f"{'b' if bias[0] == batch else '.'}{'n' if bias[1] == heads else '.'}..")
        if self.variant.is_padded:
            taken += ["b", "b"]
        if not self.is_backward:
            return taken, [_QUERIES, _SUMS] if self.gives_sums else [_QUERIES]
        return [*taken, _SUMS, _QUERIES, _QUERIES], taken[: 4 if self.gives_bias_gradient else 3]

    def __call__(self, *operands: Value) -> list[Value]:
        primitive = _backward_p if self.is_backward else _forward_p
        return primitive.bind(*operands, which=self, devices=_needs_devices())


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(variant: Variant, gives_sums: bool, *operands: Value) -> list[Value]:
    """The result and, if `gives_sums`, the float32 log-sum-exp as `[batch, heads, queries]`."""
    return _Pass(variant, gives_sums=gives_sums)(*operands)


def _attend_and_save(variant: Variant, gives_sums: bool, *operands: Value) -> tuple[list, tuple]:
    queries, keys = (x.shape[1] for x in operands[:2])
    if variant.has_bias and (queries % 2 or keys % 2):
        raise NotImplementedError(f"Unsupported sequence length Q {queries}, KV {keys}.")
    out, sums = _Pass(variant, gives_sums=True)(*operands)
    return [out, sums] if gives_sums else [out], (*operands, sums, out)


def _pull_back(variant: Variant, gives_sums: bool, saved: tuple, cotangents: list) -> tuple:
    gradients = _Pass(variant, is_backward=True)(*saved, cotangents[0])
    operand_count = len(saved) - 2
    return *gradients, *[None] * (operand_count - len(gradients))


attend.defvjp(_attend_and_save, _pull_back)


@functools.cache
def _needs_devices() -> Jaxpr:
    """JAX names the devices to a lowering rule only if it has seen a partitioned operation."""
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(partition=None, sharding_rule="i -> i")
    return opened(jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), "float32")))


def _result_types(*operands: Value, which: _Pass, devices: Jaxpr) -> list[Value]:
    if which.is_backward:
        return list(operands[: len(which.roles(operands)[1])])
    q = operands[0]
    order = (0, 2, 1)
    spec = PartitionSpec(*(q.sharding.spec[axis] for axis in order))
    shape = tuple(q.shape[axis] for axis in order)
    sums = q.update(shape=shape, dtype=jnp.dtype("float32"), sharding=q.sharding.update(spec=spec))
    return [q, sums] if which.gives_sums else [q]


def _batched(
    operands: Sequence[Value], axes: Sequence[int | None], *, which: _Pass, devices: Jaxpr
) -> tuple[list[Value], list[int]]:
    """The mapped axis joins the batch."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    stacks = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    batch = stacks[0].shape[1]
    whole = [jnp.broadcast_to(x, (size, batch, *x.shape[2:])) for x in stacks]
    joined = [jax.lax.collapse(x, 0, 2) for x in whole]
    is_bias_shared = which.variant.has_bias and axes[_BIAS] is None and len(operands[_BIAS]) == 1
    if is_bias_shared and not which.gives_bias_gradient:
        joined[_BIAS] = operands[_BIAS]
    results = [x.reshape(size, batch, *x.shape[1:]) for x in which(*joined)]
    if which.gives_bias_gradient and stacks[_BIAS].shape[1] != batch:
        results[_BIAS] = results[_BIAS].sum(1, keepdims=True)
    return results, [0] * len(results)


def _custom_call(which: _Pass, *operands: Value) -> list[Value]:
    """One device's call. cuDNN declares results with the heads first, but stores them second."""
    heads_first = lambda x: jax.ShapeDtypeStruct([x.shape[i] for i in (0, 2, 1, 3)], x.dtype)
    types = [heads_first(x) for x in operands[: 3 if which.is_backward else 1]]
    swapped = len(types)
    batch, queries, heads, _ = operands[0].shape
    if which.gives_sums:
        types.append(jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32))
    if which.gives_bias_gradient:
        types.append(jax.ShapeDtypeStruct(operands[_BIAS].shape, operands[_BIAS].dtype))
    scratch = jax.ShapeDtypeStruct((0,), jnp.uint8)  # Only the driver knows its size.

    # These are the fields of cuDNN's own description that the cost depends on.
    description = {
        "mask_type": "CAUSAL" if which.variant.is_causal else "NO_MASK",
        "sliding_window_length": which.variant.window,
        "intermediate_tensor_shape": {"dimensions": [batch, heads, queries, operands[1].shape[1]]},
    }
    call = jax.ffi.ffi_call(
        f"{TARGET}Backward" if which.is_backward else TARGET,
        [*types, scratch],
        output_layouts=[(0, 2, 1, 3) if i < swapped else None for i in range(len(types) + 1)],
        custom_call_api_version=2,
        legacy_backend_config=json.dumps(description),
    )
    *results, _ = call(*operands)
    return [x.swapaxes(1, 2) for x in results[:swapped]] + results[swapped:]


def _sharding_rule(which: _Pass, mesh: Mesh, operands: Sequence[Value], results: object) -> str:
    """Ties the arrays' batches and heads together. Every other axis gets a name of its own."""
    is_grouped = operands[0].shape[2] != operands[1].shape[2]
    names = {"b": "b", "n": "n", "k": "k" if is_grouped else "n"}
    sides = []
    for side, arrays in zip("xy", which.roles(operands), strict=True):
        named = [
            " ".join(names.get(role, f"{side}{i}_{axis}") for axis, role in enumerate(roles))
            for i, roles in enumerate(arrays)
        ]
        sides.append(", ".join(named))
    return " -> ".join(sides)


def _partition(
    which: _Pass, mesh: Mesh, operands: Sequence[Value], results: object
) -> tuple[Mesh, Callable[..., list[Value]], list[NamedSharding], tuple[NamedSharding, ...]]:
    """Splits everything as the queries' batch and heads are split."""
    batch, _, heads, _ = (*operands[0].sharding.spec, None, None, None, None)[:4]
    head_shards = 1
    for name in jax.tree.leaves(heads):
        head_shards *= mesh.shape[name]
    if operands[1].shape[2] % head_shards:
        heads = None
    splits = {"b": batch, "n": heads, "k": heads, ".": None}
    taken, given = which.roles(operands)

    def sharding(roles: str) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*(splits[role] for role in roles)))

    def on_one_device(*shards: Value) -> list[Value]:
        found = _custom_call(which, *shards)
        if which.gives_bias_gradient:
            shared_by = [splits[role] for role in "bn" if role not in given[_BIAS]]
            found[_BIAS] = jax.lax.psum(found[_BIAS], tuple(jax.tree.leaves(shared_by)))
        return found

    return mesh, on_one_device, list(map(sharding, given)), tuple(map(sharding, taken))


_partitioned_call = custom_partitioning(_custom_call, static_argnums=(0,))
_partitioned_call.def_partition(partition=_partition, sharding_rule=_sharding_rule)


def _primitive(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_types)
    batching.primitive_batchers[primitive] = _batched
    call = lambda *operands, which, devices: _partitioned_call(which, *operands)
    mlir.register_lowering(primitive, mlir.lower_fun(call, multiple_results=True))
    return primitive


# They have the names of JAX's own, by which checkpoint policies and `autocast` know the kernel.
_forward_p = _primitive(CUDNN_ATTENTION)
_backward_p = _primitive(CUDNN_ATTENTION.replace("fwd", "bwd"))
