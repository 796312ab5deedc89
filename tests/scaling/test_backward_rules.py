"""A user's backward rule gets float32's cotangent, and a stale scale is refused."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jmp_scale as jms
from tests.helpers import error, normal

W, X = normal(16, 16) / 4, normal(32, 16, seed=1)


def with_rule(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


def until_small(g):
    return jax.lax.while_loop(lambda g: jnp.abs(g).max() > 1e-3, lambda g: g / 2, g)


RULES = {
    "clip": lambda g: jnp.clip(g, -1e-3, 1e-3),
    "clip by norm": lambda g: g / jnp.maximum(1, 100 * jnp.linalg.norm(g)),
    "noise": lambda g: g + 1e-3 * normal(*g.shape, seed=2),
    "loop": until_small,
    "barrier": lambda g: jnp.multiply(*jax.lax.optimization_barrier((g, normal(*g.shape)))),
    "linear": lambda g: -2 * g,
}


def scanned(layer, w, x):
    return jax.lax.scan(lambda x, _: (layer(w, x), None), x, length=2)[0]


PLACES = {
    "plain": lambda layer, w, x: layer(w, x),
    "jit and checkpoint": lambda layer, w, x: jax.jit(jax.checkpoint(layer))(w, x),
    "scan": scanned,
    "cond": lambda layer, w, x: jax.lax.cond(x[0, 0] < 9, layer, lambda w, x: x, w, x),
}


def loss_with(rule, place="plain"):
    layer = lambda w, x: jnp.tanh(with_rule(RULES[rule])(x @ w))
    return lambda w, x: jnp.square(PLACES[place](layer, w, x) @ w).mean()


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize(
    ("rule", "place"), [*((rule, "plain") for rule in RULES), *(("clip", x) for x in PLACES)]
)
def test_a_rule_never_sees_the_scale(rule, place, policy):
    loss, state = loss_with(rule, place), jms.with_loss_scale(optax.sgd(1)).init(W)
    grad = jax.jit(jms.value_and_scaled_grad(jms.autocast(loss, policy), state))(W, X)[1]
    assert error(jms.unscale(grad, state), jax.grad(loss)(W, X)) < 0.02


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("place", ["plain", "scan"])
def test_scale_loss_keeps_the_scale_from_a_rule_inside_autocast(place, policy):
    loss, state = loss_with("clip", place), jms.with_loss_scale(optax.sgd(1)).init(W)
    penalized = lambda loss: lambda w: 0.5 * loss(w, X) + 1e-4 * w.sum()
    scaled = lambda w, state: jms.scale_loss(penalized(jms.autocast(loss, policy))(w), state)
    expected = jax.grad(penalized(loss))(W)
    for grad in (jax.grad(scaled), jax.jit(jax.grad(scaled))):
        assert error(jms.unscale(grad(W, state), state), expected) < 0.02
    assert error(jax.grad(penalized(jms.autocast(loss, policy)))(W), expected) < 0.03
    with pytest.raises(ValueError, match="value_and_scaled_grad"):
        jax.grad(jax.jit(scaled))(W, state)


@pytest.mark.parametrize("recompute", ["elementwise", "off"])
def test_float16_keeps_its_scale_around_a_rule(recompute):
    loss = lambda w, x: 1e-7 * loss_with("clip", "scan")(w, x)  # Unscaled, it would underflow.
    scale = jms.StaticLossScale(2.0**30)
    mixed = jms.autocast(loss, "mixed_float16", recompute=recompute)
    grad = jms.value_and_scaled_grad(mixed, scale)(W, X)[1]
    assert error(jms.unscale(grad, scale), jax.grad(loss)(W, X)) < 0.01


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_a_rule_in_an_nnx_model(policy):
    model, scale = nnx.Linear(16, 16, rngs=nnx.Rngs(0)), jms.DynamicLossScale()
    loss = lambda model, x: jnp.square(with_rule(RULES["clip"])(model(x))).mean()
    grads = jms.value_and_scaled_grad(jms.autocast(loss, policy), scale)(model, X)[1]
    assert error(jms.unscale(grads, scale), nnx.grad(loss)(model, X)) < 0.02


def test_outside_jit_the_loss_can_read_values():
    loss = lambda w: w.sum() if w[0] > 0 else -w.sum()
    assert jms.value_and_scaled_grad(loss, jms.StaticLossScale(4))(-jnp.ones(1))[1] == -4


def hoisted(scale):
    tx = jms.with_loss_scale(optax.sgd(1.0), scale)
    state = tx.init(W)
    grad = jms.value_and_scaled_grad(jnp.sum, state)
    return (lambda state: tx.update(grad(W)[1], state, W)), state


def test_a_scale_that_is_baked_into_a_step_is_refused():
    step, state = hoisted(jms.DynamicLossScale(4, period=1))
    with pytest.raises(ValueError, match="move that call into the step"):
        jax.jit(step)(state)
    _, grown = step(state)
    with pytest.raises(ValueError, match="move that call into the step"):
        step(grown)


def test_a_static_scale_may_be_baked_in():
    step, state = hoisted(jms.StaticLossScale(4))
    assert (jax.jit(step)(state)[0] == -1).all()
