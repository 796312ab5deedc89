"""Summing over an image's pixels in two steps, for the statistics of a group norm.

A sum over all of them has too few results to fill a GPU, so XLA fuses nothing into it, and first
writes its operand in float32. A sum for each row of pixels has enough.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jmp_scale._jaxpr.patterns import Producers, produced_by, producers_in
from jmp_scale._jaxpr.slices import needed_for
from jmp_scale._jaxpr.walk import Atom, Aval, Eqn, Jaxpr, Value, aval_of, is_var
from jmp_scale._kernels.primitive import fused_p

_LEAST_SIZE = 2**22


@dataclasses.dataclass(frozen=True)
class GroupSum:
    """Sums an array, or its squares, over some `axes` and within `groups` along its last one."""

    axes: tuple[int, ...]
    groups: int
    is_squared: bool

    def run(self, args: Sequence[Value], recompute: bool) -> list[Value]:
        (x,) = args
        x = jnp.square(x) if self.is_squared else x
        if len(self.axes) > 1:
            x = lax.optimization_barrier(x.sum(self.axes[1:], keepdims=True))
        channels = x.sum(self.axes)
        return [channels.reshape(*channels.shape[:-1], self.groups, -1).sum(-1)]


def _squared(producers: Producers, atom: Atom) -> Atom | None:
    eqn = producers.get(atom) if is_var(atom) else None
    if eqn is None:
        return None
    name = eqn.primitive.name
    is_product = name == "mul" and eqn.invars[0] is eqn.invars[1]
    is_power = name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)
    return eqn.invars[0] if is_product or is_power else None


def is_large_and_plain(aval: Aval) -> bool:
    is_static = all(isinstance(n, int) and n for n in aval.shape)
    return is_static and aval.size >= _LEAST_SIZE and not aval.sharding.mesh.explicit_axes


def _match(producers: Producers, eqn: Eqn) -> tuple[Atom, GroupSum] | None:
    if eqn.primitive.name != "reduce_sum" or aval_of(eqn.invars[0]).dtype != jnp.float32:
        return None
    base = _squared(producers, eqn.invars[0])
    reshape = produced_by(producers, eqn.invars[0] if base is None else base, "reshape")
    if reshape is None or reshape.params["dimensions"] is not None:
        return None
    given, split = aval_of(reshape.invars[0]), aval_of(reshape.outvars[0]).shape
    axes, last = sorted(eqn.params["axes"]), given.ndim
    if not is_large_and_plain(given):
        return None
    if len(split) != last + 1 or split[:-2] != given.shape[:-1]:
        return None
    if len(axes) < 2 or axes[-1] != last or last - 1 in axes:
        return None
    return reshape.invars[0], GroupSum(tuple(axes[:-1]), split[-2], base is not None)


def rewritten(jaxpr: Jaxpr) -> tuple[Jaxpr, dict[Eqn, GroupSum]]:
    """An open jaxpr with an equation of our own for each such sum, and what to run for those."""
    producers, eqns, runners = producers_in(jaxpr), [], {}
    for eqn in jaxpr.eqns:
        found = _match(producers, eqn)
        eqns.append(eqn.replace(primitive=fused_p, invars=[found[0]], params={}) if found else eqn)
        if found:
            runners[eqns[-1]] = found[1]
    return jaxpr.replace(eqns=needed_for(eqns, jaxpr.outvars)) if runners else jaxpr, runners
