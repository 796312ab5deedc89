"""Quantizing one operand for one product, and dequantizing it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jmp_scale._jaxpr.walk import nominal
from jmp_scale._matmul.spec import RESULT, Spec
from jmp_scale._precision import blocks
from jmp_scale._precision.quantizers import Quantizer
from jmp_scale._precision.recipes import Role


class Operand(NamedTuple):
    """An array, or its elements with their scales and their blocks' scales, all of one rank.

    Scaled float16 elements are `packed` in a bfloat16 array. A tangent has its value's dtype, and
    that of a second derivative has no scale, so it would underflow in float16.
    """

    values: jax.Array
    scale: jax.Array | None = None
    blocks: jax.Array | None = None

    @property
    def is_packed(self) -> bool:
        return self.scale is not None and self.values.dtype == jnp.bfloat16

    def within_blocks(self) -> jax.Array:
        """The elements times their blocks' scales, which bfloat16 holds exactly."""
        if self.is_packed:
            return _unpacked(self.values)
        if self.blocks is None:
            return self.values
        # Without the barrier, XLA may drop a cast that is widened again.
        values = lax.optimization_barrier(self.values).astype(jnp.float32)
        return (values * blocks.per_element(self.blocks, values.shape)).astype(jnp.bfloat16)

    def exact(self) -> jax.Array:
        """Dequantizes the operand to float32."""
        values = self.values if self.is_packed else self.within_blocks()
        scales = () if self.scale is None else (self.scale,)
        return decode(values, *scales, is_packed=self.is_packed)


def packed(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.bfloat16)


def _unpacked(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.float16)


def packs_result(spec: Spec) -> bool:
    """Whether a raw product is scaled float16, as a convolution's is."""
    return spec.product.result == "float16" and spec.quantizer(0).group is not None


# Only second derivatives use the next two rules. The tangent of scaled elements is left unscaled,
# because a value's scale says nothing about the size of its tangent.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _elements(quantizer: Quantizer, x: jax.Array, *rest: jax.Array | None) -> jax.Array:
    elements = quantizer.elements(x, *rest)  # type: ignore[arg-type]
    return packed(elements) if elements.dtype == jnp.float16 else elements


@_elements.defjvp
def _elements_jvp(
    quantizer: Quantizer, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    if quantizer.bytes == 1:
        raise NotImplementedError(
            "A second derivative would pass through a saved 8-bit value, which is too coarse for "
            "it. Use autocast(..., recompute='off')."
        )
    return _elements(quantizer, *primals), tangents[0].astype(jnp.bfloat16)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unscaled(is_packed: bool, values: jax.Array, *scales: jax.Array) -> jax.Array:
    values = _unpacked(values) if is_packed else values
    if len(scales) == 2:  # Their product could overflow or vanish where the result does not.
        scales = jnp.minimum(*scales), jnp.maximum(*scales)
    return functools.reduce(jnp.multiply, scales, values.astype(jnp.float32))


@functools.partial(_unscaled.defjvp, symbolic_zeros=True)
def _unscaled_jvp(
    is_packed: bool, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    result = _unscaled(is_packed, *primals)
    if isinstance(tangents[0], SymbolicZero):
        return result, jnp.zeros_like(result)
    return result, tangents[0].astype(jnp.float32)


def decode(values: jax.Array, *scales: jax.Array, is_packed: bool = False) -> jax.Array:
    """Widens `values` to float32, and multiplies them by their scales."""
    return _unscaled(is_packed, values, *scales) if scales else values.astype(jnp.float32)


class _Layout(NamedTuple):
    """How an operand's axes are grouped."""

    shared: tuple[int, ...]  # The axes along which all elements share a scale.
    blocked: tuple[int, ...]  # The axes along which blocks run. The first is contracted.


def _layout(spec: Spec, side: int, ndim: int) -> _Layout:
    """Each vmapped example has its own scale, unless the product sums over the examples."""
    quantizer, own, result = spec.quantizer(side), spec.axes(side), spec.axes(RESULT)
    separate = len(own) if quantizer.group == "row" else sum(level[side] for level in spec.mapped)
    shared = tuple(i for i in range(ndim) if i >= separate or own[i] not in result)
    contracted = [name for name in own if name in spec.axes(1 - side) and name not in result]
    free = [name for name in own if name not in spec.axes(1 - side) and name in result]
    names = sorted(contracted)[-1:] + (sorted(free)[-1:] if quantizer.is_square else [])
    return _Layout(shared, tuple(map(own.index, names)) if quantizer.block_scale else ())


def _fingerprint(x: jax.Array) -> jax.Array:
    """A number that changes with any element. A sum of integers is the same in any order."""
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32).sum(dtype=jnp.uint32)


# It is jitted so that two roundings of one value are equal equations, whose result is saved once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _encode(
    quantizer: Quantizer, layout: _Layout, is_bounded: bool, x: jax.Array, *seeds: jax.Array
) -> Operand:
    if quantizer.is_rotated and layout.blocked:
        x = blocks.rotate(x, layout.blocked[0])
    fixed, block_scales, key = lax.stop_gradient(x), None, None
    # A 16-bit format has range to spare, so the known bound of 1 can stand in for the maximum.
    use_bound = is_bounded and quantizer.bytes == 2
    scale = quantizer.scale(jnp.ones_like(x) if use_bound else fixed, layout.shared)
    if quantizer.block_scale:
        block_scales = quantizer.block_scales(fixed, scale, layout.blocked)
    if quantizer.is_stochastic:
        # Seeded by the data, the noise is new at each step and the same when a step is repeated.
        fingerprints = map(_fingerprint, (fixed, *map(lax.stop_gradient, seeds)))
        key = functools.reduce(
            jax.random.fold_in, fingerprints, jax.random.key(0, impl="threefry2x32")
        )
    return Operand(_elements(quantizer, x, scale, block_scales, key), scale, block_scales)


def _is_quantized_for(quantizer: Quantizer, layout: _Layout, operand: Operand) -> bool:
    values, scale, block_scales = operand
    if scale is None or ("float16" if operand.is_packed else values.dtype) != quantizer.element:
        return False
    dtype = quantizer.block_scale
    wanted = dtype and blocks.scale_shape(values.shape, layout.blocked, dtype)
    found = None if block_scales is None else block_scales.shape
    return found == wanted and all(scale.shape[i] == 1 for i in layout.shared)


def quantize(spec: Spec, side: int, operand: Operand, other: Operand | None = None) -> Operand:
    """Rounds an operand for this product, unless that is done already.

    Stochastic rounding takes its seed from the operand, and from the `other` one if it is given.
    """
    quantizer, values = spec.quantizer(side), operand.values
    layout, was_rotated = _layout(spec, side, values.ndim), spec.rotated[side]
    if (
        quantizer.group
        and was_rotated == quantizer.is_rotated
        and _is_quantized_for(quantizer, layout, operand)
    ):
        return operand
    if operand.scale is not None:
        values = operand.exact()
    if was_rotated and operand.blocks is not None:
        pairs = zip(values.shape, operand.blocks.shape, strict=True)
        values = blocks.rotate(values, [a != b for a, b in pairs].index(True), back=True)
    if quantizer.group is None:
        return Operand(lax.convert_element_type(values, jnp.dtype(quantizer.element)))
    if spec.product.result == quantizer.element:  # The recipe's bound did not count the examples.
        levels = sum(level[side] for level in spec.mapped)
        examples = math.prod(nominal(values.shape[i]) for i in layout.shared if i < levels)
        more = math.ceil(math.log2(max(examples, 1)) / 2)
        quantizer = dataclasses.replace(quantizer, headroom=quantizer.headroom + more)
    seeds = [x for x in other or () if x is not None] if quantizer.is_stochastic else []
    return _encode(quantizer, layout, spec.bounded[side], values, *seeds)


def is_coarse(spec: Spec, side: int) -> bool:
    """Whether this is the input in a weight's gradient, in a format with next to no range.

    Its rows share their scales there. So it is saved as the forward pass rounded it, and rounded
    again when the cotangent shows which rows count.
    """
    is_input = (spec.roles[side], spec.roles[RESULT]) == (Role.INPUT, Role.WEIGHT)
    return is_input and spec.quantizer(side).element in ("int8", "float4_e2m1fn")


def _without_idle_rows(spec: Spec, side: int, x: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Zeroes the rows of `x` that have no cotangent, such as padding, so that they set no scale."""
    own, other = spec.axes(side), spec.axes(1 - side)
    shared = [other.index(name) for name in own if name in other]
    rest = [i for i in range(cotangent.ndim) if i not in shared]
    is_used = (cotangent != 0).transpose(*shared, *rest).any(range(len(shared), cotangent.ndim))
    new = [i for i in range(x.ndim) if i >= len(own) or own[i] not in other]
    is_used = lax.expand_dims(is_used, new)
    fits = all(n in (1, m) for n, m in zip(is_used.shape, x.shape, strict=True))
    return jnp.where(is_used | ~jnp.isfinite(x), x, 0) if fits else x


def for_product(spec: Spec, side: int, operand: Operand, other: Operand) -> Operand:
    """Rounds an operand as its product reads it, whether or not it was saved rounded."""
    if is_coarse(spec, side):
        forward = spec.transposed(1 - side, jax.typeof(other.values))
        saved = operand if operand.scale is not None else quantize(forward, side, operand)
        operand = Operand(_without_idle_rows(spec, side, saved.exact(), other.values))
    return quantize(spec, side, operand, other)


def to_save(spec: Spec, side: int, operand: Operand) -> tuple[Operand, bool]:
    """The residual to save of an operand of the backward product `spec`, and if it is rotated."""
    quantizer, shape = spec.quantizer(side), operand.values.shape
    layout = _layout(spec, side, len(shape))
    # It is saved as it is if rounding would add to it: a scale for each element, when nothing is
    # contracted, or the padding of a rotation.
    is_single = not (layout.blocked if quantizer.block_scale else layout.shared)
    if (is_single and quantizer.group in ("row", "block")) or (
        quantizer.is_rotated and shape[layout.blocked[0]] % blocks.HADAMARD_SIZE
    ):
        return operand, spec.rotated[side]
    return quantize(spec, side, operand), quantizer.is_rotated


def result_scales(spec: Spec, operands: Sequence[Operand], ndim: int) -> list[jax.Array]:
    """The scales of rounded operands, in shapes that broadcast against their product."""
    found, result = [], spec.axes(RESULT)
    for side, operand in enumerate(operands):
        scale = operand.scale
        if scale is not None:
            own = spec.axes(side)
            kept = [own.index(name) for name in result if name in own]
            dropped = [i for i in range(scale.ndim) if i not in kept]
            scale = lax.squeeze(scale.transpose(*dropped, *kept), range(len(dropped)))
            new = [i for i in range(ndim) if i >= len(result) or result[i] not in own]
            found.append(lax.expand_dims(scale, new))
    return found
