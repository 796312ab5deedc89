"""Reading the per-layer monitor."""

import dataclasses

import jax
import numpy as np

from jmp_scale._common.report import Report, table
from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.lookup import find_guard
from jmp_scale._scaling.monitor import HISTORY
from jmp_scale._scaling.state import decode_name


@dataclasses.dataclass(frozen=True)
class Layer:
    """The recent gradients of one layer. Leaves with the same parent make a layer.

    Attributes:
      name: The path that its leaves share. In a scanned stack the depth follows, as in `block[3]`.
      norms: Its unscaled gradient norms in the last 50 finite steps, oldest first.
      mean_norm: Their mean, or None before the first finite step.
      overflows: The number of steps in which its gradient was not finite.
      underflows: The number of non-zero values in its scaled gradients that float16 would round to
        zero.
      flag: `"exploding"`, `"vanishing"` or None.
    """

    name: str
    norms: tuple[float, ...]
    mean_norm: float | None
    overflows: int
    underflows: int
    flag: str | None


def _severity(layer: Layer) -> tuple[int, bool, float, int]:
    norm, explodes = layer.mean_norm or 0.0, layer.flag == "exploding"
    size = norm if explodes else 1 / (1 + norm) if layer.flag else 0.0
    return layer.overflows, explodes, size, layer.underflows


@dataclasses.dataclass(frozen=True)
class LayerReport(Report):
    """What `layer_report` returns. Printing it shows the worst layers first.

    Attributes:
      layers: A `Layer` for each layer, in the parameters' order.
    """

    layers: tuple[Layer, ...]

    def __str__(self) -> str:
        ranked = sorted(self.layers, key=_severity, reverse=True)
        rows = [(x.name, x.mean_norm, x.overflows, x.underflows, x.flag or "") for x in ranked]
        return table(("layer", "mean norm", "overflows", "underflows", "flag"), rows)


def layer_report(state: PyTree, *, exploding: float = 10.0, vanishing: float = 0.01) -> LayerReport:
    """Shows which layers have exploding, vanishing or overflowing gradients.

    It reads the record that `with_loss_scale(..., monitor=True)` keeps in the optimizer state. It
    runs on the host, so call it outside `jax.jit`.

    Args:
      state: The optimizer state.
      exploding: A layer whose mean gradient norm is over this is flagged as exploding.
      vanishing: A layer whose mean gradient norm is under this is flagged as vanishing.

    Returns:
      A `LayerReport`.

    Raises:
      ValueError: If the optimizer was made without `monitor`.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> params = {"body": {"w": jnp.ones(4)}, "head": {"w": jnp.ones(4)}}
      >>> loss = lambda p: jnp.sum(p["body"]["w"] + 50 * p["head"]["w"])
      >>> tx = jms.with_loss_scale(optax.sgd(0.1), monitor=True)
      >>> @jax.jit
      ... def step(params, state):
      ...     _, grads = jms.value_and_scaled_grad(loss, state)(params)
      ...     return tx.update(grads, state, params)
      >>> _, state = step(params, tx.init(params))
      >>> print(jms.layer_report(state))
      layer  mean norm  overflows  underflows  flag
      -----  ---------  ---------  ----------  ---------
      head   100        0          0           exploding
      body   2          0          0
    """
    if not 0 <= vanishing <= exploding:
        raise ValueError(f"vanishing ({vanishing}) must be from 0 to exploding ({exploding}).")
    monitor = jax.device_get(find_guard(state).monitor)
    if monitor is None:
        raise ValueError("state has no monitor. Use with_loss_scale(..., monitor=True).")
    if np.ndim(monitor.filled):
        raise ValueError("state holds several runs, from vmap or pmap. Index it to pick one.")
    layers = []
    for i, row in enumerate(monitor.layer_names):
        norms = tuple(monitor.norms[i, HISTORY - int(monitor.filled) :].tolist())
        mean = float(np.mean(norms)) if norms else None
        flag = None
        if mean is not None and not vanishing <= mean <= exploding:
            flag = "exploding" if mean > exploding else "vanishing"
        counts = int(monitor.layer_overflows[i]), int(monitor.layer_underflows[i])
        layers.append(Layer(decode_name(row), norms, mean, *counts, flag))
    return LayerReport(tuple(layers))
