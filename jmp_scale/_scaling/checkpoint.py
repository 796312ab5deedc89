"""A plain state dict for the loss scale, and adopting states from elsewhere."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jmp_scale._common.settings import check_keys, check_version
from jmp_scale._common.trees import PyTree, cast_like, path_name
from jmp_scale._scaling import rule
from jmp_scale._scaling.edit import assign
from jmp_scale._scaling.lookup import find_guard, is_guard, replace_guard, unbox
from jmp_scale._scaling.state import NAME_BYTES, LossScaleState, decode_name, encode_names

T = TypeVar("T")

VERSION = 1
_PARTS = ("scale", "tally", "fault")
_FROM_TORCH = {
    "scale": "loss_scale",
    "growth_factor": "growth_factor",
    "backoff_factor": "backoff_factor",
    "growth_interval": "period",
    "_growth_tracker": "counter",
}


def _plain(name: str, array: Any) -> Any:
    rows = np.asarray(array).reshape(-1, NAME_BYTES if name == "first_bad_path" else 1)
    if any(row.tobytes() != rows[0].tobytes() for row in rows):  # pmap keeps equal copies.
        raise ValueError(f"state holds several runs, whose {name} differs. Index it to pick one.")
    if name == "first_bad_path":
        return decode_name(rows[0])
    value = rows[0].item()
    return value if math.isfinite(value) else str(value)


def state_dict(state: PyTree) -> dict[str, Any]:
    """Returns the scale, its settings and the statistics as a versioned dict that JSON can hold.

    The wrapped optimizer's state, master weights and monitor are arrays, for a checkpointer.
    """
    guard = find_guard(state)
    parts = {part: getattr(guard, part)._asdict() for part in _PARTS}
    plain = {part: {k: _plain(k, v) for k, v in fields.items()} for part, fields in parts.items()}
    return {"version": VERSION, **plain}


def _parsed(name: str, value: Any, like: Any) -> Any:
    if name == "first_bad_path":
        return encode_names([str(value)])[0]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"The state dict's {name!r} must be a number, got {value!r}.") from None
    if jnp.issubdtype(like.dtype, jnp.floating):
        return number
    if not number.is_integer() or abs(number) >= 2**31:
        raise ValueError(f"The state dict's {name!r} must be a 32-bit integer, got {value!r}.")
    return int(number)


def _from_torch(saved: Mapping[str, Any], state: PyTree) -> dict[str, Any]:
    check_keys("The GradScaler state dict", saved, _FROM_TORCH, required=True)
    ours = state_dict(state)
    scale = ours["scale"]
    scale.update({name: saved[key] for key, name in _FROM_TORCH.items()})
    # GradScaler has no bounds, so ours make room for its scale.
    value = _parsed("scale", saved["scale"], np.float32(0))
    scale["min_loss_scale"] = min(float(scale["min_loss_scale"]), value)
    scale["max_loss_scale"] = max(float(scale["max_loss_scale"]), value)
    return ours


def load_state_dict(state: T, saved: Mapping[str, Any]) -> T:
    """Returns `state` with the scale, settings and statistics in `saved`.

    Args:
      state: An optimizer state from `with_loss_scale`.
      saved: A dict from `state_dict`, or from `torch.amp.GradScaler.state_dict`.
    """
    if not isinstance(saved, Mapping):
        raise TypeError(f"saved must be a dict, got {type(saved).__name__}. Parse JSON first.")
    if "version" not in saved and set(saved) & (set(_FROM_TORCH) - {"scale"}):
        saved = _from_torch(saved, state)
    check_version("The state dict", saved.get("version"), VERSION)
    check_keys("The state dict", saved, ("version", *_PARTS), required=True)

    def load(guard: LossScaleState) -> LossScaleState:
        parts: dict[str, Any] = {}
        for part in _PARTS:
            old = getattr(guard, part)
            check_keys(f"The state dict's {part!r}", saved[part], old._fields, required=True)
            values = {k: _parsed(k, v, getattr(old, k)) for k, v in saved[part].items()}
            parts[part] = old._replace(**values)
        rule.validate_state(parts["scale"])
        return guard._replace(**{k: assign(getattr(guard, k), v) for k, v in parts.items()})

    return replace_guard(state, load)


def wrap_state(tx: optax.GradientTransformation, inner_state: PyTree, params: PyTree) -> Any:
    """Builds a state for `tx` around one saved before the optimizer was wrapped.

    Args:
      tx: `with_loss_scale(optimizer, ...)`.
      inner_state: The state of `optimizer`. Narrow moments are widened if there are master weights.
      params: The parameters that go with it.
    """
    inner_state = unbox(inner_state)
    state: Any = tx.init(unbox(params))
    if not is_guard(state):
        raise TypeError("tx must be with_loss_scale(optimizer), with nothing around it.")
    fresh = state.inner_state
    expected: Any = jax.tree.structure(fresh)
    if expected != jax.tree.structure(inner_state):
        raise ValueError(
            "inner_state is not the state of the optimizer that tx wraps. Wrap the same optimizer, "
            f"clipping included. Expected {expected}, got "
            f"{jax.tree.structure(inner_state)}."
        )
    pairs = zip(jax.tree.leaves_with_path(inner_state), jax.tree.leaves(fresh), strict=True)
    for (path, old), new in pairs:
        if jnp.shape(old) != jnp.shape(new):
            raise ValueError(
                f"inner_state: {path_name(path)!r} has shape {jnp.shape(old)}, but these params "
                f"need {jnp.shape(new)}."
            )
    return state._replace(inner_state=cast_like(inner_state, fresh))
