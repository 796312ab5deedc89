"""Reading jaxprs."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.high_level import kind, params

T = TypeVar("T")

Jaxpr: TypeAlias = core.Jaxpr  # Older JAX has a second class for closed ones: see `opened`.
Eqn: TypeAlias = core.JaxprEqn
Var: TypeAlias = core.Var
Atom: TypeAlias = core.Var | core.Literal
Aval: TypeAlias = jax.core.ShapedArray
Value: TypeAlias = Any  # Whatever a variable holds: an array, a scalar, a token or a ref.

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# A name stack holds both scopes and transformations, and the class of a scope is not public.
_Scope = type(source_info_util.new_name_stack("probe").stack[0])
_NOMINAL_LENGTH = 1024  # The length that estimates of cost assume for a symbolic dimension.


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr without its constants. In newer JAX, open and closed jaxprs are one class."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def consts_of(jaxpr: Jaxpr) -> Sequence[Value]:
    return getattr(jaxpr, "consts", ())


def is_var(atom: Atom) -> TypeGuard[Var]:
    return not isinstance(atom, core.Literal)


def aval_of(atom: Atom) -> Aval:
    """The type of an atom that is known to be an array."""
    return atom.aval  # type: ignore[return-value]


def is_float(atom: Atom) -> bool:
    """Whether an atom holds real or complex floating-point numbers, and so can have a tangent."""
    return bool(jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact))


def is_from_jax(body: Jaxpr) -> bool:
    """Whether a body was traced from one of JAX's own functions."""
    return (body.debug_info.func_filename or JAX_FOLDER).startswith(JAX_FOLDER)


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The open jaxprs in an equation's parameters."""
    if eqn.primitive.name != p.HIGH_LEVEL:
        return list(core.jaxprs_in_params(eqn.params))
    if kind(eqn) != p.HIGH_LEVEL:
        return list(map(opened, rewritable_bodies(eqn)))
    # An operation that is unknown here may keep a body in any attribute.
    held = (x for value in eqn.params.values() for x in getattr(value, "__dict__", {}).values())
    return [opened(opened(x)) for x in held if hasattr(opened(x), "eqns")]


def rewritable_bodies(eqn: Eqn) -> list[Jaxpr]:
    """The bodies of a primitive in `BODY_PARAMS`, as its parameters hold them."""
    found = [params(eqn)[key] for key in p.BODY_PARAMS.get(kind(eqn), ())]
    return list(found[0]) if eqn.primitive.name == p.COND else found


def body_params(eqn: Eqn, new: Sequence[Jaxpr]) -> dict[str, Jaxpr | tuple[Jaxpr, ...]]:
    """The parameters that put `new` in place of `rewritable_bodies(eqn)`."""
    values = [tuple(new)] if eqn.primitive.name == p.COND else new
    return dict(zip(p.BODY_PARAMS[kind(eqn)], values, strict=True))


def is_loop_condition(eqn: Eqn, body: Jaxpr) -> bool:
    """Whether `body` is a while loop's condition, whose result is no result of the equation."""
    return eqn.primitive.name == p.WHILE and body is eqn.params["cond_jaxpr"]


def body_operands(eqn: Eqn, body: Jaxpr) -> list[Atom]:
    """For each input of one of the equation's bodies, the operand that is passed to it."""
    operands = list(eqn.invars[len(eqn.invars) - len(opened(body).invars) :])
    if is_loop_condition(eqn, body):
        count = eqn.params["cond_nconsts"]
        operands[:count] = eqn.invars[:count]
    return operands


def scan_inputs(eqn: Eqn) -> tuple[range, range, range]:
    """The positions of a scan's constants, its carries, and the operands that it slices."""
    # JAX versions describe the operands differently, but their ranks tell them apart.
    body = opened(eqn.params["jaxpr"])

    def unsliced(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        rank = lambda atom: getattr(atom.aval, "ndim", 0)
        return sum(rank(a) == rank(b) for a, b in zip(outer, inner, strict=True))

    fixed, carried = unsliced(eqn.invars, body.invars), unsliced(eqn.outvars, body.outvars)
    return range(fixed - carried), range(fixed - carried, fixed), range(fixed, len(eqn.invars))


def carries(loop: Eqn, body: Jaxpr) -> range:
    """The positions among a body's inputs of what a scan or a while loop carries."""
    count = len(opened(body).invars)
    is_scan = loop.primitive.name == p.SCAN
    return scan_inputs(loop)[1] if is_scan else range(count - len(loop.outvars), count)


def all_eqns(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Every equation, at any depth."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        for body in bodies(eqn):
            yield from all_eqns(body)


def per_jaxpr(compute: Callable[[Jaxpr], T]) -> Callable[[Jaxpr], T]:
    """Caches a function of a jaxpr for as long as that jaxpr lives."""
    cache: weakref.WeakKeyDictionary[Jaxpr, T] = weakref.WeakKeyDictionary()

    @functools.wraps(compute)
    def cached(jaxpr: Jaxpr) -> T:
        if jaxpr not in cache:
            cache[jaxpr] = compute(jaxpr)
        return cache[jaxpr]

    return cached


def nominal(length: int) -> int:
    """A dimension or a count as a number, even if it is symbolic."""
    return _NOMINAL_LENGTH if jax.export.is_symbolic_dim(length) else int(length)


def size(atom: Atom) -> int:
    """The number of elements."""
    return math.prod(map(nominal, getattr(atom.aval, "shape", ())))


def nbytes(atom: Atom) -> int:
    """The size of an array. Other types, such as tokens, count as nothing."""
    dtype = getattr(atom.aval, "dtype", jax.dtypes.float0)
    return 0 if dtype == jax.dtypes.float0 else size(atom) * dtype.itemsize


def scopes(eqn: Eqn) -> tuple[str, ...]:
    """The named scopes around an equation, within its own jaxpr."""
    return tuple(entry.name for entry in eqn.source_info.name_stack.stack if type(entry) is _Scope)


def is_transposed(eqn: Eqn) -> bool:
    """Whether the equation is part of a backward pass."""
    stack = eqn.source_info.name_stack.stack
    return any(entry.name == "transpose" and type(entry) is not _Scope for entry in stack)
