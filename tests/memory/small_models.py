"""Small models of each kind that a budget must handle, as a loss and its arguments."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import llama, models
from jmp_scale._autocast import fitting
from tests.helpers import normal

SIZES = {"width": 32, "head_width": 16, "vocabulary": 64, "context": 32, "batch_size": 4}


@functools.cache
def _of(model, dtype=None):
    return models.loss_of(model, dtype), models.values_of(model)


def _nnx():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(16, 64, rngs=rngs), nnx.Linear(64, 16, rngs=rngs)

        def __call__(self, x):
            return x + self.down(nnx.gelu(self.up(x)))

    graph, state = nnx.split(nnx.Sequential(*(Block(nnx.Rngs(i)) for i in range(4))))
    return lambda state, x: jnp.square(nnx.merge(graph, state)(x)).mean(), (
        state,
        normal(8, 24, 16),
    )


def _equinox():
    mlp = eqx.nn.MLP(16, 16, 64, 4, activation=jnp.tanh, key=jax.random.key(0))
    weights, rest = eqx.partition(mlp, eqx.is_array)
    loss = lambda weights, x: jnp.square(jax.vmap(eqx.combine(weights, rest))(x) - x).mean()
    return loss, (weights, normal(96, 16))


LLAMA = llama.Llama1B(**SIZES, layers=4, key_heads=1, hidden=96)
MODELS = {
    "scanned": lambda: _of(LLAMA),
    "bfloat16": lambda: _of(LLAMA, jnp.bfloat16),
    "unrolled": lambda: _of(models.Unrolled(**SIZES, layers=4)),
    "checkpointed": lambda: _of(models.Scanned(**SIZES, layers=4, remat=True)),
    "large head": lambda: _of(LLAMA.clone(layers=1, vocabulary=8192)),
    "unet": lambda: _of(models.UNet(batch_size=4, size=8, widths=(16, 32))),
    "resnet": lambda: _of(models.ResNet(batch_size=4, size=8, width=16, layers=2, classes=16)),
    "nnx": _nnx,
    "equinox": _equinox,
}


def force(monkeypatch, choices):
    """Makes any budget take these choices. It is then too small if they cannot be traced."""
    monkeypatch.setattr(fitting, "search", lambda *_: choices)
