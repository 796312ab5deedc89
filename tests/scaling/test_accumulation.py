import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jmp_scale as jms
from tests.helpers import both_paths, error, normal

SCALE = jms.DynamicLossScale(1024)


@both_paths
def test_a_bad_micro_batch_is_dropped_and_each_has_its_own_scale(apply):
    tx = jms.with_loss_scale(optax.MultiSteps(optax.sgd(1.0), 2), SCALE)
    params, state, seen = jnp.zeros(()), tx.init(jnp.zeros(())), []
    for grad in (1, jnp.inf, 1, 2, 4):
        params, state = apply(tx, jms.scale_loss(jnp.float32(grad), state), state, params)
        seen.append(float(params))
    assert seen == [0, 0, -1, -1, -4]
    assert jms.stats(state).loss_scale == 512


def test_clipping_each_micro_batch_is_refused():
    accumulating = optax.MultiSteps(optax.sgd(1.0), 2)
    with pytest.raises(ValueError, match="clip inside"):
        jms.with_loss_scale(accumulating, max_norm=1).init(0.0)
    with pytest.raises(ValueError, match="clip inside"):
        jms.stats(optax.chain(jms.with_loss_scale(max_norm=1), accumulating).init(0.0))


def test_a_scan_over_micro_batches_equals_the_whole_batch():
    loss = lambda w, x: (jnp.mean(jnp.sin(x @ w)), x.max())
    w, x = normal(8, 3), normal(4, 5, 8)
    (value, aux), grads = jax.jit(jms.accumulate_scaled_grad(loss, SCALE, has_aux=True))(w, x)
    (expected, _), exact = jax.value_and_grad(loss, has_aux=True)(w, x)
    assert error((value, grads / 1024), (expected, exact)) < 1e-5
    assert aux.shape == (4,)
    with pytest.raises(ValueError, match="leading axis"):
        jms.accumulate_scaled_grad(loss, SCALE)(w, x, w)


@pytest.mark.parametrize(
    ("grads", "scale", "moved"),
    [((1, 1), 2048, [1, 1]), ((1, jnp.inf), 512, [1, 0]), ((jnp.nan, jnp.inf), 512, [0, 0])],
)
def test_two_optimizers_on_one_scale(grads, scale, moved):
    tx = jms.with_loss_scale(optax.sgd(1.0), jms.DynamicLossScale(1024, period=1))

    @jax.jit(donate_argnums=0)
    def step(states, grads):
        pairs = [
            jms.apply_gradients(tx, 1024 * g, s, 0.0) for g, s in zip(grads, states, strict=True)
        ]
        return [-p for p, _ in pairs], jms.share_loss_scale(*(s for _, s in pairs))

    params, states = step(jms.share_loss_scale(tx.init(0.0), tx.init(0.0)), jnp.array(grads, float))
    assert params == moved
    for state, applied in zip(states, moved, strict=True):
        stats = jms.stats(state)
        assert (stats.loss_scale, stats.growths + stats.backoffs) == (scale, 1)
        assert stats.applied == applied


def test_a_narrow_state_sums_micro_batches_without_bias():
    w, x = jnp.ones(64, jnp.bfloat16), jax.random.uniform(jax.random.key(0), (1000, 64))
    state = jms.with_loss_scale(optax.sgd(1), master_bits=24).init(w)
    _, grad = jms.accumulate_scaled_grad(lambda w, x: (w * x).sum(), state)(w, x)
    errors = jms.unscale(grad, state) / x.mean(0) - 1
    assert grad.dtype == jnp.bfloat16 and abs(errors).max() < 2**-7.9 and abs(errors.mean()) < 1e-3


def test_an_nnx_module_keeps_its_changes():
    new = lambda: nnx.Sequential(
        nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    )
    loss = lambda model, x: jnp.sin(model(x) + x).mean()
    batches, state = jax.random.normal(jax.random.key(0), (3, 8, 4)), jms.StaticLossScale(8)
    ours, theirs = new(), new()
    _, grads = nnx.jit(jms.accumulate_scaled_grad(loss, state))(ours, batches)
    each = [nnx.grad(loss)(theirs, x) for x in batches]
    assert error(jms.unscale(grads, state), jax.tree.map(lambda *g: sum(g) / 3, *each)) < 1e-5
    assert error(nnx.state(ours, nnx.BatchStat), nnx.state(theirs, nnx.BatchStat)) < 1e-6
