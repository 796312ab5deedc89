"""Deciding when to change the compute format, and carrying a run across the change."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jmp_scale._precision.recipes import bits_of, format_name
from jmp_scale._scaling.convert import convert_inner_state, inner_in_use
from jmp_scale._scaling.storage.master import master_weights
from jmp_scale._training.step import StepState
from jmp_scale.tuning._measure import Sample, Tuner, mean, quality

_NARROW_TO_WIDE = (
    *("nvfp4", "int8", "float8_e4m3fn", "float8_rowwise", "mxfp8"),
    *("float16", "bfloat16", "float32"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionTuner(Tuner):
    """The settings and state of `tune_precision`. It is immutable.

    Attributes:
      dtype: The compute format to use now.
      allowed: The formats to choose from: dtypes, or recipes such as `"int8"`.
      max_memory: The tuner moves to fewer bits when mean memory use passes this share.
      min_quality: The tuner moves to a wider format when quality falls under this. Quality is the
        share of steps that were applied, times one minus the relative rise of the loss.
      max_skipping: The tuner moves to a wider format after this many samples in a row with skips.
      rejected: Formats that were left for a wider one. The tuner does not narrow to them again.
      window: The most samples that a mean is taken over.
      cool_down: How many samples to ignore at the start and after each change.
      min_samples: How many samples a decision needs after the cool-down.
      changes: The log of changes, each with `sample`, `old`, `new` and `reason`.
    """

    dtype: Any = "float32"
    allowed: Sequence[Any] = ("float16", "bfloat16", "float32")
    max_memory: float = 0.8
    min_quality: float = 0.9
    max_skipping: int = 10
    rejected: tuple[str, ...] = ()
    window: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_shares("max_memory", "min_quality")
        dtype, names = format_name(self.dtype), set(map(format_name, self.allowed))
        if dtype not in names or not names <= set(_NARROW_TO_WIDE):
            raise ValueError(f"allowed must hold dtype ({dtype}), and be among {_NARROW_TO_WIDE}.")
        if not 1 <= self.max_skipping <= self.window:
            raise ValueError(f"max_skipping must be from 1 to window, got {self.max_skipping}.")
        vars(self).update(dtype=dtype, allowed=tuple(n for n in _NARROW_TO_WIDE if n in names))


def tune_precision(tuner: PrecisionTuner, sample: Sample) -> PrecisionTuner:
    """Returns the tuner after one more sample.

    It only decides. When its `dtype` changes, build a step for that format, and carry the run over
    with `switch_precision`.

    Args:
      tuner: The tuner so far.
      sample: The latest measurement.

    Examples:
      >>> from jmp_scale import tuning
      >>> tuner = tuning.PrecisionTuner(dtype="float16", cool_down=0)
      >>> for _ in range(10):
      ...     tuner = tuning.tune_precision(tuner, tuning.Sample(skipped=True))
      >>> tuner.dtype, tuner.changes[-1].reason
      ('bfloat16', 'overflows persisted for 10 samples')
    """
    tuner = tuner._add_sample(sample)
    samples, position = tuner.samples, tuner.allowed.index(tuner.dtype)
    is_ready, trouble = len(samples) >= tuner.min_samples, None
    if sum(s.skipped > 0 for s in samples[-tuner.max_skipping :]) == tuner.max_skipping:
        trouble = f"overflows persisted for {tuner.max_skipping} samples"
    elif is_ready and (score := quality(samples)) < tuner.min_quality:
        trouble = f"quality {score:.2f} is under {tuner.min_quality}"
    if trouble:
        wider = tuner.allowed[position + 1 :]
        if wider:
            return tuner._change(
                "dtype", wider[0], trouble, rejected=(*tuner.rejected, tuner.dtype)
            )
        return tuner
    memory, width = mean(samples, "memory") or 0.0, bits_of(tuner.dtype)
    narrower = [n for n in tuner.allowed if bits_of(n) < width and n not in tuner.rejected]
    if is_ready and memory > tuner.max_memory and narrower:
        reason = f"memory use {memory:.2f} is over {tuner.max_memory}"
        return tuner._change("dtype", narrower[-1], reason)
    return tuner


def switch_precision(state: StepState, init: Callable[..., StepState]) -> StepState:
    """Carries a run over to a step that was built for another precision.

    The parameters, with the digits that their master weights hold, are kept. So are the optimizer's
    state, the model's state and the statistics. The loss scale starts afresh from the new config.

    Args:
      state: The state of the old step.
      init: The `init` of the new step, from `make_train_step` with the same optimizer.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> from jmp_scale import tuning
      >>> loss_fn, adam = lambda w, x: jnp.sum(x @ w), optax.adam(0.1)
      >>> old = jms.make_train_step(jms.Config.preset("float16"), loss_fn, adam)
      >>> new = jms.make_train_step(jms.Config.preset("bfloat16"), loss_fn, adam)
      >>> state, _ = jax.jit(old.step)(old.init(jnp.ones(2)), jnp.ones((1, 2)))
      >>> stats = jms.stats(tuning.switch_precision(state, new.init))
      >>> int(stats.steps), float(stats.loss_scale)
      (1, 1.0)
    """
    old = state.opt_state
    new = init(master_weights(old, state.params), state.model_state)
    carried = new.opt_state._replace(
        inner_state=convert_inner_state(inner_in_use(old), new.opt_state, new.params),
        tally=old.tally._replace(floor_streak=jnp.zeros_like(old.tally.floor_streak)),
        fault=old.fault,
    )
    if old.monitor is not None and carried.monitor is not None:
        carried = carried._replace(monitor=old.monitor)
    return new._replace(opt_state=carried)
