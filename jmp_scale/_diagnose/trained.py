"""Which of a loss's inputs are trained."""

from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import optax

from jmp_scale._autocast.memory import as_positions
from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree, path_name
from jmp_scale._jaxpr.staging import Staged
from jmp_scale._scaling.lookup import instances


class DiffState(Protocol):
    """`flax.nnx.DiffState`."""

    @property
    def argnum(self) -> int: ...

    @property
    def filter(self) -> object: ...


Argnums = int | DiffState | Sequence[int | DiffState]


def _unselected_paths(arg: PyTree, wanted: object) -> set[str]:
    """The paths of the variables, in an argument's NNX objects, that a filter does not select."""
    found: set[str] = set()
    for path, node in jax.tree.leaves_with_path(arg, is_leaf=nnx.is_node):
        if nnx.is_node(node):
            flax = nnx.loaded()
            rest = flax.state(node, flax.Not(flax.Param if wanted is None else wanted))
            found.update(path_name((*path, *tail)) for tail, _ in jax.tree.leaves_with_path(rest))
    return found


def weights_of(
    staged: Staged, args: Sequence[PyTree], argnums: Argnums, state: PyTree = None
) -> dict[int, bool]:
    """For each floating-point input in the differentiated arguments, whether it is trained.

    Of an NNX module, that is what its `DiffState` selects, or else the `wrt` of the optimizer in
    `state`, or else its `nnx.Param`s.
    """
    frozen: dict[int | None, set[str]] = {}
    for entry in argnums if isinstance(argnums, Sequence) else [argnums]:
        (position,) = as_positions(getattr(entry, "argnum", entry), len(args))  # type: ignore[arg-type]
        if hasattr(entry, "filter") and not nnx.holds_node(args[position]):
            raise TypeError(f"argnums has a DiffState, but args[{position}] holds no NNX module.")
        wanted = getattr(entry, "filter", getattr(state, "wrt", None))
        frozen[position] = _unselected_paths(args[position], wanted)
    inputs = enumerate(zip(staged.inputs, staged.positions(), staged.names(), strict=True))
    weights = {
        i: name not in frozen[owner]
        for i, (x, owner, name) in inputs
        if owner in frozen and jnp.issubdtype(x.dtype, jnp.inexact)
    }
    if weights and not any(weights.values()):
        raise ValueError(
            "argnums selects none of the module's variables. Name those that are trained, as in "
            "argnums=nnx.DiffState(0, nnx.LoRAParam)."
        )
    return weights


def is_masked(path: str, state: PyTree) -> bool:
    """Whether the optimizer's state shows that a mask keeps this weight from all its moments."""
    is_placeholder = lambda node: isinstance(node, optax.MaskedNode)
    leaves = jax.tree.leaves_with_path(instances(state, optax.MaskedState), is_leaf=is_placeholder)
    entries = [leaf for at, leaf in leaves if path_name(at).endswith(f"/{path}")]
    return bool(entries) and all(map(is_placeholder, entries))
