"""Refusing a step in which each replica would train a model of its own."""

from collections.abc import Callable, Sequence

import jax

from jmp_scale._common.trees import PyTree
from jmp_scale._jaxpr import walk
from jmp_scale._scaling.norm import is_tracked


def _exchanges_arrays(jaxpr: walk.Jaxpr, axis: str) -> bool:
    """Averaging the loss alone does not count, as that leaves each device its own gradient."""
    for eqn in walk.all_eqns(jaxpr):
        named = jax.tree.leaves([eqn.params.get("axes"), eqn.params.get("axis_name")])
        if axis in named and any(walk.size(v) > 1 for v in eqn.outvars):
            return True
    return False


def check(
    axis_name: str | Sequence[str] | None, loss: Callable[..., PyTree], params: PyTree
) -> None:
    """Under a checked `shard_map`, JAX sums the gradients of replicated parameters by itself."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    for axis in jax.tree.leaves(axis_name):
        if axis not in manual or is_tracked(axis) or jax.lax.axis_size(axis) == 1:
            continue
        if not _exchanges_arrays(jax.make_jaxpr(lambda: loss(params)[0])(), axis):
            raise ValueError(
                f"axis_name={axis!r} says that each device holds a part of the parameters, but "
                "loss_fn exchanges no array over that axis, so each would train its own model. "
                "If each holds all the parameters, leave axis_name out and start loss_fn with "
                f"params = jax.lax.pmean(params, {axis!r}), which averages their gradients. Or "
                "shard the batch under jax.jit, in place of pmap."
            )
