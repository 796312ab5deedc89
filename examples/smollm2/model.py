"""SmolLM2 as a plain NNX model. It computes in float32 and knows nothing of mixed precision."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Size:
    """The published model's dimensions. `load` also takes fewer layers or a smaller vocabulary."""

    layers: int = 30
    vocabulary: int = 49152
    width: int = 576
    hidden: int = 1536
    head_width: int = 64
    kv_heads: int = 3


class Cache(NamedTuple):
    """Keys and values of earlier tokens, each (layers, batch, length, kv_heads, head_width)."""

    keys: jax.Array
    values: jax.Array


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to `x`, of shape (batch, length, heads, head_width)."""
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = 100_000.0 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = positions[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.head_width = size.head_width
        self.q_proj = linear(size.width, size.width, rngs)
        self.k_proj = linear(size.width, size.kv_heads * size.head_width, rngs)
        self.v_proj = linear(size.width, size.kv_heads * size.head_width, rngs)
        self.o_proj = linear(size.width, size.width, rngs)

    def __call__(
        self, x: jax.Array, cache: Cache | None, start: jax.Array | int
    ) -> tuple[jax.Array, Cache | None]:
        positions = start + jnp.arange(x.shape[1])
        heads = (*x.shape[:2], -1, self.head_width)
        q = rotate(self.q_proj(x).reshape(heads), positions)
        k = rotate(self.k_proj(x).reshape(heads), positions)
        v = self.v_proj(x).reshape(heads)
        if cache is None:
            out = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        else:
            cache = Cache(write(cache.keys, k, start), write(cache.values, v, start))
            k, v = cache.keys.astype(q.dtype), cache.values.astype(q.dtype)
            visible = jnp.arange(k.shape[1]) <= positions[:, None]
            out = jax.nn.dot_product_attention(q, k, v, mask=visible)
        return self.o_proj(out.reshape(x.shape)), cache


def write(stored: jax.Array, new: jax.Array, start: jax.Array | int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stored, new.astype(stored.dtype), start, axis=1)


class MLP(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.gate_proj = linear(size.width, size.hidden, rngs)
        self.up_proj = linear(size.width, size.hidden, rngs)
        self.down_proj = linear(size.hidden, size.width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.input_layernorm = nnx.RMSNorm(size.width, epsilon=1e-5, rngs=rngs)
        self.self_attn = Attention(size, rngs)
        self.post_attention_layernorm = nnx.RMSNorm(size.width, epsilon=1e-5, rngs=rngs)
        self.mlp = MLP(size, rngs)

    def __call__(
        self, x: jax.Array, cache: Cache | None, start: jax.Array | int
    ) -> tuple[jax.Array, Cache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), cache, start)
        x += attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class SmolLM2(nnx.Module):
    """Its attributes are named as in the published weights."""

    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.size = size
        self.embed_tokens = nnx.Embed(size.vocabulary, size.width, dtype=jnp.float32, rngs=rngs)
        # One Layer whose arrays have a leading axis over depth, so that it compiles only once.
        keys = jax.random.split(rngs.params(), size.layers)
        self.layers = nnx.vmap(lambda key: Layer(size, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(size.width, epsilon=1e-5, rngs=rngs)

    def __call__(
        self, tokens: jax.Array, cache: Cache | None = None, start: jax.Array | int = 0
    ) -> tuple[jax.Array, Cache | None]:
        """Returns the logits, and the cache with `tokens` written from position `start` on."""

        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=(nnx.Carry, 0))
        def run(x: jax.Array, layer: Layer, cache: Cache | None) -> tuple[jax.Array, Cache | None]:
            return layer(x, cache, start)

        x, cache = run(self.embed_tokens(tokens), self.layers, cache)
        with jax.named_scope("head"):
            return self.embed_tokens.attend(self.norm(x)), cache


def load(size: Size, store: Callable[[SmolLM2], SmolLM2] = lambda model: model) -> SmolLM2:
    """Returns the pretrained model, in bfloat16 as it is published.

    `store` may convert the model while its arrays are still in the host's memory.
    """
    published = load_file(hf_hub_download(REPO, "model.safetensors"))

    def weight(path: tuple[str, ...], _: nnx.Param) -> nnx.Param:
        module = ".".join(path[:-1])
        if path[0] == "layers":
            names = (module.replace("layers", f"layers.{i}", 1) for i in range(size.layers))
            value = np.stack([published[f"model.{name}.weight"].T for name in names])
        else:
            value = published[f"model.{module}.weight"]
        return nnx.Param(value[: size.vocabulary] if module == "embed_tokens" else value)

    graph, shapes = nnx.split(nnx.eval_shape(lambda: SmolLM2(size, nnx.Rngs(0))))
    return jax.tree.map(jnp.asarray, store(nnx.merge(graph, nnx.map_state(weight, shapes))))


def add_lora(model: SmolLM2, rank: int, rngs: nnx.Rngs) -> None:
    """Puts a float32 adapter beside each linear layer. It adds nothing until it is trained."""

    @nnx.vmap
    def adapted(base: nnx.Linear, key: jax.Array) -> nnx.LoRA:
        inputs, outputs = base.in_features, base.out_features
        return nnx.LoRA(inputs, rank, outputs, base_module=base, rngs=nnx.Rngs(key))

    for block in (model.layers.self_attn, model.layers.mlp):
        for name, base in list(nnx.iter_children(block)):
            setattr(block, name, adapted(base, jax.random.split(rngs.params(), model.size.layers)))


def merge_lora(model: SmolLM2) -> None:
    """Adds each adapter to its layer's weights, which keep their dtype, and takes it away."""
    for block in (model.layers.self_attn, model.layers.mlp):
        for name, lora in list(nnx.iter_children(block)):
            kernel = lora.base_module.kernel
            change = jnp.matmul(lora.lora_a[...], lora.lora_b[...], precision="highest")
            kernel[...] = (kernel[...] + change).astype(kernel.dtype)
            setattr(block, name, lora.base_module)


def save(model: SmolLM2, path: Path) -> None:
    """Writes a model without adapters under the published names, so that other tools read it."""
    arrays = {}
    for parts, variable in nnx.to_flat_state(nnx.state(model)):
        name, value = f"model.{'.'.join(parts[:-1])}.weight", np.asarray(variable[...])
        if parts[0] == "layers":
            arrays |= {name.replace("layers", f"layers.{i}", 1): x.T for i, x in enumerate(value)}
        else:
            arrays[name] = value
    save_file({name: np.ascontiguousarray(x) for name, x in arrays.items()}, path, {"format": "pt"})
