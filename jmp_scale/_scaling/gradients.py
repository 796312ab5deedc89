"""Scaling the loss on the way into the backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.lookup import current_scale
from jmp_scale._scaling.scales import multiply

T = TypeVar("T")


def scale_loss(loss: T, state: PyTree) -> T:
    """Multiplies `loss` by the current scale, in float32 or wider.

    Args:
      loss: The loss.
      state: A loss scale, or any optimizer state with one inside.
    """
    return multiply(loss, current_scale(state))


def unscale(grads: T, state: PyTree) -> T:
    """Divides gradients by the current scale, for logging and gradient penalties.

    Do not pass the result to the optimizer, which unscales by itself.

    Args:
      grads: Scaled gradients. Narrow leaves come back as float32.
      state: The state at which they were computed, from before the update.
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
    its mutations.

    Args:
      fun: Returns a scalar loss, or `(loss, aux)` if `has_aux`.
      state: A loss scale, or any optimizer state with one inside.
      argnums: Which positional arguments to differentiate.
      has_aux: Whether `fun` also returns auxiliary data.
      allow_int: Whether integer leaves may be differentiated, giving float0.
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
