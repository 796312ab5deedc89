"""Converting an optimizer state that was made without `with_loss_scale`, or with other settings."""

from typing import Any

import jax
import optax

from jmp_scale._common.trees import PyTree, is_narrow, path_name
from jmp_scale._scaling.lookup import find_guard, is_guard, unbox
from jmp_scale._scaling.optimize import OptimizerState
from jmp_scale._scaling.state import LossScaleState, earlier_of
from jmp_scale._scaling.storage import master as masters, moments
from jmp_scale._scaling.structure import Padded, keep_dtypes


def _is_empty(node: object) -> bool:
    return node is None or (type(node) in (dict, list, tuple) and not node)


def convert_inner_state(inner_state: PyTree, state: LossScaleState, params: PyTree) -> PyTree:
    """Gives `inner_state` the dtypes and the moment widths that are used in `state`.

    `state` is freshly initialized, for `params` and the same optimizer. Where it has an empty node
    or a scalar, `inner_state` may hold anything, because some optimizers fill those in as they run.
    """
    stored = moments.with_counts_of(inner_state, state.inner_state)
    inner_state, fresh = moments.dequantize(inner_state), moments.dequantize(stored)
    structure: Any
    news, structure = jax.tree.flatten_with_path(fresh, is_leaf=_is_empty)
    try:
        olds = structure.flatten_up_to(inner_state)
    except ValueError:
        raise ValueError(
            "inner_state is not the state of the optimizer that tx wraps. Wrap the same optimizer, "
            f"clipping included. Expected {jax.tree.structure(fresh)}, got "
            f"{jax.tree.structure(inner_state)}."
        ) from None
    for (path, new), old in zip(news, olds, strict=True):
        shape = getattr(old, "shape", ())
        if getattr(new, "ndim", 0) and shape != new.shape:
            raise ValueError(
                f"inner_state: {path_name(path)!r} has shape {shape}, but these params need "
                f"{new.shape}."
            )
    stay_narrow = state.master is None and any(map(is_narrow, jax.tree.leaves(params)))
    converted = keep_dtypes(structure.unflatten(olds), fresh, stay_narrow=stay_narrow)
    return moments.quantize_like(converted, stored)


def inner_in_use(state: LossScaleState) -> PyTree:
    """The wrapped optimizer's state, without any padding that a skipped step gave it."""
    padded = Padded(OptimizerState(state.inner_state, state.master), earlier_of(state))
    return padded.in_use().inner_state


def _convert_guard(old: LossScaleState, fresh: LossScaleState, params: PyTree) -> LossScaleState:
    """`old`, with the master copies and the monitor that `fresh` has a place for."""
    master, monitor = fresh.master, fresh.monitor
    if master is not None:
        master = masters.convert_master(old.master, master, params)
    if monitor and old.monitor and len(monitor.norms) == len(old.monitor.norms):
        monitor = old.monitor
    inner_state = convert_inner_state(inner_in_use(old), fresh, params)
    return LossScaleState(old.scale, old.tally, old.fault, inner_state, master, monitor)


def wrap_state(
    tx: optax.GradientTransformation, inner_state: PyTree, params: PyTree
) -> LossScaleState:
    """Builds a state for `tx` from one saved without `with_loss_scale`, or with other settings.

    Args:
      tx: `with_loss_scale(optimizer, ...)`.
      inner_state: The state of the plain `optimizer`. Its 16-bit moments are widened if `tx` keeps
        master weights. It may also be the state of a `with_loss_scale(optimizer)` whose `monitor`,
        `master_bits`, `moment_bits`, `master_weights` or parameter dtypes differed. The scale and
        the statistics are then kept too.
      params: The parameters that go with `inner_state`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> sgd, params = optax.sgd(0.1, momentum=0.9), jnp.ones(2)
      >>> _, plain_state = sgd.update(jnp.array([1.0, 2.0]), sgd.init(params))
      >>> state = jms.wrap_state(jms.with_loss_scale(sgd), plain_state, params)
      >>> state.inner_state[0].trace.tolist(), float(jms.stats(state).loss_scale)
      ([1.0, 2.0], 65536.0)
    """
    inner_state, params = unbox(inner_state), unbox(params)
    state: Any = tx.init(params)
    if not is_guard(state):
        raise TypeError("tx must be with_loss_scale(optimizer), with nothing around it.")
    if is_guard(inner_state):
        return _convert_guard(find_guard(inner_state), state, params)
    return state._replace(inner_state=convert_inner_state(inner_state, state, params))
