"""Attention in blocks, and what only resembles it, against float32."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jmp_scale as jms
from tests.fusion.fused import (
    assert_close,
    assert_like_float32,
    notes,
    tiny_blocks,  # noqa: F401
    with_gradient,
)
from tests.helpers import error, normal

tiny = pytest.mark.usefixtures("tiny_blocks")
B, T, H, D = 2, 32, 2, 8
LOWEST = np.finfo(np.float32).min
KEY = jax.random.key(0)
X, QKV = normal(B, T, H * D), [normal(B, T, H, D, seed=i) for i in range(3)]
# Padding on the left leaves the first rows of a causal mask with no key.
VALID = jnp.arange(T) >= jnp.array([0, 11])[:, None]
SKIPS = "attention in 4 blocks, 25% skipped"


def causal(length=T):
    return jnp.tril(jnp.ones((length, length), bool))


def attend(qkv, on_scores=lambda s: s, softmax=jax.nn.softmax):
    q, k, v = qkv
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(on_scores(scores)), v)


def masked(qkv, mask, fill=LOWEST):
    return attend(qkv, lambda s: jnp.where(mask, s, fill))


def linen():
    layer = nn.MultiHeadDotProductAttention(H, use_bias=False, dropout_rate=0.2)

    def fun(params):
        mask = nn.combine_masks(nn.make_causal_mask(VALID), nn.make_attention_mask(VALID, VALID))
        return layer.apply(params, X, mask=mask, deterministic=False, rngs={"dropout": KEY})

    return fun, jax.eval_shape(lambda: layer.init(KEY, X, deterministic=True))


def flax_nnx():
    new = lambda: nnx.MultiHeadAttention(H, H * D, use_bias=False, decode=False, rngs=nnx.Rngs(0))
    graph, state = nnx.split(nnx.eval_shape(new))
    return lambda state: nnx.merge(graph, state)(X, mask=nnx.make_causal_mask(VALID)), state


def equinox():
    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, H, H * D, key=KEY)
    params, rest = eqx.partition(layer, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    one = lambda params, x: eqx.combine(params, rest)(x, x, x, mask=causal())
    return lambda params: jax.vmap(one, (None, 0))(params, X), params


def haiku():
    new = lambda: hk.MultiHeadAttention(H, D, w_init=jnp.zeros, with_bias=False)
    layer = hk.transform(lambda: new()(X, X, X, mask=causal()[None, None]))
    return lambda params: layer.apply(params, None), jax.eval_shape(layer.init, KEY)


@tiny
@pytest.mark.parametrize(
    ("library", "note"),
    [(linen, "attention in 4 blocks"), (flax_nnx, SKIPS), (equinox, SKIPS), (haiku, SKIPS)],
)
def test_libraries(library, note):
    fun, shapes = library()
    leaves, tree = jax.tree.flatten(shapes)
    params = tree.unflatten(normal(*x.shape, seed=i) / 4 for i, x in enumerate(leaves))
    assert notes(fun, params) == note
    if library is linen:  # The others differ only in their forward pass.
        assert_like_float32(fun, params)
    else:
        assert (
            error(jax.jit(jms.autocast(fun, "mixed_float16"))(params), jax.jit(fun)(params)) < 3e-3
        )


@tiny
def test_jax_attention_with_grouped_queries_a_learned_bias_and_lengths():
    def fun(args):
        lengths = jnp.array([T, 20])
        return jax.nn.dot_product_attention(*args, is_causal=True, key_value_seq_lengths=lengths)

    args = normal(B, T, 2 * H, D), *QKV[1:], normal(1, 2 * H, T, T)
    assert notes(fun, args) == SKIPS
    assert_like_float32(fun, args)


def distance():
    return jnp.arange(T)[:, None] - jnp.arange(T)


@tiny
@pytest.mark.parametrize(
    ("on_scores", "skipped"),
    [
        (lambda s: jnp.where(causal(), s, -jnp.inf), 25),
        (lambda s: jnp.where(np.tri(T, dtype=bool), s, -1e9), 25),
        (lambda s: s + np.triu(np.full((T, T), -1e9, np.float32), 1), 0),  # A score may beat it.
        (lambda s: s + (1 - causal().astype(s.dtype)) * LOWEST, 25),
        (lambda s: jnp.where(abs(distance()) < 4, s, -1e30), 25),
        (lambda s: jnp.where((distance() >= 0) & (distance() < 4), s, -1e30), 38),
        (lambda s: jnp.where(causal(), 30 * jnp.tanh(s / 30), -1e30), 25),
        (lambda s: 3 * jnp.tanh(jnp.where(causal(), s, -1e30)), 0),  # The cap undoes the mask.
        (lambda s: jnp.where(causal(), s, -5.0), 0),
        (lambda s: s * causal(), 0),
    ],
)
def test_only_blocks_with_no_weight_are_skipped(on_scores, skipped):
    note = "attention in 4 blocks" + f", {skipped}% skipped" * bool(skipped)
    assert notes(lambda qkv: attend(qkv, on_scores), QKV) == note


@tiny
def test_fully_masked_rows_average_all_values_even_of_skipped_blocks():
    fun = lambda qkv, valid: masked(qkv, causal() & valid[:, None, None])
    assert notes(fun, QKV, VALID) == SKIPS
    result, grads = with_gradient(jms.autocast(fun, "mixed_float16"))(QKV, VALID)
    assert error(result[1, :11], np.tile(np.mean(QKV[2][1], 0), (11, 1, 1))) < 2e-3
    assert_close((result, grads), with_gradient(fun)(QKV, VALID), 3e-3)


@tiny
def test_fully_masked_rows_are_nan_where_float32s_are():
    fun = lambda qkv, valid: masked(qkv, causal() & valid[:, None, None], -jnp.inf)
    assert notes(fun, QKV, VALID) == SKIPS
    actual = jax.jit(jms.autocast(fun, "mixed_float16"))(QKV, VALID)
    assert np.isnan(actual[1, :11]).all()
    np.testing.assert_allclose(actual, jax.jit(fun)(QKV, VALID), atol=5e-3)


def scanned(layer, qkv, mask):
    return lax.scan(lambda q, _: (layer([q, *qkv[1:]], mask), None), qkv[0], length=2)[0]


CALLS = {
    "jit": lambda qkv, mask: jax.jit(masked)(qkv, mask),
    "remat": lambda qkv, mask: jax.checkpoint(masked)(qkv, mask),
    "scan": lambda qkv, mask: scanned(masked, qkv, mask),
    "nested": lambda qkv, mask: scanned(jax.checkpoint(jax.jit(masked)), qkv, mask),
}


@tiny
@pytest.mark.parametrize("call", CALLS)
def test_a_mask_that_the_caller_built_is_known(call):
    for mask in (lambda valid: np.tri(T, dtype=bool), lambda v: causal() & v[:, None, None]):
        assert notes(lambda qkv, v, m=mask: CALLS[call](qkv, m(v)), QKV, VALID) == SKIPS
    assert notes(CALLS[call], QKV, causal()) == "attention in 4 blocks"


@tiny
def test_one_jitted_layer_under_two_masks():
    layer = jax.jit(masked)
    fun = lambda qkv: CALLS["nested"]([layer(qkv, causal()), *qkv[1:]], causal().T)
    both = lambda qkv: (fun(qkv), layer(qkv, causal().T))
    assert notes(both, QKV) == SKIPS
    assert_close(jax.jit(jms.autocast(both, "mixed_float16"))(QKV), jax.jit(both)(QKV), 3e-3)


@tiny
def test_a_mask_that_changes_in_a_loop_is_not_known():
    carried = lambda qkv: lax.scan(lambda m, _: (~m, masked(qkv, m)), causal(), length=2)[1]
    sliced = lambda qkv: lax.map(lambda m: masked(qkv, m), np.stack([np.tri(T) > 0] * T))
    assert notes(carried, QKV) == notes(sliced, QKV) == "attention in 4 blocks"


def reading_weights(use):
    def fun(qkv):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", *qkv[:2]) / 3)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, qkv[2]), use(weights, qkv[0])

    return fun


NEAR_MISSES = {
    "the whole matrix is returned": reading_weights(lambda w, _: w),
    "it mixes its rows": lambda qkv: attend(qkv, softmax=lambda s: jax.nn.softmax(s, -2)),
    "it goes through cumsum": lambda qkv: attend(qkv, lambda s: lax.cumsum(s / 8, 3)),
}


@tiny
@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_the_plan_says_why_a_near_miss_is_not_fused(reason):
    assert notes(NEAR_MISSES[reason], QKV) == f"attention not fused: {reason}"


def dense_experts(w, x):
    outputs = jnp.einsum("td,edf->tef", x, w["experts"])
    return jnp.einsum("te,tef->tf", jax.nn.softmax(x @ w["router"]), outputs)


def dispatched_experts(w, x):
    gates, chosen = lax.top_k(jax.nn.softmax(x @ w["router"]), 2)
    combine = (gates[..., None] * jax.nn.one_hot(chosen, 16)).sum(1)[..., None] * jnp.eye(T)[
        :, None
    ]
    outputs = jnp.einsum("tec,td->ecd", (combine > 0).astype(x.dtype), x) @ w["experts"]
    return jnp.einsum("tec,ecd->td", combine, outputs)


def soft_experts(w, x):
    logits = x @ w["router"]
    outputs = jnp.einsum("ed,edf->ef", jax.nn.softmax(logits, 0).T @ x, w["experts"])
    return jax.nn.softmax(logits) @ outputs


@tiny
@pytest.mark.parametrize("experts", [dense_experts, dispatched_experts, soft_experts])
def test_experts_are_not_called_attention(experts):
    weights = {"router": normal(16, 16), "experts": normal(16, 16, 16)}
    assert notes(experts, weights, X[0]) == ""
    assert notes(lambda w, x: experts(w, jnp.tanh(x)), weights, X[0]) == ""


@tiny
def test_the_off_switch_and_a_matmul_in_float32():
    assert notes(attend, QKV, fuse="off") == ""
    assert "a matmul stays wide" in notes(jms.full_precision(attend), QKV)
    with pytest.raises(ValueError, match="fuse must be one of"):
        jms.autocast(attend, "mixed_bfloat16", fuse=False)


def test_short_sequences_are_left_whole():
    assert notes(attend, QKV, fuse="portable") == "attention not fused: it is small"
    assert notes(attend, [x[:, :8] for x in QKV]) == "attention not fused: it is small"


def test_a_shared_offset_costs_only_the_rounding_of_the_inputs_at_full_size():
    q, k, v = (normal(1, 1024, 1, 64, seed=i) for i in range(3))
    qkv, fun = [q + 3, k + 3, v], jax.jit(lambda qkv: masked(qkv, causal(1024)))
    assert "skipped" in notes(fun, qkv, policy="mixed_bfloat16")
    mixed = jax.jit(jms.autocast(fun, "mixed_bfloat16"))(qkv)
    of_rounded = fun([np.asarray(x).astype(jnp.bfloat16).astype(np.float32) for x in qkv])
    assert error(mixed, of_rounded) < 0.003
    assert error(mixed, fun(qkv)) < 1.05 * error(of_rounded, fun(qkv))


def test_what_is_saved_grows_linearly():
    def saved(length):
        qkv = [jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float32)] * 3
        mixed = jms.autocast(lambda qkv: masked(qkv, causal(length)), "mixed_bfloat16")
        return jms.saved_bytes(mixed, qkv, baseline=mixed).total

    assert saved(8192) <= 4 * saved(2048) and saved(2048) < 2048**2


def test_dropout_saves_no_more_than_a_byte_for_each_weight():
    def fun(qkv, key):
        drop = lambda w: w * jax.random.bernoulli(key, 0.9, w.shape)
        return attend(qkv, softmax=lambda s: drop(jax.nn.softmax(s)))

    qkv = [jax.ShapeDtypeStruct((1, 1024, 1, 8), jnp.float32)] * 3
    mixed = jms.autocast(fun, "mixed_bfloat16")
    assert notes(fun, qkv, KEY).startswith("attention in")
    assert jms.saved_bytes(mixed, qkv, KEY, baseline=mixed).total < 1.1 * 1024**2
