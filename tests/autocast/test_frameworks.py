import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmp_scale as jms
from tests.helpers import error, normal, operand_types

KEY, X = jax.random.PRNGKey(0), normal(4, 6, 8)


def linen():
    model = nn.Sequential([nn.Conv(8, (3,)), nn.RNN(nn.LSTMCell(8)), nn.RNN(nn.GRUCell(4))])
    return (lambda p: jnp.sum(model.apply(p, X) ** 2)), jax.jit(model.init)(KEY, X)


def haiku():
    model = hk.transform(lambda x: hk.nets.MLP([8, 4], activation=jnp.tanh)(hk.Conv1D(8, 3)(x)))
    return (lambda p: jnp.sum(model.apply(p, None, X) ** 2)), model.init(KEY, X)


def equinox():
    model = eqx.nn.MLP(8, 4, 16, 2, jnp.tanh, key=KEY)
    return (lambda m: jnp.sum(jax.vmap(jax.vmap(m))(X) ** 2)), model


@pytest.mark.parametrize("make", [linen, haiku, equinox])
def test_unchanged_models(make):
    loss, params = make()
    arrays, static = eqx.partition(params, eqx.is_array)
    grad = lambda f: jax.jit(jax.grad(lambda arrays: f(eqx.combine(arrays, static))))
    mixed = grad(jms.autocast(loss, "mixed_float16"))
    assert error(mixed(arrays), grad(loss)(arrays)) < 3e-3
    assert operand_types(mixed, arrays) == {"f16"}


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(self.body(x)))

    def loss(self, x):
        return jnp.mean(self(x) ** 2)


CALLS = {
    "argument": lambda cast, net: cast(Net.loss)(net, X),
    "module": lambda cast, net: cast(net)(X),
    "method": lambda cast, net: cast(net.loss)(X),
    "nnx.grad": lambda cast, net: nnx.jit(nnx.grad(cast(Net.loss)))(net, X),
    "scaled grad": lambda cast, net: nnx.jit(
        lambda net: jms.value_and_scaled_grad(cast(Net.loss), jms.StaticLossScale(8))(net, x=X)
    )(net),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_nnx_module_keeps_its_mutations(call):
    ours, plain = Net(), Net()
    for _ in range(2):
        actual = CALLS[call](lambda f: jms.autocast(f, "mixed_float16"), ours)
        assert error(actual, CALLS[call](lambda f: f, plain)) < 5e-3
    assert ours.drop.rngs.count[...] == 2
    assert ours.body.layers[1].mean[...].any()
    assert error(nnx.state(ours, nnx.BatchStat), nnx.state(plain, nnx.BatchStat)) < 1e-3


def test_nnx_and_equinox_layers_have_paths():
    net = Net()
    mixed = jms.autocast(Net.loss, "mixed_float16", overrides={"head": "float32"})
    rows = [(m.scope, m.dtype) for m in mixed.plan(net, X).matmuls]
    assert rows == [("body/layers/0", "float16"), ("head", "float32")]
    assert net.drop.rngs.count[...] == 0
    assert operand_types(lambda net: mixed(net, X), net) == {"f16", "f32"}
    loss, model = equinox()
    plan = jms.autocast(loss, "mixed_float16", overrides={"layers/2": "float32"}).plan(model)
    assert [m.dtype for m in plan.matmuls] == ["float16", "float16", "float32"]
