import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name

import jmp_scale as jms
from jmp_scale._cli.model import Transformer
from tests.helpers import error, lowered_matmuls, normal

POLICIES = jax.checkpoint_policies
W, X = normal(16, 16) / 4, normal(64, 16)


@pytest.fixture(scope="module")
def stock():
    model, tokens = Transformer(65, 256, 4, 4, 128), jnp.zeros((8, 129), jnp.int32)
    return model.loss, jax.eval_shape(model.init, jax.random.key(0), tokens[:, 1:]), tokens


def count_matmuls(fun, *args):
    return len(lowered_matmuls(jax.value_and_grad(fun), *args))


@pytest.mark.parametrize(("policy", "limit"), [("mixed_bfloat16", 0.35), ("mixed_float16", 0.5)])
def test_a_stock_transformer_keeps_little_and_repeats_no_matmul(stock, policy, limit):
    loss, *args = stock
    mixed = jms.autocast(loss, policy)
    report = jms.saved_bytes(mixed, *args)
    assert report.ratio <= limit
    assert report.by_scope["Transformer/Dense_0"] > 0
    whole = jms.autocast(loss, policy, fuse="off")
    assert count_matmuls(whole, *args) == count_matmuls(loss, *args)
    # With no kernel, each of the four layers computes its scores again, and traces their sum too.
    assert count_matmuls(mixed, *args) == count_matmuls(loss, *args) + 4 * 2
    leaner = jms.autocast(loss, policy, recompute="matmuls")
    assert jms.saved_bytes(leaner, *args).ratio < 0.25


def block(w, x):
    with jax.named_scope("first"):
        hidden = checkpoint_name(jax.nn.gelu(x @ w), "hidden")
    return jnp.sum(jnp.sin(hidden) @ w)


def test_saved_bytes_on_paper():
    def f(w, x):
        with jax.named_scope("growth"):
            return jnp.exp(x @ w)

    # The weight's gradient needs x and the exponential, each of 64 x 16 floats.
    report = jms.saved_bytes(f, W, X)
    assert report.by_scope == {"(arguments)": 4096, "growth": 4096}
    assert report.ratio is None
    mixed = jms.saved_bytes(jms.autocast(f, "mixed_bfloat16"), W, X)
    assert (mixed.by_dtype, mixed.ratio) == ({"bfloat16": 4096}, 0.5)
    assert "0.50 of float32's 8 KiB" in str(mixed)


def test_keep_and_off():
    total = lambda **k: jms.saved_bytes(jms.autocast(block, "mixed_bfloat16", **k), W, X).total
    assert total(keep="hidden") == total() + 64 * 16 * 4
    assert total(recompute="off") == jms.saved_bytes(block, W, X).total


def test_a_relu_network_keeps_only_masks_between_its_matmuls():
    mlp = lambda w, x: jnp.sum(jax.nn.relu(jax.nn.relu(x @ w) @ w) @ w)
    report = jms.saved_bytes(jms.autocast(mlp, "mixed_float16"), W, X)
    assert report.by_dtype == {"float16": 2 * (3 * X.size + W.size), "bool": 2 * X.size}


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize(
    "policy",
    [
        None,
        POLICIES.dots_saveable,
        POLICIES.dots_with_no_batch_dims_saveable,
        POLICIES.save_only_these_names("hidden"),
        POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"),
    ],
)
def test_a_users_checkpoint_gets_no_worse(policy, outside):
    remat = lambda f: jax.checkpoint(f, policy=policy)
    cast = lambda f: jms.autocast(f, "mixed_bfloat16")
    mixed = remat(cast(block)) if outside else cast(remat(block))
    assert jms.saved_bytes(mixed, W, X, baseline=remat(block)).ratio <= 1
    assert count_matmuls(mixed, W, X) == count_matmuls(remat(block), W, X)
    assert error(jax.jit(jax.grad(mixed))(W, X), jax.grad(block)(W, X)) < 0.02
