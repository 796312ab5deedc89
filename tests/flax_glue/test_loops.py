import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import train_state

import jmp_scale as jms
from tests.helpers import assert_same_bits, error, normal, via_update

KEY, X, Y = jax.random.PRNGKey(0), normal(32, 8), normal(32, 2)
ONE_HOT_PIXEL = X.at[0, 0].set(1e5)
SGD = optax.sgd(0.1, momentum=0.9)
TX = jms.with_loss_scale(SGD, jms.DynamicLossScale(1024))
half = functools.partial(jms.autocast, policy="mixed_float16")


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.BatchNorm(use_running_average=False)(nn.Dense(8)(x)))


class KeyedState(jms.flax.TrainState):
    key: jax.Array = None


def test_linen_statistics_roll_back_and_keys_advance():
    model, traces = Linen(), []
    variables = model.init(KEY, X)

    def loss(params, stats, x):
        out, new = model.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return jnp.mean((out - Y) ** 2), new["batch_stats"]

    @jax.jit
    def step(state, x):
        traces.append(1)
        grad = jms.value_and_scaled_grad(half(loss), state, has_aux=True)
        (_, stats), grads = grad(state.params, state.batch_stats, x)
        return state.apply_gradients(
            grads=grads, batch_stats=stats, key=jax.random.split(state.key)[0]
        )

    state = step(KeyedState.create(apply_fn=model.apply, tx=TX, key=KEY, **variables), X)
    grads, stats = jax.grad(loss, has_aux=True)(variables["params"], variables["batch_stats"], X)
    expected = optax.tree.add_scale(variables["params"], -0.1, grads)
    assert error((state.params, state.batch_stats), (expected, stats)) < 1e-3
    after = step(state, ONE_HOT_PIXEL)
    assert_same_bits((after.params, after.batch_stats), (state.params, state.batch_stats))
    assert (after.step, jms.stats(after).skipped, len(traces)) == (2, 1, 1)
    assert (after.key != state.key).any()


def test_statistics_that_overflow_under_finite_gradients_are_not_kept():
    state = jms.flax.TrainState.create(apply_fn=None, params=X, tx=TX, batch_stats=jnp.ones(2))
    assert state.apply_gradients(grads=X, batch_stats=jnp.full(2, jnp.inf)).batch_stats[0] == 1


def test_flax_float8_state():
    model = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    x = jnp.clip(X, -1, 1).at[0, 0].set(3.0)
    variables = model.init(KEY, x)
    tx = jms.with_loss_scale(optax.adamw(0.1), jms.DynamicLossScale(1024), max_norm=1e-3)
    grad = jax.jit(jax.grad(lambda v, x: 1024 * model.apply(v, x).mean()))
    good, bad = grad(variables, x), grad(variables, x * jnp.nan)
    state = jms.flax.TrainState.create(apply_fn=None, params=variables, tx=tx)
    ways = [lambda g: state.apply_gradients(grads=g).params] + [
        lambda g, apply=apply: apply(tx, g, tx.init(variables), variables)[0]
        for apply in (jms.apply_gradients, via_update)
    ]
    largest = lambda v: optax.tree.get(v, "input_amax_history").max()
    for way in ways:
        assert largest(way(good)) == 3
        assert_same_bits(way(bad), variables)
    assert largest(jms.unscale(good, state)) == 3


def test_the_stock_train_state():
    state = train_state.TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=TX)
    for grad in (1024, jnp.inf):
        state = jax.jit(lambda s, g: s.apply_gradients(grads={"w": jnp.full(2, g)}))(
            state, 1.0 * grad
        )
    assert state.params["w"].tolist() == pytest.approx([0.9, 0.9])
    assert jms.stats(state).loss_scale == 512


class Net(nnx.Module):
    def __init__(self, dtype=jnp.float32):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(8, 8, rngs=rngs, param_dtype=dtype)
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.last = nnx.Linear(8, 2, rngs=rngs)


def nnx_loss(net, x):
    return jnp.mean((net.last(net.drop(net.norm(net.first(x)))) - Y) ** 2)


def floats(net):
    return jax.tree.map(jnp.copy, nnx.as_pure(nnx.state(net, (nnx.Param, nnx.BatchStat))))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("stock", [False, True])
def test_nnx_optimizers(stock, dtype):
    net, plain = Net(dtype), Net(dtype)
    optimizer = (nnx.Optimizer if stock else jms.flax.Optimizer)(net, TX, wrt=nnx.Param)
    reference = nnx.Optimizer(plain, SGD, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(net, optimizer, x):
        optimizer.update(net, jms.value_and_scaled_grad(half(nnx_loss), optimizer)(net, x)[1])

    plain_step = nnx.jit(lambda net, optimizer: optimizer.update(net, nnx.grad(nnx_loss)(net, X)))
    for _ in range(3):
        step(net, optimizer, X)
        plain_step(plain, reference)
    assert error(floats(net), floats(plain)) < 5e-3
    before = floats(net)
    step(net, optimizer, ONE_HOT_PIXEL)
    assert_same_bits(floats(net)["first"], before["first"])
    assert jms.all_finite(floats(net)) != stock
    assert net.drop.rngs.count[...] == 4
    assert jms.stats(optimizer).first_bad_path == "first/bias"
    optimizer.opt_state = jms.set_loss_scale(optimizer.opt_state, 8)
    step(net, optimizer, X)
    assert jms.state_dict(optimizer)["scale"]["loss_scale"] == 8
    assert (
        jms.master_weights(optimizer, nnx.state(net, nnx.Param))["first"]["bias"].dtype == "float32"
    )


def test_nnx_statistics_loaded_late_survive_a_skip():
    net = Net()
    optimizer = jms.flax.Optimizer(net, TX, wrt=nnx.All(nnx.Param, nnx.PathContains("last")))
    net.norm.mean[...] = jnp.full(8, 7.0)
    _, grads = optimizer.value_and_scaled_grad(half(nnx_loss))(net, ONE_HOT_PIXEL)
    optimizer.update(net, grads)
    assert list(grads) == ["last"]
    assert net.norm.mean[...].tolist() == [7] * 8


def test_an_equinox_loop():
    loss = lambda model: jnp.mean((jax.vmap(model)(X) - Y) ** 2)
    model = plain = eqx.nn.MLP(8, 2, 16, 1, jnp.tanh, key=KEY)
    state, plain_state = (tx.init(eqx.filter(model, eqx.is_array)) for tx in (TX, SGD))

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda m: jms.scale_loss(half(loss)(m), state))(model)
        return jms.apply_gradients(TX, grads, state, model)

    for _ in range(3):
        model, state = step(model, state)
        updates, plain_state = SGD.update(eqx.filter_grad(loss)(plain), plain_state)
        plain = eqx.apply_updates(plain, updates)
    assert error(eqx.filter(model, eqx.is_array), eqx.filter(plain, eqx.is_array)) < 1e-3


def test_a_haiku_loop():
    forward = lambda x: hk.BatchNorm(True, True, 0.9)(hk.Linear(2)(x), is_training=True)
    model = hk.transform_with_state(lambda x: jnp.mean((forward(x) - Y) ** 2))
    loss = lambda params, stats, x: model.apply(params, stats, None, x)
    finals = []
    for name, batches in (("float16", [X, ONE_HOT_PIXEL, X]), ("float32", [X, X])):
        config = jms.Config.preset(name, loss_scale=jms.StaticLossScale(64))
        init, step = jms.make_train_step(config, loss, SGD)
        state = init(*model.init(KEY, X))
        for x in batches:
            state, _ = jax.jit(step)(state, x)
        finals.append((state.params, [v["average"] for v in state.model_state.values()]))
    assert error(*finals) < 1e-3


def test_a_train_state_passes_extra_arguments_on():
    tx = jms.with_loss_scale(optax.polyak_sgd(max_learning_rate=10.0), jms.StaticLossScale(8))
    state = jms.flax.TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)
    # Polyak's rate is the loss over the squared norm: 6 / 4.
    state = state.apply_gradients(grads={"w": jnp.float32(16)}, extra_args={"value": 6.0})
    assert state.params["w"] == pytest.approx(-3)
