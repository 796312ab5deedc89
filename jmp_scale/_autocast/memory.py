"""Measuring what a function keeps for its backward pass."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jmp_scale._autocast.api import without_autocast
from jmp_scale._autocast.frozen import stage_any
from jmp_scale._autocast.rules import FULL_PRECISION
from jmp_scale._common.report import Report, byte_size, table
from jmp_scale._common.trees import PyTree, is_inexact
from jmp_scale._jaxpr.derivatives import restrict
from jmp_scale._jaxpr.primitives import JIT, SCAN
from jmp_scale._jaxpr.walk import Jaxpr, Value, Var, aval_of, is_var, nbytes, opened, scopes

_ARGUMENTS = "(arguments)"


@dataclasses.dataclass(frozen=True)
class SavedBytes(Report):
    """What `saved_bytes` returns: the size of the values that are kept for the backward pass.

    Print it for a table by scope.

    Attributes:
      total: The number of bytes, including those of any arguments that the backward pass reads.
      by_scope: The bytes for each module path or named scope, largest first.
      by_dtype: The bytes for each dtype, largest first.
      float32_total: The total for the float32 baseline, or None if there is no baseline.
      ratio: `total / float32_total`, or None if there is no baseline or it keeps nothing.
    """

    total: int
    by_scope: dict[str, int]
    by_dtype: dict[str, int]
    float32_total: int | None
    ratio: float | None

    def __str__(self) -> str:
        text = table(("scope", "saved"), ((k, byte_size(v)) for k, v in self.by_scope.items()))
        text += f"\n{byte_size(self.total)} is kept for the backward pass"
        if self.float32_total and self.ratio is not None:
            text += f": {self.ratio:.2f} of float32's {byte_size(self.float32_total)}"
        return text + "."


def _scopes_of_variables(jaxpr: Jaxpr) -> dict[Var, str]:
    """The scope in which each variable is computed."""
    found = {}
    for eqn in jaxpr.eqns:
        body = opened(eqn.params["jaxpr"]) if eqn.primitive.name in (JIT, SCAN) else None
        inner = _scopes_of_variables(body) if body else {}
        for i, var in enumerate(eqn.outvars):
            deeper = inner.get(out, "") if body and is_var(out := body.outvars[i]) else ""
            found[var] = "/".join(
                x for x in (*scopes(eqn), deeper) if x not in ("", FULL_PRECISION)
            )
    return found


def _residuals(
    fun: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    argnums: Sequence[int],
    has_aux: bool,
) -> list[tuple[str, Var]]:
    staged = stage_any(fun, args, kwargs, scoped=True)
    chosen = [
        i
        for i, (x, position) in enumerate(zip(staged.inputs, staged.positions(), strict=True))
        if position in argnums and jnp.issubdtype(x.dtype, jnp.inexact)
    ]

    def forward(*inputs: Value) -> list[Value]:
        outputs = jax.core.eval_jaxpr(staged.jaxpr.jaxpr, staged.jaxpr.consts, *inputs)
        return list(filter(is_inexact, outputs[: 1 if has_aux else None]))

    def residuals(*inputs: Value) -> list[Value]:
        return jax.tree.leaves(jax.vjp(*restrict(forward, inputs, chosen))[1])

    jaxpr = jax.make_jaxpr(residuals)(*staged.inputs).jaxpr
    scope_of = _scopes_of_variables(jaxpr)
    variables = dict.fromkeys(filter(is_var, jaxpr.outvars))
    return [(scope_of.get(var, _ARGUMENTS) or "(top level)", var) for var in variables]


def as_positions(argnums: int | Sequence[int], count: int) -> tuple[int, ...]:
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    if not all(-count <= i < count for i in positions):
        raise ValueError(f"argnums={argnums} is out of range for the {count} arguments given.")
    return tuple(i % count for i in positions)


def saved_bytes(
    fun: Callable[..., PyTree],
    *args: PyTree,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    baseline: Callable[..., PyTree] | None = None,
    **kwargs: PyTree,
) -> SavedBytes:
    """Measures the residuals of a function: the values that it keeps for its backward pass.

    It traces the function and computes nothing. The result is what JAX asks the compiler to keep.
    The compiler may keep more or less, and `estimate` and `profile` give its figure.

    Args:
      fun: Any differentiable function.
      *args: Its arguments. An array may be a `jax.ShapeDtypeStruct`.
      argnums: The positions of the arguments that are differentiated.
      has_aux: Whether `fun` returns `(loss, aux)`, of which only the loss is differentiated.
      baseline: The float32 function to compare with. If `fun` came from `autocast`, the default is
        the function that `autocast` was given.
      **kwargs: The keyword arguments of `fun`.

    Returns:
      The bytes in total, by scope and by dtype, and their ratio to the baseline's.

    Examples:
      The weight's gradient needs `x`, which `autocast` keeps in 16 bits:

      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> loss_fn = jms.autocast(lambda w, x: jnp.sum(x @ w), "mixed")
      >>> saved = jms.saved_bytes(loss_fn, jnp.ones((16, 16)), jnp.ones((32, 16)))
      >>> saved.by_dtype, saved.float32_total, saved.ratio
      ({'bfloat16': 1024}, 2048, 0.5)
    """
    positions = as_positions(argnums, len(args))
    by_scope: collections.Counter[str] = collections.Counter()
    by_dtype: collections.Counter[str] = collections.Counter()
    for scope, var in _residuals(fun, args, kwargs, positions, has_aux):
        size = nbytes(var)
        if size:
            by_scope[scope] += size
            by_dtype[str(aval_of(var).dtype)] += size
    total, full = by_scope.total(), None
    baseline = baseline or without_autocast(fun)
    if baseline is not fun:
        full = sum(nbytes(var) for _, var in _residuals(baseline, args, kwargs, positions, has_aux))
    ratio = total / full if full else None
    return SavedBytes(
        total, dict(by_scope.most_common()), dict(by_dtype.most_common()), full, ratio
    )
