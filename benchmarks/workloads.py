"""The stock float32 models that the benchmarks train."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.harness import on_accelerator
from jmp_scale._cli.model import Transformer

KEY = jax.random.PRNGKey(0)


class Workload(NamedTuple):
    title: str
    model: nn.Module
    loss: Callable
    params: Any
    batch: Any


def transformer(width=None, layers=None, batch=None, context=None):
    default = (1536, 4, 16, 512) if on_accelerator() else (1024, 2, 8, 128)
    given = (width, layers, batch, context)
    width, layers, batch, context = (g or d for g, d in zip(given, default, strict=True))
    model = Transformer(256, width, layers, max(width // 64, 1), context)
    tokens = jax.random.randint(KEY, (batch, context + 1), 0, 256)
    title = f"transformer, {layers} layers of width {width}, {batch}x{context} tokens"
    return Workload(title, model, model.loss, jax.jit(model.init)(KEY, tokens[:, 1:]), tokens)


class MLP(nn.Module):
    width: int
    layers: int = 4

    @nn.compact
    def __call__(self, x):
        for _ in range(self.layers):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(16)(x)


class ResNet(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        def conv(x, width, stride=1):
            x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        for i, width in enumerate(self.widths):
            x = nn.relu(conv(x, width, 2 if i else 1))
            x = nn.relu(x + conv(nn.relu(conv(x, width)), width))
        return nn.Dense(16)(x.mean((1, 2)))


def _classifier(title, model, shape):
    batch = jax.random.normal(KEY, shape), jax.random.randint(KEY, shape[:1], 0, 16)
    variables = jax.jit(model.init)(KEY, batch[0])

    def loss(params, batch):
        logits, _ = model.apply({**variables, "params": params}, batch[0], mutable="batch_stats")
        logits = logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return Workload(title, model, loss, variables["params"], batch)


def mlp():
    width, batch = (4096, 16384) if on_accelerator() else (1024, 1024)
    return _classifier(f"MLP, 4 layers of width {width}, batch {batch}", MLP(width), (batch, width))


def resnet():
    widths, batch, size = ((64, 128, 256), 256, 64) if on_accelerator() else ((32, 64, 128), 32, 32)
    title = f"ResNet, widths {widths}, {batch} images of {size}x{size}"
    return _classifier(title, ResNet(widths), (batch, size, size, 3))


def with_flax_dtype(loss, dtype):
    """The loss as if every layer had been built with `dtype=dtype`."""

    def set_dtype(method, args, kwargs, context):
        if hasattr(context.module, "dtype"):
            object.__setattr__(context.module, "dtype", dtype)
        return method(*args, **kwargs)

    def cast_by_hand(params, batch):
        with nn.intercept_methods(set_dtype):
            return loss(params, batch)

    return cast_by_hand
