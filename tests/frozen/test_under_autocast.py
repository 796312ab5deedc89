import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jmp_scale as jms
from jmp_scale._precision.frozen import quantized_paths
from tests.helpers import assert_same_bits, error, normal

LAYERS, WIDTH = 3, 128
X = normal(16, WIDTH)
STACK = {"up": normal(LAYERS, WIDTH, 256) / 12, "down": normal(LAYERS, 256, WIDTH) / 16}
ADAPTER = {"a": normal(WIDTH, 8) / 12, "b": normal(8, WIDTH) / 4}


def layer(x, w):
    return x + jnp.tanh(x @ w["up"]) @ w["down"], None


def at(stack, i):
    return jax.tree.map(lambda w: w[i], stack)


def unrolled(x, stack):
    for i in range(LAYERS):
        x, _ = layer(x, at(stack, i))
    return x


def scanned(x, stack, layer=layer):
    return jax.lax.scan(layer, x, stack)[0]


def in_groups(x, stack):
    groups = jax.tree.map(lambda w: w[1:].reshape(2, 1, *w.shape[1:]), stack)
    return scanned(x, groups, lambda x, group: (scanned(x, group), None))


def by_index(x, stack):
    return jax.lax.fori_loop(0, LAYERS, lambda i, x: layer(x, at(stack, i))[0], x)


def mapped(x, stack):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(scanned, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))(
        x, stack
    )


MODELS = {
    "unrolled": unrolled,
    "scanned": scanned,
    "jitted": jax.jit(scanned),
    "in groups": in_groups,
    "by index": by_index,
    "cast first": lambda x, stack: scanned(x, optax.tree.cast(stack, jnp.bfloat16)),
    "checkpointed": lambda x, stack: jax.checkpoint(scanned)(x, stack),
    "checkpointed layers": lambda x, stack: scanned(x, stack, jax.checkpoint(layer)),
    "in a branch": lambda x, stack: jax.lax.cond(x[0, 0] < 9, scanned, lambda x, _: x, x, stack),
    "in shard_map": mapped,
}


def loss_of(model):
    def loss(adapter, stack, x):
        return jnp.mean(model(x + x @ adapter["a"] @ adapter["b"], stack) ** 2)

    return loss


def saved_floats(loss, *args):
    """The size of the largest floating-point array that the backward pass is given."""
    saved = jax.eval_shape(lambda *args: jax.vjp(lambda a: loss(a, *args[1:]), args[0])[1], *args)
    return max(x.size for x in jax.tree.leaves(saved) if jnp.issubdtype(x.dtype, jnp.floating))


@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_that_of_the_dequantized_model(name):
    loss, frozen = loss_of(MODELS[name]), jms.quantize(STACK)
    mixed = jms.autocast(loss, "mixed_bfloat16")
    expected = jax.jit(jax.grad(loss))(ADAPTER, jms.dequantize(frozen), X)
    assert error(jax.jit(jax.grad(mixed))(ADAPTER, frozen, X), expected) < 0.01
    assert saved_floats(mixed, ADAPTER, frozen, X) < WIDTH * 256
    lowered = jax.jit(jax.grad(mixed)).lower(ADAPTER, frozen, X).as_text()
    assert (
        f"{LAYERS}x{WIDTH}x256xf32" not in lowered and f"{LAYERS}x{WIDTH}x256xbf16" not in lowered
    )


@pytest.mark.parametrize(
    ("policy", "options", "most"),
    [
        ("float32", {}, 1e-5),
        ("mixed_float16", {"per_matmul_scale": True}, 0.003),
        ("mixed_float8", {}, 0.2),
        ("mixed_bfloat16", {"memory": "350 KiB"}, 0.02),
        ("mixed_bfloat16", {"recompute": "matmuls"}, 0.01),
    ],
)
def test_other_policies(policy, options, most):
    loss, frozen = loss_of(scanned), jms.quantize(STACK, "int8")
    mixed = jms.autocast(loss, policy, **options)
    expected = jax.grad(loss)(ADAPTER, jms.dequantize(frozen), X)
    assert error(jax.jit(jax.grad(mixed))(ADAPTER, frozen, X), expected) < most
    assert saved_floats(mixed, ADAPTER, frozen, X) < WIDTH * 256


@pytest.mark.parametrize("name", ["unrolled", "scanned", "jitted"])
def test_weights_may_come_by_closure(name):
    loss, frozen = loss_of(MODELS[name]), jms.quantize(STACK)
    mixed = jms.autocast(lambda adapter: loss(adapter, frozen, X), "mixed_bfloat16")
    expected = jax.grad(loss)(ADAPTER, jms.dequantize(frozen), X)
    assert error(jax.jit(jax.grad(mixed))(ADAPTER), expected) < 0.01
    assert error(jax.grad(mixed)(ADAPTER), expected) < 0.01
    assert saved_floats(mixed, ADAPTER) < WIDTH * 256


class Attending(nn.Module):
    @nn.compact
    def __call__(self, tokens, shift):
        embed = nn.Embed(200, WIDTH)
        x = nn.LayerNorm()(embed(tokens) + shift)
        return jnp.mean(embed.attend(nn.MultiHeadDotProductAttention(4)(x)) ** 2)


def test_linen():
    model, tokens, shift = Attending(), jnp.arange(32).reshape(2, 16), normal(WIDTH)
    frozen = jms.quantize(jax.jit(model.init)(jax.random.key(0), tokens, shift))
    assert len(quantized_paths(frozen)) == 5
    loss = lambda shift, weights: model.apply(weights, tokens, shift)
    expected = jax.jit(jax.grad(loss))(shift, jms.dequantize(frozen))
    as_argument = jax.jit(jax.grad(jms.autocast(loss, "mixed")))(shift, frozen)
    by_closure = jax.jit(jax.grad(jms.autocast(lambda x: loss(x, frozen), "mixed")))(shift)
    assert error(as_argument, expected) < 0.02 and error(by_closure, expected) < 0.02
    with pytest.raises(TypeError, match=r"only inside jmp_scale\.autocast"):
        loss(shift, frozen)


class Adapted(nnx.Module):
    def __init__(self):
        @nnx.vmap
        def make(key):
            base = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key))
            return nnx.LoRA(WIDTH, 4, WIDTH, base_module=base, rngs=nnx.Rngs(key))

        self.layers = make(jax.random.split(jax.random.key(0), LAYERS))
        self.norm = nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0))

    def __call__(self, x):
        run = nnx.scan(lambda x, f: jnp.tanh(f(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return jnp.mean((run(self.norm(x), self.layers) - 0.5) ** 2)


def test_nnx_trains_its_adapters_and_keeps_its_weights_stored():
    model = jms.quantize(Adapted())
    plain, before = jms.dequantize(model), model.layers.base_module.kernel.get_value()
    tx = jms.with_loss_scale(optax.sgd(1.0))

    def train(model, loss):
        optimizer = jms.flax.Optimizer(model, tx, wrt=nnx.LoRAParam)
        step = lambda m, o: o.update(m, o.value_and_scaled_grad(loss)(m, X)[1])
        nnx.jit(step)(model, optimizer)

    train(model, jms.autocast(Adapted.__call__, "mixed"))
    train(plain, Adapted.__call__)
    assert error(model.layers.lora_b[...], plain.layers.lora_b[...]) < 0.02
    assert error(model.norm.mean[...], plain.norm.mean[...]) < 1e-6
    jms.autocast(model, "mixed")(X)
    assert_same_bits(model.layers.base_module.kernel.get_value(), before)
    for attempt in (
        lambda: jms.flax.Optimizer(model, tx),
        lambda: jms.value_and_scaled_grad(Adapted.__call__, jms.NoOpLossScale())(model, X),
    ):
        with pytest.raises(TypeError, match=r"'layers/base_module/kernel' is quantized.*wrt="):
            attempt()


def test_equinox():
    model = jms.quantize(eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, key=jax.random.key(0)))
    loss = lambda model: jnp.mean(jax.vmap(model)(X) ** 2)
    mixed, tx = jms.autocast(loss, "mixed"), jms.with_loss_scale(optax.sgd(1.0))
    trained, rest = eqx.partition(model, eqx.is_inexact_array)
    state = tx.init(trained)
    _, grads = jms.value_and_scaled_grad(lambda x: mixed(eqx.combine(x, rest)), state)(trained)
    new = eqx.combine(jms.apply_gradients(tx, grads, state, trained)[0], rest)
    expected = eqx.filter_grad(loss)(jms.dequantize(model)).layers[0].bias
    assert error(model.layers[0].bias - new.layers[0].bias, expected) < 0.05
    assert jms.autocast(lambda: loss(model), "mixed")() == mixed(model)


def test_generation_in_a_while_loop():
    def repeat(stack, x):
        more = lambda carry: carry[0] < 2
        return jax.lax.while_loop(more, lambda c: (c[0] + 1, scanned(c[1], stack)), (0, x))[1]

    frozen = jms.quantize(STACK)
    assert error(jms.autocast(repeat, "mixed")(frozen, X), repeat(jms.dequantize(frozen), X)) < 0.01


def test_mistakes_name_the_fix():
    frozen, loss = jms.quantize(STACK), loss_of(scanned)
    with pytest.raises(TypeError, match=r"'down' is quantized.*another argument"):
        jms.value_and_scaled_grad(loss, jms.NoOpLossScale(), argnums=1)(ADAPTER, frozen, X)
    up = frozen["up"]
    for use in (
        lambda: X @ up,
        lambda: up.T,
        lambda: jnp.sum(up),
        lambda: loss(ADAPTER, frozen, X),
    ):
        with pytest.raises(TypeError, match=r"jmp_scale\.dequantize"):
            use()


def test_the_plan_and_the_reports_read_them():
    loss, frozen = loss_of(scanned), jms.quantize(STACK)
    args, plain = (ADAPTER, frozen, X), (ADAPTER, jms.dequantize(frozen), X)
    mixed = jms.autocast(loss, "mixed_bfloat16", overrides={"down": "float32"})
    rows = [(x.weight, x.dtype) for x in mixed.plan(*args).matmuls]
    assert rows[2:] == [("up", "bfloat16"), ("down", "float32")]
    stored = sum(x.nbytes for x in frozen.values())
    saved = jms.saved_bytes(mixed, *args)
    assert saved.by_dtype["uint8"] == stored and saved.total < saved.float32_total
    cost = jms.estimate(jax.grad(mixed), *args)
    assert stored < cost.peak_bytes - cost.temporary_bytes < stored + 40_000

    options = {"policy": "mixed_float8_rowwise", "tolerance": 0.05}
    errors = [jms.calibrate(loss, *x, **options).policy_error for x in (args, plain)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05)
    _, row = jms.profile(loss, *args, policies=["mixed_bfloat16"], repeats=1).policies
    assert 0 < row.gradient_error < 0.01


def test_an_overflow_in_a_quantized_layer_is_found():
    loss = lambda x, w: jnp.sum(x @ w["kernel"])
    frozen = jms.quantize({"kernel": 1e6 * normal(WIDTH, WIDTH)})
    assert "kernel" in str(jms.explain_overflow(jms.autocast(loss, "mixed_float16"), X, frozen))
    assert "float16" in str(jms.audit_function(loss, X, frozen))
