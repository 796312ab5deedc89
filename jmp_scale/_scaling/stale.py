"""Refusing gradients whose scale was read before the step, as by a function that is built once."""

import threading
import weakref
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jmp_scale._common.trees import is_traced

_MESSAGE = (
    "These gradients have an earlier loss scale than this state. value_and_scaled_grad(fun, state) "
    "reads the scale at once, so move that call into the step, and pass it the step's state."
)


class _Latest(threading.local):
    """The latest gradients.

    Attributes:
      trace: The trace in which they were computed.
      is_baked: Whether all gradients there have a changing scale as a constant.
      first: Outside any trace, their first array.
      scale: The scale of that array.
    """

    trace: object = None
    is_baked: bool = False
    first: Any = staticmethod(lambda: None)
    scale: Any = None


_latest = _Latest()


def note(scale: jax.Array, is_baked: bool, gradients: object = None) -> None:
    """Records a use of the `scale`, which `is_baked` if it is dynamic and not traced."""
    trace, leaves = get_opaque_trace_state(), jax.tree.leaves(gradients)
    _latest.is_baked = is_baked and (_latest.is_baked or _latest.trace != trace)
    _latest.trace = trace
    if is_baked and leaves and isinstance(leaves[0], jax.Array) and not is_traced(leaves[0]):
        _latest.first, _latest.scale = weakref.ref(leaves[0]), scale


def check(gradients: object, scale: jax.Array) -> None:
    """Raises if an update with this `scale` is sure to get gradients with another, now or later."""
    if is_traced(scale):
        is_stale = _latest.is_baked and _latest.trace == get_opaque_trace_state()
    else:
        is_latest = any(x is _latest.first() for x in jax.tree.leaves(gradients)[:1])
        is_stale = is_latest and scale is not _latest.scale and np.any(scale != _latest.scale)
    if is_stale:
        raise ValueError(_MESSAGE)
