"""Moving the last stretch of an optimizer out of the `cond`, where that is free.

Updates that leave a `cond` must be written to a parameter-sized buffer. But most optimizers compute
them from their new state alone, as Adam does from its moments. Done after the `cond`, that work
fuses with `optax.apply_updates` and needs no buffer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jmp_scale._common.jaxprs import Env, Eqn, Jaxpr, Var, all_eqns, as_if, bind, bodies, is_var
from jmp_scale._common.trees import PyTree

Leaves = list[Any]

# On a skipped step the tail runs on bad gradients, which these might not survive.
_UNSAFE = frozenset({"while", "pure_callback", "ffi_call"})


def _ancestors(jaxpr: Jaxpr, targets: Sequence[Any], known: set[Var]) -> list[Eqn]:
    needed, found = set(filter(is_var, targets)) - known, []
    for eqn in reversed(jaxpr.eqns):
        if needed.intersection(eqn.outvars):
            found.append(eqn)
            needed.update(v for v in eqn.invars if is_var(v) and v not in known)
    return found[::-1]


def _is_safe(eqn: Eqn) -> bool:
    inner = (e for body in bodies(eqn) for e in all_eqns(body))
    return not eqn.effects and all(e.primitive.name not in _UNSAFE for e in (eqn, *inner))


def _is_large(var: Var) -> bool:
    return getattr(var.aval, "size", 0) > 1


def split_off_updates(
    update: Callable[[Leaves, PyTree], tuple[Leaves, PyTree]], grads: Leaves, state: PyTree
) -> tuple[Callable[[Leaves], PyTree], Callable[[PyTree], Leaves]] | None:
    """Splits `update(grads, state) -> (updates, new_state)` in two.

    Returns:
      A function from gradients to the new state, and one from the new state to the updates. None
      if the second would repeat work of the first, or need large arrays of the old state.
    """
    closed, shapes = jax.make_jaxpr(update, return_shape=True)(grads, state)
    jaxpr, old, count = closed.jaxpr, jax.tree.leaves(state), len(shapes[0])
    update_vars, state_vars = jaxpr.outvars[:count], jaxpr.outvars[count:]
    known = set(filter(is_var, state_vars))
    tail = _ancestors(jaxpr, update_vars, known)
    head = set(map(id, _ancestors(jaxpr, state_vars, set())))
    read = set(filter(is_var, [*update_vars, *(v for eqn in tail for v in eqn.invars)]))
    replaced = set(jaxpr.invars[len(grads) :]) - known
    repeats = any(id(eqn) in head and any(map(_is_large, eqn.invars)) for eqn in tail)
    if repeats or any(map(_is_large, read & replaced)) or not all(map(_is_safe, tail)):
        return None

    def next_state(grads: Leaves) -> PyTree:
        outputs = jax.core.eval_jaxpr(jaxpr, closed.consts, *grads, *old)
        return jax.tree.unflatten(jax.tree.structure(shapes[1]), outputs[count:])

    def updates(new_state: PyTree) -> Leaves:
        env = Env.of(closed, [*grads, *old])
        new = zip(state_vars, jax.tree.leaves(new_state), strict=True)
        env.update((v, x) for v, x in new if is_var(v) and v not in env)
        for eqn in tail:
            with as_if(eqn):
                env.write(eqn.outvars, bind(eqn, env.read(eqn.invars)))
        return env.read(update_vars)

    return next_state, updates
