"""Showing `optax.tree_map_params` which parts of the state have the parameters' structure.

It calls `init` on a placeholder with no leaves. But whether there are master weights and exponents
depends on the real leaves, so each transformation remembers the last state that it made.
"""

import weakref

import jax

from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.state import LossScaleState, Moment8, NarrowMaster

_structures: weakref.WeakKeyDictionary[object, PyTree] = weakref.WeakKeyDictionary()


def _has_gaps(moment: Moment8) -> bool:
    return len(jax.tree.leaves(moment.exponents)) < len(jax.tree.leaves(moment.values))


def noted_or_placed(guard: object, params: PyTree, state: LossScaleState) -> LossScaleState:
    """Notes the structure of a real state, and gives that of a placeholder the same parts."""
    if jax.tree.leaves(params):
        _structures[guard] = jax.tree.map(lambda _: 0, state)
        return state
    if guard not in _structures or isinstance(params, dict | list | tuple | None):
        return state
    real = _structures[guard]

    def place(own: PyTree, like: PyTree) -> PyTree:
        # A small leaf has no exponents, and optax cannot pair None with that leaf's sharding.
        has_gaps = isinstance(own, Moment8) and _has_gaps(like)
        return own._replace(exponents=like.exponents) if has_gaps else own

    is_part = lambda node: isinstance(node, Moment8 | type(params))
    inner_state = jax.tree.map(place, state.inner_state, real.inner_state, is_leaf=is_part)
    has_copies = real.master is not None and not isinstance(real.master, NarrowMaster)
    master = params if has_copies else state.master
    return state._replace(inner_state=inner_state, master=master, monitor=real.monitor)
