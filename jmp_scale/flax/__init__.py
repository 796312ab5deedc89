"""Training state for Flax: batch statistics roll back with a skipped step."""

from jmp_scale.flax._linen import TrainState
from jmp_scale.flax._nnx import Optimizer

__all__ = ["Optimizer", "TrainState"]
