"""Tracing a call to a jaxpr, whatever mix of arrays, static values and NNX objects it takes."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef

from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree, path_name
from jmp_scale._jaxpr.closures import with_live_rules
from jmp_scale._jaxpr.nnx_modules import Modules
from jmp_scale._jaxpr.nnx_scopes import module_scopes
from jmp_scale._jaxpr.walk import Jaxpr, Value


def is_traceable(leaf: object) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return True
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUMm" and leaf.dtype != jax.dtypes.float0
    return isinstance(leaf, jax.Array)


@dataclasses.dataclass(frozen=True)
class _Split:
    """A pytree without its arrays."""

    treedef: PyTreeDef
    rest: list[object]
    positions: list[int]

    @classmethod
    def of(cls, tree: PyTree) -> tuple["_Split", list[Value]]:
        leaves, treedef = jax.tree.flatten(tree)
        positions = [i for i, leaf in enumerate(leaves) if is_traceable(leaf)]
        rest = [None if is_traceable(leaf) else leaf for leaf in leaves]
        return cls(treedef, rest, positions), [leaves[i] for i in positions]

    def fill(self, arrays: Sequence[Value]) -> PyTree:
        leaves = list(self.rest)
        for i, array in zip(self.positions, arrays, strict=True):
            leaves[i] = array
        return self.treedef.unflatten(leaves)


@dataclasses.dataclass(frozen=True)
class Staged:
    """A traced call."""

    jaxpr: Jaxpr
    inputs: list[Value]
    result_count: int  # How many of the jaxpr's outputs are returned. The rest update NNX objects.
    # These two are worked out on demand, as most callers need neither.
    names: Callable[[], list[str]]  # The path of each input within its argument.
    positions: Callable[[], list[int | None]]  # Its argument's position, unless it is a keyword.
    finish: Callable[[Sequence[Value]], PyTree]  # Builds the result, and updates NNX objects.


def stage(
    fun: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    scoped: bool = False,
    around: Callable[[PyTree], contextlib.AbstractContextManager[PyTree]] = contextlib.nullcontext,
) -> Staged:
    """Traces `fun(*args, **kwargs)` anew, so that nothing it closes over can be stale.

    Args:
      fun: The function.
      args: Its positional arguments. Leaves that are not arrays stay Python values.
      kwargs: Its keyword arguments, likewise.
      scoped: Whether NNX modules should put their paths on the name stack, as linen's do.
      around: A context for the call, which is given the traced arguments and may replace them.
    """
    given = len(args)
    if inspect.ismethod(fun) and nnx.is_node(owner := fun.__self__):
        fun, args = fun.__func__, (owner, *args)
    elif nnx.is_node(fun):
        fun, args = lambda module, *a, **k: module(*a, **k), (fun, *args)
    modules, plain = Modules.take_from((tuple(args), dict(kwargs)))
    split, inputs = _Split.of(plain)
    traced_results: list[_Split] = []
    count = 0

    def flat(*arrays: Value) -> list[Value]:
        nonlocal count
        with (
            around(split.fill(arrays)) as filled,
            modules.put_back(filled) as ((call_args, call_kwargs), copies, changes),
        ):
            with module_scopes(copies, scoped):
                result = fun(*call_args, **call_kwargs)
            structure, outputs = _Split.of((result, changes()))
            count = sum(map(is_traceable, jax.tree.leaves(result)))
        traced_results.append(structure)
        return outputs

    def located() -> list[tuple[int | None, KeyPath]]:
        paths = [path for path, _ in jax.tree.leaves_with_path(plain)]
        return [modules.locate(paths[i]) for i in split.positions]

    def names() -> list[str]:
        return [path_name(path) for _, path in located()]

    def positions() -> list[int | None]:
        return [None if i is None else i - (len(args) - given) for i, _ in located()]

    def finish(outputs: Sequence[Value]) -> PyTree:
        result, changes = traced_results[-1].fill(outputs)
        modules.update(changes)
        return result

    flat.__name__ = getattr(fun, "__name__", "fun")
    jaxpr = with_live_rules(jax.make_jaxpr(flat)(*inputs), flat)
    return Staged(jaxpr, inputs, count, names, positions, finish)
