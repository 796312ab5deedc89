"""Mixed-precision training for JAX, Flax and optax."""

from jmp_scale._autocast.api import autocast, full_precision
from jmp_scale._autocast.layer import per_layer_scale
from jmp_scale._autocast.memory import saved_bytes
from jmp_scale._precision.casts import cast_to_full, cast_to_half
from jmp_scale._precision.formats import half_dtype, number_format
from jmp_scale._precision.policy import Policy, get_policy
from jmp_scale._scaling.edit import reset_loss_scale, reset_stats, set_loss_scale
from jmp_scale._scaling.finite import all_finite, select_tree
from jmp_scale._scaling.gradients import scale_loss, unscale, value_and_scaled_grad
from jmp_scale._scaling.scales import DynamicLossScale, LossScale, NoOpLossScale, StaticLossScale
from jmp_scale._scaling.stats import TrainingStuckError, check, stats
from jmp_scale._scaling.transform import apply_gradients, keep_if_finite, with_loss_scale

__version__ = "0.1.0"

__all__ = [
    "DynamicLossScale",
    "LossScale",
    "NoOpLossScale",
    "Policy",
    "StaticLossScale",
    "TrainingStuckError",
    "all_finite",
    "apply_gradients",
    "autocast",
    "cast_to_full",
    "cast_to_half",
    "check",
    "full_precision",
    "get_policy",
    "half_dtype",
    "keep_if_finite",
    "number_format",
    "per_layer_scale",
    "reset_loss_scale",
    "reset_stats",
    "saved_bytes",
    "scale_loss",
    "select_tree",
    "set_loss_scale",
    "stats",
    "unscale",
    "value_and_scaled_grad",
    "with_loss_scale",
]
