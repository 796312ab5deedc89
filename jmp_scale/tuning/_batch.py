"""Deciding when to change the batch size."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jmp_scale._training.fit import DoesNotFitError, FittedStep, fit
from jmp_scale.tuning._measure import Sample, Tuner, mean


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchTuner(Tuner):
    """The settings and state of `tune_batch_size`. It is immutable.

    Attributes:
      size: The batch size to use now. The value that you give is rounded to the nearest of `sizes`.
      min_size: The smallest size.
      max_size: The largest size.
      devices: A number that divides every size. The default is the device count.
      sizes: The sizes to choose from. The default is `devices` times 1, 2, 3, 4, 6, 8, 12 and so
        on. Each size costs one compilation.
      min_change: The smallest change, as a share of the size.
      max_memory: The size shrinks when mean memory use passes this share. It grows only if memory
        use would stay within it.
      min_throughput: After growing, the size goes back if throughput falls under this share of
        `best_throughput`.
      best_throughput: The best throughput at the smaller sizes. The tuner sets it.
      too_slow: A size that lost throughput. Neither it nor a larger one is tried again. The tuner
        sets it.
      window: The most samples that a mean is taken over.
      cool_down: How many samples to ignore at the start and after each change.
      min_samples: How many samples a decision needs after the cool-down.
      changes: The log of changes, each with `sample`, `old`, `new` and `reason`.
    """

    size: int = 32
    min_size: int = 8
    max_size: int = 128
    devices: int = dataclasses.field(default_factory=jax.device_count)
    sizes: Sequence[int] = ()
    min_change: float = 0.1
    max_memory: float = 0.85
    min_throughput: float = 0.9
    best_throughput: float = 0.0
    too_slow: float = math.inf
    window: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_shares("min_change", "max_memory", "min_throughput")
        if self.devices < 1 or self.min_size < 1:
            raise ValueError(
                f"devices ({self.devices}) and min_size ({self.min_size}) must be at least 1."
            )
        if not self.min_size <= self.size <= self.max_size:
            raise ValueError(
                f"size ({self.size}) must be from min_size ({self.min_size}) to max_size "
                f"({self.max_size}). Set those too."
            )
        fits = lambda n: self.min_size <= n <= self.max_size and n % self.devices == 0
        defaults = (
            self.devices * m << k for m in (1, 3) for k in range(self.max_size.bit_length())
        )
        sizes = sorted({*self.sizes} or filter(fits, {self.size, *defaults}))
        if not sizes or not all(map(fits, sizes)):
            raise ValueError(
                f"sizes must be multiples of devices ({self.devices}) from min_size to max_size, "
                f"and there must be one. Got {sizes}."
            )
        vars(self).update(sizes=tuple(sizes), size=min(sizes, key=lambda n: abs(n - self.size)))

    def fit(
        self, step: Callable[..., Any], args_for: Callable[[int], Sequence[object]], **options: Any
    ) -> tuple["BatchTuner", FittedStep]:
        """Drops the sizes at which no plan fits, so that the run never tries them.

        Args:
          step: The training step.
          args_for: Gives the step's arguments, or their shapes, for a batch size.
          **options: The other arguments of `jmp_scale.fit`.

        Returns:
          The tuner, and the step as it is fitted for the largest size that is left.
        """
        fitted, low, high = fit(step, *args_for(self.sizes[0]), **options), 0, len(self.sizes) - 1
        while low < high:
            middle = (low + high + 1) // 2
            try:
                fitted, low = fit(step, *args_for(self.sizes[middle]), **options), middle
            except DoesNotFitError:
                high = middle - 1
        sizes = self.sizes[: low + 1]
        changes = {"sizes": sizes, "max_size": sizes[-1], "size": min(self.size, sizes[-1])}
        return dataclasses.replace(self, **changes), fitted  # type: ignore[arg-type]


def tune_batch_size(tuner: BatchTuner, sample: Sample) -> BatchTuner:
    """Returns the tuner after one more sample. Use its `size` for the next batch.

    The learning rate is not adjusted with the size.

    Args:
      tuner: The tuner so far.
      sample: The latest measurement. The size shrinks on `memory` alone, but grows only if the
        samples have `throughput` too.

    Examples:
      >>> from jmp_scale import tuning
      >>> tuner = tuning.BatchTuner(size=32, devices=1, cool_down=0, min_samples=1)
      >>> tuner = tuning.tune_batch_size(tuner, tuning.Sample(memory=0.95))
      >>> tuner.size, tuner.changes[-1].reason
      (24, 'memory use 0.95 is over 0.85')
    """
    tuner = tuner._add_sample(sample)
    if len(tuner.samples) < tuner.min_samples:
        return tuner
    size, sizes = tuner.size, tuner.sizes
    memory, throughput = mean(tuner.samples, "memory"), mean(tuner.samples, "throughput")
    if memory is not None and memory > tuner.max_memory:
        smaller = max(
            (n for n in sizes if n < size and n <= size * (1 - tuner.min_change)), default=sizes[0]
        )
        if smaller == size:
            return tuner
        reason = f"memory use {memory:.2f} is over {tuner.max_memory}"
        return tuner._change("size", smaller, reason, best_throughput=0.0)
    if memory is None or throughput is None:
        return tuner
    if throughput < tuner.min_throughput * tuner.best_throughput:
        reason = f"throughput fell to {throughput / tuner.best_throughput:.2f} of its best"
        back = tuner.changes[-1].old
        return tuner._change("size", back, reason, too_slow=size, best_throughput=0.0)
    larger = min(
        (n for n in sizes if n > size and n >= size * (1 + tuner.min_change)), default=sizes[-1]
    )
    # Taking all memory to grow with the batch errs on the safe side, so the size does not swing.
    if size < larger < tuner.too_slow and memory * larger / size <= tuner.max_memory:
        reason = f"memory use {memory:.2f} leaves room, and throughput holds"
        best = max(throughput, tuner.best_throughput)
        return tuner._change("size", larger, reason, best_throughput=best)
    return tuner
