"""Helpers for derivative rules that work on flat lists of values, with symbolic zeros."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jmp_scale._jaxpr.walk import Value

T = TypeVar("T")
ByPosition = dict[int, Value]


def nonzero(tangents: Sequence[Value]) -> ByPosition:
    """The tangents, or cotangents, that are not symbolic zeros."""
    return {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}


def with_zeros(results: Sequence[Value], tangents: Mapping[int, Value]) -> list[Value]:
    """A tangent for each result: the one at its position, or else a symbolic zero."""
    return [
        tangents[i] if i in tangents else zero_from_primal(x, symbolic_zeros=True)
        for i, x in enumerate(results)
    ]


def restrict(
    fun: Callable[..., T], args: Sequence[Value], positions: Iterable[int]
) -> tuple[Callable[[ByPosition], T], ByPosition]:
    """Returns `fun` as a function of the arguments at `positions` alone, and those arguments.

    `jax.vjp(*restrict(fun, args, positions))` differentiates only those.
    """

    def restricted(chosen: ByPosition) -> T:
        return fun(*(chosen.get(i, x) for i, x in enumerate(args)))

    return restricted, {i: args[i] for i in positions}


def jvp(fun: Callable[..., T], args: Sequence[Value], tangents: ByPosition) -> tuple[T, T]:
    """`jax.jvp` with respect to only the arguments that have `tangents`."""
    restricted, primals = restrict(fun, args, tangents)
    return jax.jvp(restricted, (primals,), (tangents,))
