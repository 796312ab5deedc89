"""Skipping a step of an optimizer whose state changes its dtypes, shapes or structure.

A compiled step returns one structure whether it skips or not. So when an update would change the
structure, a skip returns the new one, with zeros in the new places, and `Earlier` records which
structure is really in use. The next step runs the optimizer on that one. A stage is the index of a
structure, with the oldest first.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jmp_scale._common.trees import PyTree, cast_like, is_array, is_narrow
from jmp_scale._scaling.leaves import Leaves
from jmp_scale._scaling.state import Earlier, Shared

Update = Callable[[Leaves, PyTree], tuple[Leaves, PyTree]]

_KINDS = (jnp.floating, jnp.complexfloating, jnp.signedinteger)


def _by_path_and_shape(tree: PyTree) -> dict[Hashable, jax.Array]:
    return {(path, jnp.shape(x)): x for path, x in jax.tree.leaves_with_path(tree)}


def without_weak_types(tree: PyTree) -> PyTree:
    """Gives each leaf a fixed dtype, as an update would, so that a step is traced only once."""
    return cast_like(tree, tree)


def keep_dtypes(new: PyTree, old: PyTree, *, stay_narrow: bool) -> PyTree:
    """Gives the leaves of `new` their old dtypes where that is harmless, so a step traces once.

    An integer that became a float stays a float. A narrow leaf that became wide stays wide, unless
    `stay_narrow` says that our own widening of the gradients is the cause.
    """
    before = dict(jax.tree.leaves_with_path(old))

    def restore(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        like = before.get(path)
        if like is None or not (is_array(like) and is_array(x)) or like.dtype == x.dtype:
            return x
        alike = any(jnp.issubdtype(like.dtype, k) and jnp.issubdtype(x.dtype, k) for k in _KINDS)
        keeps = alike and (like.dtype.itemsize >= 4 or (stay_narrow and is_narrow(like)))
        return x.astype(like.dtype) if keeps else x

    return jax.tree.map_with_path(restore, without_weak_types(new))


def structure_changed(new: PyTree, old: PyTree) -> bool:
    """Whether the structures or shapes differ in a way that the optimizer could notice."""
    # optax.monitor never reads its measurements, so zeros can stand in for them.
    is_monitor = lambda node: isinstance(node, optax.MonitorState)
    unread = lambda node: node._replace(measurements=None) if is_monitor(node) else node

    def outline(state: PyTree) -> tuple[object, list[tuple[int, ...]]]:
        leaves, structure = jax.tree.flatten(jax.tree.map(unread, state, is_leaf=is_monitor))
        return structure, list(map(jnp.shape, leaves))

    return outline(new) != outline(old)


def pad_to(template: PyTree, state: PyTree) -> PyTree:
    """Fills `template` from `state` where the path and shape match, and with zeros elsewhere."""
    values = _by_path_and_shape(state)

    def fill(path: jax.tree_util.KeyPath, like: jax.Array) -> jax.Array:
        x = values.get((path, like.shape))
        if x is None:
            return jnp.zeros_like(like)
        return x if x.dtype == like.dtype else x.astype(like.dtype)

    return jax.tree.map_with_path(fill, template)


class Padded(NamedTuple):
    """A state that is padded to its newest structure, with a record of any earlier structures."""

    newest: PyTree
    earlier: Earlier | None

    @classmethod
    def of(cls, state: PyTree, stage: int, templates: Sequence[PyTree]) -> "Padded":
        """Pads `state`, which has the structure of `templates[stage]`."""
        *older, newest = (pad_to(template, state) for template in templates)
        if not older:
            return cls(newest, None)
        slots = _by_path_and_shape(newest)
        share = lambda path, x: Shared() if (path, x.shape) in slots else x
        states = tuple(jax.tree.map_with_path(share, tree) for tree in older)
        return cls(newest, Earlier(jnp.array(stage, jnp.int32), states))

    def stages(self) -> list[PyTree]:
        """The state in each structure, the oldest first. Only the one in use has any meaning."""
        if self.earlier is None:
            return [self.newest]
        values = dict(jax.tree.leaves_with_path(self.newest))
        is_shared = lambda node: isinstance(node, Shared)
        read = lambda path, x: values[path] if is_shared(x) else x
        older = (jax.tree.map_with_path(read, s, is_leaf=is_shared) for s in self.earlier.states)
        return [*older, self.newest]

    def in_use(self) -> PyTree:
        """On the host, the state that the optimizer would have if it were not wrapped."""
        return self.stages()[-1 if self.earlier is None else int(self.earlier.stage)]

    def switch(self, fun: Callable[[int, PyTree], PyTree]) -> PyTree:
        """`fun(stage, state)` for the stage that is in use."""
        options = [functools.partial(fun, *pair) for pair in enumerate(self.stages())]
        return options[0]() if self.earlier is None else lax.switch(self.earlier.stage, options)


def matching_branches(
    update: Update, grads: Leaves, padded: Padded
) -> tuple[Callable[[Leaves, Padded], tuple[Leaves, Padded]], Callable[[Padded], Padded]]:
    """Returns a function that runs `update` and one that does not, with states of one type."""
    # A new jit traces the optimizer once for both uses below, and never reuses an older trace.
    traced = jax.jit(lambda *args: update(*args), inline=True)
    *templates, newest = padded.stages()
    _, new = traced.eval_shape(grads, newest)
    templates += [newest, new] if structure_changed(new, newest) else [new]

    def run(grads: Leaves, padded: Padded) -> tuple[Leaves, Padded]:
        def advance(stage: int, state: PyTree) -> tuple[Leaves, Padded]:
            results, state = traced(grads, state)
            return results, Padded.of(state, min(stage + 1, len(templates) - 1), templates)

        return padded.switch(advance)

    def keep(padded: Padded) -> Padded:
        return padded.switch(lambda stage, state: Padded.of(state, stage, templates))

    return run, keep
