"""Finding the parameters that an optimizer freezes, which need no master weights."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.inline import inline
from jmp_scale._jaxpr.patterns import is_zero
from jmp_scale._scaling.leaves import Layout, Leaves
from jmp_scale._scaling.lookup import instances

Inner: TypeAlias = optax.GradientTransformationExtraArgs | None


def _zero_results(jaxpr: walk.Jaxpr) -> set[int]:
    """The results that come from an array of zeros. A rate of 0 does not count: it may change."""
    eqns, renamed = inline(jaxpr.eqns)
    zeros: set[walk.Var] = set()
    for eqn in eqns:
        name, given = walk.kind(eqn), [walk.is_var(v) and v in zeros for v in eqn.invars]
        is_filled = name == "broadcast_in_dim" and is_zero(eqn.invars[0], {})
        if is_filled or (name == "mul" and any(given)) or (name in p.MOVES | p.SUMS and all(given)):
            zeros.update(eqn.outvars)
    return {i for i, v in enumerate(renamed(jaxpr.outvars)) if walk.is_var(v) and v in zeros}


def frozen_leaves(inner: Inner, layout: Layout, params: Leaves) -> set[int]:
    """The places of the parameters whose update is zero, whatever the gradients and the state."""
    if inner is None:
        return set()
    widened = lambda x: jnp.promote_types(jnp.result_type(x), jnp.float32)
    try:
        with jax.numpy_dtype_promotion("standard"):
            tree = layout.put([jax.ShapeDtypeStruct(jnp.shape(x), widened(x)) for x in params])
            state = jax.eval_shape(inner.init, tree)
            # Only a mask can freeze some leaves, and other optimizers are spared a second trace.
            if not instances(state, optax.MaskedState):
                return set()
            updates = lambda tree, state: layout.take(inner.update(tree, state, tree)[0])
            jaxpr = jax.make_jaxpr(updates)(tree, state)
    except Exception:  # It needs more arguments, or real values. Every leaf then counts as trained.
        return set()
    return {i for i in _zero_results(walk.opened(jaxpr)) if not layout.overwrite[i]}
