"""Llama 3's shapes, as the plain float32 code that a user writes."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models import Model, cross_entropy

ROPE_BASE = 500_000.0


def rms_norm(x, gain):
    wide = x.astype(jnp.float32)
    inverse = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)
    return (wide * inverse * gain).astype(x.dtype)


def _with_positions(x):
    _, length, _, width = x.shape
    speeds = ROPE_BASE ** -(jnp.arange(0, width, 2) / width)
    angles = jnp.outer(jnp.arange(length), speeds)[:, None]
    (real, imaginary), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    turned = real * cos - imaginary * sin, imaginary * cos + real * sin
    return jnp.concatenate(turned, -1).astype(x.dtype)


def layer(head_width, implementation, x, w, times=None):
    """One step of the scan. It computes in the dtype of `x`, and `times` applies a matrix."""
    times = times or (lambda name, y: y @ w[name].astype(x.dtype))
    normed = rms_norm(x, w["attention_gain"])
    q, k, v = (times(name, normed).reshape(*x.shape[:2], -1, head_width) for name in "qkv")
    mixed = jax.nn.dot_product_attention(
        _with_positions(q), _with_positions(k), v, is_causal=True, implementation=implementation
    )
    x = x + times("out", mixed.reshape(x.shape))
    normed = rms_norm(x, w["mlp_gain"])
    return x + times("down", nn.silu(times("gate", normed)) * times("up", normed)), None


class Llama1B(Model):
    layers: int = 16
    width: int = 2048
    head_width: int = 64
    key_heads: int = 8
    hidden: int = 8192
    vocabulary: int = 128256
    batch_size: int = 8
    context: int = 2048
    is_scanned: bool = True
    stream: jax.P | None = None  # How the embedded tokens are sharded.

    @nn.nowrap
    def sharded(self, x):
        return x if self.stream is None else jax.lax.with_sharding_constraint(x, self.stream)

    @nn.nowrap
    def batch(self):
        return jax.ShapeDtypeStruct((self.batch_size, self.context + 1), jnp.int32)

    @nn.nowrap
    def _layers(self, key):
        width, narrow, hidden = self.width, self.key_heads * self.head_width, self.hidden
        shapes = {"q": (width, width), "k": (width, narrow), "v": (width, narrow)}
        shapes |= {"out": (width, width), "down": (hidden, width)}
        shapes |= {"gate": (width, hidden), "up": (width, hidden)}
        draw = nn.initializers.lecun_normal(batch_axis=0)
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        gains = {name: jnp.ones((self.layers, width)) for name in ("attention_gain", "mlp_gain")}
        return gains | {name: draw(keys[name], (self.layers, *shapes[name])) for name in shapes}

    @nn.compact
    def __call__(self, tokens):
        x = self.sharded(nn.Embed(self.vocabulary, self.width, dtype=self.dtype)(tokens[:, :-1]))
        step = functools.partial(layer, self.head_width, None)
        step = jax.checkpoint(step) if self.remat else step
        if self.is_scanned:
            x, _ = jax.lax.scan(step, x, self.param("layers", self._layers))
        first = lambda key: jax.tree.map(lambda w: w[0], self._layers(key))
        for i in () if self.is_scanned else range(self.layers):
            x, _ = step(x, self.param(f"layer{i}", first))
        x = rms_norm(x, self.param("gain", nn.initializers.ones, (self.width,)))
        logits = nn.Dense(self.vocabulary, use_bias=False, dtype=self.dtype, name="head")(x)
        return cross_entropy(logits, tokens[:, 1:])


class Llama8B(Llama1B):
    layers: int = 32
    width: int = 4096
    head_width: int = 128
    hidden: int = 14336
    batch_size: int = 1
    context: int = 8192


class Llama70B(Llama8B):
    layers: int = 80
    width: int = 8192
    hidden: int = 28672
