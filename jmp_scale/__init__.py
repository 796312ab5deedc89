"""Mixed-precision training for JAX, Flax and optax."""

from jmp_scale._autocast.api import autocast, full_precision
from jmp_scale._autocast.layer import per_layer_scale
from jmp_scale._autocast.memory import saved_bytes
from jmp_scale._diagnose.audit import audit, audit_function
from jmp_scale._diagnose.layers import layer_report
from jmp_scale._diagnose.overflow import explain_overflow
from jmp_scale._diagnose.profile import profile
from jmp_scale._diagnose.ranges import round_trip
from jmp_scale._precision.casts import cast_to_full, cast_to_half
from jmp_scale._precision.formats import half_dtype, number_format
from jmp_scale._precision.policy import Policy, get_policy
from jmp_scale._scaling.checkpoint import load_state_dict, state_dict, wrap_state
from jmp_scale._scaling.edit import reset_loss_scale, reset_stats, set_loss_scale, share_loss_scale
from jmp_scale._scaling.finite import all_finite, select_tree
from jmp_scale._scaling.gradients import (
    accumulate_scaled_grad,
    scale_loss,
    unscale,
    value_and_scaled_grad,
)
from jmp_scale._scaling.master import master_weights, sync_master_weights
from jmp_scale._scaling.scales import DynamicLossScale, LossScale, NoOpLossScale, StaticLossScale
from jmp_scale._scaling.stats import TrainingStuckError, check, stats
from jmp_scale._scaling.transform import apply_gradients, keep_if_finite, with_loss_scale
from jmp_scale._training.config import Config
from jmp_scale._training.step import make_train_step

__version__ = "0.1.0"

__all__ = [
    "Config",
    "DynamicLossScale",
    "LossScale",
    "NoOpLossScale",
    "Policy",
    "StaticLossScale",
    "TrainingStuckError",
    "accumulate_scaled_grad",
    "all_finite",
    "apply_gradients",
    "audit",
    "audit_function",
    "autocast",
    "cast_to_full",
    "cast_to_half",
    "check",
    "explain_overflow",
    "full_precision",
    "get_policy",
    "half_dtype",
    "keep_if_finite",
    "layer_report",
    "load_state_dict",
    "make_train_step",
    "master_weights",
    "number_format",
    "per_layer_scale",
    "profile",
    "reset_loss_scale",
    "reset_stats",
    "round_trip",
    "saved_bytes",
    "scale_loss",
    "select_tree",
    "set_loss_scale",
    "share_loss_scale",
    "state_dict",
    "stats",
    "sync_master_weights",
    "unscale",
    "value_and_scaled_grad",
    "with_loss_scale",
    "wrap_state",
]
