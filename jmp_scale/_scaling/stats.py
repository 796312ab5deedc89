"""Reading the statistics, and telling when training is stuck."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._common.report import printable
from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.lookup import find_guard, is_bare
from jmp_scale._scaling.rule import LARGEST_SCALE, ScaleState
from jmp_scale._scaling.state import (
    NAME_BYTES,
    LossScaleState,
    decode_name,
    earlier_of,
    validate_stored,
)
from jmp_scale._scaling.storage.moments import moments_in

_SETTINGS = (
    *("initial_scale", "period", "growth_factor", "backoff_factor"),
    *("min_loss_scale", "max_loss_scale", "hysteresis", "adaptive_period"),
)


class _Fields(NamedTuple):
    loss_scale: jax.Array
    steps: jax.Array
    skipped: jax.Array
    growths: jax.Array
    backoffs: jax.Array
    finite: jax.Array
    applied: jax.Array
    overflow_rate: jax.Array
    success_rate: jax.Array
    clean_streak: jax.Array
    skipped_streak: jax.Array
    previous_scale: jax.Array
    grad_norm: jax.Array
    first_bad_leaf: jax.Array
    nan_leaves: jax.Array
    inf_leaves: jax.Array


class Stats(_Fields):
    """The statistics of a run, as `stats` returns them. Print it for a summary.

    It is a NamedTuple of scalar arrays, so `_asdict()` can go straight to a logger. `state_bytes`,
    `first_bad_path`, `settings` and `steps_to_growth` are not fields, and are None in a `Stats`
    that a jitted function has returned.

    Attributes:
      loss_scale: The scale for the next step.
      steps: The number of updates so far, skipped or not.
      skipped: The number of steps whose gradients were not finite, or were over `skip_above`.
      growths: The number of times that the scale rose.
      backoffs: The number of times that the scale fell.
      finite: Whether the last step was finite, and within `skip_above`.
      applied: `steps - skipped`.
      overflow_rate: `skipped / steps`; 0 before the first step.
      success_rate: `1 - overflow_rate`.
      clean_streak: The number of steps since the last skipped one.
      skipped_streak: The number of steps since the last applied one.
      previous_scale: The scale that the last step used.
      grad_norm: The last step's global norm, unscaled and before clipping.
      first_bad_leaf: In the last skipped step, the index of the first bad leaf among the
        floating-point leaves; -1 if no step was skipped.
      nan_leaves: In that step, the number of leaves with a NaN.
      inf_leaves: In that step, the number of other leaves whose scaled squared norm is infinite.
      state_bytes: The size of the whole state, counting replicas once. The keys are `"master"`,
        `"moments"` (those that `moment_bits` applies to), `"other"` (the rest of the wrapped
        optimizer's state) and `"loss_scale"` (with the statistics and the monitor).
    """

    # These are not fields, so that every field is a scalar and can go straight to a logger.
    _path: jax.Array | None = None
    _scale: ScaleState | None = None
    _starts_chain: bool = False
    state_bytes: dict[str, int] | None = None

    @property
    def first_bad_path(self) -> str | None:
        """The path of `first_bad_leaf`, such as `dense/kernel`. Read it outside `jit`."""
        return None if self._path is None else decode_name(self._path) or None

    @property
    def settings(self) -> dict[str, jax.Array] | None:
        """The settings of the loss scale, with the period that is now in force."""
        return self._scale and {name: getattr(self._scale, name) for name in _SETTINGS}

    @property
    def steps_to_growth(self) -> jax.Array | None:
        """The number of finite steps until the scale rises, or -1 if it cannot rise."""
        scale = self._scale
        if scale is None:
            return None
        ceiling = jnp.minimum(scale.max_loss_scale, LARGEST_SCALE)
        can_grow = (scale.growth_factor > 1) & (scale.loss_scale < ceiling)
        return jnp.where(can_grow, jnp.maximum(scale.period - scale.counter, 1), -1)

    @property
    def scaled_overflow(self) -> jax.Array:
        """Whether the last step was skipped for a gradient that was bad while still scaled."""
        return jnp.logical_not(self.finite) & (self.nan_leaves + self.inf_leaves > 0)

    @property
    def unscaled_overflow(self) -> jax.Array:
        """Whether every scaled leaf of the last step was finite, but the unscaled norm was not."""
        return ~jnp.isfinite(self.grad_norm) & ~self.scaled_overflow

    @property
    def over_limit(self) -> jax.Array:
        """Whether the last step was finite, and was skipped for passing `skip_above`."""
        return jnp.logical_not(self.finite) & jnp.isfinite(self.grad_norm)

    def __str__(self) -> str:
        if any(isinstance(x, jax.core.Tracer) or np.ndim(x) for x in self):
            return repr(self)
        text = (
            f"loss scale {float(self.loss_scale):g} after {int(self.steps)} steps: "
            f"{int(self.applied)} applied, {int(self.skipped)} skipped "
            f"({float(self.overflow_rate):.1%}), {int(self.growths)} growths, "
            f"{int(self.backoffs)} backoffs; gradient norm {float(self.grad_norm):.4g}"
        )
        wait = self.steps_to_growth
        if wait is not None and wait > 0:
            text += f"; {int(wait)} clean steps to the next growth"
        if self.first_bad_leaf >= 0:
            leaf = self.first_bad_path or f"leaf {int(self.first_bad_leaf)}"
            text += (
                f"\nlast skip: {int(self.nan_leaves)} NaN and {int(self.inf_leaves)} infinite "
                f"leaves, first {printable(leaf)}; {int(self.clean_streak)} clean steps since"
            )
        if self._starts_chain and self.skipped:
            text += (
                "\nunder chain.update a skip only zeroes the gradients, so momentum and weight "
                "decay still moved the parameters; apply_gradients skips the whole chain"
            )
        if self.unscaled_overflow or self.over_limit:
            cause = "passed skip_above" if self.over_limit else "overflowed only when unscaled"
            text += f"; the norm {cause}"
        return text


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def _state_bytes(guard: LossScaleState) -> dict[str, int]:
    known = _bytes(list(moments_in(guard.inner_state).values()))
    return {
        "master": _bytes(guard.master),
        "moments": known,
        "other": _bytes((guard.inner_state, earlier_of(guard))) - known,
        "loss_scale": _bytes((guard.scale, guard.tally, guard.fault, guard.monitor)),
    }


def stats(state: PyTree) -> Stats:
    """Returns the statistics in an optimizer state. It works under `jit`.

    Args:
      state: An optimizer state from `with_loss_scale`, or a train state that holds one.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.1))
      >>> state = tx.init({"bias": 0.0, "kernel": 1.0})
      >>> _, state = tx.update({"bias": 1.0, "kernel": jnp.inf}, state)
      >>> stats = jms.stats(state)
      >>> int(stats.skipped), float(stats.loss_scale), stats.first_bad_path
      (1, 32768.0, 'kernel')
    """
    guard = find_guard(state)
    tally, fault = guard.tally._asdict(), guard.fault._asdict()
    steps, skipped = jnp.asarray(tally["steps"]), jnp.asarray(tally["skipped"])
    rate = skipped.astype(jnp.float32) / jnp.maximum(steps, 1).astype(jnp.float32)
    result = Stats(
        loss_scale=guard.scale.loss_scale,
        applied=steps - skipped,
        overflow_rate=rate,
        success_rate=1 - rate,
        **{name: value for name, value in (tally | fault).items() if name in Stats._fields},
    )
    result._path, result._scale = guard.fault.first_bad_path, guard.scale
    result._starts_chain = is_bare(guard)
    result.state_bytes = _state_bytes(guard)
    return result


class TrainingStuckError(RuntimeError, FloatingPointError):
    """Raised by `check` when every step is skipped and a lower scale will not help."""


def _warn_of_a_high_fixed_scale(guard: LossScaleState, patience: int) -> None:
    scale, tally, fault = guard.scale, guard.tally, guard.fault
    is_high = (scale.backoff_factor >= 1) & (scale.loss_scale > 1)
    overflows = (fault.nan_leaves + fault.inf_leaves > 0) & (tally.skipped > tally.steps // 2)
    found = np.ravel(is_high & overflows & (tally.skipped >= patience))
    if found.any():
        at = lambda x: np.ravel(x)[found.argmax()]
        warnings.warn(
            f"{at(tally.skipped)} of {at(tally.steps)} steps overflowed with the loss scale fixed "
            f"at {at(scale.loss_scale):g}. Lower it, or use a DynamicLossScale.",
            stacklevel=3,
        )


def check(state: PyTree, *, patience: int = 10) -> None:
    """Raises if training is stuck, which means that every step is being skipped.

    Call it outside `jit`, and only now and then, because it waits for the device. Skips while the
    scale is still coming down are normal, and do not raise. It warns if a static scale is so high
    that most steps, and at least `patience` of them, have overflowed.

    Args:
      state: An optimizer state from `with_loss_scale`.
      patience: How many skips in a row at the lowest possible scale count as stuck. Twenty times
        as many count as stuck at any scale.

    Raises:
      TrainingStuckError: With the cause, the first bad leaf and what to do.
      ValueError: If the state holds a value that no run could reach, such as a NaN scale.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.1), jms.NoOpLossScale())
      >>> state = tx.init({"w": 1.0})
      >>> for _ in range(10):
      ...     _, state = tx.update({"w": jnp.nan}, state)
      >>> try:
      ...     jms.check(state)
      ... except jms.TrainingStuckError as error:
      ...     print(error)  # doctest: +ELLIPSIS
      Training is stuck: the last 10 steps were skipped, ... The gradients are NaN, first in 'w'...
    """
    if patience < 1:
        raise ValueError(f"patience must be at least 1, got {patience}.")
    guard = find_guard(state)
    if isinstance(guard.tally.steps, jax.core.Tracer):
        raise TypeError("check runs on the host. Call it outside jit; inside, use stats(state).")
    scale, tally, fault = jax.device_get((guard.scale, guard.tally, guard.fault))
    guard = guard._replace(scale=scale, tally=tally, fault=fault)
    validate_stored(guard)
    on_floor = np.ravel(tally.floor_streak >= patience)
    stuck = on_floor | np.ravel(tally.skipped_streak >= 20 * patience)
    if not stuck.any():
        _warn_of_a_high_fixed_scale(guard, patience)
        return
    run = int(stuck.argmax())  # A state from vmap or pmap holds several runs.
    raise TrainingStuckError(_why_stuck(guard, run, on_floor=bool(on_floor[run])))


def _why_stuck(guard: LossScaleState, run: int, *, on_floor: bool) -> str:
    scale, tally, fault = guard.scale, guard.tally, guard.fault
    at = lambda x: np.ravel(x)[run]
    leaf = printable(decode_name(fault.first_bad_path.reshape(-1, NAME_BYTES)[run]))
    is_fixed = at(scale.backoff_factor) >= 1
    where = "fixed at" if is_fixed else "stuck at its floor of" if on_floor else "down to"
    norm = at(tally.grad_norm)
    if np.isfinite(norm):
        where = "at"
        cause = (
            f"The gradients are finite, but their norm of {norm:g} is over skip_above, and is "
            f"largest in {leaf!r}. Raise skip_above, or go back to an earlier checkpoint."
        )
    elif at(fault.nan_leaves) and not (is_fixed and at(scale.loss_scale) > 1):
        cause = (
            f"The gradients are NaN, first in {leaf!r}. Loss scaling cannot cure this: look for "
            "bad input data, or an overflow or invalid operation in the forward pass."
        )
    else:
        kind = "NaN" if at(fault.nan_leaves) else "infinite"
        lower = "Use a DynamicLossScale" if is_fixed else "Lower min_loss_scale"
        cause = (
            f"The gradients are {kind}, first in {leaf!r}. {lower} or the learning rate, or use "
            "autocast(..., per_matmul_scale=True) or bfloat16."
        )
    return (
        f"Training is stuck: the last {at(tally.skipped_streak)} steps were skipped, with the loss "
        f"scale {where} {at(scale.loss_scale):g}. {cause}"
        + ("" if np.isfinite(norm) else " jmp_scale.explain_overflow names the line.")
    )
