"""The models as an expert would rewrite them for an NVIDIA GPU, on the same weights.

All are in bfloat16 and call cuDNN's attention. The language models also checkpoint each layer,
keeping what `KEPT` names, and compute the loss in chunks.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks import llama, models

NARROW, CHUNKS = jnp.bfloat16, 8
# The primitives whose results a layer's checkpoint keeps, from the quickest to the smallest.
KEPT = {"matmuls": ("dot_general", "dot_product"), "attention": ("dot_product",), "input": ()}


def _flash(q, k, v, mask=None):
    """Takes a padding mask as lengths, which is the kernel's fastest way."""
    lengths = None if mask is None else mask[:, 0, 0].sum(-1, jnp.int32)
    return jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=lengths, implementation="cudnn"
    )


def _checkpointed(layer, keep, prevent_cse=False):
    is_kept = lambda primitive, *_, **__: primitive.name.startswith(KEPT[keep])
    return jax.checkpoint(layer, policy=is_kept, prevent_cse=prevent_cse)


def _norm(x, p):
    return nn.RMSNorm(dtype=NARROW).apply({"params": p}, x)


def _layer(x, p):
    kernel = lambda p: p["kernel"].astype(NARROW)
    normed, a = _norm(x, p["RMSNorm_0"]), p["MultiHeadDotProductAttention_0"]
    q, k, v = (jnp.tensordot(normed, kernel(a[name]), 1) for name in ("query", "key", "value"))
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    x = x + jnp.tensordot(mixed, kernel(a["out"]), 2)
    normed = _norm(x, p["RMSNorm_1"])
    hidden = nn.silu(normed @ kernel(p["gate"])) * (normed @ kernel(p["up"]))
    return x + hidden @ kernel(p["down"]), None


def _chunked_loss(x, head, labels):
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(args):
        logits = (args[0] @ head).astype(jnp.float32)
        is_label = args[1][..., None] == jnp.arange(head.shape[1])
        return jnp.mean(jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1))

    chunks = (jnp.moveaxis(y.reshape(len(y), CHUNKS, -1, *y.shape[2:]), 1, 0) for y in (x, labels))
    return jax.lax.map(chunk, tuple(chunks)).mean()


def _normed_stream(model, keep, p, x):
    if isinstance(model, llama.Llama1B):
        layer = _checkpointed(functools.partial(llama.layer, model.head_width, "cudnn"), keep)
        return llama.rms_norm(jax.lax.scan(layer, model.sharded(x), p["layers"])[0], p["gain"])
    if isinstance(model, models.Scanned):
        return _norm(jax.lax.scan(_checkpointed(_layer, keep), x, p["blocks"])[0], p["RMSNorm_0"])
    for i in range(model.layers):
        x, _ = _checkpointed(_layer, keep, prevent_cse=True)(x, p[f"block{i}"])
    return _norm(x, p["RMSNorm_0"])


def loss_of(model, keep="matmuls"):
    """Stands for `models.loss_of` on any model with attention, but `MixtureOfExperts`."""
    if isinstance(model, models.VisionTransformer | models.Encoder):
        return models.loss_of(model.clone(attention=_flash), NARROW)

    def loss(variables, batch):
        p = variables["params"]
        if isinstance(model, models.CausalLayer):
            return jnp.mean(_layer(batch.astype(NARROW), p["block0"])[0].astype(jnp.float32) ** 2)
        x = _normed_stream(model, keep, p, p["Embed_0"]["embedding"][batch[:, :-1]].astype(NARROW))
        return _chunked_loss(x, p["head"]["kernel"].astype(NARROW), batch[:, 1:])

    return loss
