"""Running a chain that starts with `with_loss_scale()` as if that wrapped the later links."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.lookup import find_guard, is_bare, is_guard
from jmp_scale._scaling.state import LossScaleState, earlier_of

# What a bare link's `update` does in place of its own work, given itself and its arguments.
in_place_of_link: contextvars.ContextVar[Callable[..., tuple[PyTree, PyTree]] | None]
in_place_of_link = contextvars.ContextVar("in place of a link", default=None)

CHANGING_LINK = (
    "A later link of the chain changes the structure of its state, so a skipped step could not "
    "restore it. Wrap the whole chain: jmp_scale.with_loss_scale(optax.chain(...))."
)


class _LinkFoundError(Exception):
    """Carries the link out of the chain, which does not otherwise show its links."""


def _update(
    link: Callable[..., tuple[PyTree, PyTree]],
    tx: optax.GradientTransformation,
    *args: PyTree,
    **extra_args: Any,
) -> tuple[PyTree, PyTree]:
    token = in_place_of_link.set(link)
    try:
        return tx.update(*args, **extra_args)
    finally:
        in_place_of_link.reset(token)


def _found(guard: object, *_: PyTree) -> tuple[PyTree, PyTree]:
    raise _LinkFoundError(guard)


def apply(
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    extra_args: dict[str, Any],
) -> tuple[PyTree, PyTree] | None:
    """The new parameters and state, or None if no bare link starts the chain."""
    own: LossScaleState = find_guard(state)
    if not is_bare(own):
        return None
    try:
        jax.eval_shape(lambda: _update(_found, tx, grads, state, params, **extra_args))
        return None
    except _LinkFoundError as found:
        (guard,) = found.args
    marker = type(own.inner_state)
    later = jax.tree.map(lambda x: marker() if is_guard(x) else x, state, is_leaf=is_guard)
    passing = lambda _, updates, link_state: (updates, link_state)
    update = lambda *args, **extra_args: _update(passing, tx, *args, **extra_args)
    inner = optax.GradientTransformationExtraArgs(tx.init, update)
    wrapping = dataclasses.replace(guard, inner=inner, skip_nonfinite=True)
    params, new = wrapping.run(
        grads, own._replace(inner_state=later), params, extra_args, apply=True
    )
    if earlier_of(new) is not None:
        raise ValueError(CHANGING_LINK)
    is_marker = lambda x: isinstance(x, marker)
    link = new._replace(inner_state=own.inner_state)
    return params, jax.tree.map(
        lambda x: link if is_marker(x) else x, new.inner_state, is_leaf=is_marker
    )
