"""Changing the loss scale inside an optimizer state."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmp_scale._common.trees import PyTree
from jmp_scale._scaling import rule
from jmp_scale._scaling.lookup import find_guard, replace_guard
from jmp_scale._scaling.monitor import cleared
from jmp_scale._scaling.scales import LossScale, to_scale_state
from jmp_scale._scaling.state import LossScaleState, new_tally, no_fault

T = TypeVar("T")

_Shared = tuple[rule.ScaleState, jax.Array, jax.Array]  # A scale, its growths and its backoffs.


def assign(old: T, new: PyTree) -> T:
    """New values in fresh buffers that have the dtype, shape and sharding of the old."""
    return jax.tree.map(lambda o, n: jnp.zeros_like(o) + jnp.asarray(n, o.dtype), old, new)


def set_loss_scale(
    state: T,
    loss_scale: ArrayLike | LossScale | None = None,
    *,
    min_loss_scale: ArrayLike | None = None,
    max_loss_scale: ArrayLike | None = None,
) -> T:
    """Returns `state` with another scale or other bounds. A jitted step is not traced again.

    The scale is clamped into the bounds. Setting it restarts the count towards the next growth.

    Args:
      state: An optimizer state from `with_loss_scale`.
      loss_scale: A number for the new scale, or None to keep it. A loss scale, such as
        `DynamicLossScale()`, replaces the rule and the bounds too.
      min_loss_scale: The new floor, or None to keep it.
      max_loss_scale: The new ceiling, or None to keep it.

    Examples:
      >>> import optax
      >>> import jmp_scale as jms
      >>> state = jms.with_loss_scale(optax.sgd(0.1)).init(1.0)
      >>> float(jms.stats(jms.set_loss_scale(state, 128)).loss_scale)
      128.0
      >>> float(jms.stats(jms.set_loss_scale(state, max_loss_scale=1024)).loss_scale)
      1024.0
    """
    new_rule = to_scale_state(loss_scale) if isinstance(loss_scale, LossScale) else None
    given: dict[str, Any] = {
        "loss_scale": loss_scale if new_rule is None else None,
        "min_loss_scale": min_loss_scale,
        "max_loss_scale": max_loss_scale,
    }

    def change(guard: LossScaleState) -> LossScaleState:
        old = guard.scale if new_rule is None else assign(guard.scale, new_rule)
        values = {k: getattr(old, k) if v is None else v for k, v in given.items()}
        rule.validate(**values)
        new = assign(old, old._replace(**values))
        new = new._replace(
            loss_scale=rule.clamp(new.loss_scale, new.min_loss_scale, new.max_loss_scale),
            counter=new.counter if loss_scale is None else jnp.zeros_like(new.counter),
        )
        floor_streak = jnp.where(rule.at_floor(new), guard.tally.floor_streak, 0)
        return guard._replace(scale=new, tally=guard.tally._replace(floor_streak=floor_streak))

    return replace_guard(state, change)


def _without_stats(guard: LossScaleState) -> LossScaleState:
    return guard._replace(
        tally=assign(guard.tally, new_tally(guard.scale)),
        fault=assign(guard.fault, no_fault()),
        monitor=guard.monitor and cleared(guard.monitor),
    )


def reset_stats(state: T) -> T:
    """Returns `state` with its statistics cleared. The scale and the optimizer's state are kept.

    Args:
      state: An optimizer state from `with_loss_scale`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.1))
      >>> _, state = tx.update(jnp.inf, tx.init(1.0))
      >>> stats = jms.stats(jms.reset_stats(state))
      >>> int(stats.skipped), float(stats.loss_scale)
      (0, 32768.0)
    """
    return replace_guard(state, _without_stats)


def reset_loss_scale(state: T) -> T:
    """Returns `state` with its scale, period and statistics as they were at the start.

    The bounds, the wrapped optimizer's state and the master weights are kept.

    Args:
      state: An optimizer state from `with_loss_scale`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.1))
      >>> _, state = tx.update(jnp.inf, tx.init(1.0))
      >>> stats = jms.stats(jms.reset_loss_scale(state))
      >>> int(stats.skipped), float(stats.loss_scale)
      (0, 65536.0)
    """

    def change(guard: LossScaleState) -> LossScaleState:
        old = guard.scale
        counts: Any = dict.fromkeys(("counter", "overflows", "window_steps", "window_overflows"), 0)
        start = rule.clamp(old.initial_scale, old.min_loss_scale, old.max_loss_scale)
        new = old._replace(loss_scale=start, period=old.initial_period, **counts)
        return _without_stats(guard._replace(scale=assign(old, new)))

    return replace_guard(state, change)


def share_loss_scale(*states: PyTree) -> tuple[PyTree, ...]:
    """Puts several optimizer states on one scale, as for a GAN. Call it after their updates.

    Each optimizer still skips only its own bad steps. Every state then takes the lowest of the
    scales. So the scale backs off once whether one optimizer overflowed or several did, and it
    grows only after steps that were finite for all of them.

    Args:
      *states: Optimizer states from `with_loss_scale`, built with the same scale settings.

    Returns:
      The states, in the same order.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.1))
      >>> _, generator = tx.update(1.0, tx.init(1.0))
      >>> _, critic = tx.update(jnp.inf, tx.init(1.0))
      >>> [float(jms.stats(s).loss_scale) for s in jms.share_loss_scale(generator, critic)]
      [32768.0, 32768.0]
    """
    if len(states) < 2:
        raise ValueError("Pass two or more states, as in share_loss_scale(state_g, state_d).")

    def lower(a: _Shared, b: _Shared) -> _Shared:
        # Among equal scales, the one that overflowed last has the lower counter.
        (x, *_), (y, *_) = a, b
        overflowed_later = (x.counter < y.counter) | (
            (x.counter == y.counter) & (x.overflows >= y.overflows)
        )
        first = (x.loss_scale < y.loss_scale) | ((x.loss_scale == y.loss_scale) & overflowed_later)
        return jax.tree.map(lambda p, q: jnp.where(first, p, q), a, b)

    guards = map(find_guard, states)
    scale, growths, backoffs = functools.reduce(
        lower, [(g.scale, g.tally.growths, g.tally.backoffs) for g in guards]
    )

    def adopt(guard: LossScaleState) -> LossScaleState:
        tally = guard.tally._replace(growths=growths, backoffs=backoffs)
        return guard._replace(scale=assign(guard.scale, scale), tally=assign(guard.tally, tally))

    return tuple(replace_guard(state, adopt) for state in states)
