"""The reference that errors are measured from: a run with every operation in true float32.

True float32 uses neither TF32 nor bfloat16 passes, as an accelerator's matmuls do by default.
"""

import math
import numbers
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jmp_scale._common.trees import is_narrow, widen
from jmp_scale._diagnose.rewrite import (
    HIGHEST,
    eqn_with_highest_precision,
    is_narrow_dtype,
    operand_dtypes,
    with_highest_precision,
)
from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Eqn, Value, bodies, is_var
from jmp_scale._matmul.primitive import groups_in, matmul_p, operands

TOLERANCE = 0.05  # The relative error of a gradient that counts as accurate, by default.


def check_tolerance(tolerance: float) -> None:
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if not is_number or not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a positive share, such as 0.05, got {tolerance!r}.")


def norm(x: Value) -> float:
    """The Euclidean norm, summed on the host in float64 so that the squares stay in range."""
    sizes = np.abs(widen(np.asarray(x))).ravel()
    return math.sqrt(np.einsum("i,i", sizes, sizes, dtype=np.float64))  # It makes no float64 copy.


class Reference:
    """Some results of the float32 run, such as the leaves of a gradient."""

    def __init__(self, leaves: Sequence[Value]) -> None:
        self._leaves = [widen(np.asarray(x)) for x in leaves]
        self.norms = list(map(norm, self._leaves))
        self.norm = math.hypot(*self.norms)

    def distances(self, leaves: Sequence[Value], scale: float = 1.0) -> list[float]:
        """The norm of each leaf's difference from the reference, after dividing it by `scale`."""
        pairs = zip(leaves, self._leaves, strict=True)
        with np.errstate(all="ignore"):
            return [norm(widen(np.asarray(x)) / scale - wanted) for x, wanted in pairs]

    def error(self, leaves: Sequence[Value], scale: float = 1.0) -> float:
        """The relative error over all leaves. It is infinite if they are not finite."""
        distance = math.hypot(*self.distances(leaves, scale))
        return distance / (self.norm or 1.0) if math.isfinite(distance) else math.inf


def call_at_highest_precision(product: Callable[..., Value], *args: Value) -> Value:
    jaxpr = with_highest_precision(jax.make_jaxpr(product)(*args))
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args)[0]


def is_reduced_matmul(eqn: Eqn) -> bool:
    """Whether `autocast` or the user's own casts gave a matmul narrow operands."""
    is_narrow_pair = all(map(is_narrow_dtype, operand_dtypes(eqn)[:2]))
    return eqn.primitive is matmul_p or (eqn.primitive.name in p.MATMULS and is_narrow_pair)


def unrounded_matmul(eqn: Eqn, values: list[Value]) -> tuple[Callable[..., Value], list[Value]]:
    """A matmul as a function that rounds nothing, and its float32 operands and any group sizes."""
    if eqn.primitive is not matmul_p:
        wide = {"precision": None, "preferred_element_type": np.dtype("float32")}
        return lambda *sides: bind(eqn, sides, **wide)[0], list(map(widen, values))
    sides, groups = operands(values, eqn.params["scaled"]), groups_in(values, eqn.params["scaled"])
    # A raw product leaves its operands' scales to a later equation.
    exact = [x.within_blocks().astype("float32") if eqn.params["raw"] else x.exact() for x in sides]
    return lambda *sides: eqn.params["spec"].op(*sides), [*exact, *groups]


def as_traced(eqn: Eqn, values: list[Value]) -> list[Value]:
    """Runs an equation after casting its operands back to the dtypes that it was traced with."""
    pairs = zip(values, operand_dtypes(eqn), strict=True)
    return bind(eqn, [x.astype(t) if is_narrow_dtype(t) else x for x, t in pairs])


def in_float32(eqn: Eqn, values: list[Value]) -> list[Value]:
    """Runs an equation with float32 in place of every narrower type."""
    name = eqn.primitive.name
    if eqn.primitive is matmul_p:
        product, sides = unrounded_matmul(eqn, values)
        return [call_at_highest_precision(product, *sides)]
    if bodies(eqn) or "callback" in name or name in ("bitcast_convert_type", "ffi_call"):
        # These accept only the dtypes that they were traced with.
        return list(map(widen, as_traced(eqn_with_highest_precision(eqn), values)))
    if name == "reduce_precision" and is_narrow_dtype(operand_dtypes(eqn)[0]):
        return [widen(values[0])]  # jax.checkpoint adds these to pin a narrow value's rounding.
    if name == "add":
        # Nobody adds a literal zero: it is an epsilon that tracing rounded away.
        values = [
            np.float32(1e-12) if not is_var(v) and is_narrow(x) and not x.any() else x
            for v, x in zip(eqn.invars, values, strict=True)
        ]
    changes: dict[str, object] = {
        key: np.dtype("float32") for key, value in eqn.params.items() if is_narrow_dtype(value)
    }
    if "precision" in eqn.params:
        changes["precision"] = HIGHEST
    return bind(eqn, list(map(widen, values)), **changes)
