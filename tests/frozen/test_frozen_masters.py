import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jmp_scale as jms
from tests.helpers import assert_same_bits, both_paths, error, normal

PARAMS = {"base": normal(8, 8).astype(jnp.bfloat16), "head": normal(8).astype(jnp.bfloat16)}
GRADS, MASK = jax.tree.map(jnp.ones_like, PARAMS), {"base": True, "head": False}
RATE = 2.0**-12
FREEZING = {
    "partition": optax.partition(
        {"base": optax.set_to_zero(), "head": optax.sgd(RATE)}, {name: name for name in PARAMS}
    ),
    "freeze last": optax.chain(optax.sgd(RATE), optax.freeze(MASK)),
    "freeze first": optax.chain(optax.freeze(MASK), optax.sgd(RATE)),
}


def wrapped(inner, **options):
    return jms.with_loss_scale(inner, jms.NoOpLossScale(), **options)


@both_paths
@pytest.mark.parametrize(("name", "bits"), [*((x, 32) for x in FREEZING), ("partition", 24)])
def test_a_frozen_weight_has_no_master(name, bits, apply):
    tx = wrapped(FREEZING[name], master_bits=bits)
    params, state = jax.jit(apply, static_argnums=0)(tx, GRADS, tx.init(PARAMS), PARAMS)
    assert (8, 8) not in [x.shape for x in jax.tree.leaves(state)]
    assert_same_bits(params["base"], PARAMS["base"])
    full = jms.master_weights(state, params)
    assert error(full["base"], PARAMS["base"]) == 0
    assert error(PARAMS["head"] - full["head"], jnp.full(8, RATE)) < 0.2


def test_nor_does_it_in_a_whole_step():
    config = jms.Config.preset("bfloat16", param_dtype="bfloat16")
    state = jms.make_train_step(config, jnp.sum, FREEZING["partition"]).init(PARAMS)
    assert jms.stats(state).state_bytes["master"] == 4 * 8


def test_a_weight_that_still_moves_keeps_its_master():
    for inner in (optax.adamw(RATE), optax.sgd(RATE, 0.9)):
        state = wrapped(optax.chain(optax.freeze(MASK), inner)).init(PARAMS)
        assert state.master["base"].dtype == jnp.float32
    resting = optax.chain(optax.masked(optax.scale(2), MASK), optax.sgd(0.0))
    assert wrapped(resting).init(PARAMS).master["base"].dtype == jnp.float32


def test_thawing_needs_masters_and_says_so():
    state = wrapped(FREEZING["freeze last"]).init(PARAMS)
    thawed = wrapped(optax.chain(optax.sgd(RATE), optax.freeze(dict.fromkeys(MASK, False))))
    with pytest.raises(ValueError, match=r"'base'.*sync_master_weights"):
        jms.apply_gradients(thawed, GRADS, state, PARAMS)
    _, state = jms.apply_gradients(thawed, GRADS, jms.sync_master_weights(state, PARAMS), PARAMS)
    assert error(PARAMS["base"] - state.master["base"], jnp.full((8, 8), RATE)) < 0.01


def through_orbax(folder, saved, target):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", target)


def through_flax(_, saved, target):
    return serialization.from_bytes(target, serialization.to_bytes(saved))


@pytest.mark.parametrize("bits", [32, 24])
@pytest.mark.parametrize("through", [through_orbax, through_flax])
def test_a_state_with_frozen_masters_restores(through, bits, tmp_path):
    tx = wrapped(FREEZING["partition"], master_bits=bits)
    old = tx.init(PARAMS)._replace(
        master=wrapped(optax.sgd(1), master_bits=bits).init(PARAMS).master
    )
    params, old = jms.apply_gradients(tx, GRADS, old, PARAMS)
    restored = through(tmp_path, old, tx.init(PARAMS))
    new = [jms.apply_gradients(tx, GRADS, state, params) for state in (old, restored)]
    assert_same_bits(*(jms.master_weights(state, params) for params, state in new))


def test_so_does_that_of_an_nnx_optimizer(tmp_path):
    model = nnx.Linear(8, 8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    is_kernel = lambda tree: jax.tree.map(lambda x: x.ndim == 2, tree)
    never = lambda tree: jax.tree.map(lambda x: False, tree)
    make = lambda mask: jms.flax.Optimizer(
        model, wrapped(optax.chain(optax.sgd(RATE), optax.freeze(mask)))
    )
    old, new, grads = make(never), make(is_kernel), jax.tree.map(jnp.ones_like, nnx.state(model))
    assert jms.stats(new).state_bytes["master"] == 4 * 8
    old.update(model, grads)
    nnx.update(new, through_orbax(tmp_path, nnx.state(old), nnx.state(new)))
    new.update(model, grads)
    assert error(jms.master_weights(new, nnx.state(model))["bias"], jnp.full(8, -2 * RATE)) == 0
