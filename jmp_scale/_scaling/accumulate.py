"""Averaging the gradients of micro-batches within one step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree, widen
from jmp_scale._scaling.gradients import value_and_scaled_grad
from jmp_scale._scaling.lookup import instances
from jmp_scale._scaling.scales import is_overwrite, multiply
from jmp_scale._scaling.state import NarrowMaster
from jmp_scale._scaling.storage import rounding, split

_Sum = tuple[jax.Array, jax.Array | None]  # A float, and the remainder if that is a bfloat16.


def _zero(param: jax.Array, is_narrow: bool) -> _Sum:
    if is_narrow and jnp.result_type(param) == jnp.bfloat16:
        return jnp.zeros_like(param), jnp.zeros_like(param, jnp.int8)
    return jnp.zeros_like(widen(param)), None


def _added(path: jax.tree_util.KeyPath, new: jax.Array, total: _Sum) -> _Sum:
    value, remainder = total
    if remainder is not None:
        return split.split(split.join(value, remainder) + new, value.dtype, rounding.NEAREST)
    # Flax's float8 state holds maxima, which a mean would understate.
    return jnp.maximum(value, new) if is_overwrite(path) else value + new, None


def _count(batches: PyTree) -> int:
    lengths = {jnp.shape(x)[:1] for x in jax.tree.leaves(batches)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            "The arrays in batches must share a leading axis over micro-batches. Reshape each "
            "to (micro_batches, -1, ...)."
        )
    return lengths.pop()[0]


def accumulate_scaled_grad(
    fun: Callable[..., Any], state: PyTree, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `value_and_scaled_grad`, averaged over micro-batches that are scanned in one step.

    The micro-batches share one scale. If any of them overflows, the whole step is skipped.

    Args:
      fun: `fun(params, *micro_batch)` returns a scalar loss, or `(loss, aux)` if `has_aux`.
      state: A loss scale, or any optimizer state with one inside.
      has_aux: Whether `fun` also returns auxiliary data, which comes back stacked.

    Returns:
      A function of `(params, *batches)`, where each array in `batches` has a leading axis over
      micro-batches. It returns the mean loss and the mean scaled gradients, summed in float32. With
      `master_bits` under 32, those of bfloat16 parameters are summed in 24 bits, and returned in
      bfloat16. `params` may be an NNX module, which keeps its mutations.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> state = jms.with_loss_scale(optax.sgd(0.1)).init(1.0)
      >>> loss_fn = lambda w, x: jnp.mean(w * x)
      >>> batch = jnp.arange(8.0).reshape(4, 2)  # Four micro-batches of two examples.
      >>> loss, grad = jms.accumulate_scaled_grad(loss_fn, state)(jnp.array(2.0), batch)
      >>> float(loss), float(jms.unscale(grad, state))
      (7.0, 3.5)
    """
    grad = value_and_scaled_grad(fun, state, has_aux=has_aux)
    is_narrow = bool(instances(state, NarrowMaster))

    def accumulated(params: PyTree, *batches: PyTree) -> tuple[Any, Any]:
        count, flax = _count(batches), nnx.loaded() if nnx.holds_node(params) else None
        # A module's other variables, such as batch statistics, pass from one trip to the next.
        graph, weights, others = flax.split(params, flax.Param, ...) if flax else (0, params, None)

        def add(carry: PyTree, batch: PyTree) -> tuple[PyTree, Any]:
            sums, others = carry
            model = flax.merge(graph, weights, others, copy=True) if flax else weights
            value, grads = grad(model, *batch)
            sums = jax.tree.map_with_path(_added, multiply(grads, 1 / count), sums)
            return (sums, flax.state(model, flax.Not(flax.Param)) if flax else None), value

        zeros = jax.tree.map(lambda param: _zero(param, is_narrow), weights)
        (sums, others), values = jax.lax.scan(add, (zeros, others), batches)
        if flax:
            flax.update(params, others)
        grads = jax.tree.map(lambda _, total: total[0], weights, sums)
        return ((widen(values[0]).mean(), values[1]) if has_aux else widen(values).mean()), grads

    return accumulated
