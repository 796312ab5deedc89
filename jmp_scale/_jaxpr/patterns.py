"""Recognising common formulas by their equations, whichever library wrote them."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.extend import core

from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import (
    Atom,
    Eqn,
    Jaxpr,
    Var,
    aval_of,
    bodies,
    is_from_jax,
    is_var,
    kind,
    opened,
    per_jaxpr,
)

Producers = Mapping[Var, Eqn]


@per_jaxpr
def producers_in(jaxpr: Jaxpr) -> Producers:
    """The equation that computes each variable."""
    return {v: eqn for eqn in opened(jaxpr).eqns for v in eqn.outvars}


def produced_by(producers: Producers, atom: Atom, name: str) -> Eqn | None:
    """The equation that computes `atom`, if its primitive has this name."""
    eqn = producers.get(atom) if is_var(atom) else None
    return eqn if eqn is not None and eqn.primitive.name == name else None


def is_zero(atom: Atom, producers: Producers) -> bool:
    """Whether `atom` is the constant 0, of any shape."""
    spread = produced_by(producers, atom, "broadcast_in_dim")
    if spread:
        return is_zero(spread.invars[0], producers)
    is_number = isinstance(atom, core.Literal) and aval_of(atom).dtype != jax.dtypes.float0
    return is_number and not np.any(atom.val)  # type: ignore[union-attr]


def is_softmax(eqn: Eqn, producers: Producers) -> bool:
    """Whether `eqn` gives exponentials divided by their own sum along some axes."""
    if kind(eqn) in (p.JIT, p.CUSTOM_JVP) and len(eqn.outvars) == 1:
        inner, (result,) = producers_in(bodies(eqn)[0]), bodies(eqn)[0].outvars
        return is_var(result) and result in inner and is_softmax(inner[result], inner)
    if eqn.primitive.name != "div" or not produced_by(producers, eqn.invars[0], "exp"):
        return False
    spread = produced_by(producers, eqn.invars[1], "broadcast_in_dim")
    total = spread and produced_by(producers, spread.invars[0], "reduce_sum")
    if not spread or not total or total.invars[0] is not eqn.invars[0]:
        return False
    kept = (i for i in range(len(spread.params["shape"])) if i not in total.params["axes"])
    return tuple(spread.params["broadcast_dimensions"]) == tuple(kept)


def is_logsumexp(eqn: Eqn) -> bool:
    """Whether this is JAX's `logsumexp` with no weights or mask. Only newer JAX gives it a rule."""
    if kind(eqn) != p.CUSTOM_JVP or len(eqn.invars) != 1:
        return False
    body = bodies(eqn)[0]
    return is_from_jax(body) and body.debug_info.func_name == p.LOGSUMEXP


def counted_axis(atom: Atom, producers: Producers) -> int | None:
    """If `atom` is a broadcast `arange`, the axis along which it counts."""
    if not is_var(atom) or (eqn := producers.get(atom)) is None:
        return None
    name = eqn.primitive.name
    if name == "iota":
        return eqn.params["dimension"]
    if name == "select_n":  # Indexing adds the length to negative indices.
        test = produced_by(producers, eqn.invars[0], "lt")
        if test and test.invars[0] is eqn.invars[1] and getattr(test.invars[1], "val", 1) == 0:
            return counted_axis(eqn.invars[1], producers)
    if name != "broadcast_in_dim" or (axis := counted_axis(eqn.invars[0], producers)) is None:
        return None
    placed = int(eqn.params["broadcast_dimensions"][axis])
    return placed if aval_of(eqn.invars[0]).shape[axis] == eqn.params["shape"][placed] else None
