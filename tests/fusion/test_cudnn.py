"""What cuDNN's attention is given, and what is corrected around it."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmp_scale as jms
from tests.fusion.emulated_gpu import emulated_gpu
from tests.fusion.fused import TOLERANCES, assert_close, full_notes, with_gradient
from tests.helpers import normal

T = 32
ROWS, KEYS = np.ogrid[:T, :T]
CAUSAL = KEYS <= ROWS
LOWEST = float(np.finfo(np.float32).min)
dpa = jax.nn.dot_product_attention


def operands(queries=T, keys=T, heads=4, key_heads=4, width=16, value_width=16):
    shapes = {
        "q": (3, queries, heads, width),
        "k": (3, keys, key_heads, width),
        "v": (3, keys, key_heads, value_width),
        "bias": (1, heads, queries, keys),
    }
    return {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def written(logits):
    """Attention whose `logits` are a function of the scores, the bias and each row's length."""

    def fun(x, lengths):
        scores = jnp.einsum("bqhd,bkhd->bhqk", x["q"], x["k"]) / 4
        weights = jax.nn.softmax(logits(scores, x["bias"], lengths[:, None, None, None]))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, x["v"])

    return fun


def called(attend, options):
    return lambda x, lengths: attend(x["q"], x["k"], x["v"], **options(x["bias"], lengths))


def left_padded(n):
    return CAUSAL & (T - n <= KEYS)


def flax_padding(_, lengths):
    is_real = jnp.tri(T + 1, T, -1, bool)[lengths]
    return {"mask": nn.make_attention_mask(is_real, is_real)}


def packed(_, lengths):
    documents = (jnp.arange(T) >= lengths[:, None]).astype(jnp.int32)
    same = nn.make_attention_mask(documents, documents, jnp.equal)
    return {"mask": nn.combine_masks(same, nn.make_causal_mask(documents))}


# The attention, the sizes of its operands, and what the kernel should be given.
CASES = {
    "plain": (called(dpa, lambda *_: {}), {}, ""),
    "grouped": (called(dpa, lambda *_: {"is_causal": True}), {"key_heads": 2}, "causal"),
    "one key head": (called(dpa, lambda *_: {"is_causal": True}), {"key_heads": 1}, "causal"),
    "window": (
        called(dpa, lambda *_: {"is_causal": True, "local_window_size": 5}),
        {},
        "causal window",
    ),
    "two-sided window": (called(dpa, lambda *_: {"local_window_size": (3, 4)}), {}, "mask"),
    "lengths": (called(dpa, lambda _, n: {"key_value_seq_lengths": n}), {}, "lengths"),
    "causal lengths": (
        called(
            dpa,
            lambda _, n: {"key_value_seq_lengths": n, "query_seq_lengths": n, "is_causal": True},
        ),
        {},
        "causal lengths",
    ),
    "bias": (called(dpa, lambda b, _: {"bias": b, "is_causal": True}), {}, "causal bias"),
    "odd lengths": (called(dpa, lambda *_: {}), {"queries": 19, "keys": 21}, "lengths"),
    "odd causal": (
        called(dpa, lambda *_: {"is_causal": True}),
        {"queries": 19, "keys": 19},
        "causal",
    ),
    "odd bias": (called(dpa, lambda b, _: {"bias": b}), {"queries": 19, "keys": 21}, "bias"),
    "odd widths": (written(lambda s, *_: s), {"width": 20, "value_width": 12}, ""),
    "flax padding": (called(nn.dot_product_attention, flax_padding), {}, "mask"),
    "packed": (called(nn.dot_product_attention, packed), {}, "causal mask"),
    "causal with an offset": (
        written(lambda s, *_: jnp.where(np.tri(16, T, T - 16), s, -jnp.inf)),
        {"queries": 16},
        "mask",
    ),
    "first row empty": (written(lambda s, *_: jnp.where(KEYS < ROWS, s, LOWEST)), {}, "mask"),
    "added causal": (written(lambda s, *_: s + np.where(CAUSAL, 0, LOWEST)), {}, "causal"),
    "left padding": (
        written(lambda s, _, n: jnp.where(left_padded(n), s, LOWEST)),
        {},
        "causal mask",
    ),
    "added left padding": (
        written(lambda s, _, n: s + jnp.where(left_padded(n), 0, LOWEST)),
        {},
        "bias",
    ),
    "joined slopes": (
        written(lambda s, *_: s - jnp.hstack([0.1, 0.2, 0.3, 0.4])[:, None, None] * jnp.arange(T)),
        {},
        "bias",
    ),
    "added -1e4": (written(lambda s, _, n: s + (n <= KEYS) * -1e4), {}, "bias"),
    "weak fill": (written(lambda s, *_: jnp.where(CAUSAL, s, -1.0)), {}, "causal"),
    "weak fill and lengths": (written(lambda s, _, n: jnp.where(n <= KEYS, 0, s)), {}, "lengths"),
    "two fills": (
        written(lambda s, _, n: jnp.where(T - n <= KEYS, jnp.where(CAUSAL, s, -1e9), LOWEST)),
        {},
        "causal mask",
    ),
    "bias after the mask": (
        written(lambda s, b, n: 0.5 * (jnp.where(n > KEYS, s, -3.0) + b)),
        {},
        "bias",
    ),
    "one hole": (
        written(lambda s, *_: jnp.where(CAUSAL & ((ROWS != 20) | (KEYS != 7)), s, LOWEST)),
        {},
        "causal mask",
    ),
    "one extra key": (
        written(lambda s, *_: jnp.where(CAUSAL | ((ROWS == 7) & (KEYS == 20)), s, LOWEST)),
        {},
        "mask",
    ),
    "one head sees all": (
        written(lambda s, *_: jnp.where(CAUSAL | (np.arange(4) == 1)[:, None, None], s, LOWEST)),
        {},
        "mask",
    ),
}
LENGTHS = jnp.array([T, 11, 0])


def check(fun, x, policy):
    with emulated_gpu() as calls:
        actual = with_gradient(jms.autocast(fun, policy))(x, LENGTHS)
    assert_close(actual, with_gradient(fun)(x, LENGTHS), TOLERANCES["mixed_bfloat16"])
    return calls


@pytest.mark.parametrize(("fun", "sizes", "given"), CASES.values(), ids=CASES)
def test_the_kernel_gives_what_float32_does(fun, sizes, given):
    calls = check(fun, operands(**sizes), "mixed_bfloat16")
    assert len(calls) > 1 and all(call == set(given.split()) for call in calls), calls


@pytest.mark.filterwarnings("ignore:The policy runs no matmul")
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_float8"])
def test_every_policy_gets_the_kernel(policy):
    assert check(CASES["left padding"][0], operands(), policy)


def test_a_model_in_bfloat16_gets_the_kernel():
    narrow = lambda x: jax.tree.map(lambda x: x.astype(jnp.bfloat16), x)
    assert check(lambda x, n: CASES["packed"][0](narrow(x), n), operands(), "mixed_bfloat16")


def test_a_row_that_is_nan_in_float32_is_nan():
    fun, x = written(lambda s, _, n: jnp.where(n > KEYS, s, -jnp.inf)), operands()
    with emulated_gpu() as calls:
        result = jax.jit(jms.autocast(fun, "mixed_bfloat16"))(x, LENGTHS)
    assert calls and np.isnan(result[2]).all() and np.isfinite(result[:2]).all()


REFUSED = {
    "clip": (lambda s, *_: jnp.minimum(s, 30), "no kernel: its scores go through min"),
    "stopped": (lambda s, *_: jax.lax.stop_gradient(s), "no kernel: .* stop_gradient"),
    "cap": (lambda s, *_: jnp.tanh(s), "not cuDNN: its scores are soft-capped"),
    "learned scale": (lambda s, b, _: s * b.sum(), "no kernel: its scale"),
}


@pytest.mark.parametrize(("logits", "reason"), REFUSED.values(), ids=REFUSED)
def test_the_plan_says_why_the_kernel_does_not_serve(logits, reason):
    assert re.search(
        reason, full_notes(written(logits), operands(), LENGTHS, policy="mixed_bfloat16")
    )


def test_a_mask_that_would_be_large_is_left_to_the_blocks():
    def fun(q, documents):
        return dpa(q, q, q, mask=documents[:, None] == documents)

    def note(length):
        types = jax.eval_shape(lambda: (jnp.ones((1, length, 4, 64)), jnp.arange(length)))
        return full_notes(fun, *types, policy="mixed_bfloat16")

    assert "or cuDNN" in note(4096)
    assert "not cuDNN: its mask or bias would take too much memory" in note(32768)
