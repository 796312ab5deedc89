"""Carrying NNX objects through a trace, so that their mutations are kept.

As plain pytrees they would be copied, and BatchNorm and RNG updates would be lost in silence.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.tree_util import KeyPath, PyTreeDef

from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Modules:
    """The NNX objects among a call's arguments.

    Attributes:
      nodes: The objects.
      positions: Their positions among the leaves of `treedef`.
      paths: Their paths in `(args, kwargs)`.
      treedef: The structure of `(args, kwargs)`, in which each object is one leaf.
    """

    nodes: tuple[object, ...] = ()
    positions: tuple[int, ...] = ()
    paths: tuple[KeyPath, ...] = ()
    treedef: PyTreeDef | None = None

    @classmethod
    def take_from(cls, tree: PyTree) -> tuple["Modules", PyTree]:
        """Returns the objects, and the plain pytree `(everything else, their state)`."""
        if not any(map(nnx.is_mutable, jax.tree.leaves(tree, is_leaf=nnx.is_mutable))):
            return cls(), (tree, None)
        treedef: Any  # JAX's stubs give it a class that mypy cannot read.
        pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=nnx.is_mutable)
        found = [(leaf, i, path) for i, (path, leaf) in enumerate(pairs) if nnx.is_mutable(leaf)]
        nodes, positions, paths = zip(*found, strict=True)
        state = nnx.loaded().state(nodes)
        rest = treedef.unflatten([None if nnx.is_mutable(leaf) else leaf for _, leaf in pairs])
        return cls(nodes, positions, paths, treedef), (rest, state)

    def locate(self, path: KeyPath) -> tuple[int | None, KeyPath]:
        """Turns a path in the plain pytree into an argument's position and a path within it."""
        full = path[1:] if path[0].idx == 0 else (*self.paths[path[1].key], *path[2:])
        return (full[1].idx if full[0].idx == 0 else None), full[2:]

    @contextlib.contextmanager
    def put_back(
        self, plain: PyTree
    ) -> Iterator[tuple[PyTree, tuple[object, ...], Callable[[], PyTree]]]:
        """Rebuilds the arguments with copies of the objects.

        Yields:
          The arguments, the copies, and a function that gives what has changed in them since.
        """
        rest, state = plain
        if self.treedef is None:
            yield rest, (), lambda: None
            return
        flax, tag = nnx.loaded(), object()
        with flax.update_context(tag):
            copies = self._copies(tag, state)
            leaves = self.treedef.flatten_up_to(rest)
            for i, copy in zip(self.positions, copies, strict=True):
                leaves[i] = copy
            graphdef, before = flax.graphdef(copies), _fingerprints(copies)

            def changes() -> PyTree:
                with flax.split_context(tag) as context:
                    whole = context.split(copies)
                if flax.graphdef(copies) != graphdef:
                    return _Structure(whole[0]), whole[1]
                now, variables = _fingerprints(copies), dict(flax.to_flat_state(whole[1]))
                changed = {p: x for p, x in variables.items() if now[p][:2] != before[p][:2]}
                return None, flax.from_flat_state(changed)

            yield self.treedef.unflatten(leaves), copies, changes

    def _copies(self, tag: object, state: PyTree = None) -> tuple[object, ...]:
        """Copies of the objects, whose parts NNX can later match with theirs."""
        flax = nnx.loaded()
        with flax.split_context(tag) as context:
            graphdef, own = context.split(self.nodes)
        with flax.merge_context(tag, True) as context:
            return context.merge(
                graphdef, jax.tree.map(lambda x: x, own if state is None else state)
            )

    def update(self, changes: PyTree) -> None:
        """Makes in the objects themselves the changes that were made in their copies."""
        if changes is None:
            return
        (structure, state), flax, tag = changes, nnx.loaded(), object()
        if structure is None:
            for i, part in state.items():
                flax.update(self.nodes[i], part)
            return
        with flax.update_context(tag):
            copies = self._copies(tag)
            with flax.split_context(tag) as context:
                context.split(copies)
            with flax.merge_context(tag, False) as context:
                context.merge(structure.graphdef, state)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Structure:
    """The objects' attributes and variables, after some were added, removed or set."""

    graphdef: object


def _fingerprints(nodes: tuple[object, ...]) -> dict[object, tuple[object, ...]]:
    """For each variable, its metadata and its arrays' ids, and the arrays to keep those taken."""
    flax = nnx.loaded()
    flat = {path: jax.tree.flatten(x) for path, x in flax.to_flat_state(flax.state(nodes))}
    return {path: (tree, list(map(id, leaves)), leaves) for path, (leaves, tree) in flat.items()}
