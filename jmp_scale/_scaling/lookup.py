"""Finding the loss scale inside an optimizer state, and refusing wrong placements."""

import collections
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import optax

from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.monitor import Monitor
from jmp_scale._scaling.scales import LossScale
from jmp_scale._scaling.state import BareLink, ClippingLink, LossScaleState

T = TypeVar("T")

# From the root down: each ancestor of a node, with its children before and after the node's branch.
_Ancestors = tuple[tuple[PyTree, list[PyTree], list[PyTree]], ...]

_HOW_TO_NEST = "Put it outermost: jmp_scale.with_loss_scale(optax.chain(...))."
HOW_TO_SWITCH = (
    "To change the setting, restore the state with its old one, then convert it: "
    "state = jmp_scale.wrap_state(tx, state, params)."
)
CLIP_ACCUMULATED = (
    "max_norm would clip each micro-batch, not the gradient that optax.MultiSteps accumulates. "
    "Drop max_norm and clip inside: with_loss_scale(optax.MultiSteps(optax.chain("
    "optax.clip_by_global_norm(max_norm), optimizer), k))."
)


def is_guard(node: object) -> bool:
    return isinstance(node, LossScaleState)


def is_bare(guard: LossScaleState) -> bool:
    return isinstance(guard.inner_state, BareLink | ClippingLink)


def instances(tree: PyTree, kind: type | types.UnionType) -> list[Any]:
    """The outermost nodes of `tree` that are of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def takes_per_example_gradients(inner_state: PyTree) -> bool:
    return bool(instances(inner_state, optax.contrib.DifferentiallyPrivateAggregateState))


def _search(node: PyTree, ancestors: _Ancestors) -> Iterator[tuple[PyTree, _Ancestors]]:
    """Yields each loss scale or `with_loss_scale` state, with the nodes above it."""
    if is_guard(node) or isinstance(node, LossScale):
        yield node, ancestors
        if is_guard(node):
            yield from ((inner, ()) for inner in instances(node.inner_state, LossScaleState))
        return
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    for i, child in enumerate(children):
        if child is not node and instances(child, LossScaleState | LossScale):
            yield from _search(child, (*ancestors, (node, children[:i], children[i + 1 :])))


def _is_link(node: object) -> bool:
    """Whether `node` looks like a transformation's state, and not, say, like parameters."""
    if type(node) is tuple:
        return all(map(_is_link, node))
    return isinstance(node, tuple)


def _check_placement(guard: LossScaleState, ancestors: _Ancestors) -> None:
    for parent, before, after in ancestors:
        if isinstance(parent, optax.MultiStepsState):
            raise ValueError(
                "with_loss_scale is inside optax.MultiSteps, where one overflow poisons the "
                "accumulator for good. Nest them the other way: "
                "with_loss_scale(optax.MultiSteps(optimizer, k))."
            )
        if type(parent).__module__.startswith("optax."):
            raise ValueError(
                f"with_loss_scale is inside another optax wrapper ({type(parent).__name__}), so "
                f"it cannot unscale and skip the whole update. {_HOW_TO_NEST}"
            )
        is_chain = type(parent) in (tuple, collections.OrderedDict)
        if not is_chain or not all(map(_is_link, before + after)):
            continue
        if before:
            raise ValueError(
                "with_loss_scale is not the first link of its optax.chain, so the links before "
                f"it see scaled gradients. {_HOW_TO_NEST}"
            )
        if after and guard.master is not None:
            raise ValueError(
                "with_loss_scale keeps master weights, which the later links of its optax.chain "
                f"would not reach. {_HOW_TO_NEST}"
            )
        if isinstance(guard.inner_state, ClippingLink) and instances(after, optax.MultiStepsState):
            raise ValueError(CLIP_ACCUMULATED)


def _find(state: PyTree) -> PyTree:
    """The one loss scale or `with_loss_scale` state inside `state`."""
    found = list(_search(state, ()))
    if not found:
        raise ValueError(
            f"state ({type(state).__name__}) holds no loss scale. Wrap the optimizer, as in "
            "tx = jmp_scale.with_loss_scale(optimizer), and pass the state from tx.init(params)."
        )
    if len(found) > 1:
        raise ValueError(
            f"state holds {len(found)} loss scales. Pass the state of one optimizer, and use "
            f"with_loss_scale once in each. {_HOW_TO_NEST}"
        )
    node, ancestors = found[0]
    if not is_guard(node):
        return node
    _check_placement(node, ancestors)
    return unbox(node)


def _is_box(node: object) -> bool:
    module = nnx.loaded()
    return module is not None and isinstance(node, module.Variable)


def unbox(tree: T) -> T:
    """Takes the arrays out of the Variables in which `nnx.Optimizer` keeps its state."""
    if nnx.loaded() is None:
        return tree
    return jax.tree.map(lambda x: x.get_value() if _is_box(x) else x, tree, is_leaf=_is_box)


def find_guard(state: PyTree) -> LossScaleState:
    """Returns the one `with_loss_scale` state inside `state`."""
    found = _find(state)
    if not is_guard(found):
        raise TypeError(
            f"state is a {type(found).__name__}, which keeps no statistics. Pass the state of "
            "jmp_scale.with_loss_scale(optimizer, loss_scale)."
        )
    # Flax restores a monitor as a dict if the target has none.
    is_raw = isinstance(found.monitor, Mapping)
    return found._replace(monitor=Monitor(**found.monitor)) if is_raw else found


def current_scale(state: PyTree) -> jax.Array:
    """Returns the scale of a loss scale, or of an optimizer state with one inside."""
    found = _find(state)
    return found.scale.loss_scale if is_guard(found) else found.loss_scale


def is_baked(state: PyTree) -> bool:
    """Whether a state's scale changes from step to step, and is not a traced value."""
    found = _find(state)
    if not is_guard(found):
        return False
    factors = found.scale.growth_factor, found.scale.backoff_factor
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (found.scale.loss_scale, *factors))
    return not is_traced and any(np.any(np.asarray(x) != 1) for x in factors)


def replace_guard(state: T, change: Callable[[LossScaleState], LossScaleState]) -> T:
    """Returns `state` with its `with_loss_scale` state changed."""
    new = change(find_guard(state))

    def swap(node: PyTree) -> PyTree:
        if not is_guard(node):
            return node
        if isinstance(node.monitor, Mapping):
            raise ValueError(
                "state was saved with monitor=True and restored with monitor=False. "
                f"{HOW_TO_SWITCH}"
            )
        if not _is_box(node.scale.loss_scale):
            return new
        return node._make(_boxed_like(*pair) for pair in zip(new, node, strict=True))

    return jax.tree.map(swap, state, is_leaf=is_guard)


def _boxed_like(new: PyTree, old: PyTree) -> PyTree:
    """Puts NNX's Variables back."""
    if {jax.tree.structure(new)} == {jax.tree.structure(unbox(old))}:
        return jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))
    return jax.tree.map(nnx.loaded().OptVariable, new)
