"""A stock float32 transformer. Nothing in it knows about mixed precision."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jmp_scale._common.trees import PyTree


class Transformer(nn.Module):
    """A causal language model with pre-norm blocks.

    Each position also embeds the `lookback` tokens before it. Attention takes many steps to learn
    to find those, so this lets a short run learn to spell.
    """

    vocabulary: int
    width: int
    layers: int
    heads: int
    context: int
    lookback: int = 0

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += nn.Embed(self.context, self.width)(jnp.arange(tokens.shape[-1]))[None]
        for shift in range(1, self.lookback + 1):
            earlier = jnp.pad(tokens, ((0, 0), (shift, 0)))[:, :-shift]
            x += nn.Embed(self.vocabulary, self.width)(earlier)
        mask = nn.make_causal_mask(tokens[:1], dtype=bool)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))

    @nn.nowrap
    def loss(self, params: PyTree, windows: jax.Array) -> jax.Array:
        """The mean loss of predicting each token of `windows` from those before it."""
        logits = jnp.asarray(self.apply(params, windows[:, :-1]), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
