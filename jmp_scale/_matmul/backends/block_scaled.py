"""MXFP8 and NVFP4 on Blackwell, whose matrix units apply the blocks' scales themselves."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from jmp_scale._jaxpr.primitives import BLOCK_SCALED_DOT
from jmp_scale._jaxpr.walk import Aval
from jmp_scale._matmul.rounding import Operand
from jmp_scale._matmul.spec import RESULT, Spec
from jmp_scale._precision import blocks
from jmp_scale._precision.formats import is_emulated

_ROWS, _BLOCKS = 128, 4  # The tile in which the kernel reads scales.


def has_kernel(module: mlir.ModuleContext, name: str) -> bool:
    """Whether the program is being lowered for a card that has this format.

    XLA accepts the call on any NVIDIA card, but its own emulation does not use cuBLAS.
    """
    if tuple(module.platforms) != ("cuda",) or module.backend is None:
        return False  # An exported program is lowered for no card in particular.
    device = module.backend.devices()[0]
    return device.platform == "gpu" and not is_emulated(name, device)


def supports(context: mlir.LoweringRuleContext, spec: Spec, is_ragged: bool) -> bool:
    """Whether the product that is being lowered can be the card's own call."""
    name, module = spec.product.name, context.module_context
    if not (spec.quantizer(0).block_scale and has_kernel(module, name)):
        return False
    if is_ragged or _is_split(module):
        _warn(name, "for a ragged product" if is_ragged else "when sharded outside shard_map")
        return False
    avals = cast(Sequence[Aval], context.avals_in)
    return bool(_contracted(spec)) and all(math.prod(aval.shape) for aval in avals)


def _is_split(module: mlir.ModuleContext) -> bool:
    """Whether XLA partitions the program, in which case it would gather the call's operands."""
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(n > 1 and name not in axes.manual_axes for name, n in axes.mesh.shape.items())
    return axes.num_devices > 1


@functools.cache
def _warn(name: str, where: str) -> None:
    warnings.warn(
        f"{name} has no native matmul {where}, so it is emulated there and gains no speed.",
        stacklevel=1,
    )


def _contracted(spec: Spec) -> list[int]:
    """The names of the axes that the product sums over. Blocks run along the last."""
    return sorted(set(spec.axes(0)) - set(spec.axes(RESULT)))


def multiply(spec: Spec, left: Operand, right: Operand) -> jax.Array:
    """The product of two rounded operands without their `scale`."""
    names, contracted = [spec.axes(side) for side in (0, 1, RESULT)], _contracted(spec)
    shared = [name for name in names[0] if name in names[1]]
    batch = [name for name in shared if name not in contracted]
    free = [[name for name in names[side] if name not in shared] for side in (0, 1)]
    (a, a_scales), (b, b_scales) = (
        _as_matrices(
            x, *([names[side].index(n) for n in part] for part in (batch, own, contracted))
        )
        for side, (x, own) in enumerate(zip((left, right), free, strict=True))
    )
    result = call(a, b, a_scales, b_scales, spec.product.result)
    lengths = dict(zip(names[0] + names[1], left.values.shape + right.values.shape, strict=True))
    rows, columns = (math.prod(lengths[name] for name in own) for own in free)
    order = [*batch, *free[0], *free[1]]
    result = result[:, :rows, :columns].reshape([lengths[name] for name in order])
    return result.transpose([order.index(name) for name in names[RESULT]])


def _padded(x: jax.Array, multiples: Sequence[int], fill: int) -> jax.Array:
    edges = [(0, -n % multiple, 0) for n, multiple in zip(x.shape, multiples, strict=True)]
    return lax.pad(x, jnp.array(fill, x.dtype), edges)


def _as_matrices(
    operand: Operand, batch: list[int], free: list[int], contracted: list[int]
) -> tuple[jax.Array, jax.Array]:
    """The elements as `[batch, rows, depth]`, in whole tiles, and a scale for each row's blocks."""
    values, _, scales = operand
    assert scales is not None
    length = blocks.LENGTHS[scales.dtype.name]
    for axis in free:  # A square block's scale serves each of its rows.
        scales = blocks.repeat_along(scales, axis, values.shape[axis], length)
    values = _padded(values, [length if i == contracted[-1] else 1 for i in range(values.ndim)], 0)

    def stacked(x: jax.Array) -> jax.Array:
        shape = [math.prod(x.shape[i] for i in part) for part in (batch, free, contracted)]
        return x.transpose(*batch, *free, *contracted).reshape(shape)

    # The scales are padded with ones, as e8m0 has no zero.
    return (
        _padded(stacked(values), (1, _ROWS, _BLOCKS * length), 0),
        _padded(stacked(scales), (1, _ROWS, _BLOCKS), 1),
    )


def call(
    a: jax.Array, b: jax.Array, a_scales: jax.Array, b_scales: jax.Array, dtype: str
) -> jax.Array:
    """The call behind `jax.nn.scaled_matmul`, which cannot itself be chosen during lowering."""
    result = jax.ShapeDtypeStruct((*a.shape[:2], b.shape[1]), dtype)
    run = jax.ffi.ffi_call(BLOCK_SCALED_DOT, result, custom_call_api_version=2)
    return run(a, b, a_scales, b_scales)
