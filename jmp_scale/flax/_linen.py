"""A linen `TrainState` over `with_loss_scale`."""

from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from jmp_scale._scaling.lookup import find_guard
from jmp_scale._scaling.transform import apply_gradients, commit


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, with a `batch_stats` field and steps that are skipped whole.

    Its `tx` must come from `with_loss_scale`. Pass the state itself to `value_and_scaled_grad`,
    `stats` and `check`. `step` counts skipped steps too, so keys derived from it advance.
    """

    batch_stats: Any = None

    @classmethod
    def create(cls, *, apply_fn: Any, params: Any, tx: Any, **kwargs: Any) -> Self:
        """Creates the state at step 0."""
        state = super().create(apply_fn=apply_fn, params=params, tx=tx, **kwargs)
        find_guard(state.opt_state)
        # With a Python 0 here, the second step would be traced again.
        return state.replace(step=jnp.zeros((), jnp.int32))

    def apply_gradients(
        self, *, grads: Any, extra_args: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Self:
        """Applies scaled gradients, and replaces the fields in `kwargs`.

        On a skipped step those fields, such as batch statistics, keep their old values, as does
        Flax's float8 state. RNG state (PRNG keys and uint32 arrays) advances. `extra_args` go to
        the optimizer, as `{"value": loss}` does to `optax.contrib.reduce_on_plateau`.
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
            changed = {"params": params, key: commit(state, grads[key], self.params[key])}
            params = type(self.params)({**self.params, **changed})
        else:
            params, state = apply_gradients(self.tx, grads, self.opt_state, self.params, **extra)
        fields = {name: commit(state, new, getattr(self, name)) for name, new in kwargs.items()}
        return self.replace(step=self.step + 1, params=params, opt_state=state, **fields)
