import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmp_scale as jms
from tests.helpers import error, normal, operand_types, via_update

W, X = normal(16, 16) / 4, normal(32, 16)


def loss(w, x):
    return 9 * jnp.mean((jnp.tanh(x @ w) - 1) ** 2)


def run(config, batches, optimizer=None):
    init, step = jms.make_train_step(config, loss, optimizer or optax.sgd(0.5))
    return jax.lax.scan(step, init(W), jnp.stack(batches))


def in_float32(batches):
    tx, w = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5)), W
    for x in batches:
        w, _ = via_update(tx, jax.grad(loss)(w, x), tx.init(w), w)
    return w


@pytest.mark.parametrize(
    ("config", "types", "scale", "tolerance"),
    [
        (jms.Config.preset("float16"), {"f16"}, 65536, 1e-3),
        (jms.Config(per_matmul_scale=True, recompute="matmuls"), {"f16"}, 1, 1e-3),
        (jms.Config.preset("bfloat16", param_dtype="bfloat16"), {"bf16"}, 1, 1e-2),
        (jms.Config.preset("float8"), {"f8E4M3FN", "f8E5M2"}, 1, 5e-2),
        (jms.Config.preset("float32"), {"f32"}, 1, 1e-6),
        (jms.Config(enabled=False, param_dtype="float16"), {"f32"}, 1, 1e-6),
    ],
)
def test_presets_follow_float32_and_skip_bad_steps(config, types, scale, tolerance):
    state, metrics = run(config, [X, -X, X * jnp.nan])
    assert error(state.params, in_float32([X, -X])) < tolerance
    assert state.params.dtype == (config.param_dtype if config.enabled else "float32")
    assert (metrics["loss_scale"][0], metrics["skipped"].tolist()) == (scale, [0, 0, 1])
    init, step = jms.make_train_step(config, loss, optax.sgd(0.5))
    assert operand_types(step, init(W), X) - {"f32"} == types - {"f32"}


def test_accumulation_clips_the_mean():
    state, _ = run(jms.Config(accumulation_steps=2), [X[:16], X[:16] * jnp.inf, X[16:]])
    assert error(state.params, in_float32([X])) < 1e-3


def test_switches():
    state, metrics = run(jms.Config(skip_nonfinite=False, stability_stats=False), [X * jnp.nan])
    assert set(metrics) == {"loss", "finite"}
    assert jms.stats(state).skipped == 1 and not jms.all_finite(state.params)
    assert run(jms.Config(param_dtype="f16", master_weights=False), [X])[0].opt_state.master is None


@pytest.mark.parametrize(
    "scale",
    [None, jms.NoOpLossScale(), jms.StaticLossScale(8), jms.DynamicLossScale(4, hysteresis=2)],
)
def test_a_config_goes_to_json_and_back(scale):
    config = jms.Config(compute_dtype=jnp.bfloat16, loss_scale=scale, max_norm=None)
    assert {config: 1}[jms.Config.from_json(config.to_json())] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"max_nrom": 1}', "Did you mean 'max_norm'"),
        ('{"loss_scale": {"kind": "dynamic", "periode": 1}}', "Did you mean 'period'"),
        ('{"loss_scale": {"period": 1}}', "kind"),
        ('{"loss_scale": 1024}', "loss_scale must be"),
        ('{"param_dtype": "float16", "compute_dtype": "float32"}', "narrower"),
        ('{"enabled": "false"}', "enabled must be True or False"),
        ('{"accumulation_steps": 0}', "accumulation_steps"),
        ('{"version": 4, "new": 1}', "Upgrade"),
        ('{"version": 1', "truncated"),
        ("[]", "must be a dict"),
    ],
)
def test_bad_configs(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jms.Config.from_json(text)


def test_no_bad_value_gets_in_over_100_000_steps():
    def with_statistics(p, mean, x):
        hidden = x @ p["w"].astype(jnp.float32)
        new_mean = 0.9 * mean + 0.1 * hidden.mean(0)
        return jnp.mean((hidden - x[:, :2]) ** 2), new_mean, hidden.sum()

    # So short a contraction would stay in float32, where 1e30 times a zero weight is harmless.
    scale, reduced = jms.DynamicLossScale(period=20), {"w": "float16"}
    config = jms.Config(param_dtype="float16", loss_scale=scale, overrides=reduced)
    init, step = jms.make_train_step(config, with_statistics, optax.adamw(1e-3), has_aux=True)
    rng = np.random.default_rng(0)
    batches = rng.standard_normal((100_000, 4, 4), np.float32)
    poisoned = rng.random(100_000) < 0.02
    batches[poisoned, 1, 2] = rng.choice([np.nan, np.inf, -np.inf, 1e30], poisoned.sum())

    def checked(state, x):
        state, metrics = step(state, x)
        kept = state.params, state.model_state, state.opt_state.inner_state, state.opt_state.master
        return state, (jms.all_finite(kept), metrics["finite"])

    state, (sound, finite) = jax.lax.scan(checked, init({"w": normal(4, 2)}, jnp.zeros(2)), batches)
    assert sound.all() and not finite[poisoned].any()
    assert finite.mean() > 0.9
    assert error(state.params["w"], np.eye(4, 2)) < 0.01


def test_what_the_step_cannot_take_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match="accumulation_steps"):
        jms.make_train_step(jms.Config(), jnp.sum, optax.MultiSteps(optax.sgd(1), 2))
    with pytest.raises(TypeError, match=r"nnx\.split"):
        jms.make_train_step(jms.Config(), jnp.sum, optax.sgd(1)).init(
            nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        )
