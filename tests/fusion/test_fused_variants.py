"""Seeded variants of attention and of losses, near misses included, against float32."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.fusion.fused import assert_like_float32, notes, tiny_blocks  # noqa: F401
from tests.fusion.test_losses import SPELLINGS
from tests.helpers import normal

pytestmark = pytest.mark.usefixtures("tiny_blocks")
SEEDS = range(1, 1 + int(os.environ.get("FUSED_VARIANTS", "3")))  # Set it to search longer.
KEY = jax.random.key(0)


def by_hand(scores):
    exps = jnp.exp(scores - scores.max(-1, keepdims=True))
    return exps / exps.sum(-1, keepdims=True)


def with_sink(scores):
    exps = jnp.exp(scores - (top := jnp.maximum(scores.max(-1, keepdims=True), 0)))
    return exps / (exps.sum(-1, keepdims=True) + jnp.exp(-top))


SOFTMAXES = [jax.nn.softmax, by_hand, with_sink, lambda s: jnp.exp(jax.nn.log_softmax(s))]
TAILS = [
    lambda w: w,
    lambda w: w,
    lambda w: w * jax.random.bernoulli(KEY, 0.8, w.shape) / 0.8,
    lambda w: 0.9 * w + 0.01,  # Masked keys get weight too.
]
NEAR_MISSES = [
    lambda s: jax.nn.softmax(s, -2),
    lambda s: jax.nn.softmax(s + jnp.tanh(s).mean(-2, keepdims=True)),
    lambda s: jax.nn.softmax(s)[..., ::-1],
    lambda s: (w := jax.nn.softmax(s)) / (1 + w.sum(-2, keepdims=True)),
]
MASKS = [
    lambda i, j: i + j >= 0,
    lambda i, j: j <= i,
    lambda i, j: j <= i,
    lambda i, j: j < i,
    lambda i, j: (j <= i) & (i - j < 6),
    lambda i, j: (j <= i) | (j < 10),
    lambda i, j: j >= i + 9,
    lambda i, j: i // 8 == j // 8,
]


def attention_variant(rng, is_near_miss):
    pick = rng.choice
    batch, heads, group, queries = pick([1, 2]), pick([1, 2]), pick([1, 2]), pick([24, 27, 32])
    keys = pick([queries, queries, 19, 40])
    allows, numpy, fill = pick(MASKS), pick([np, jnp]), pick([-1e9, np.finfo(np.float32).min])
    is_padded, is_capped, is_biased, is_merged, is_swapped = (rng.random() < 0.4 for _ in range(5))
    softmax, tail = pick(NEAR_MISSES if is_near_miss else SOFTMAXES), pick(TAILS)

    def fun(args, valid):
        q, k, v, bias = args
        # The factors are powers of two. With others, float32 itself can give NaN on a CPU: XLA
        # rounds the scores in two ways, and the derivative of `max` finds none that equals it.
        if is_swapped:
            scores = jnp.einsum("bkhd,bqhgd->bhgqk", k, q) / 4
        else:
            scores = jnp.einsum("bqhgd,bkhd->bhgqk", q / 4, k)
        scores = 4 * jnp.tanh(scores / 4) if is_capped else scores
        scores = scores + bias if is_biased else scores
        mask = allows(numpy.arange(queries)[:, None], numpy.arange(keys))
        scores = jnp.where(mask & valid[:, None, None, None] if is_padded else mask, scores, fill)
        shape = (-1, queries, keys) if is_merged else scores.shape
        weights = tail(softmax(scores.reshape(shape))).reshape(scores.shape)
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v)

    k, v = (normal(batch, keys, heads, 8, seed=i) for i in range(2))
    args = normal(batch, queries, heads, group, 8), k, v, normal(group, pick([1, queries]), keys)
    return fun, args, np.tile(np.arange(keys) >= pick([0, 5]), (batch, 1))


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(seed):
    rng, is_near_miss = random.Random(seed), seed % 4 == 3
    fun, *args = attention_variant(rng, is_near_miss)
    assert notes(fun, *args).startswith("attention not fused" if is_near_miss else "attention in")
    recompute = rng.choice(["elementwise", "matmuls", "off"])
    assert_like_float32(fun, *args, recompute=recompute, per_matmul_scale=seed % 4 == 1)


LOSS_NEAR_MISSES = [
    lambda z: z - z.mean(1, keepdims=True) / 2,
    lambda z: lax.cumsum(z, 1) / 4,
    lambda z: z + z[:, ::-1],
]


@pytest.mark.parametrize("seed", SEEDS)
def test_loss(seed):
    rng, is_near_miss = random.Random(seed), seed % 4 == 3
    pick = rng.choice
    batch, length, words = pick([1, 2, 3]), pick([16, 17, 22]), pick([24, 41])
    spelling, cut = pick(SPELLINGS), pick([slice(None), slice(None, -1), slice(2, None)])
    change = pick(LOSS_NEAR_MISSES if is_near_miss else [lambda z: z, lambda z: 3 * jnp.tanh(z)])
    total = pick([jnp.mean, lambda x: x, lambda x: x.sum(1), lambda x: jnp.sum(x * (x > 0))])
    is_flat, is_tied, is_cut_late = (rng.random() < 0.4 for _ in range(3))

    def loss(w, labels):
        x, head = jnp.tanh(w["x"]), w["head"].T if is_tied else w["head"]
        logits = (x.reshape(-1, 8) @ head).reshape(batch, length, -1) if is_flat else x @ head
        logits = change(logits + w["bias"])
        if is_cut_late:
            return total(spelling(logits, labels)[:, cut])
        return total(spelling(logits[:, cut], labels[:, cut]))

    head = normal(words, 8) if is_tied else normal(8, words)
    w = {"x": normal(batch, length, 8), "head": head / 2, "bias": normal(words)}
    labels = np.random.default_rng(seed).integers(0, words, (batch, length), np.int32)
    is_whole = is_near_miss or (is_flat and batch > 1)
    assert notes(loss, w, labels).startswith("loss not fused" if is_whole else "loss in")
    assert_like_float32(loss, w, labels, recompute=pick(["elementwise", "matmuls"]))
