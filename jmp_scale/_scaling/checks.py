"""Checking the settings of `with_loss_scale`, and that a state and its arrays agree with them."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
import optax

from jmp_scale._common.trees import PyTree, is_narrow
from jmp_scale._scaling.leaves import Layout, Leaves
from jmp_scale._scaling.lookup import (
    CLIP_ACCUMULATED,
    HOW_TO_SWITCH,
    instances,
    is_bare,
    takes_per_example_gradients,
)
from jmp_scale._scaling.state import LossScaleState, Master16, Master24
from jmp_scale._scaling.storage import master as masters, moments, split
from jmp_scale._scaling.storage.freezing import Inner, frozen_leaves

_CLIP_EXAMPLES = (
    "max_norm would clip all the examples together, so that each affects the others, which "
    "defeats differential privacy. Pass max_norm=None: optax.contrib.dpsgd clips each example."
)


def checked_max_norm(max_norm: float | None) -> float | None:
    if max_norm is None or isinstance(max_norm, jax.core.Tracer):
        return max_norm
    if isinstance(max_norm, str | bool | list | dict) or not 0 < float(max_norm) <= math.inf:
        raise ValueError(f"max_norm must be positive, or None for no clipping, got {max_norm!r}.")
    return float(max_norm)


def checked_skip_above(limit: float | None, skip_nonfinite: bool) -> float | None:
    if limit is None:
        return None
    if isinstance(limit, str | bool | list | dict) or not 0 < float(limit) < math.inf:
        raise ValueError(f"skip_above must be positive and finite, or None, got {limit!r}.")
    if not skip_nonfinite:
        raise ValueError("skip_above skips steps, so it needs skip_nonfinite=True.")
    return float(limit)


def check_bits(master_bits: int, moment_bits: int, master_weights: bool) -> None:
    for name, bits, allowed in (
        ("master_bits", master_bits, (32, 24, 16)),
        ("moment_bits", moment_bits, (32, 16, 8)),
    ):
        if not isinstance(bits, numbers.Integral) or bits not in allowed:
            raise ValueError(f"{name} must be one of {allowed}, got {bits!r}.")
    if master_bits < 32 and not master_weights:
        raise ValueError(
            f"master_bits={master_bits} says how to keep master weights, but master_weights=False "
            "turns them off. Leave out one of the two."
        )


def check_inner(inner_state: PyTree, *, clips: bool) -> None:
    """Refuses the optimizers that cannot be wrapped, which are known only by their states."""
    if instances(inner_state, LossScaleState):
        raise ValueError("inner already holds with_loss_scale. Use it once, outermost.")
    if clips and instances(inner_state, optax.MultiStepsState):
        raise ValueError(CLIP_ACCUMULATED)
    if clips and takes_per_example_gradients(inner_state):
        raise ValueError(_CLIP_EXAMPLES)


def refuse_narrow_in_bare_link(layout: Layout, params: Leaves) -> None:
    for name, param in zip(layout.names, params, strict=True):
        if is_narrow(param):
            raise ValueError(
                f"The parameter {name!r} is narrower than float32 and needs a master "
                "copy, which a bare link cannot keep. Wrap the optimizer instead: "
                "with_loss_scale(optax.adamw(...)). Or pass master_weights=False."
            )


def check_16_bit(layout: Layout, params: Leaves, master_bits: int) -> None:
    narrow = {n: p.dtype for n, p in zip(layout.names, params, strict=True) if is_narrow(p)}
    if params and not narrow:
        raise ValueError(
            f"master_bits={master_bits} needs parameters in bfloat16 or float16, but none is. Cast "
            "them, as with optax.tree.cast(params, jnp.bfloat16), or leave master_bits at 32."
        )
    for name, dtype in narrow.items():
        if dtype not in split.REMAINDERS:
            raise ValueError(
                f"master_bits={master_bits} needs parameters in bfloat16 or float16, but {name!r} "
                f"is {dtype}. Cast it, or leave master_bits at 32."
            )


def check_widths(state: LossScaleState, master_bits: int, moment_bits: int) -> None:
    # A moment that the optimizer adds to its state during a run stays in float32.
    widths = map(moments.bits_of, moments.moments_in(state.inner_state).values())
    for name, made, given in (
        ("master_bits", masters.bits_of(state.master), master_bits),
        ("moment_bits", min(widths, default=moment_bits), moment_bits),
    ):
        if made != given:
            raise ValueError(
                f"state was made with {name}={made}, but this transformation has {name}={given}. "
                f"{HOW_TO_SWITCH}"
            )


def check_state(state: object, *, bare: bool, master_weights: bool, monitor: bool) -> None:
    if not isinstance(state, LossScaleState):
        raise TypeError(
            f"state must come from this transformation's init, got {type(state).__name__}. "
            "The order is (grads, state, params). Convert a plain optimizer's state with "
            "jmp_scale.wrap_state."
        )
    if bare != is_bare(state):
        ours, theirs = ("no", "an") if bare else ("an", "no")
        raise ValueError(
            f"This with_loss_scale wraps {ours} optimizer, but state comes from one that wraps "
            f"{theirs} optimizer. Pass the same inner as then, or start from tx.init(params)."
        )
    if monitor != (state.monitor is not None):
        raise ValueError(
            f"state was made with monitor={not monitor}, but this transformation has "
            f"monitor={monitor}. {HOW_TO_SWITCH}"
        )
    if state.master is not None and not master_weights:
        raise ValueError(
            "state holds master copies, but this transformation has master_weights=False. "
            f"{HOW_TO_SWITCH}"
        )


def check_master_copies(
    state: LossScaleState, layout: Layout, params: Leaves, inner: Inner
) -> None:
    """Without its copy, a narrow parameter would round every small update away."""
    if is_bare(state):
        refuse_narrow_in_bare_link(layout, params)
    if isinstance(state.master, Master16):
        return check_16_bit(layout, params, 16)
    copies, has_remainders = (
        masters.copies_in(state.master, layout),
        isinstance(state.master, Master24),
    )
    frozen = functools.cache(lambda: frozen_leaves(inner, layout, params))
    for i, (name, param, copy) in enumerate(zip(layout.names, params, copies, strict=True)):
        if has_remainders and copy is not None and split.PARAMETERS[copy.dtype] != param.dtype:
            raise ValueError(
                f"The parameter {name!r} is {param.dtype}, but state was made for "
                f"{split.PARAMETERS[copy.dtype]}. {HOW_TO_SWITCH}"
            )
        if copy is None and is_narrow(param) and i not in frozen():
            raise ValueError(
                f"The parameter {name!r} is {param.dtype}, but state has no master copy of it: it "
                "was made for float32 or frozen parameters, or with master_weights=False. Make the "
                "copies with state = jmp_scale.sync_master_weights(state, params). If the "
                "optimizer's own state is narrow too, jmp_scale.wrap_state(tx, state, params) also "
                "widens that."
            )
        if copy is not None and jnp.shape(copy) != param.shape:
            raise ValueError(
                f"The parameter {name!r} has shape {param.shape}, but its master copy has "
                f"{jnp.shape(copy)}. Pass the parameters that this state trains."
            )


def wrong_shape(name: str, grad: tuple[int, ...], param: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"The gradient {name!r} has shape {grad}, but its parameter has {param}. Average "
        "per-device gradients first. Per-example gradients need a leading axis, and an optimizer "
        "that combines them, such as optax.contrib.dpsgd."
    )


def check_gradients(layout: Layout, grads: Leaves, params: Leaves, *, clips: bool) -> None:
    """Allows extra leading axes, which the optimizer must then remove."""
    for name, grad, param in zip(layout.names, grads, params, strict=True):
        extra = grad.ndim - param.ndim
        if extra < 0 or grad.shape[extra:] != param.shape:
            raise wrong_shape(name, grad.shape, param.shape)
        if extra and clips:
            raise ValueError(f"{wrong_shape(name, grad.shape, param.shape)} {_CLIP_EXAMPLES}")
