"""The public functions around the guarded update, which is in `guard.py`."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jmp_scale._common.settings import as_names
from jmp_scale._common.trees import PyTree, cast_like, is_narrow, widen
from jmp_scale._scaling import chains
from jmp_scale._scaling.checks import check_bits, checked_max_norm, checked_skip_above, wrong_shape
from jmp_scale._scaling.finite import all_finite, select_tree
from jmp_scale._scaling.guard import Guard
from jmp_scale._scaling.leaves import Layout
from jmp_scale._scaling.lookup import find_guard, is_guard
from jmp_scale._scaling.monitor import Monitoring, check_monitor
from jmp_scale._scaling.rule import check_flags
from jmp_scale._scaling.scales import DynamicLossScale, LossScale
from jmp_scale._scaling.structure import keep_dtypes, pad_to, structure_changed, without_weak_types

T = TypeVar("T")


def _as_axes(axis_name: Hashable | Sequence[Hashable] | None) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def with_loss_scale(
    inner: optax.GradientTransformation | optax.MultiSteps | None = None,
    loss_scale: LossScale = DynamicLossScale(),  # noqa: B008
    *,
    max_norm: float | None = None,
    axis_name: Hashable | Sequence[Hashable] | None = None,
    master_weights: bool = True,
    skip_nonfinite: bool = True,
    monitor: Monitoring = False,
    master_bits: int = 32,
    moment_bits: int = 32,
    skip_above: float | None = None,
    exact_moments: str | Sequence[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it takes scaled gradients and skips the steps that overflow.

    Compute the gradients with `value_and_scaled_grad`. Those from plain `jax.grad` are not
    multiplied by the loss scale, so the optimizer would see them far too small.

    Each update checks that the gradients' global norm is finite. If it is, the gradients are
    unscaled in float32, clipped if `max_norm` is set, and passed to `inner`. If it is not, the step
    is skipped: the updates are zero and the state of `inner` stays as it was. Then the loss scale
    is adjusted.

    How a step is skipped depends on where it runs:

    - Under `jit`, the new state of `inner` is computed inside `jax.lax.cond`, or inside several for
      a tree of over 512 leaves. `apply_gradients` computes the new parameters there too.
    - `tx.update` computes the updates after the `cond` if they follow from the new state without
      the old one, as Adam's do. A select then replaces them with zeros on a skipped step.
    - `vmap` turns the `cond` into selects when each run has its own gradients, and XLA's GPU
      compiler may do the same. Both branches are then computed, and the results are the same.
    - Called eagerly, the update uses a Python `if`.

    Args:
      inner: The optax transformation to wrap. Extra arguments of `update` are passed on to it.
        With None, the result can be the first link of an `optax.chain`. On a skipped step that
        link can only pass zeros on, so momentum and weight decay still move the parameters unless
        you take the step with `apply_gradients`.
      loss_scale: The initial scale and the rule that adjusts it. With `NoOpLossScale()` nothing is
        scaled, but bad steps are still skipped.
      max_norm: If set, the unscaled gradients are clipped to this global norm.
      axis_name: The `shard_map` or `pmap` axes over which the gradients are sharded. Squared norms
        are summed over them. Omit it for gradients that are already averaged; nothing is averaged
        here.
      master_weights: Whether to keep master weights: float32 copies of the parameters that are
        narrower than float32, in which small updates add up instead of being rounded away.
      skip_nonfinite: If False, bad steps are counted and adjust the scale, but are applied.
      monitor: Whether to keep a history of each layer's gradients, for `layer_report`. With
        `"depths"`, each layer of a scanned stack gets a history of its own.
      master_bits: The bits in a 16-bit parameter's master weight. 32 is a float32 copy, 24 is one
        byte beside the parameter, and 16 is the parameter alone, rounded stochastically.
      moment_bits: The bits in which the moments of Adam, Lion, Muon and SGD are stored: 32, 16 or
        8. They are still computed in float32. Small leaves, and all other state, stay as they are.
      skip_above: If set, a step is also skipped when the global norm of its unscaled gradients,
        before clipping, is finite but above this. Such a skip leaves the loss scale as it is.
      exact_moments: Patterns for the paths of parameters whose moments stay in float32, whatever
        `moment_bits` is, such as `"embedding"`.

    Returns:
      An optax transformation, whose state holds the loss scale, the statistics, the state of
      `inner` and any master weights.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.25))
      >>> loss_fn = jms.autocast(lambda w, x: jnp.sum(x @ w), "mixed")
      >>> @jax.jit
      ... def step(params, state, x):
      ...     loss, grads = jms.value_and_scaled_grad(loss_fn, state)(params, x)
      ...     updates, state = tx.update(grads, state, params)
      ...     return optax.apply_updates(params, updates), state
      >>> params = jnp.ones(2)
      >>> params, state = step(params, tx.init(params), jnp.array([[1.0, 2.0]]))
      >>> params.tolist()
      [0.75, 0.5]

      A bad batch leaves the parameters as they were, and halves the scale.

      >>> params, state = step(params, state, jnp.array([[1.0, jnp.nan]]))
      >>> params.tolist(), float(jms.stats(state).loss_scale)
      ([0.75, 0.5], 32768.0)
    """
    if isinstance(inner, optax.MultiSteps):
        inner = optax.GradientTransformationExtraArgs(inner.init, inner.update)  # type: ignore[arg-type]
    if inner is not None and not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"inner must be an optax transformation, such as optax.adamw(1e-3), got {inner!r}. "
            "Pass a scale by keyword: loss_scale=..."
        )
    if not isinstance(loss_scale, LossScale):
        raise TypeError(
            "loss_scale must be DynamicLossScale(...), StaticLossScale(...) or NoOpLossScale(), "
            f"got {loss_scale!r}."
        )
    check_flags(master_weights=master_weights, skip_nonfinite=skip_nonfinite)
    check_monitor(monitor, axis_name)
    check_bits(master_bits, moment_bits, master_weights)
    if inner is None and min(master_bits, moment_bits) < 32:
        raise ValueError(
            "master_bits and moment_bits need the optimizer inside, which a bare link does not "
            "have. Wrap it: with_loss_scale(optax.adamw(...), ...)."
        )
    guard = Guard(
        inner=None if inner is None else optax.with_extra_args_support(inner),
        loss_scale=loss_scale,
        max_norm=checked_max_norm(max_norm),
        axes=_as_axes(axis_name),
        master_weights=master_weights,
        skip_nonfinite=skip_nonfinite,
        monitor=monitor,
        master_bits=int(master_bits),
        moment_bits=int(moment_bits),
        skip_above=checked_skip_above(skip_above, skip_nonfinite),
        exact_moments=as_names(exact_moments, "exact_moments"),
    )
    return optax.GradientTransformationExtraArgs(guard.init, guard.update)  # type: ignore[arg-type]


def apply_gradients(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: T, **extra_args: Any
) -> tuple[T, PyTree]:
    """Does the work of `tx.update` and `optax.apply_updates` in one call.

    The new parameters are computed inside the same `jax.lax.cond` as the new state, so the updates
    need no memory of their own, and a skipped step changes no parameter and no optimizer state.
    That holds too when `with_loss_scale` is the first link of an `optax.chain`, where a bad step is
    skipped even with `skip_nonfinite=False`.

    Args:
      tx: The optimizer, built with `with_loss_scale`.
      grads: Scaled gradients, as from `value_and_scaled_grad`.
      state: The optimizer state.
      params: The parameters.
      **extra_args: Passed on to the optimizer.

    Returns:
      The new parameters and the new state.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.25))
      >>> params = jnp.array([1.0, 2.0])
      >>> state = tx.init(params)
      >>> _, grads = jms.value_and_scaled_grad(lambda w: jnp.sum(w**2), state)(params)
      >>> params, state = jms.apply_gradients(tx, grads, state, params)
      >>> params.tolist()
      [0.5, 1.0]
    """
    guard = getattr(tx.update, "__self__", None)
    if isinstance(guard, Guard):
        return guard.run(grads, state, params, extra_args, apply=True)
    found = chains.apply(tx, grads, state, params, extra_args)
    return found or _apply_chain(tx, grads, state, params, extra_args)


def _apply_chain(
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: T,
    extra_args: dict[str, Any],
) -> tuple[T, PyTree]:
    """Runs a chain whose first link wraps an optimizer, and undoes it if the step was bad."""
    updates, new_state = tx.update(grads, state, params, **extra_args)
    layout = Layout.of(grads)
    old, grad_leaves = layout.take(params), layout.take(grads)
    steps = zip(old, layout.take(updates), grad_leaves, layout.overwrite, strict=True)
    with jax.numpy_dtype_promotion("standard"):
        new = cast_like([g if overwrite else widen(p) + u for p, u, g, overwrite in steps], old)
    for name, x, param, grad in zip(layout.names, new, old, grad_leaves, strict=True):
        if jnp.shape(x) != jnp.shape(param):
            raise wrong_shape(name, jnp.shape(grad), jnp.shape(param))
    state = without_weak_types(state)
    new_state = keep_dtypes(new_state, state, stay_narrow=any(map(is_narrow, old)))

    # A skipped step keeps the old state of the later links, but the new scale and statistics.
    guard = find_guard(new_state)
    rolled_back = jax.tree.map(lambda x: guard if is_guard(x) else x, state, is_leaf=is_guard)
    finite = guard.tally.finite
    if not isinstance(finite, jax.core.Tracer):
        leaves, state = (new, new_state) if finite else (old, rolled_back)
        return layout.put(leaves, params), state
    if structure_changed(new_state, rolled_back):
        raise ValueError(chains.CHANGING_LINK)
    skipped = old, pad_to(new_state, rolled_back)
    leaves, state = lax.cond(finite, _first, _second, (new, new_state), skipped)
    return layout.put(leaves, params), state


# Named branches let a `cond` outside jit reuse its compiled program, which lambdas would not.
def _first(a: T, b: T) -> T:
    return a


def _second(a: T, b: T) -> T:
    return b


def keep_if_finite(state: PyTree, new: T, old: T) -> T:
    """Returns `new` if the last step was applied, and `old` if it was skipped.

    Use it for state that the optimizer does not hold, such as batch statistics.

    Args:
      state: The optimizer state from after the update.
      new: The values that the step computed.
      old: The values from before the step, with the same structure.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.1))
      >>> _, state = tx.update(jnp.array([jnp.inf]), tx.init(jnp.ones(1)))
      >>> float(jms.keep_if_finite(state, new=jnp.nan, old=0.5))
      0.5
    """
    return select_tree(jnp.asarray(find_guard(state).tally.finite), new, old)


def keep_model_state_if_finite(state: PyTree, new: T, old: T) -> T:
    """`keep_if_finite` for a model's own state.

    RNG state, meaning PRNG keys and uint32 arrays, always advances. The rest also stays as it was
    if the new values are not finite, which can happen under finite gradients, as when a variance
    overflows.
    """
    good = find_guard(state).tally.finite & all_finite(new)

    def keep(new: jax.Array, old: jax.Array) -> jax.Array:
        dtype = jax.typeof(new).dtype
        is_rng = jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32
        return new if is_rng else jnp.where(good, cast_like(new, old), old)

    return jax.tree.map(keep, new, old)
