"""Scaling the loss on the way into the backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree, widen
from jmp_scale._scaling.lookup import current_scale
from jmp_scale._scaling.scales import is_overwrite, multiply

T = TypeVar("T")


def scale_loss(loss: T, state: PyTree) -> T:
    """Multiplies `loss` by the current scale, in float32 or wider.

    Use it inside a loss function when you call `jax.grad` yourself. `value_and_scaled_grad` does
    both.

    Args:
      loss: The loss.
      state: A loss scale, or any optimizer state with one inside.

    Examples:
      >>> import jax
      >>> import optax
      >>> import jmp_scale as jms
      >>> state = jms.with_loss_scale(optax.sgd(0.1), jms.DynamicLossScale(1024)).init(1.0)
      >>> float(jax.grad(lambda w: jms.scale_loss(w**2, state))(3.0))
      6144.0
    """
    return multiply(loss, current_scale(state))


def unscale(grads: T, state: PyTree) -> T:
    """Divides gradients by the current scale, for logging and gradient penalties.

    Do not pass the result to the optimizer, which unscales by itself.

    Args:
      grads: Scaled gradients. Narrow leaves come back as float32.
      state: The state at which they were computed, from before the update.

    Examples:
      >>> import optax
      >>> import jmp_scale as jms
      >>> state = jms.with_loss_scale(optax.sgd(0.1)).init(3.0)
      >>> _, grad = jms.value_and_scaled_grad(lambda w: w**2, state)(3.0)
      >>> float(grad), float(jms.unscale(grad, state))
      (393216.0, 6.0)
    """
    return multiply(grads, 1 / current_scale(state))


def value_and_scaled_grad(
    fun: Callable[..., Any],
    state: PyTree,
    *,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, with the gradients multiplied by the current scale.

    The value is not scaled. An NNX module is differentiated as by `nnx.value_and_grad`, and keeps
    its mutations. The scale is read from `state` at once, so call this anew in each step.

    Args:
      fun: Returns a scalar loss, or `(loss, aux)` if `has_aux`.
      state: A loss scale, or any optimizer state with one inside.
      argnums: Which positional arguments to differentiate.
      has_aux: Whether `fun` also returns auxiliary data.
      allow_int: Whether integer leaves may be differentiated, giving float0.

    Returns:
      A function with the arguments of `fun`, which returns its value and the scaled gradients.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.1), jms.DynamicLossScale(1024))
      >>> params = jnp.array([1.0, 2.0])
      >>> state = tx.init(params)
      >>> loss, grads = jms.value_and_scaled_grad(lambda w: jnp.sum(w**2), state)(params)
      >>> float(loss), grads.tolist()
      (5.0, [2048.0, 4096.0])
    """
    scale = current_scale(state)

    def scaled(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value = fun(*args, **kwargs)
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        if is_pair != has_aux:
            raise TypeError(
                "fun must return (loss, aux) when has_aux=True, and the loss alone otherwise; "
                f"got {type(value).__name__} with has_aux={has_aux}."
            )
        return multiply(value[0] if has_aux else value, scale), value

    @functools.wraps(fun, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        options: dict[str, Any] = {"argnums": argnums, "has_aux": True, "allow_int": allow_int}
        if nnx.holds_node((args, kwargs)):
            # nnx.grad takes positional arguments only.
            grad = nnx.loaded().grad(lambda *a: scaled(*a[:-1], **a[-1]), **options)
            grads, value = grad(*args, kwargs)
        else:
            grads, value = jax.grad(scaled, **options)(*args, **kwargs)
        return value, grads

    return wrapped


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
      micro-batches. It returns the mean loss and the mean scaled gradients, summed in float32.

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

    def accumulated(params: PyTree, *batches: PyTree) -> tuple[Any, Any]:
        if nnx.holds_node(params):
            raise TypeError(
                "params is an NNX module, whose mutations a scan would lose. Pass its parameters "
                "from nnx.split, or accumulate with with_loss_scale(optax.MultiSteps(...))."
            )
        lengths = {jnp.shape(x)[:1] for x in jax.tree.leaves(batches)}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise ValueError(
                "The arrays in batches must share a leading axis over micro-batches. Reshape each "
                "to (micro_batches, -1, ...)."
            )
        ((count,),) = lengths

        def add(total: PyTree, batch: PyTree) -> tuple[PyTree, Any]:
            value, grads = grad(params, *batch)
            return jax.tree.map_with_path(merge, total, multiply(grads, 1 / count)), value

        def merge(path: jax.tree_util.KeyPath, total: jax.Array, new: jax.Array) -> jax.Array:
            # Flax's float8 state holds maxima, which a mean would understate.
            return jnp.maximum(total, new) if is_overwrite(path) else total + new

        zeros = jax.tree.map(lambda p: jnp.zeros_like(widen(p)), params)
        grads, values = jax.lax.scan(add, zeros, batches)
        return ((widen(values[0]).mean(), values[1]) if has_aux else widen(values).mean()), grads

    return accumulated
