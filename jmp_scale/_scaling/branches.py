"""`lax.cond`, rearranged into the form that XLA does best with. It knows nothing of optimizers.

Both branches are traced once, and their equations are then placed:

- An array that leaves a conditional is written to memory. Results that follow from the new state
  alone, as Adam's updates do from its moments, can be computed after it, where they fuse with
  whatever reads them. The state itself is always computed under the `cond`.
- XLA's compile time is quadratic in the size of one conditional. Leaves that do not depend on each
  other can be spread over several, which share the predicate.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jmp_scale._common.trees import is_inexact
from jmp_scale._jaxpr.walk import Atom, Eqn, Var, all_eqns, bodies, is_var
from jmp_scale._scaling.traced import Traced

State = TypeVar("State")
Arrays = list[jax.Array]
Branch = Callable[[Arrays, State], tuple[Arrays, State]]

# The size of each part of a `cond` that is split. For Adam that is 128 parameters.
RESULTS_PER_COND = 384

# Deferred equations run even when their branch is not chosen, and so may be given NaN. These
# primitives could then loop for ever or fail.
_UNSAFE = frozenset({"while", "pure_callback", "ffi_call"})
# These fuse into whatever reads them, so it costs nothing to repeat them after the `cond`.
_FREE = frozenset({"mul", "convert_element_type"})


def cond(
    pred: jax.Array,
    if_true: Branch[State],
    if_false: Branch[State],
    leaves: Arrays,
    state: State,
    *,
    defer: bool,
    split: bool,
) -> tuple[Arrays, State]:
    """Gives the values and derivatives of `lax.cond(pred, if_true, if_false, leaves, state)`.

    Args:
      pred: A boolean scalar.
      if_true: Returns a list of results and the new state.
      if_false: Likewise.
      leaves: Arrays that the branches may treat one by one.
      state: A pytree of arrays.
      defer: Whether to compute the results after the `cond`, where that is free.
      split: Whether there may be several conds.
    """
    if not (defer or split):
        return lax.cond(pred, if_true, if_false, leaves, state)
    traced = Traced(lambda *args: (if_true(*args), if_false(*args)), leaves, state)
    (results, new), (fallback, old) = traced.outputs
    same_structure = len({jax.tree.structure(branch) for branch in traced.outputs}) == 1
    # Effects must happen once and in order, and a mismatch is for `lax.cond` to explain.
    if traced.has_effects or not same_structure:
        return lax.cond(pred, if_true, if_false, leaves, state)
    (new, tree), old = jax.tree.flatten(new), jax.tree.leaves(old)
    separable = traced.args[0] if split else None
    deferred = _deferrable(traced, results, fallback, new, old) if defer else None
    if deferred is None:
        values = _under_conds(pred, traced, separable, results + new, fallback + old)
        return values[: len(results)], jax.tree.unflatten(tree, values[len(results) :])
    values = _under_conds(pred, traced, separable, new, old)
    known = {v: x for v, x in zip(new, values, strict=True) if is_var(v)} | traced.inputs
    taken = _replay_if(pred, traced, deferred, results, known)
    others = _replay_if(~pred, traced, traced.ancestors(fallback), fallback, traced.inputs)
    pairs = zip(taken, others, strict=True)
    return [lax.select(pred, *pair) for pair in pairs], jax.tree.unflatten(tree, values)


def _is_large(var: Atom) -> bool:
    return getattr(var.aval, "size", 0) > 1


def _is_safe(eqn: Eqn) -> bool:
    inner = (e for body in bodies(eqn) for e in all_eqns(body))
    return all(e.primitive.name not in _UNSAFE for e in (eqn, *inner))


def _reads(eqns: Sequence[Eqn], targets: Sequence[Var]) -> list[Var]:
    atoms = (*targets, *(v for eqn in eqns for v in eqn.invars))
    return list(dict.fromkeys(filter(is_var, atoms)))


def _deferrable(
    traced: Traced, results: list[Var], fallback: list[Var], new: list[Var], old: list[Var]
) -> list[Eqn] | None:
    """The equations that compute the results from the new state, to be run after the `cond`.

    Returns None if they are unsafe to run there, would repeat the work on the state, or would read
    large arrays of the old state, which could then not be updated in place.
    """
    known = set(filter(is_var, new))
    deferred = traced.ancestors(results, known)
    if not all(map(_is_safe, deferred + traced.ancestors(fallback))):
        return None
    under_cond = set(map(id, traced.ancestors(new)))
    repeated = (
        eqn for eqn in deferred if id(eqn) in under_cond and eqn.primitive.name not in _FREE
    )
    if any(_is_large(v) for eqn in repeated for v in eqn.invars):
        return None
    replaced = set(filter(is_var, old)) - known
    return (
        None if any(_is_large(v) for v in _reads(deferred, results) if v in replaced) else deferred
    )


def _replay_if(
    pred: jax.Array,
    traced: Traced,
    eqns: list[Eqn],
    targets: list[Var],
    known: dict[Var, jax.Array],
) -> Arrays:
    """Computes `targets` outside the `cond`, for a select that discards them unless `pred`."""
    gated = [v for v in _reads(eqns, targets) if v in known and is_inexact(known[v])]
    values = _stop_gradient_unless(pred, [known[v] for v in gated]) if gated else []
    return traced.replay(eqns, targets, known | dict(zip(gated, values, strict=True)))


@jax.custom_jvp
def _stop_gradient_unless(pred: jax.Array, values: Arrays) -> Arrays:
    """Returns `values`, with their derivatives set to zero unless `pred`.

    A result that a select discards has a zero cotangent, but zero times an infinity in the backward
    pass is NaN.
    """
    return values


def _stop_gradient_unless_jvp(
    primals: tuple[jax.Array, Arrays], tangents: tuple[SymbolicZero, Arrays]
) -> tuple[Arrays, Arrays]:
    pred, values = primals
    gated = [
        t if isinstance(t, SymbolicZero) else lax.select(pred, t, jnp.zeros_like(t))
        for t in tangents[1]
    ]
    # Calling it again gates the higher derivatives too.
    return _stop_gradient_unless(pred, values), gated


_stop_gradient_unless.defjvp(_stop_gradient_unless_jvp, symbolic_zeros=True)


def _under_conds(
    pred: jax.Array, traced: Traced, leaves: list[Var] | None, new: list[Var], old: list[Var]
) -> Arrays:
    """The values of `new` if `pred`, and else those of `old`.

    Given the `leaves`, it spreads those that are independent over several conds.
    """
    same = {i: v for i, v in enumerate(old) if v is new[i] and is_var(v)}
    values = {i: traced.inputs[v] for i, v in same.items() if v in traced.inputs}
    changed = {i: v for i, v in enumerate(new) if i not in values}
    for group in [list(changed)] if leaves is None else _groups(traced, set(leaves), changed):
        chosen = traced.cond(pred, [new[i] for i in group], [old[i] for i in group])
        values.update(zip(group, chosen, strict=True))
    return [values[i] for i in range(len(new))]


def _groups(traced: Traced, leaves: set[Var], targets: dict[int, Var]) -> list[list[int]]:
    """Divides the keys of `targets` so that groups share only work on scalars.

    That work, such as a schedule, is repeated in each group. A branch that mixes its leaves,
    as a global norm does, gives a single group.
    """
    # Union-find over the variables, where an equation joins its operands and its outputs.
    parent = {v: v for v in traced.inputs if v in leaves or _is_large(v)}

    def root(v: Var) -> Var:
        while parent[v] is not v:
            parent[v] = parent[parent[v]]
            v = parent[v]
        return v

    for eqn in traced.ancestors(list(targets.values())):
        roots = [root(v) for v in eqn.invars if is_var(v) and v in parent]
        if roots:
            parent.update(dict.fromkeys([*roots, *eqn.outvars], roots[0]))
    components: dict[Var | int, list[int]] = {}
    for i, v in targets.items():
        components.setdefault(root(v) if is_var(v) and v in parent else i, []).append(i)
    groups: list[list[int]] = []
    for component in components.values():
        if not groups or len(groups[-1]) >= RESULTS_PER_COND:
            groups.append([])
        groups[-1].extend(component)
    return groups
