"""An NNX `Optimizer` over `with_loss_scale`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jmp_scale._scaling.gradients import value_and_scaled_grad
from jmp_scale._scaling.lookup import find_guard
from jmp_scale._scaling.transform import apply_gradients, commit


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, with steps that are skipped whole.

    The forward pass changes a module's batch statistics before anyone knows whether the step is
    good, so the optimizer holds a copy to go back to. RNG streams always advance.

    Args:
      model: The module.
      tx: An optimizer built with `with_loss_scale`.
      wrt: The variables to train.
      roll_back: The variables that a skipped step restores.
      **kwargs: Passed on to `nnx.Optimizer`.
    """

    def __init__(
        self,
        model: Any,
        tx: Any,
        *,
        wrt: Any = nnx.Param,
        roll_back: Any = nnx.BatchStat,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, tx, wrt=wrt, **kwargs)
        find_guard(self.opt_state)
        self.roll_back = roll_back
        self.fallback = nnx.OptState(self._copy(model))

    def _arrays(self, node: Any, which: Any) -> Any:
        return nnx.as_pure(nnx.state(node, which, graph=self.graph))

    def _copy(self, model: Any) -> list[jax.Array]:
        # Copies, as a step that donates the model and the optimizer must not get one buffer twice.
        return [jnp.copy(x) for x in jax.tree.leaves(self._arrays(model, self.roll_back))]

    def value_and_scaled_grad(
        self, fun: Callable[..., Any], *, has_aux: bool = False
    ) -> Callable[..., Any]:
        """`jmp_scale.value_and_scaled_grad` for `fun(model, ...)`, with respect to `wrt`.

        It also notes the model's statistics as they are now. Without it, a skipped step goes back
        to those from the last `update`, and so would undo statistics that were loaded since.
        """

        def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
            self.fallback.set_value(self._copy(model))
            trained: Any = nnx.DiffState(0, self.wrt)
            grad = value_and_scaled_grad(fun, self.opt_state, argnums=trained, has_aux=has_aux)
            return grad(model, *args, **kwargs)

        return wrapped

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> None:  # type: ignore[override]
        """Applies scaled gradients to `model`, or on a bad step restores its statistics."""
        params, state = apply_gradients(
            self.tx,
            self._arrays(grads, self.wrt),
            nnx.as_pure(self.opt_state),
            self._arrays(model, self.wrt),
            **nnx.as_pure(kwargs),
        )
        statistics = self._arrays(model, self.roll_back)
        old = jax.tree.unflatten(jax.tree.structure(statistics), self.fallback.get_value())
        nnx.update(model, params, commit(state, statistics, old))
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.fallback.set_value(self._copy(model))
        self.step[...] += 1
