"""The whole training step, from a config."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jmp_scale._autocast.api import autocast
from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree, widen
from jmp_scale._scaling.gradients import value_and_scaled_grad
from jmp_scale._scaling.stats import stats
from jmp_scale._scaling.storage.master import synced
from jmp_scale._scaling.transform import (
    apply_gradients,
    keep_model_state_if_finite,
    with_loss_scale,
)
from jmp_scale._training import replicas
from jmp_scale._training.config import Config, policy_of, scale_of
from jmp_scale._training.widening import widen_per_layer


class StepState(NamedTuple):
    """The state of a step from `make_train_step`. `stats`, `check` and `state_dict` accept it.

    Attributes:
      params: The parameters, in the config's `param_dtype`.
      opt_state: The state of `with_loss_scale`.
      model_state: The model's own state, such as batch statistics, or None.
    """

    params: PyTree
    opt_state: PyTree
    model_state: PyTree = None


class TrainStep(NamedTuple):
    """The pair of pure functions that `make_train_step` returns.

    Attributes:
      init: `init(params, model_state=None)` returns a `StepState`.
      step: `step(state, *batch)` returns the next state and a dict of metrics. Wrap it in
        `jax.jit` yourself.
    """

    init: Callable[..., StepState]
    step: Callable[..., tuple[StepState, dict[str, Any]]]


def _transformation(
    config: Config, optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    max_norm, steps = config.max_norm, config.accumulation_steps
    if steps > 1 and max_norm is not None:  # Clip the accumulated gradient, not each micro-batch's.
        if config.axis_name:
            raise ValueError(
                "With accumulation_steps, max_norm is applied by optax.clip_by_global_norm, which "
                "would see one shard of axis_name. Pass max_norm=None, or shard under jit."
            )
        optimizer, max_norm = optax.chain(optax.clip_by_global_norm(max_norm), optimizer), None
    return with_loss_scale(
        optax.MultiSteps(optimizer, steps) if steps > 1 else optimizer,
        scale_of(config),
        max_norm=max_norm,
        axis_name=config.axis_name,
        master_weights=config.master_weights,
        skip_nonfinite=config.skip_nonfinite,
        monitor=config.monitor,
        skip_above=config.skip_above,
        exact_moments=config.exact_moments,
        master_bits=config.master_bits if config.enabled else 32,
        moment_bits=config.moment_bits if config.enabled else 32,
    )


def make_train_step(
    config: Config,
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    has_aux: bool = False,
) -> TrainStep:
    """Builds a mixed-precision training step from a float32 loss and a plain optimizer.

    Args:
      config: The settings, such as `Config.preset("mixed")`.
      loss_fn: `loss_fn(params, *batch)` returns the loss. If `init` is given a `model_state`, such
        as batch statistics, then `loss_fn(params, model_state, *batch)` returns
        `(loss, new_model_state)`, and a skipped step rolls that state back.
      optimizer: An optax optimizer, without `with_loss_scale`.
      has_aux: Whether `loss_fn` returns one more value, last, for `metrics["aux"]`.

    Returns:
      `init` and `step`. A step's metrics hold `loss` and the fields of `stats`. With
      `Config(stability_stats=False)`, `finite` is the only one of those fields.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> loss_fn = lambda w, x: jnp.sum(x @ w)
      >>> init, step = jms.make_train_step(jms.Config.preset("mixed"), loss_fn, optax.sgd(0.25))
      >>> state, metrics = jax.jit(step)(init(jnp.ones(2)), jnp.array([[0.5, 0.25]]))
      >>> state.params.tolist(), float(metrics["loss"]), bool(metrics["finite"])
      ([0.875, 0.9375], 0.75, True)
    """
    if not isinstance(config, Config):
        raise TypeError(f"config must be a Config, as Config.preset('bfloat16'), got {config!r}.")
    if isinstance(optimizer, optax.MultiSteps):
        raise ValueError("optimizer is an optax.MultiSteps. Use Config(accumulation_steps=k).")
    policy, tx = policy_of(config), _transformation(config, optimizer)
    # float32 gradients would use up much of the memory that narrow master weights save, so bfloat16
    # parameters then get bfloat16 gradients. float16 gradients would underflow.
    narrow_gradients = config.master_bits < 32 and config.param_dtype == "bfloat16"
    mixed = autocast(
        widen_per_layer(loss_fn) if narrow_gradients else loss_fn,
        policy,
        per_matmul_scale=config.per_matmul_scale,
        margin=config.margin if config.enabled else 0,
        overrides=config.overrides if config.enabled else None,
        recompute=config.recompute,
        keep=config.keep,
        fuse=config.fuse,
        cast_outputs=config.cast_outputs,
        memory=config.memory,
    )

    def init(params: PyTree, model_state: PyTree = None) -> StepState:
        if nnx.holds_node(params):
            raise TypeError(
                "params is an NNX module. Pass its parameters from nnx.split and merge them in "
                "loss_fn, or use jmp_scale.flax.Optimizer."
            )
        stored = policy.cast_to_param(params)
        opt_state = synced(tx.init(stored), params, adds_copies=False)
        return StepState(stored, opt_state, model_state)

    def step(state: StepState, *batch: PyTree) -> tuple[StepState, dict[str, Any]]:
        stateful = state.model_state is not None
        count, given = 1 + stateful + has_aux, [state.model_state] if stateful else []

        def loss_and_rest(params: PyTree) -> tuple[jax.Array, tuple[PyTree, ...]]:
            out = mixed(params, *given, *batch)
            out = out if isinstance(out, tuple) else (out,)
            if len(out) != count:
                wanted = {"loss": True, "model_state": stateful, "aux": has_aux}
                names = ", ".join(name for name, is_wanted in wanted.items() if is_wanted)
                raise TypeError(
                    f"loss_fn must return ({names}), got {len(out)} values. See has_aux."
                )
            return out[0], out[1:]

        # Narrow parameters are widened first, so that the model and its gradients are float32.
        grad = value_and_scaled_grad(loss_and_rest, state.opt_state, has_aux=True)
        at = state.params if narrow_gradients else jax.tree.map(widen, state.params)
        replicas.check(config.axis_name, loss_and_rest, at)
        (loss, rest), grads = grad(at)
        params, opt_state = apply_gradients(tx, grads, state.opt_state, state.params)
        model_state = rest[0] if stateful else None
        if config.skip_nonfinite:
            model_state = keep_model_state_if_finite(opt_state, model_state, state.model_state)
        summary = stats(opt_state)
        metrics = summary._asdict() if config.stability_stats else {"finite": summary.finite}
        metrics = {"loss": loss, **metrics, **({"aux": rest[-1]} if has_aux else {})}
        return StepState(params, opt_state, model_state), metrics

    return TrainStep(init, step)
