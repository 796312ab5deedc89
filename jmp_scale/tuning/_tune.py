"""Advancing both tuners at once."""

from jmp_scale.tuning._batch import BatchTuner, tune_batch_size
from jmp_scale.tuning._measure import Sample
from jmp_scale.tuning._precision import PrecisionTuner, tune_precision


def tune(
    precision: PrecisionTuner, batch: BatchTuner, sample: Sample
) -> tuple[PrecisionTuner, BatchTuner]:
    """Gives one sample to both tuners, through `tune_precision` and `tune_batch_size`.

    Args:
      precision: The precision tuner so far.
      batch: The batch-size tuner so far.
      sample: The latest measurement.

    Returns:
      The two new tuners, in the same order.

    Examples:
      >>> from jmp_scale import tuning
      >>> precision, batch = tuning.PrecisionTuner(), tuning.BatchTuner(devices=1)
      >>> for _ in range(40):
      ...     precision, batch = tuning.tune(precision, batch, tuning.Sample(memory=0.95))
      >>> precision.dtype, batch.size
      ('bfloat16', 24)
    """
    if not (isinstance(precision, PrecisionTuner) and isinstance(batch, BatchTuner)):
        raise TypeError(
            f"The order is tune(precision, batch, sample), got a {type(precision).__name__} and a "
            f"{type(batch).__name__}."
        )
    return tune_precision(precision, sample), tune_batch_size(batch, sample)
