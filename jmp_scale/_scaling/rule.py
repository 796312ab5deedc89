"""The rule that moves a loss scale, over a state that holds its own settings."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

# A scale outside these limits, or its inverse, would be flushed to zero in float32.
SMALLEST_SCALE = 2.0**-126
LARGEST_SCALE = 2.0**126

# An adaptive period is reconsidered after each window of this many steps.
WINDOW = 100
SHORTEST_PERIOD, LONGEST_PERIOD = 100, 10_000


class ScaleState(NamedTuple):
    """A loss scale and its settings. A fixed scale is one whose factors are both 1."""

    loss_scale: jax.Array
    counter: jax.Array  # Clean steps towards the next growth.
    period: jax.Array
    growth_factor: jax.Array
    backoff_factor: jax.Array
    min_loss_scale: jax.Array
    max_loss_scale: jax.Array
    hysteresis: jax.Array
    overflows: jax.Array  # Since the last growth.
    adaptive_period: jax.Array
    window_steps: jax.Array
    window_overflows: jax.Array
    initial_scale: jax.Array
    initial_period: jax.Array


def _field_dtype(name: str) -> DTypeLike:
    if name == "adaptive_period":
        return jnp.bool_
    return jnp.float32 if name.endswith(("_scale", "_factor")) else jnp.int32


def make_scale_state(**values: ArrayLike) -> ScaleState:
    """Gives every field its dtype and a buffer of its own, which donation needs."""
    return ScaleState(**{name: jnp.array(v, _field_dtype(name)) for name, v in values.items()})


def clamp(scale: ArrayLike, low: ArrayLike, high: ArrayLike) -> jax.Array:
    return jnp.clip(jnp.clip(scale, low, high), SMALLEST_SCALE, LARGEST_SCALE)


def at_floor(state: ScaleState) -> jax.Array:
    """Whether another overflow would leave the scale where it is."""
    floor = jnp.maximum(state.min_loss_scale, SMALLEST_SCALE)
    return (state.loss_scale <= floor) | (state.backoff_factor >= 1)


def advance(state: ScaleState, finite: jax.Array) -> ScaleState:
    """Returns the state after one step."""
    counter = jnp.where(finite, optax.safe_increment(state.counter), 0)
    overflows = jnp.where(finite, state.overflows, optax.safe_increment(state.overflows))
    grow = finite & (counter >= state.period)
    back_off = ~finite & (overflows >= state.hysteresis)
    factor = jnp.where(grow, state.growth_factor, jnp.where(back_off, state.backoff_factor, 1.0))
    return _adapt_period(state, finite)._replace(
        loss_scale=clamp(state.loss_scale * factor, state.min_loss_scale, state.max_loss_scale),
        counter=jnp.where(grow, 0, counter),
        overflows=jnp.where(grow, 0, overflows),
    )


def _adapt_period(state: ScaleState, finite: jax.Array) -> ScaleState:
    steps = state.window_steps + 1
    overflows = state.window_overflows + (~finite).astype(jnp.int32)
    full = steps >= WINDOW
    due = full & state.adaptive_period
    period = state.period
    longer = jnp.maximum(period, 2 * jnp.minimum(period, LONGEST_PERIOD // 2))
    shorter = jnp.minimum(period, jnp.maximum(period // 2, SHORTEST_PERIOD))
    period = jnp.where(due & (10 * overflows > steps), longer, period)
    period = jnp.where(due & (100 * overflows < steps), shorter, period)
    return state._replace(
        period=period,
        window_steps=jnp.where(full, 0, steps),
        window_overflows=jnp.where(full, 0, overflows),
    )


def _is_count(value: float, least: int) -> bool:
    return least <= value < 2**31 and value == int(value)


_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SCALE = (lambda v: SMALLEST_SCALE <= v <= _FLOAT32_MAX, "positive and finite in float32")
_PERIOD = (lambda v: _is_count(v, 1), "a whole number of steps, 1 or more")
_FACTOR = (lambda v: 1 <= v <= _FLOAT32_MAX, "finite and at least 1")
_COUNTS = (
    *("counter", "overflows", "window_steps", "window_overflows", "nan_leaves", "inf_leaves"),
    *("steps", "skipped", "growths", "backoffs", "clean_streak", "skipped_streak", "floor_streak"),
)
_FLAGS = ("adaptive_period", "finite")
_REQUIREMENTS = {
    **dict.fromkeys(("loss_scale", "initial_scale", "previous_scale"), _SCALE),
    **dict.fromkeys(("period", "initial_period"), _PERIOD),
    **dict.fromkeys(("factor", "growth_factor"), _FACTOR),
    **dict.fromkeys(_COUNTS, (lambda v: _is_count(v, 0), "a whole number, 0 or more")),
    "backoff_factor": (lambda v: 0 < v <= 1, "above 0 and at most 1"),
    "min_loss_scale": (lambda v: 0 <= v <= LARGEST_SCALE, "finite and 0 or more"),
    "max_loss_scale": (lambda v: v >= SMALLEST_SCALE, "positive"),
    "hysteresis": (lambda v: _is_count(v, 1), "a whole number, 1 or more"),
    "grad_norm": (lambda v: not v < 0, "0 or more, or NaN"),
    "first_bad_leaf": (lambda v: _is_count(v, -1), "a leaf's index, or -1"),
}
_AT_MOST = {
    "min_loss_scale": "max_loss_scale",
    "skipped": "steps",
    "window_overflows": "window_steps",
}


def check_flags(**flags: Any) -> None:
    """Refuses values such as the string "false", which Python would take as true."""
    for name, value in flags.items():
        if not isinstance(value, jax.core.Tracer | None) and not np.isin([value], (0, 1)).all():
            raise TypeError(f"{name} must be True or False, got {value!r}.")


def _as_numbers(name: str, value: object) -> np.ndarray:
    if not isinstance(value, str | bool | list | None):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return np.asarray(value, np.float64)
    raise TypeError(f"{name} must be a number, got {value!r}.")


def validate(**settings: object) -> None:
    """Raises for a bad setting or stored value. Traced values cannot be read, and pass."""
    known = {}
    for name, value in settings.items():
        if name in _FLAGS:
            check_flags(**{name: value})
        elif not isinstance(value, jax.core.Tracer):
            holds, requirement = _REQUIREMENTS[name]
            # Under pmap the scale and counter come with a leading axis.
            known[name] = _as_numbers(name, value)
            if not all(map(holds, known[name].ravel())):
                raise ValueError(f"{name} must be {requirement}, got {value}.")
    for low, high in _AT_MOST.items():
        if low in known and high in known and np.any(known[low] > known[high]):
            raise ValueError(
                f"{low} ({known[low]}) is above {high} ({known[high]}). Lower the first or raise "
                "the second."
            )
