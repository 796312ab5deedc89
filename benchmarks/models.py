"""Stock Flax models of an accelerator's size. Each takes a batch and returns its loss.

`dtype=` casts a model by hand, and `remat=True` puts the user's own `nn.remat` on each block. The
other fields are sizes, and `small` gives a version that compiles in seconds.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike


class Model(nn.Module):
    dtype: DTypeLike | None = None
    remat: bool = False

    @nn.nowrap
    def block(self, cls):
        return nn.remat(cls) if self.remat else cls


def cross_entropy(logits, labels):
    wide = logits.astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(wide, labels))


class Experts(nn.Module):
    """Gated MLPs, of which a float32 router picks the best few for each token."""

    count: int
    dtype: DTypeLike | None
    chosen: int = 2

    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        tokens = x.reshape(-1, width)
        router = nn.Dense(self.count, use_bias=False, precision="highest", name="router")
        scores, picks = jax.lax.top_k(router(tokens), self.chosen)
        order = jnp.argsort(picks.ravel())
        sizes = jnp.bincount(picks.ravel(), length=self.count)

        def dense(name, rows, features):
            init = nn.initializers.lecun_normal(batch_axis=0)
            kernel = self.param(name, init, (self.count, rows.shape[-1], features))
            return jax.lax.ragged_dot(rows, kernel.astype(rows.dtype), sizes)

        rows = tokens[order // self.chosen]
        hidden = nn.silu(dense("gate", rows, 2 * width)) * dense("up", rows, 2 * width)
        results = dense("down", hidden, width)[jnp.argsort(order)].reshape(*picks.shape, width)
        return jnp.sum(nn.softmax(scores).astype(x.dtype)[..., None] * results, 1).reshape(x.shape)


class DecoderBlock(nn.Module):
    """Causal attention and a gated MLP, in the form that `nn.scan` takes."""

    heads: int
    dtype: DTypeLike | None
    experts: int = 0  # With any, they take the MLP's place.

    @nn.compact
    def __call__(self, x, _):
        width, options = x.shape[-1], {"use_bias": False, "dtype": self.dtype}
        causal = nn.make_causal_mask(x[..., 0], dtype=bool)
        normed = nn.RMSNorm(dtype=self.dtype)(x)
        x = x + nn.MultiHeadDotProductAttention(self.heads, **options)(normed, mask=causal)
        normed = nn.RMSNorm(dtype=self.dtype)(x)
        if self.experts:
            return x + Experts(self.experts, self.dtype, name="experts")(normed), None
        gate = nn.silu(nn.Dense(3 * width, name="gate", **options)(normed))
        hidden = gate * nn.Dense(3 * width, name="up", **options)(normed)
        return x + nn.Dense(width, name="down", **options)(hidden), None


class Unrolled(Model):
    """A language model whose layers are a Python loop."""

    layers: int = 2
    width: int = 2048
    head_width: int = 128
    vocabulary: int = 32000
    batch_size: int = 4
    context: int = 2048

    @nn.nowrap
    def batch(self):
        return jax.ShapeDtypeStruct((self.batch_size, self.context + 1), jnp.int32)

    @nn.nowrap
    def stack(self, x):
        for i in range(self.layers):
            block = self.block(DecoderBlock)
            x, _ = block(self.width // self.head_width, self.dtype, name=f"block{i}")(x, None)
        return x

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)(tokens[:, :-1])
        x = nn.RMSNorm(dtype=self.dtype)(self.stack(x))
        logits = nn.Dense(self.vocabulary, use_bias=False, dtype=self.dtype, name="head")(x)
        return cross_entropy(logits, tokens[:, 1:])


class Scanned(Unrolled):
    """The same model, deeper, with its layers under `nn.scan`."""

    layers: int = 8

    @nn.nowrap
    def stack(self, x):
        blocks = nn.scan(
            self.block(DecoderBlock),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.layers,
        )
        return blocks(self.width // self.head_width, self.dtype, name="blocks")(x, None)[0]


class MixtureOfExperts(Unrolled):
    """A language model whose tokens are sorted by expert and multiplied with `ragged_dot`."""

    width: int = 1024
    batch_size: int = 8
    context: int = 1024
    experts: int = 8

    @nn.nowrap
    def stack(self, x):
        block, heads = self.block(DecoderBlock), self.width // self.head_width
        for i in range(self.layers):
            x, _ = block(heads, self.dtype, self.experts, name=f"block{i}")(x, None)
        return x


class CausalLayer(Model):
    """One of those layers on one long sequence, with no embedding and no head."""

    width: int = 2048
    head_width: int = 128
    context: int = 8192

    @nn.nowrap
    def batch(self):
        return jax.ShapeDtypeStruct((1, self.context, self.width), jnp.float32)

    @nn.compact
    def __call__(self, x):
        block = self.block(DecoderBlock)(self.width // self.head_width, self.dtype, name="block0")
        y, _ = block(x.astype(self.dtype or x.dtype), None)
        return jnp.mean(y.astype(jnp.float32) ** 2)


class ImageModel(Model):
    batch_size: int = 128
    size: int = 56
    channels: int = 8

    @nn.nowrap
    def batch(self):
        shape = (self.batch_size, self.size, self.size, self.channels)
        return jax.ShapeDtypeStruct(shape, jnp.float32)


class ResidualBlock(nn.Module):
    dtype: DTypeLike | None

    @nn.compact
    def __call__(self, x):
        branch = x
        for activation in (nn.relu, lambda y: y):
            branch = nn.Conv(x.shape[-1], (3, 3), use_bias=False, dtype=self.dtype)(branch)
            branch = activation(nn.BatchNorm(use_running_average=False, dtype=self.dtype)(branch))
        return nn.relu(x + branch)


class ResNet(ImageModel):
    """One stage of a residual network. Its loss is the logits' variance, so it needs no labels."""

    layers: int = 3
    width: int = 128
    classes: int = 1000

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(self.width, (3, 3), dtype=self.dtype, name="stem")(images)
        for i in range(self.layers):
            x = self.block(ResidualBlock)(self.dtype, name=f"block{i}")(x)
        logits = nn.Dense(self.classes, dtype=self.dtype, name="head")(jnp.mean(x, (1, 2)))
        return jnp.var(logits.astype(jnp.float32))


class EncoderBlock(nn.Module):
    heads: int
    dtype: DTypeLike | None
    attention: Callable

    @nn.compact
    def __call__(self, x, mask):
        width, dtype = x.shape[-1], self.dtype
        attend = nn.MultiHeadAttention(self.heads, dtype=dtype, attention_fn=self.attention)
        x = x + attend(nn.LayerNorm(dtype=dtype)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
        return x + nn.Dense(width, dtype=dtype)(hidden)


def _encoded(model, x, mask=None):
    """Adds positions, and runs the model's blocks and its last norm."""
    x = x + model.param("places", nn.initializers.normal(0.02), x.shape[1:]).astype(x.dtype)
    block, heads = model.block(EncoderBlock), model.width // model.head_width
    for i in range(model.layers):
        x = block(heads, model.dtype, model.attention, name=f"b{i}")(x, mask)
    return nn.LayerNorm(dtype=model.dtype)(x)


def _classified(model, x):
    logits = nn.Dense(model.classes, dtype=model.dtype, name="head")(x.mean(1))
    return cross_entropy(logits, jnp.arange(len(x)) % model.classes)


class VisionTransformer(ImageModel):
    """ViT-B/16's shape, with biases, layer norms and no mask. It has 196 tokens."""

    size: int = 224
    channels: int = 3
    patch: int = 16
    layers: int = 12
    width: int = 768
    head_width: int = 64
    classes: int = 1000
    attention: Callable = nn.dot_product_attention

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(self.width, (self.patch,) * 2, self.patch, dtype=self.dtype)(images)
        return _classified(self, _encoded(self, x.reshape(len(x), -1, self.width)))


class Encoder(Model):
    """BERT-base's shape, on rows that are padded with the token 0."""

    layers: int = 12
    width: int = 768
    head_width: int = 64
    vocabulary: int = 30522
    classes: int = 8
    batch_size: int = 32
    context: int = 512
    attention: Callable = nn.dot_product_attention

    @nn.nowrap
    def batch(self):
        return jax.ShapeDtypeStruct((self.batch_size, self.context), jnp.int32)

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)(tokens)
        mask = nn.make_attention_mask(tokens > 0, tokens > 0)
        return _classified(self, _encoded(self, x, mask) * (tokens > 0)[..., None])


class DoubleConv(nn.Module):
    width: int
    dtype: DTypeLike | None

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.Conv(self.width, (3, 3), dtype=self.dtype)(x)
            x = nn.silu(nn.GroupNorm(8, dtype=self.dtype)(x))
        return x


class UNet(ImageModel):
    """An autoencoder with skips, group norms, pooling and transposed convolutions."""

    batch_size: int = 32
    size: int = 128
    widths: tuple[int, ...] = (64, 128, 256)

    @nn.compact
    def __call__(self, images):
        block, x, skips = self.block(DoubleConv), images, []
        for i, width in enumerate(self.widths[:-1]):
            skips.append(block(width, self.dtype, name=f"down{i}")(x))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        x = block(self.widths[-1], self.dtype, name="middle")(x)
        for i, skip in enumerate(reversed(skips)):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2), dtype=self.dtype)(x)
            x = block(skip.shape[-1], self.dtype, name=f"up{i}")(jnp.concatenate([x, skip], -1))
        restored = nn.Conv(self.channels, (1, 1), dtype=self.dtype, name="head")(x)
        return jnp.mean(jnp.square(restored.astype(jnp.float32) - images))


MODELS = {
    cls.__name__: cls
    for cls in (
        Unrolled,
        Scanned,
        MixtureOfExperts,
        CausalLayer,
        ResNet,
        VisionTransformer,
        Encoder,
        UNet,
    )
}

# These keep about the full models' proportions of activations to parameters.
_SMALL_DECODER = {"width": 256, "vocabulary": 4000, "context": 256}
_SMALL = {
    Unrolled: _SMALL_DECODER | {"head_width": 16},
    Scanned: _SMALL_DECODER | {"head_width": 16},
    MixtureOfExperts: _SMALL_DECODER | {"width": 128, "head_width": 16, "context": 128},
    CausalLayer: {"width": 128, "head_width": 16, "context": 1024},
    ResNet: {"batch_size": 16, "size": 16, "width": 32, "layers": 2, "classes": 16},
    VisionTransformer: {"batch_size": 16, "size": 64, "patch": 8, "width": 128, "layers": 2},
    Encoder: {"batch_size": 8, "context": 128, "width": 128, "layers": 2, "vocabulary": 4000},
    UNet: {"batch_size": 8, "size": 32, "widths": (16, 32)},
}


def small(cls, **fields):
    return cls(**_SMALL[cls] | fields)


def loss_of(model, dtype=None):
    """The function of `(variables, batch)` to differentiate, cast by hand if `dtype` is given."""
    cast = model.clone(dtype=dtype) if dtype else model
    return lambda variables, batch: cast.apply(variables, batch, mutable="batch_stats")[0]


def shapes_of(model):
    """That function's arguments, as shapes."""
    return jax.eval_shape(model.init, jax.random.key(0), model.batch()), model.batch()


def values_of(model):
    """That function's arguments, as seeded random arrays."""
    key, like = jax.random.key(0), model.batch()
    if like.dtype == jnp.float32:
        batch = jax.random.normal(key, like.shape)
    else:
        batch = jax.random.randint(key, like.shape, 1, model.vocabulary)
    if isinstance(model, Encoder):
        lengths = jax.random.randint(key, (len(batch), 1), model.context // 2, model.context)
        batch = jnp.where(jnp.arange(model.context) < lengths, batch, 0)
    return jax.jit(model.init)(key, batch), batch


def in_torch(model, variables, batch, device):
    """The twin of a language model or the ResNet: its loss, with no arguments, and its weights.

    It is written as a PyTorch user would, with fused attention and channels last.
    """
    import torch
    from torch.nn import functional

    def tensor(x):
        return torch.from_numpy(np.array(x)).to(device)

    def rms_norm(x, p):
        return functional.rms_norm(x, x.shape[-1:], p["scale"], 1e-6)

    def decoder():
        x = functional.embedding(batch[:, :-1].long(), params["Embed_0"]["embedding"])
        for p in blocks:
            normed, a = rms_norm(x, p["RMSNorm_0"]), p["MultiHeadDotProductAttention_0"]
            kernels = (a[name]["kernel"] for name in ("query", "key", "value"))
            heads = ((normed @ w.flatten(1)).unflatten(2, w.shape[1:]) for w in kernels)
            mixed = functional.scaled_dot_product_attention(
                *(h.transpose(1, 2) for h in heads), is_causal=True
            )
            x = x + mixed.transpose(1, 2).flatten(2) @ a["out"]["kernel"].flatten(0, 1)
            normed = rms_norm(x, p["RMSNorm_1"])
            gate = functional.silu(normed @ p["gate"]["kernel"])
            x = x + (gate * (normed @ p["up"]["kernel"])) @ p["down"]["kernel"]
        logits = rms_norm(x, params["RMSNorm_0"]) @ params["head"]["kernel"]
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten().long())

    def conv(x, p):
        kernel = p["kernel"].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        return functional.conv2d(x, kernel, p.get("bias"), padding=1)

    def normed_conv(x, p, i):
        x, norm = conv(x, p[f"Conv_{i}"]), p[f"BatchNorm_{i}"]
        return functional.batch_norm(x, None, None, norm["scale"], norm["bias"], training=True)

    def resnet():
        x = conv(batch.permute(0, 3, 1, 2), params["stem"])
        for p in blocks:
            x = (x + normed_conv(normed_conv(x, p, 0).relu(), p, 1)).relu()
        logits = x.mean((2, 3)) @ params["head"]["kernel"] + params["head"]["bias"]
        return logits.float().var(correction=0)

    params = dict(variables["params"])
    if stacked := params.pop("blocks", None):
        for i in range(model.layers):
            params[f"block{i}"] = jax.tree.map(lambda x, i=i: x[i], stacked)
    params, batch = jax.tree.map(lambda x: tensor(x).requires_grad_(), params), tensor(batch)
    blocks = [params[f"block{i}"] for i in range(model.layers)]
    twins = {Unrolled: decoder, Scanned: decoder, ResNet: resnet}
    return twins[type(model)], jax.tree.leaves(params)
