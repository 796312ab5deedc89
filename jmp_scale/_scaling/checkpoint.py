"""The loss scale and its statistics as a plain dict, and loading them from one."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmp_scale._common.settings import check_keys, check_version
from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.edit import assign, set_loss_scale
from jmp_scale._scaling.lookup import find_guard, replace_guard
from jmp_scale._scaling.rule import validate
from jmp_scale._scaling.scales import NoOpLossScale
from jmp_scale._scaling.state import (
    NAME_BYTES,
    LossScaleState,
    decode_name,
    encode_names,
    validate_stored,
)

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


def _plain(name: str, array: ArrayLike) -> bool | int | float | str:
    rows = np.asarray(array).reshape(-1, NAME_BYTES if name == "first_bad_path" else 1)
    if any(row.tobytes() != rows[0].tobytes() for row in rows):  # pmap keeps equal copies.
        raise ValueError(f"state holds several runs, whose {name} differs. Index it to pick one.")
    if name == "first_bad_path":
        return decode_name(rows[0])
    value = rows[0].item()
    return value if math.isfinite(value) else str(value)


def state_dict(state: PyTree) -> dict[str, Any]:
    """Returns the scale, its settings and the statistics as a versioned dict that JSON can hold.

    It is not a whole checkpoint: the wrapped optimizer's state, the master weights and the monitor
    are left out. To keep those, save `state` itself, as you would any pytree.

    Args:
      state: An optimizer state from `with_loss_scale`.

    Examples:
      >>> import optax
      >>> import jmp_scale as jms
      >>> saved = jms.state_dict(jms.with_loss_scale(optax.sgd(0.1)).init(1.0))
      >>> list(saved), saved["scale"]["loss_scale"]
      (['version', 'scale', 'tally', 'fault'], 65536.0)
    """
    guard = find_guard(state)
    parts = {part: getattr(guard, part)._asdict() for part in _PARTS}
    plain = {part: {k: _plain(k, v) for k, v in fields.items()} for part, fields in parts.items()}
    return {"version": VERSION, **plain}


def _parsed(name: str, value: Any, like: jax.Array | np.generic) -> Any:
    if name == "first_bad_path":
        if not isinstance(value, str):
            raise ValueError(f"The state dict's {name!r} must be a string, got {value!r}.")
        return encode_names([value])[0]
    if like.dtype == jnp.bool_:
        if value not in (True, False):
            raise ValueError(f"The state dict's {name!r} must be true or false, got {value!r}.")
        return bool(value)
    try:
        if isinstance(value, bool):
            raise TypeError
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
    validate(loss_scale=value)
    scale["min_loss_scale"] = min(float(scale["min_loss_scale"]), value)
    scale["max_loss_scale"] = max(float(scale["max_loss_scale"]), value)
    return ours


def load_state_dict(state: T, saved: Mapping[str, Any]) -> T:
    """Returns `state` with the scale, settings and statistics in `saved`.

    Args:
      state: An optimizer state from `with_loss_scale`.
      saved: A dict from `state_dict`, or from `torch.amp.GradScaler.state_dict`. That of a
        disabled `GradScaler` is empty, and turns scaling off.

    Examples:
      >>> import json
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.1))
      >>> text = json.dumps(jms.state_dict(jms.set_loss_scale(tx.init(1.0), 512)))
      >>> state = jms.load_state_dict(tx.init(1.0), json.loads(text))
      >>> float(jms.stats(state).loss_scale)
      512.0
    """
    if not isinstance(saved, Mapping):
        raise TypeError(f"saved must be a dict, got {type(saved).__name__}. Parse JSON first.")
    if not saved:
        return set_loss_scale(state, NoOpLossScale())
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
        validate_stored(guard._replace(**parts))
        return guard._replace(**{k: assign(getattr(guard, k), v) for k, v in parts.items()})

    return replace_guard(state, load)
