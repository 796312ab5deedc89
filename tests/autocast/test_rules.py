"""Which matmuls are left in float32 because rounding would gain nothing or change a meaning."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jmp_scale as jms
from tests.helpers import error, normal, operand_types

POLICIES = ["mixed_float16", "mixed_bfloat16", "mixed_float8"]
shape = lambda *dims, dtype=jnp.float32: jax.ShapeDtypeStruct(dims, dtype)


def ssim(a, b):
    line = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    window = jnp.tile(np.outer(line, line) / line.sum() ** 2, (a.shape[1], 1, 1, 1))
    blur = lambda x: lax.conv_general_dilated(
        x, window, (1, 1), "VALID", feature_group_count=a.shape[1]
    )
    covariance = lambda x, y: blur(x * y) - blur(x) * blur(y)
    return jnp.mean((2 * covariance(a, b) + 9e-4) / (covariance(a, a) + covariance(b, b) + 9e-4))


def images(channels):
    ramp = jnp.linspace(0.6, 0.9, 24) * jnp.ones((1, channels, 24, 1))
    return ramp, ramp + 0.01 * normal(*ramp.shape)


def ctc(logits):
    labels = jnp.array([[1, 2, 3, 3]])
    return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, 0.0 * labels).sum()


def experts(w, x):
    gates, chosen = lax.top_k(jax.nn.softmax(x @ w + normal(256, 32) / 9), 4)
    return jnp.sum(gates * chosen)


def nearest(codes, x):
    distances = (x * x).sum(1)[:, None] - 2 * x @ codes.T + (codes * codes).sum(1)
    return codes[distances.argmin(1)].sum()


def places_in_queue(x):
    mask = (x > 0).astype(jnp.float32)
    return jnp.sum(jnp.tril(jnp.ones((len(x),) * 2)) @ mask * x)


SELECTION, CHOICE = "selection or index arithmetic", "feeds a discrete choice"
KEPT = {
    "rotation": (
        lambda r, x: jnp.linalg.norm(jnp.diff(x @ r, axis=0), axis=1).sum(),
        (normal(3, 3), normal(200, 3).cumsum(0) + 99),
        "contraction under 8",
    ),
    "homogeneous": (
        lambda m, x: jnp.sum(x @ m),
        (normal(4, 4), normal(9, 4)),
        "contraction under 8",
    ),
    "squares": (lambda x: jnp.einsum("ij,ij->i", x, x).sum(), (normal(8, 64),), "inner product"),
    "ssim": (ssim, images(1), "single-channel filter"),
    "ssim in colour": (ssim, images(3), "single-channel filter"),
    "ctc": (ctc, (normal(1, 64, 1024).at[..., 9].set(-1e9),), SELECTION),
    "pick": (
        lambda v: jnp.sum(jax.nn.one_hot(jnp.array([2049, 7]), 4096) @ v),
        (jnp.arange(4096.0),),
        SELECTION,
    ),
    "counts": (places_in_queue, (normal(1024, 64),), SELECTION),
    "router": (experts, (normal(64, 32) / 8, normal(256, 64)), CHOICE),
    "jitted router": (
        lambda w, x: jnp.sum(jnp.sort(jax.jit(jnp.matmul)(x, w))[:, -1]),
        (normal(64, 32), normal(256, 64)),
        CHOICE,
    ),
    "codebook": (nearest, (normal(128, 16), normal(256, 16)), CHOICE),
}


@pytest.mark.parametrize("name", KEPT)
def test_arithmetic_that_is_no_layer_gives_float32s_results(name):
    fun, args, reason = KEPT[name]
    expected = jax.jit(jax.value_and_grad(fun))(*args)
    for policy in POLICIES:
        mixed = jms.autocast(fun, policy)
        plan = mixed.plan(*args)
        assert not plan.reduced_share and reason in {m.reason for m in plan.matmuls}
    value, gradient = jax.jit(jax.value_and_grad(mixed))(*args)
    assert error(value, expected[0]) < 1e-4 and error(gradient, expected[1]) < 1e-3
    assert (
        jms.autocast(fun, "mixed_bfloat16", overrides={"*": "bfloat16"}).plan(*args).reduced_share
    )


def depthwise(p, x):
    return nn.Conv(64, (3, 3), feature_group_count=64, use_bias=False).apply({"params": p}, x)


def residual_stream(ws, x):
    for w in ws:
        x = x + jnp.tanh(x) @ w
    return x.argmin(1)


IDS = shape(64, dtype=jnp.int32)
REDUCED = {
    "vocabulary head": (lambda w, x: (x @ w).argmax(1), shape(64, 4096), shape(16, 64)),
    "one-hot embedding": (lambda w, i: jax.nn.one_hot(i, 4096) @ w, shape(4096, 64), IDS),
    "dispatch": (
        lambda x, i: jnp.einsum("ts,td->sd", jax.nn.one_hot(i, 512), jnp.tanh(x)),
        shape(1024, 64),
        shape(1024, dtype=jnp.int32),
    ),
    "quantized weight": (
        lambda w, x: x @ w.astype(jnp.float32),
        shape(16, 16, dtype=jnp.int8),
        shape(16, 16),
    ),
    "pruned weight": (lambda w, x: x @ (w * (w > 0)), shape(16, 16), shape(16, 16)),
    "rank 8": (lambda w, x: x @ w, shape(8, 64), shape(16, 8)),
    "one example": (lambda w, x: w @ x, shape(16, 16), shape(16)),
    "grey images": (
        lambda k, x: lax.conv(x, k, (1, 1), "SAME"),
        shape(32, 1, 3, 3),
        shape(2, 1, 8, 8),
    ),
    "depthwise layer": (depthwise, {"kernel": shape(3, 3, 1, 64)}, shape(2, 8, 8, 64)),
}


@pytest.mark.parametrize("name", REDUCED)
def test_layers_stay_reduced(name):
    fun, *args = REDUCED[name]
    assert jms.autocast(fun, "mixed_bfloat16").plan(*args).reduced_share == 1


def test_a_choice_does_not_reach_down_a_residual_stream():
    plan = jms.autocast(residual_stream, "mixed_bfloat16").plan([shape(64, 64)] * 8, shape(16, 64))
    assert [m.reduced for m in plan.matmuls] == [True] * 6 + [False] * 2


def precisions(fun, *args):
    text = jax.jit(fun).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    return ["HIGHEST" in line for line in text.splitlines() if "dot_general" in line]


layer = lambda p, x: jnp.sum(jnp.sin(x @ p["w"]))
LAYER = {"w": normal(16, 16)}, normal(16, 16)


@pytest.mark.parametrize(
    "fun",
    [
        jms.full_precision(layer),
        jms.autocast(jms.full_precision(layer), "mixed_bfloat16"),
        jms.autocast(layer, "mixed_bfloat16", overrides={"w": "float32"}),
        jms.autocast(layer, jms.get_policy("mixed_float8", exempt="w")),
        jms.autocast(lambda p, x: layer({"w": p["w"][:3]}, x[:, :3]), "mixed_float16"),
    ],
)
def test_what_stays_in_float32_is_true_float32(fun):
    assert precisions(jax.grad(fun, (0, 1)), *LAYER) == [True] * 3


def test_a_float32_policy_is_the_identity():
    assert precisions(jax.grad(jms.autocast(layer, "float32"), (0, 1)), *LAYER) == [False] * 3


def test_an_autocast_inside_full_precision_still_decides():
    inner = jms.full_precision(jms.autocast(layer, "mixed_bfloat16"))
    assert operand_types(jax.grad(inner), *LAYER) == {"bf16"}


@pytest.mark.parametrize(
    "precision",
    ["tensorfloat32", "high", "BF16_BF16_F32_X3", lax.DotAlgorithm(*[jnp.float32] * 3)],
    ids=str,
)
def test_an_explicit_precision_is_kept(precision):
    fun = lambda p, x: jnp.dot(x, p["w"], precision=precision)
    mixed = jms.autocast(fun, "mixed_float8", overrides={"w": "bfloat16"})
    dots = lambda f: [e.params for e in jax.make_jaxpr(f)(*LAYER).eqns if "precision" in e.params]
    assert not mixed.plan(*LAYER).reduced_share
    assert dots(jms.autocast(fun, "mixed_float8", recompute="off")) == dots(fun)


def fused_loss(kind):
    """A loss that works out its gradient in the forward pass, in chunks."""

    def both(w, x, y):
        def chunk(total, part):
            logs, hot = jax.nn.log_softmax(part[0] @ w), jax.nn.one_hot(part[1], w.shape[1])
            # A mean over millions of tokens makes these as small.
            return total + part[0].T @ (1e-7 * (jnp.exp(logs) - hot)), -1e-7 * jnp.sum(logs * hot)

        gradient, losses = lax.scan(chunk, 0 * w, (x.reshape(4, -1, 16), y.reshape(4, -1)))
        return losses.sum(), gradient

    plain = lambda *args: both(*args)[0]
    if kind == "custom_jvp":
        loss = jax.custom_jvp(plain)
        loss.defjvps(lambda t, _, *args: jnp.sum(t * both(*args)[1]), None, None)
        return loss
    if kind == "custom_vjp":
        loss = jax.custom_vjp(plain)
        loss.defvjp(both, lambda gradient, g: (g * gradient, None, None))
        return loss
    return plain


@pytest.mark.parametrize("kind", ["custom_vjp", "custom_jvp", "inner grad"])
def test_a_gradient_that_the_forward_pass_makes_does_not_vanish(kind):
    args = 0.02 * normal(16, 128), normal(256, 16) + 1, jnp.arange(256) % 100
    loss = fused_loss(kind)
    if kind == "inner grad":
        gradient = jms.autocast(jax.grad(loss), "mixed_float16")(*args)
    else:
        gradient = jax.grad(lambda *a: 2.0**15 * jms.autocast(loss, "mixed_float16")(*a))(*args)
        gradient /= 2.0**15
    assert error(gradient, jax.grad(loss)(*args)) < 1e-3


@pytest.mark.parametrize("recompute", ["elementwise", "off"])
@pytest.mark.parametrize("read", [lambda table, i: table[i], lambda t, i: jnp.take(t, i, 0)])
def test_a_row_that_is_read_often_gets_its_whole_gradient(read, recompute):
    params = {"table": jnp.zeros((4, 16), jnp.bfloat16), "head": jnp.ones((16, 16), jnp.bfloat16)}
    loss = lambda p: jnp.mean(read(p["table"], jnp.zeros(1024, int)) @ p["head"]) * 16
    gradient = jax.jit(jax.grad(jms.autocast(loss, "mixed_bfloat16", recompute=recompute)))(params)
    np.testing.assert_array_equal(gradient["table"].astype(float)[:2, 0], [16, 0])


def test_a_weight_that_all_trips_read_gets_its_whole_gradient():
    def loss(p, xs):
        return lax.scan(lambda total, x: (total + jnp.sum(x @ p["w"]), None), 0.0, xs)[0]

    args = {"w": jnp.ones((16, 16), jnp.bfloat16)}, jnp.ones((1024, 1, 16))
    mixed = jms.autocast(loss, "mixed_bfloat16")
    np.testing.assert_array_equal(jax.grad(mixed)(*args)["w"].astype(float), 1024)
    assert mixed(*args) == 1024 * 256


def test_results_can_keep_their_dtypes():
    def decode(carry, i):
        x, cache = carry
        return (2 * x @ jnp.eye(16), cache.at[i].set(x.astype(cache.dtype))), None

    start = jnp.ones(16), jnp.zeros((3, 16), jnp.bfloat16)
    step = jms.autocast(decode, "mixed_bfloat16", cast_outputs=False)
    (_, cache), _ = lax.scan(step, start, jnp.arange(3))
    assert cache.dtype == jnp.bfloat16 and cache[:, 0].tolist() == [1, 2, 4]
    assert jms.autocast(decode, "mixed_bfloat16")(start, 0)[0][1].dtype == jnp.float32


def test_a_misspelt_exemption_warns():
    args = {"w": normal(16, 16), "norm": {"scale": jnp.ones(16)}}, normal(16, 16)
    with pytest.warns(UserWarning, match=r"'nrom' matches no argument"):
        jms.autocast(layer, jms.get_policy("mixed_bfloat16", exempt=["norm", "nrom"]))(*args)
