"""Interval arithmetic: the least and the greatest value that a node can have on a block.

It runs at trace time and costs the same for a block of any size. A mask that is only partly known,
such as a causal one with padding, needs no special case.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jmp_scale._fusion.program import Input, Node, Program, Scalar
from jmp_scale._jaxpr import primitives as p
from jmp_scale._kernels.tiles import Tiling


class Bounds(NamedTuple):
    """A closed interval for each block."""

    low: NDArray[np.float64]
    high: NDArray[np.float64]

    @classmethod
    def of(cls, low: ArrayLike, high: ArrayLike) -> "Bounds":
        return cls(np.asarray(low, np.float64), np.asarray(high, np.float64))


Spans = tuple[Bounds, Bounds]  # The first and last row of each block, and its first and last key.
InputBounds = Callable[[Spans], Bounds]
ANY = Bounds.of(-np.inf, np.inf)


def _monotonic(fun: Callable[..., ArrayLike]) -> Callable[..., Bounds]:
    """For a function that is monotonic in each argument, the extremes are at the corners."""

    def bounds(a: Bounds, b: Bounds | None = None) -> Bounds:
        corners = [fun(x) for x in a] if b is None else [fun(x, y) for x in a for y in b]
        return Bounds.of(*(functools.reduce(f, corners) for f in (np.minimum, np.maximum)))

    return bounds


def _where(condition: ArrayLike, a: Bounds, otherwise: Bounds) -> Bounds:
    return Bounds.of(*(np.where(condition, x, y) for x, y in zip(a, otherwise, strict=True)))


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return Bounds.of((a.low >= b.high) & (a.high <= b.low), (a.low <= b.high) & (a.high >= b.low))


def _not(a: Bounds) -> Bounds:
    return Bounds(1 - a.high, 1 - a.low)


def _select(which: Bounds, *cases: Bounds) -> Bounds:
    low, high = np.array(np.inf), np.array(-np.inf)
    for i, case in enumerate(cases):
        can_be = (which.low <= i) & (i <= which.high)
        low = np.where(can_be, np.minimum(low, case.low), low)
        high = np.where(can_be, np.maximum(high, case.high), high)
    return Bounds(low, high)


_RULES: dict[str, Callable[..., Bounds]] = {
    **{name: _monotonic(getattr(operator, name)) for name in ("add", "sub", "mul", "neg")},
    **{name: _monotonic(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    **{name: _monotonic(getattr(np, name)) for name in ("tanh", "exp", "log", "sqrt")},
    "rsqrt": _monotonic(lambda x: x**-0.5),
    "max": _monotonic(np.maximum),
    "min": _monotonic(np.minimum),
    "abs": lambda a: Bounds.of(
        np.maximum(np.maximum(a.low, -a.high), 0), np.maximum(-a.low, a.high)
    ),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "select_n": _select,
}
_FOR_BOOLEANS = {
    "and": _RULES["min"],
    "or": _RULES["max"],
    "not": _not,
    "convert_element_type": lambda a: _RULES["ne"](a, Bounds.of(0, 0)),
}
_FOR_FLOATS = {
    "div": lambda a, b: _where((b.low > 0) | (b.high < 0), _monotonic(np.divide)(a, b), ANY)
}


def _in_dtype(node: Node, found: Bounds) -> Bounds:
    dtype = node.aval.dtype
    found = _where(np.isnan(found.low) | np.isnan(found.high), ANY, found)
    if jnp.issubdtype(dtype, jnp.floating):
        return Bounds.of(*(x.astype(dtype) for x in found))
    if dtype == np.bool_:
        return Bounds.of(*np.clip(np.broadcast_arrays(*found), 0, 1))
    if not jnp.issubdtype(dtype, jnp.integer):
        return ANY
    fits = (found.low >= jnp.iinfo(dtype).min) & (found.high <= jnp.iinfo(dtype).max)
    return _where(fits, Bounds(np.trunc(found.low), np.trunc(found.high)), ANY)


def of_constant(array: np.ndarray, tiling: Tiling, spans: Spans) -> Bounds:
    if np.iscomplexobj(array) or any(axis and axis.multiple(array.shape) > 1 for axis in tiling):
        return ANY

    def extremes(*ends: float) -> tuple[float, float]:
        index = [slice(None)] * array.ndim
        for axis, first, last in zip(tiling, ends[::2], ends[1::2], strict=True):
            if axis:
                offset = axis.window.start if axis.window else 0
                index[axis.index] = slice(offset + int(first), offset + int(last) + 1)
        return float(array[tuple(index)].min()), float(array[tuple(index)].max())

    return Bounds.of(*np.vectorize(extremes, [float, float])(*spans[0], *spans[1]))


def _of_node(
    node: Node, args: list[Bounds], spans: Spans, inputs: Mapping[int, InputBounds]
) -> Bounds:
    if isinstance(node.op, Scalar):
        return Bounds.of(*[float(node.op.value(node.aval).real)] * 2)
    if isinstance(node.op, Input):
        return inputs[node.op.position](spans)
    if node.name == "iota":
        dimension = dict(node.params)["dimension"]
        for axis, span in zip(node.tiling, spans, strict=True):
            if axis and axis.index == dimension:
                return Bounds.of(*(x + (axis.window.start if axis.window else 0) for x in span))
        return Bounds.of(0, node.aval.shape[dimension] - 1)
    is_float = jnp.issubdtype(node.aval.dtype, jnp.floating)
    special = _FOR_BOOLEANS if node.aval.dtype == np.bool_ else _FOR_FLOATS if is_float else {}
    rule = special.get(node.name) or _RULES.get(node.name)
    if rule:
        return rule(*args)
    return args[0] if node.name in p.MOVES else ANY


def bounds(
    program: Program,
    target: int,
    spans: Spans,
    assumed: Mapping[int, Bounds],
    inputs: Mapping[int, InputBounds],
) -> Bounds:
    """The bounds of one node, over all positions on the axes that are not tiled.

    Args:
      program: The nodes.
      target: The position of the one to bound.
      spans: The first and last row of each block, and its first and last key.
      assumed: Bounds that are taken as given, by the node's position.
      inputs: A function that bounds each input, by the input's position.
    """
    found = dict(assumed)
    with np.errstate(all="ignore"):
        for i in program.needed([target], list(assumed)):
            node = program.nodes[i]
            found[i] = _in_dtype(node, _of_node(node, [found[j] for j in node.args], spans, inputs))
    return Bounds.of(*np.broadcast_arrays(*found[target], *spans[0], *spans[1])[:2])
