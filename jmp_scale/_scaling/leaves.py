"""Sorting a tree's leaves by what the optimizer should do with them."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

import jax

from jmp_scale._common.trees import PyTree, is_inexact, path_name
from jmp_scale._scaling.scales import is_overwrite


def _is_none(node: object) -> bool:
    return node is None


Leaves = list[Any]  # An array for each floating-point leaf. A list of master copies has Nones too.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the floating-point leaves of a tree are. The optimizer sees None for the others."""

    treedef: Any
    positions: tuple[int, ...]
    names: tuple[str, ...]
    overwrite: tuple[bool, ...]  # Whether each is Flax's float8 state. See `is_overwrite`.

    @classmethod
    def of(cls, tree: PyTree) -> "Layout":
        leaves, treedef = jax.tree.flatten_with_path(tree, is_leaf=_is_none)
        paths = {i: path for i, (path, leaf) in enumerate(leaves) if is_inexact(leaf)}
        names = tuple(path_name(path) or "(root)" for path in paths.values())
        return cls(treedef, tuple(paths), names, tuple(map(is_overwrite, paths.values())))

    def _flatten(self, tree: PyTree) -> Leaves:
        try:
            return self.treedef.flatten_up_to(tree)
        except ValueError as error:
            cause = textwrap.shorten(str(error), 160)  # JAX's message spells out whole arrays.
            raise ValueError(
                "grads, params and the parameters given to tx.init must have the same structure. "
                f"Is grads still a (loss, grads) pair, or params a whole NNX module? {cause}"
            ) from None

    def take(self, tree: PyTree) -> Leaves:
        """The leaves of `tree` at the floating-point positions."""
        leaves = self._flatten(tree)
        return [leaves[i] for i in self.positions]

    def put(self, values: Sequence[Any], rest: PyTree = None) -> PyTree:
        """Builds a tree from `values`, with the other leaves taken from `rest`, or None."""
        leaves = [None] * self.treedef.num_leaves if rest is None else self._flatten(rest)
        for i, value in zip(self.positions, values, strict=True):
            leaves[i] = value
        return self.treedef.unflatten(leaves)
