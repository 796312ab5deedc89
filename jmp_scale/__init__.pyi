# The one list of public names. Type checkers read it, and so does __init__.py at run time.

from . import dynamics as dynamics, flax as flax, tuning as tuning
from ._autocast.api import autocast as autocast, full_precision as full_precision
from ._autocast.layer import per_layer_scale as per_layer_scale
from ._autocast.memory import saved_bytes as saved_bytes
from ._autocast.opaque import narrow_inputs as narrow_inputs
from ._calibrate.api import calibrate as calibrate
from ._diagnose.audit import audit as audit, audit_function as audit_function
from ._diagnose.layers import layer_report as layer_report
from ._diagnose.overflow import explain_overflow as explain_overflow
from ._diagnose.profile import profile as profile
from ._diagnose.ranges import round_trip as round_trip
from ._precision.casts import cast_to_full as cast_to_full, cast_to_half as cast_to_half
from ._precision.formats import half_dtype as half_dtype, number_format as number_format
from ._precision.policy import Policy as Policy, get_policy as get_policy
from ._precision.quantize import dequantize as dequantize, quantize as quantize
from ._scaling.accumulate import accumulate_scaled_grad as accumulate_scaled_grad
from ._scaling.checkpoint import load_state_dict as load_state_dict, state_dict as state_dict
from ._scaling.convert import wrap_state as wrap_state
from ._scaling.edit import (
    reset_loss_scale as reset_loss_scale,
    reset_stats as reset_stats,
    set_loss_scale as set_loss_scale,
    share_loss_scale as share_loss_scale,
)
from ._scaling.finite import all_finite as all_finite, select_tree as select_tree
from ._scaling.gradients import (
    scale_loss as scale_loss,
    unscale as unscale,
    value_and_scaled_grad as value_and_scaled_grad,
)
from ._scaling.scales import (
    DynamicLossScale as DynamicLossScale,
    LossScale as LossScale,
    NoOpLossScale as NoOpLossScale,
    StaticLossScale as StaticLossScale,
)
from ._scaling.stats import TrainingStuckError as TrainingStuckError, check as check, stats as stats
from ._scaling.storage.master import (
    master_weights as master_weights,
    sync_master_weights as sync_master_weights,
)
from ._scaling.transform import (
    apply_gradients as apply_gradients,
    keep_if_finite as keep_if_finite,
    with_loss_scale as with_loss_scale,
)
from ._targets.api import estimate as estimate
from ._training.config import Config as Config
from ._training.fit import fit as fit
from ._training.step import make_train_step as make_train_step

__version__: str
