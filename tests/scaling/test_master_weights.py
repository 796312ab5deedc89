import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scale as jms
from jmp_scale._scaling.storage.master import delta
from tests.helpers import assert_same_bits, both_paths, error, normal

NONE = jms.NoOpLossScale()


def train(apply, tx, params, grad, steps):
    def step(carry, _):
        params, state = apply(tx, grad(carry[0]), carry[1], carry[0])
        return (params, state), (params, state.master)

    run = jax.jit(lambda carry: jax.lax.scan(step, carry, length=steps), donate_argnums=0)
    return run((jax.tree.map(jnp.copy, params), tx.init(params)))


@both_paths
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("master", "expected"), [(True, 0.9), (False, 1.0)])
def test_small_updates_add_up(master, expected, dtype, apply):
    tx = jms.with_loss_scale(optax.sgd(1e-4), NONE, master_weights=master)
    (params, _), _ = train(apply, tx, jnp.ones((), dtype), jnp.ones_like, 1000)
    assert params == jnp.asarray(expected, dtype)


@both_paths
def test_float16_parameters_follow_float32_adam(apply):
    start, target = normal(500).astype(jnp.float16), normal(500, seed=1)
    tx = jms.with_loss_scale(optax.adam(0.05), NONE)
    grad = lambda p: 1e-5 * (p.astype(jnp.float32) - target)
    (params, state), history = train(apply, tx, start, grad, 200)
    assert error(params, target) < 0.01
    assert optax.tree.get(state, "nu").dtype == jnp.float32
    np.testing.assert_array_equal(history[0], np.asarray(history[1]).astype(np.float16))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_an_update_reaches_every_value_of_a_narrow_format(dtype):
    bits = 8 * np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        grid = np.arange(2**bits, dtype=f"uint{bits}").view(dtype).astype(np.float32)
    # XLA flushes float32's own subnormals to zero.
    grid = np.unique(grid[np.isfinite(grid) & ((grid == 0) | (np.abs(grid) > 1e-37))])
    grid = grid[np.abs(grid) < 1e38]
    nonzero = (grid[:-1] != 0) & (grid[1:] != 0) | (dtype != jnp.bfloat16)
    between = [(grid[:-1] + share * np.diff(grid))[nonzero] for share in (0.25, 0.5, 0.75)]
    masters = np.concatenate([grid, *between])
    from_zero = jax.jit(lambda x: delta(jnp.zeros(x.shape, dtype), x.astype(dtype), jnp.float32))
    np.testing.assert_array_equal(from_zero(masters), masters.astype(dtype).astype(np.float32))


def test_only_narrow_leaves_get_a_copy():
    tx = jms.with_loss_scale(optax.sgd(1))
    assert tx.init({"a": jnp.ones(2)}).master is None
    assert tx.init({"a": jnp.ones(2), "b": jnp.ones(2, jnp.bfloat16)}).master["a"] is None


def test_reading_and_syncing():
    tx, exact = jms.with_loss_scale(optax.sgd(1e-3), NONE), {"w": normal(4), "b": normal(2)}
    params = {**exact, "w": exact["w"].astype(jnp.bfloat16)}
    state = jms.sync_master_weights(tx.init(params), exact)
    assert_same_bits(jms.master_weights(state, params), exact)
    with pytest.raises(ValueError, match="'w' has shape"):
        jms.sync_master_weights(state, {**exact, "w": normal(5)})


def test_parameters_loaded_without_a_sync_are_not_overwritten():
    tx, loaded = jms.with_loss_scale(optax.sgd(1.0), NONE), jnp.full(2, 5, jnp.bfloat16)
    params, _ = jms.apply_gradients(tx, jnp.ones(2), tx.init(0 * loaded), loaded)
    assert params.tolist() == [4, 4]


def test_a_parameter_stops_at_its_formats_edge():
    tx, params = jms.with_loss_scale(optax.sgd(1.0), NONE), jnp.float16(65000)
    assert jms.apply_gradients(tx, jnp.float32(-1000), tx.init(params), params)[0] == 65504


def test_master_weights_need_the_whole_update():
    params = {"w": jnp.ones(2, jnp.float16)}
    with pytest.raises(ValueError, match=r"'w'.*with_loss_scale\(optax.adamw"):
        optax.chain(jms.with_loss_scale(), optax.adam(1)).init(params)
    with pytest.raises(ValueError, match="later links"):
        jms.stats(optax.chain(jms.with_loss_scale(optax.adam(1)), optax.scale(2)).init(params))
    tx = jms.with_loss_scale(optax.adam(1))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))
