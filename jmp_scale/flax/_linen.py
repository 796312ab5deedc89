"""A linen `TrainState` over `with_loss_scale`."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.lookup import find_guard
from jmp_scale._scaling.transform import apply_gradients, keep_model_state_if_finite


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, where a skipped step also leaves the batch statistics as they were.

    Pass the state itself to `value_and_scaled_grad`, `stats` and `check`. `step` counts skipped
    steps too, so random keys that are derived from it still advance.

    Attributes:
      batch_stats: The model's batch statistics, or None.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import flax.linen as nn
      >>> import jmp_scale as jms
      >>> model, x = nn.Dense(1, use_bias=False), jnp.array([[1.0, 2.0]])
      >>> state = jms.flax.TrainState.create(
      ...     apply_fn=model.apply,
      ...     params={"kernel": jnp.ones((2, 1))},
      ...     tx=jms.with_loss_scale(optax.sgd(0.25)),
      ... )
      >>> loss_fn = jms.autocast(lambda p, x: model.apply({"params": p}, x).sum(), "mixed")
      >>> @jax.jit
      ... def step(state, x):
      ...     loss, grads = jms.value_and_scaled_grad(loss_fn, state)(state.params, x)
      ...     return state.apply_gradients(grads=grads)
      >>> step(state, x).params["kernel"].tolist()
      [[0.75], [0.5]]
    """

    batch_stats: PyTree = None

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., Any],
        params: PyTree,
        tx: optax.GradientTransformation,
        **kwargs: Any,
    ) -> Self:
        """Creates the state at step 0.

        Args:
          apply_fn: Usually `model.apply`.
          params: The parameters to train.
          tx: An optimizer built with `with_loss_scale`.
          **kwargs: The first values of the other fields, such as `batch_stats`.
        """
        state = super().create(apply_fn=apply_fn, params=params, tx=tx, **kwargs)
        find_guard(state.opt_state)
        # With a Python 0 here, the second step would be traced again.
        return state.replace(step=jnp.zeros((), jnp.int32))

    def apply_gradients(
        self, *, grads: PyTree, extra_args: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Self:
        """Returns the state after one step.

        Args:
          grads: Scaled gradients, as from `value_and_scaled_grad`.
          extra_args: Passed on to the optimizer, such as `{"value": loss}` for
            `optax.contrib.reduce_on_plateau`.
          **kwargs: New values for other fields, such as `batch_stats`. On a skipped step these
            fields keep their old values, as does Flax's float8 state. RNG state, meaning PRNG keys
            and uint32 arrays, always takes its new value.
        """
        for name in kwargs:
            if getattr(self, name, None) is None and kwargs[name] is not None:
                raise ValueError(
                    f"{name} has no value to roll back to. Pass it to create(), or if it is for "
                    "the optimizer, in extra_args."
                )
        key, extra = OVERWRITE_WITH_GRADIENT, extra_args or {}
        if isinstance(grads, Mapping) and key in grads:
            params, state = apply_gradients(
                self.tx, grads["params"], self.opt_state, self.params["params"], **extra
            )
            changed = {
                "params": params,
                key: keep_model_state_if_finite(state, grads[key], self.params[key]),
            }
            params = type(self.params)({**self.params, **changed})
        else:
            params, state = apply_gradients(self.tx, grads, self.opt_state, self.params, **extra)
        fields = {
            name: keep_model_state_if_finite(state, new, getattr(self, name))
            for name, new in kwargs.items()
        }
        return self.replace(step=self.step + 1, params=params, opt_state=state, **fields)
