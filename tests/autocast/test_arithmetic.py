"""Arithmetic stays in float32, and a layer has one format whoever reads its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.experimental.ode import odeint

import jmp_scale as jms
from tests.helpers import error, normal

P = {name: normal(32, 32, seed=i) / 8 for i, name in enumerate("abc")}
X, EYE = normal(48, 32, seed=5), jnp.eye(32)
EXIT, SOLVE = "feeds a loop's exit test", "feeds a factorization or a solve"
POWER, CHOICE = "a power of a matrix", "feeds a discrete choice"


def reasons(fun, *args):
    return [m.reason for m in jms.autocast(fun, "mixed_bfloat16").plan(*args).matmuls]


def fixed_point(p, x):
    given = x @ p["a"]

    def step(carry):
        z = jnp.tanh(jax.jit(jnp.matmul)(carry[0], p["b"] / 2) + given)
        return z, jnp.linalg.norm(z - carry[0]) > 1e-4, carry[2] + 1

    z, _, count = jax.lax.while_loop(lambda c: c[1] & (c[2] < 999), step, (0 * x, True, 0))
    return z @ p["c"], count


def test_a_loop_reaches_its_tolerance():
    assert reasons(fixed_point, P, X) == ["policy", EXIT, "policy"]
    assert abs(jms.autocast(fixed_point, "mixed_bfloat16")(P, X)[1] - fixed_point(P, X)[1]) <= 1


def decoding(p, x):
    def step(carry):
        return jnp.argmax(jnp.tanh(x[carry[0]] @ p["a"]) @ p["b"]), carry[1] + 1

    return jax.lax.while_loop(lambda c: (c[0] != 3) & (c[1] < 9), step, (0, 0))


def gram(p, x):
    z = x @ p["a"]
    return jnp.linalg.solve(z.T @ z + EYE, (x @ p["b"]).T)


def series(p, x):
    step = lambda term, _: (term @ p["a"], term)
    return x @ jax.lax.scan(step, jnp.eye(32), length=4)[1].sum(0)


def experts(p, x):
    gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ p["a"][:, :8]), 2)
    each = jnp.einsum("td,edf->tef", x, jnp.stack([p["b"], p["c"]] * 4))
    return (jnp.take_along_axis(each, chosen[..., None], 1) * gates[..., None]).sum(1)


def actor_critic(p, x):
    hidden = jnp.tanh(x @ p["a"])
    logs = jax.nn.log_softmax(hidden @ p["b"][:, :8])
    action = jax.random.categorical(jax.random.key(0), logs)
    return jnp.take_along_axis(logs, action[:, None], 1) * (hidden @ p["c"][:, :1])


CASES = {
    "ode": (lambda p, x: odeint(lambda y, _: y @ p["a"], x, jnp.arange(2.0)), {EXIT, "policy"}),
    "decoding": (decoding, ["policy"] * 2),
    "gram": (gram, ["policy", SOLVE, "policy"]),
    "sandwich": (lambda p, x: jnp.linalg.cholesky(p["a"] @ p["b"] @ p["a"].T), [SOLVE] * 2),
    "matrix_power": (lambda p, x: x @ jnp.linalg.matrix_power(p["a"], 3), [POWER, POWER, "policy"]),
    "series": (series, [POWER, "policy"]),
    "square layers": (lambda p, x: x[:32] @ p["a"] @ p["b"], ["policy"] * 2),
    "router": (experts, [CHOICE, "policy"]),
    "sampled": (actor_critic, ["policy"] * 3),
    "top-5 accuracy": (lambda p, x: (z := x @ p["a"], jax.lax.top_k(z, 5)[1] == 1), ["policy"]),
}


@pytest.mark.parametrize(("fun", "expected"), CASES.values(), ids=CASES)
def test_each_matmul_has_its_reason(fun, expected):
    found = reasons(fun, P, X)
    assert EXIT in found if isinstance(expected, set) else found[:3] == expected


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16", "mixed_nvfp4"])
def test_acting_and_learning_give_the_same_numbers(policy):
    logs = lambda p, x: jax.nn.log_softmax(8 * jnp.tanh(x @ p["a"]) @ p["b"])
    acting = lambda p, x: (z := logs(p, x), jax.random.categorical(jax.random.key(0), z))
    acted, learned = (jax.jit(jms.autocast(f, policy))(P, X) for f in (acting, logs))
    np.testing.assert_array_equal(acted[0], learned)


@pytest.mark.parametrize("name", ["call_exported", "bcoo_dot_general", "scaled_dot"])
def test_a_matmul_that_cannot_be_rewritten_is_listed(name):
    matrix = sparse.BCOO.fromdense(P["a"])
    fun = {
        "call_exported": jax.export.export(jax.jit(lambda x: x @ x))(EYE).call,
        "bcoo_dot_general": lambda x: matrix @ x,
        "scaled_dot": lambda x: jax.lax.scaled_dot(x, x),
    }[name]
    with pytest.warns(UserWarning, match=name):
        (reason,) = reasons(fun, EYE)
        result = jms.autocast(fun, "mixed_bfloat16")(EYE)
    assert name in reason and error(result, fun(EYE)) == 0


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_float8_exports(platform):
    step = jax.jit(jax.grad(jms.autocast(lambda p, x: (x @ p["a"]).sum(), "mixed_float8")))
    assert "f8E4M3FN" in jax.export.export(step, platforms=[platform])(P, X).mlir_module()


@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_int8", 0.03), ("mixed_nvfp4", 0.3)])
def test_padding_sets_no_scale(policy, tolerance):
    is_real = jnp.arange(48)[:, None] % 3 > 0
    loss = lambda p, x: jnp.where(is_real, (x @ p["a"]) * normal(48, 32), 0).sum()
    padded = jnp.where(is_real, X, -1e4)
    actual = jax.grad(jms.autocast(loss, policy))(P, padded)
    assert error(actual, jax.grad(loss)(P, padded)) < tolerance


@pytest.mark.parametrize("is_convolution", [False, True])
def test_a_gradient_penalty_in_scaled_float16(is_convolution):
    def layer(x, w):
        as_images = x.reshape(2, -1, 32).mT
        return jax.lax.conv(as_images, w[..., None], [1], "SAME").mT if is_convolution else x @ w

    critic = lambda p, x: 1e-3 * layer(jnp.tanh(layer(x, p["a"])), p["b"]).mean()
    penalty = lambda f: jax.grad(lambda p: jnp.square(jax.grad(f, 1)(p, X)).sum())(P)
    mixed = jms.autocast(critic, "mixed_float16", per_matmul_scale=True)
    assert error(penalty(mixed), penalty(critic)) < 0.01


def test_a_narrow_matmul_is_labelled_with_its_own_scope():
    def loss(w, x):
        with jax.named_scope("layer"):
            return jnp.sin(x @ w).sum()

    args = P["a"].astype(jnp.bfloat16), X.astype(jnp.bfloat16)
    mixed = jms.autocast(loss, "mixed_bfloat16")
    assert "full_precision" not in f"{jms.saved_bytes(mixed, *args)}{jms.estimate(mixed, *args)}"
