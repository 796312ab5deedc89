"""Scaling the loss on the way into the backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree, is_floating, is_inexact
from jmp_scale._jaxpr.staging import stage
from jmp_scale._precision.frozen import refuse_training
from jmp_scale._scaling import backward, rules, stale
from jmp_scale._scaling.lookup import current_scale, is_baked
from jmp_scale._scaling.scales import is_overwrite, multiply, times

T = TypeVar("T")


def scale_loss(loss: T, state: PyTree) -> T:
    """Multiplies `loss` by the current scale, in float32 or wider.

    Use it inside a loss function when you call `jax.grad` yourself. `value_and_scaled_grad` does
    both. A backward rule that is not linear, as when it clips, is kept from the scale only if it is
    inside an `autocast` function that the same loss function calls directly.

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
    stale.note(current_scale(state), is_baked(state))
    rules.tell(current_scale(state))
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

    A `custom_vjp` rule that is not linear, such as one that clips, gets the cotangent that it would
    get with no loss scale.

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
    scale, baked = current_scale(state), is_baked(state)

    def with_value(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value = fun(*args, **kwargs)
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        if is_pair != has_aux:
            raise TypeError(
                "fun must return (loss, aux) when has_aux=True, and the loss alone otherwise; "
                f"got {type(value).__name__} with has_aux={has_aux}."
            )
        return value[0] if has_aux else value, value

    @functools.wraps(fun, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        _refuse_quantized(args, argnums)
        differentiate = _through_nnx if nnx.holds_node((args, kwargs)) else _through_jax
        value, grads = differentiate(with_value, scale, argnums, allow_int, args, kwargs)
        stale.note(scale, baked, grads)
        return value, grads

    return wrapped


def _refuse_quantized(args: Sequence[Any], argnums: Any) -> None:
    for entry in argnums if isinstance(argnums, Sequence) else [argnums]:
        place: Any = getattr(entry, "argnum", entry)
        tree = args[place] if -len(args) <= place < len(args) else None
        if nnx.holds_node(tree):
            tree = nnx.loaded().state(tree, getattr(entry, "filter", nnx.loaded().Param))
        refuse_training(tree)


def _all_scaled(grads: T, are_scaled: Sequence[bool], scale: jax.Array) -> T:
    flags = iter(are_scaled)

    def finish(path: jax.tree_util.KeyPath, x: Any) -> Any:
        is_scaled = next(flags)
        if not is_inexact(x) or is_scaled != is_overwrite(path):
            return x
        return times(x, 1 / scale if is_scaled else scale).astype(x.dtype)

    return jax.tree.map_with_path(finish, grads)


def _through_jax(
    fun: Callable[..., Any],
    scale: jax.Array,
    argnums: int | Sequence[int],
    allow_int: bool,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, Any]:
    """Only the backward pass is traced, so outside `jit` the function sees concrete values."""
    # JAX checks the arguments' dtypes, and `argnums`.
    jax.eval_shape(lambda: jax.grad(lambda *_: 0.0, argnums, allow_int=allow_int)(*args))
    places = [argnums] if isinstance(argnums, int) else list(argnums)
    places = [i % len(args) for i in places]

    def loss_and_value(*picked: Any) -> tuple[Any, Any]:
        given = dict(zip(places, picked, strict=True))
        loss, value = fun(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)
        if jnp.shape(loss) or not is_floating(jnp.asarray(loss)):
            raise TypeError(f"fun must return a real scalar loss, got {jax.typeof(loss)}.")
        return times(loss, jnp.ones_like(scale)), value

    loss, pull_back, value = jax.vjp(loss_and_value, *(args[i] for i in places), has_aux=True)
    jaxpr, types = jax.make_jaxpr(pull_back, return_shape=True)(jnp.ones_like(loss))
    leaves, are_scaled = backward.run(jaxpr, [jnp.ones_like(loss)], [], scale)
    leaves = [jnp.asarray(x) if is_inexact(x) else x for x in leaves]
    grads = _all_scaled(jax.tree.unflatten(jax.tree.structure(types), leaves), are_scaled, scale)
    return value, grads[0] if isinstance(argnums, int) else grads


def _through_nnx(
    fun: Callable[..., Any],
    scale: jax.Array,
    argnums: Any,
    allow_int: bool,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, Any]:
    """`nnx.grad` has no separate backward pass, so both are traced."""

    def both(seed: jax.Array, *args: Any) -> tuple[Any, Any]:
        def seeded(*args: Any) -> tuple[Any, Any]:  # It takes positional arguments only.
            loss, value = fun(*args[:-1], **args[-1])
            return multiply(loss, seed), value

        return nnx.loaded().grad(seeded, argnums=argnums, has_aux=True, allow_int=allow_int)(*args)

    try:
        staged = stage(both, (jnp.ones_like(scale), *args, kwargs), {})
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        return both(scale, *args, kwargs)[::-1]  # The function reads a value in Python.
    results, are_scaled = backward.run(staged.jaxpr, staged.inputs[:1], staged.inputs[1:], scale)
    grads, value = staged.finish([jnp.asarray(x) if is_inexact(x) else x for x in results])
    return value, _all_scaled(grads, are_scaled, scale)
