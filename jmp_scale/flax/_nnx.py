"""An NNX `Optimizer` over `with_loss_scale`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.gradients import value_and_scaled_grad
from jmp_scale._scaling.lookup import find_guard
from jmp_scale._scaling.transform import apply_gradients, keep_model_state_if_finite


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, where a skipped step also leaves the batch statistics as they were.

    The forward pass changes a module's batch statistics before the gradients can be checked, so the
    optimizer holds a copy to go back to. RNG streams always advance.

    Args:
      model: The module.
      tx: An optimizer built with `with_loss_scale`.
      wrt: An NNX filter for the variables to train.
      roll_back: An NNX filter for the variables that a skipped step restores.
      **kwargs: Passed on to `nnx.Optimizer`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> from flax import nnx
      >>> import jmp_scale as jms
      >>> ones = nnx.initializers.ones
      >>> model = nnx.Linear(2, 1, use_bias=False, kernel_init=ones, rngs=nnx.Rngs(0))
      >>> optimizer = jms.flax.Optimizer(model, jms.with_loss_scale(optax.sgd(0.25)))
      >>> loss_fn = jms.autocast(lambda model, x: model(x).sum(), "mixed")
      >>> @nnx.jit
      ... def step(model, optimizer, x):
      ...     loss, grads = optimizer.value_and_scaled_grad(loss_fn)(model, x)
      ...     optimizer.update(model, grads)
      >>> step(model, optimizer, jnp.array([[1.0, 2.0]]))
      >>> model.kernel[...].tolist()
      [[0.75], [0.5]]
    """

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        *,
        wrt: nnx.filterlib.Filter = nnx.Param,
        roll_back: nnx.filterlib.Filter = nnx.BatchStat,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, tx, wrt=wrt, **kwargs)
        find_guard(self.opt_state)
        self.roll_back = roll_back
        self.fallback = nnx.OptState(self._copy(model))

    def _arrays(self, node: PyTree, which: nnx.filterlib.Filter) -> PyTree:
        return nnx.as_pure(nnx.state(node, which, graph=self.graph))

    def _copy(self, model: nnx.Module) -> list[jax.Array]:
        # Copies, as a step that donates the model and the optimizer must not get one buffer twice.
        return [jnp.copy(x) for x in jax.tree.leaves(self._arrays(model, self.roll_back))]

    def value_and_scaled_grad(
        self, fun: Callable[..., Any], *, has_aux: bool = False
    ) -> Callable[..., Any]:
        """Like `jmp_scale.value_and_scaled_grad`, with respect to the variables in `wrt`.

        It also copies the model's statistics before the forward pass. If you compute the gradients
        another way, a skipped step goes back to the statistics from the last `update`, which undoes
        any that you have loaded since.

        Args:
          fun: `fun(model, ...)` returns a scalar loss, or `(loss, aux)` if `has_aux`.
          has_aux: Whether `fun` also returns auxiliary data.
        """

        def wrapped(model: nnx.Module, *args: Any, **kwargs: Any) -> Any:
            self.fallback.set_value(self._copy(model))
            trained: Any = nnx.DiffState(0, self.wrt)
            grad = value_and_scaled_grad(fun, self.opt_state, argnums=trained, has_aux=has_aux)
            return grad(model, *args, **kwargs)

        return wrapped

    def update(self, model: nnx.Module, grads: PyTree, /, **kwargs: Any) -> None:  # type: ignore[override]
        """Updates `model` in place. On a skipped step, it restores the model's statistics instead.

        Args:
          model: The module.
          grads: Scaled gradients, as from `value_and_scaled_grad`.
          **kwargs: Passed on to the optax optimizer.
        """
        params, state = apply_gradients(
            self.tx,
            self._arrays(grads, self.wrt),
            nnx.as_pure(self.opt_state),
            self._arrays(model, self.wrt),
            **nnx.as_pure(kwargs),
        )
        statistics = self._arrays(model, self.roll_back)
        old = jax.tree.unflatten(jax.tree.structure(statistics), self.fallback.get_value())
        nnx.update(model, params, keep_model_state_if_finite(state, statistics, old))
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.fallback.set_value(self._copy(model))
        self.step[...] += 1
