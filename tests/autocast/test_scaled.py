"""Per-matmul scaling and float8, in the CPU's form and in the one that accelerators get."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec as P

import jmp_scale as jms
from jmp_scale._cli.model import Transformer
from jmp_scale._matmul.backends import accelerator
from tests.helpers import backend, error, lowered_matmuls, normal

X, W = normal(32, 16), normal(16, 24) / 4


@pytest.fixture(scope="module", params=["cpu", "accelerator"])
def form(request):
    with (
        backend(accelerator.multiply)
        if request.param == "accelerator"
        else contextlib.nullcontext()
    ):
        yield request.param


def scaled(fun, **options):
    return jms.autocast(fun, "mixed_float16", per_matmul_scale=True, **options)


def loss(w, x, k):
    return k * jnp.mean(jnp.sin(x @ w))


def test_the_size_of_the_loss_does_not_matter(form):
    grad, exact = jax.jit(jax.grad(scaled(loss), (0, 1))), jax.grad(loss, (0, 1))
    for k in (1e-25, 1e-12, 1.0, 1e12, 1e30):
        assert error(grad(W, X, k), exact(W, X, k)) < 1e-3


def test_operands_far_outside_float16(form):
    matmul = jax.jit(scaled(jnp.matmul))
    for a, b in [(1e9, 1), (1e-30, 1), (1e30, 1e-30), (1e-15, 1e-15), (1e18, 1e18)]:
        assert error(matmul(a * X, b * W), (a * X) @ (b * W)) < 1e-3


def test_the_scale_is_undone_exactly(form):
    integers = jnp.round(10 * X), jnp.round(40 * W)
    actual = jax.jit(scaled(jnp.matmul))(integers[0] * 2.0**40, integers[1] * 2.0**-70)
    np.testing.assert_array_equal(actual, jnp.matmul(*integers) * 2.0**-30)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_float8"])
def test_degenerate_tensors(form, policy):
    grad = jax.jit(jax.value_and_grad(jms.autocast(loss, policy, per_matmul_scale=True)))
    for size in (0.0, 1e-37, 1e-44):
        assert jms.all_finite(grad(W * size, X * size, 1.0))
    for bad in (jnp.inf, -jnp.inf, jnp.nan):
        assert not jms.all_finite(grad(W, X.at[3, 3].set(bad), 1.0)[1])
        assert not jms.all_finite(grad(W, X, bad)[1])
    assert jms.autocast(jnp.matmul, policy, per_matmul_scale=True)(X[:0], W).shape == (0, 24)


def test_a_policy_keeps_its_scaling_as_an_override():
    half = jms.Policy("float32", "float16", "float32", per_matmul_scale=True)
    mixed = jms.autocast(loss, "float32", overrides={"#0": half})
    assert 0 < error(jax.jit(jax.grad(mixed))(W, X, 1e-12), jax.grad(loss)(W, X, 1e-12)) < 1e-3


def test_each_vmapped_example_has_its_own_scale(form):
    k = jnp.array([1e-12, 1, 1e12])
    grads = jax.vmap(jax.grad(scaled(loss)), (None, None, 0))(W, X, k)
    results = jax.vmap(scaled(jnp.matmul), (0, None))(k[:, None, None] * X, W)
    for i in range(3):
        assert error(grads[i], jax.grad(loss)(W, X, k[i])) < 1e-3
        assert error(results[i], k[i] * X @ W) < 1e-3
    summed = lambda f: jax.grad(
        lambda w: jax.vmap(f, (None, 0, 0))(w, jnp.stack([X, X / 64, X]), k).sum()
    )
    assert error(summed(scaled(loss))(W), summed(loss)(W)) < 1e-3


def test_two_heads_of_very_different_weight():
    def heads(p):
        hidden = jnp.tanh(X @ p["body"])
        return sum(
            k * jnp.mean((hidden @ p[k_] - 1) ** 2) for k_, k in (("big", 1e6), ("small", 1e-8))
        )

    params = {"body": W, "big": normal(24, 8), "small": normal(24, 8, seed=1)}
    exact, ours = jax.grad(heads)(params), jax.jit(jax.grad(scaled(heads)))(params)
    assert all(error(ours[name], exact[name]) < 0.002 for name in params)
    # The largest global scale that the big head survives loses the small one.
    plain = jax.jit(jax.grad(lambda p, s: s * jms.autocast(heads, "mixed_float16")(p)))
    best = max(2.0**n for n in range(-8, 16) if jms.all_finite(plain(params, 2.0**n)))
    assert error(plain(params, best)["small"] / best, exact["small"]) > 0.9


def skips_with_jumps(fun, scale, steps=2000):
    """Trains while the gradient jumps by 1e4 on every hundredth step."""
    tx = jms.with_loss_scale(optax.adam(1e-3), scale, max_norm=1.0)

    def step(i, carry):
        k = jnp.where(i % 100 == 99, 1e4, 1.0)
        grads = jms.value_and_scaled_grad(fun, carry[1])(carry[0], X, k)[1]
        return jms.apply_gradients(tx, grads, carry[1], carry[0])

    return int(jms.stats(jax.lax.fori_loop(0, steps, step, (W, tx.init(W)))[1]).skipped)


def test_jumps_cost_no_step():
    assert skips_with_jumps(scaled(loss), jms.NoOpLossScale()) == 0
    assert skips_with_jumps(scaled(loss), jms.DynamicLossScale()) == 0
    # A cotangent of 1e4 / 768 fits once the scale has halved four times, to 4096.
    assert skips_with_jumps(jms.autocast(loss, "mixed_float16"), jms.DynamicLossScale()) == 4


def test_float8_rounds_as_numpy_does(form):
    def rounded(x, dtype, top):
        scale = 2.0 ** (top - np.floor(np.log2(np.abs(x).max())))
        return (np.asarray(x) * scale).astype(dtype).astype(np.float32) / scale

    cotangent = 1e-9 * normal(32, 24)
    for margin in (0, 6):
        mixed = jms.autocast(jnp.matmul, "mixed_float8", margin=margin)
        out, pull_back = jax.vjp(mixed, 465 * X, W)
        x, w = (rounded(v, jnp.float8_e4m3fn, 7 - margin) for v in (465 * X, W))
        g = rounded(cotangent, jnp.float8_e5m2, 14 - margin)
        for actual, expected in zip(
            (out, *pull_back(cotangent)), (x @ w, g @ w.T, x.T @ g), strict=True
        ):
            assert error(actual, expected.astype(jnp.bfloat16)) < 1e-6


def test_float8_in_the_lowered_program_and_the_saved_values():
    mixed = jms.autocast(loss, "mixed_float8")
    found = lowered_matmuls(jax.grad(mixed, (0, 1)), W, X, 1.0)
    assert sorted(sorted(types[:2]) for types in found) == [
        ["f8E4M3FN", "f8E4M3FN"],
        ["f8E4M3FN", "f8E5M2"],
        ["f8E4M3FN", "f8E5M2"],
    ]
    saved = jms.saved_bytes(mixed, W, X, 1.0, argnums=(0, 1)).by_dtype
    assert saved["float8_e4m3fn"] == X.size + W.size


def test_what_falls_back_from_float8():
    model, tokens = Transformer(8, 32, 1, 2, 16), jnp.zeros((2, 17), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens[:, 1:])
    mixed = jms.autocast(model.loss, "mixed_float8", overrides={"Dense_0": "bfloat16"})
    rows = mixed.plan(params, tokens).matmuls
    assert [m.reason for m in rows if m.dtype == "bfloat16"] == [
        *["not float8: attention or batched"] * 2,
        "override 'Dense_0'",
        "not float8: a dimension under 16",
    ]
    assert sum(m.dtype == "float8_e4m3fn" for m in rows) == 5
    one_head = jms.autocast(lambda x, w: (x @ w) @ (x @ w).T, "mixed_float8")
    assert one_head.plan(X, W).matmuls[-1].dtype == "bfloat16"


def test_a_float8_second_derivative_needs_recomputation_off():
    penalty = lambda f: jax.grad(lambda w: jnp.sum(jax.grad(f, 1)(w, X, 1.0) ** 2))(W)
    with pytest.raises(NotImplementedError, match="recompute='off'"):
        penalty(jms.autocast(loss, "mixed_float8"))
    assert error(penalty(jms.autocast(loss, "mixed_float8", recompute="off")), penalty(loss)) < 0.2


def hand_cast_loss(wrap, dtype):
    def fun(params, x, k):
        layer = wrap(lambda x: nn.Dense(24, dtype=dtype).apply(params, x))
        return k * jnp.mean(jnp.sin(layer(x).astype(jnp.float32)))

    return fun


DENSE = {"params": {"kernel": W, "bias": jnp.zeros(24)}}


@pytest.mark.parametrize("k", [1e-12, 1e12])
def test_a_hand_cast_layer(k):
    grad = lambda *how: jax.jit(jax.grad(hand_cast_loss(*how), (0, 1)))(DENSE, X, k)
    exact = grad(lambda f: f, jnp.float32)
    assert error(grad(jms.per_layer_scale, jnp.float16), exact) < 2e-3
    assert not error(grad(lambda f: f, jnp.float16), exact) < 0.9


def test_a_hand_cast_layer_sums_shards_on_one_scale():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))

    def grad(*how):
        local = lambda p, x, k: jax.lax.psum(hand_cast_loss(*how)(p, x, k[0]), "data")
        mapped = jax.shard_map(
            local, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P()
        )
        return jax.jit(jax.grad(mapped))(DENSE, X, jnp.array([1e-9, 4e-9, 2e-8, 0]))

    assert error(grad(jms.per_layer_scale, jnp.float16), grad(lambda f: f, jnp.float32)) < 2e-3
