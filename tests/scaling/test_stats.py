import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scale as jms

PARAMS = {"body": jnp.ones(2), "head": {"bias": jnp.ones(2), "kernel": jnp.ones(2)}}


def after(*steps, scale=None):
    tx = jms.with_loss_scale(optax.sgd(0.1), scale or jms.DynamicLossScale())
    params, state = PARAMS, tx.init(PARAMS)
    for bias, kernel in steps:
        head = {"bias": jnp.full(2, bias, float), "kernel": jnp.full(2, kernel, float)}
        params, state = jms.apply_gradients(tx, {"body": jnp.zeros(2), "head": head}, state, params)
    return params, state


def test_statistics_describe_the_run():
    _, state = after((0, 0), (jnp.inf, jnp.nan), (0, 0), (3 * 32768, 4 * 32768))
    stats = jax.jit(jms.stats)(state)
    assert (stats.steps, stats.applied, stats.skipped, stats.finite) == (4, 3, 1, True)
    assert (stats.overflow_rate, stats.success_rate) == (0.25, 0.75)
    assert (stats.clean_streak, stats.skipped_streak, stats.previous_scale) == (2, 0, 32768)
    assert (stats.first_bad_leaf, stats.nan_leaves, stats.inf_leaves) == (1, 1, 1)
    assert stats.grad_norm == pytest.approx(50**0.5)
    assert all(value.shape == () for value in stats)
    assert "1 skipped (25.0%)" in str(stats)
    assert "first head/bias" in str(jms.stats(state))


def test_early_overflows_are_no_failure():
    _, state = after(*[(jnp.inf, 0)] * 6)
    jms.check(state)
    assert (jms.stats(state).backoffs, jms.stats(state).loss_scale) == (6, 1024)


def test_endless_nan_is_stuck_at_the_floor():
    params, state = after(*[(0, jnp.nan)] * 400)
    assert params["head"]["kernel"].tolist() == [1, 1]
    assert (jms.stats(state).loss_scale, jms.stats(state).backoffs) == (1, 16)
    with pytest.raises(jms.TrainingStuckError, match=r"floor.*NaN.*head/kernel.*cannot cure"):
        jms.check(state)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (jms.DynamicLossScale(4), r"floor of 1\..*infinite.*head/bias.*min_loss_scale"),
        (jms.StaticLossScale(512), r"fixed at 512.*infinite.*DynamicLossScale"),
    ],
)
def test_endless_infinity_gets_other_advice(scale, message):
    _, state = after(*[(jnp.inf, 0)] * 12, scale=scale)
    jms.check(state, patience=13)
    with pytest.raises(jms.TrainingStuckError, match=message):
        jms.check(state)


def test_check_refuses_to_run_under_jit():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jms.check)(after()[1])


def test_keep_if_finite():
    assert jms.keep_if_finite(after((0, 0))[1], {"mean": 2.0}, {"mean": 1.0}) == {"mean": 2}
    assert jms.keep_if_finite(after((0, jnp.nan))[1], {"mean": 2.0}, {"mean": 1.0}) == {"mean": 1}
