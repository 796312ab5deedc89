"""Choosing precision and batch size from measurements, with pure functions on the host."""

from jmp_scale.tuning._batch import BatchTuner, tune_batch_size
from jmp_scale.tuning._measure import Sample
from jmp_scale.tuning._memory import memory_use
from jmp_scale.tuning._precision import PrecisionTuner, switch_precision, tune_precision
from jmp_scale.tuning._report import report
from jmp_scale.tuning._tune import tune

__all__ = [
    "BatchTuner",
    "PrecisionTuner",
    "Sample",
    "memory_use",
    "report",
    "switch_precision",
    "tune",
    "tune_batch_size",
    "tune_precision",
]
