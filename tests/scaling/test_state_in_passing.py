"""State keeps its changes, its dtype, its structure and its small values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmp_scale as jms
from tests.helpers import error, normal

X = normal(8, 8)


def test_autocast_keeps_what_nnx_jit_keeps():
    def change(net, center, x):
        net.eval()
        net.seen = nnx.BatchStat(x.sum())
        del net.spare
        center[...] += 1
        return net(x) @ x

    net, center = nnx.BatchNorm(8, rngs=nnx.Rngs(0)), nnx.BatchStat(jnp.zeros(2))
    net.spare, scale = nnx.BatchStat(1.0), net.scale
    mixed = jms.autocast(change, "mixed")
    mixed.plan(net, center, X)
    assert not net.use_running_average and hasattr(net, "spare")
    nnx.jit(mixed)(net, center, X)
    assert net.use_running_average and net.scale is scale and not hasattr(net, "spare")
    assert net.seen[...] == pytest.approx(float(X.sum())) and center[...].tolist() == [1, 1]


def test_an_equinox_model_keeps_its_dtype_and_its_master_digits():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Linear(8, 8, dtype=jnp.bfloat16, key=jax.random.key(0))
    model = jax.tree.map(jnp.ones_like, model)
    tx = jms.with_loss_scale(optax.sgd(1e-4), jms.NoOpLossScale())
    state, grads = tx.init(model), model
    for _ in range(100):  # Each step is far under bfloat16's last digit.
        updates, state = jax.jit(tx.update)(grads, state, model)
        model = eqx.apply_updates(model, updates)
    assert model.weight.dtype == jnp.bfloat16 and (model.weight < 1).all()
    np.testing.assert_allclose(jms.master_weights(state, model).weight, 0.99, rtol=1e-5)


@pytest.mark.parametrize("bits", [(32, 32), (24, 8), (16, 16)], ids=str)
def test_optax_gives_each_array_its_parameters_sharding(bits):
    params = {"w": jnp.ones((256, 128), jnp.bfloat16), "e": jnp.ones((4096,), jnp.bfloat16)}
    tx = jms.with_loss_scale(optax.adamw(1e-3), master_bits=bits[0], moment_bits=bits[1])
    state = jax.eval_shape(tx.init, params)
    specs = optax.tree_map_params(
        tx, lambda _, spec: spec, state, {"w": 2, "e": 1}, transform_non_params=lambda _: 0
    )
    pairs = zip(jax.tree.leaves(specs), jax.tree.leaves(state), strict=True)
    assert all(spec == x.ndim for spec, x in pairs if x.size > 256)


def moved(grads, **options):
    tx = jms.with_loss_scale(optax.adam(1e-2), jms.NoOpLossScale(), **options)
    start = jax.tree.map(lambda g: jnp.zeros_like(g[0]), grads)
    step = lambda carry, g: (jms.apply_gradients(tx, g, carry[1], carry[0]), None)
    return jax.lax.scan(step, (start, tx.init(start)), grads)[0][0]


@pytest.mark.parametrize("small", [np.s_[:, 1::2], np.s_[..., 1::2]], ids=["rows", "columns"])
def test_small_gradients_train_beside_large_ones_in_8_bits(small):
    grads = (1 + normal(200, 64, 128)).at[small].multiply(1e-4)
    narrow, wide = (moved(grads, moment_bits=bits)[None][small] for bits in (8, 32))
    assert narrow.mean() / wide.mean() == pytest.approx(1, abs=0.05) and error(narrow, wide) < 0.2


def test_chosen_moments_stay_exact():
    grads = {"embedding": normal(9, 64, 128), "other": normal(9, 64, 128)}
    narrow, wide = moved(grads, moment_bits=8, exact_moments="embedding"), moved(grads)
    assert (
        error(narrow["embedding"], wide["embedding"]) < 1e-6 < error(narrow["other"], wide["other"])
    )
    with pytest.raises(ValueError, match="exact_moments: 'head' matches no parameter"):
        moved(grads, moment_bits=8, exact_moments="head")


def test_the_report_says_that_a_chain_moves_on_a_skipped_step():
    tx = optax.chain(jms.with_loss_scale(), optax.sgd(0.1, 0.9))
    _, state = tx.update(jnp.nan * X, tx.init(X), X)
    assert "momentum and weight decay still moved" in str(jms.stats(state))
