import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st

import jmp_scale as jms

VECTORS = json.loads(Path(__file__).with_name("scale_vectors.json").read_text())
LINK = jms.with_loss_scale()


@jax.jit
def feed_padded(state, finite, count):
    step = lambda i, s: LINK.update(jnp.where(finite[i], 0.0, jnp.inf), s)[1]
    return jax.lax.fori_loop(0, count, step, state)


def feed(state, finite):
    return feed_padded(state, np.resize(np.array(finite, bool), 2000), len(finite))


def start(scale):
    return jms.with_loss_scale(loss_scale=scale).init(jnp.zeros(()))


def alone(scale, finite):
    return jax.lax.scan(lambda s, f: (s.adjust(f), None), scale, jnp.array(finite, bool))[0]


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_known_sequences(case):
    s = case["settings"]
    if case["kind"] == "none":
        scale = jms.NoOpLossScale()
    elif case["kind"] == "static":
        scale = jms.StaticLossScale(s["initial"])
    else:
        scale = jms.DynamicLossScale(
            *(s["initial"], 0, s["growth_interval"], s["growth_factor"], s["min"]),
            backoff_factor=s["backoff_factor"],
            max_loss_scale=s["max"],
        )
    finite = [kind == "clean" for kind, count in case["steps"] for _ in range(count)]
    stats = jms.stats(feed(start(scale), finite))
    assert {k: getattr(stats, k) for k in case["expect"]} == pytest.approx(case["expect"], rel=1e-6)
    assert alone(scale, finite).loss_scale == stats.loss_scale


def plain_python(scale, period, factor, backoff, low, high, hysteresis, adaptive, finite):
    scale, streak, strikes, growths, backoffs = min(max(scale, low), high), 0, 0, 0, 0
    for i, ok in enumerate(finite, 1):
        old = scale
        streak, strikes = (streak + 1, strikes) if ok else (0, strikes + 1)
        if streak >= period:
            scale, streak, strikes = min(scale * factor, high), 0, 0
        elif not ok and strikes >= hysteresis:
            scale = max(scale * backoff, low, 2.0**-126)
        growths, backoffs = growths + (scale > old), backoffs + (scale < old)
        if adaptive and i % 100 == 0:
            bad = finite[i - 100 : i].count(False)
            if bad > 10:
                period = min(2 * period, 10_000)
            elif bad == 0 and period > 100:
                period = max(period // 2, 100)
    return scale, period, growths, backoffs


@settings(max_examples=150)
@given(
    scale=st.sampled_from([0.25, 8.0, 2.0**16, 2.0**30]),
    period=st.sampled_from([1, 3, 20, 150, 6000]),
    factor=st.sampled_from([1, 2, 4]),
    backoff=st.sampled_from([1, 0.5, 0.125]),
    low=st.sampled_from([0, 0.5, 1, 64]),
    high=st.sampled_from([64, 2.0**24]),
    hysteresis=st.integers(1, 3),
    adaptive=st.booleans(),
    runs=st.lists(st.tuples(st.booleans(), st.integers(1, 150)), max_size=10),
)
def test_against_a_model(scale, period, factor, backoff, low, high, hysteresis, adaptive, runs):
    finite = [ok for ok, count in runs for _ in range(count)]
    more = {"max_loss_scale": high, "hysteresis": hysteresis, "adaptive_period": adaptive}
    ours = jms.DynamicLossScale(scale, 0, period, factor, low, backoff_factor=backoff, **more)
    state = feed(start(ours), finite)
    stats = jms.stats(state)
    assert (stats.loss_scale, state.scale.period, stats.growths, stats.backoffs) == plain_python(
        scale, period, factor, backoff, low, high, hysteresis, adaptive, finite
    )


def test_options_that_need_state_work_standing_alone():
    assert len(jax.tree.leaves(jms.DynamicLossScale(backoff_factor=0.8, max_loss_scale=99))) == 2
    assert alone(jms.DynamicLossScale(64, hysteresis=2), [0, 1, 0, 0]).loss_scale == 16
    assert alone(jms.DynamicLossScale(adaptive_period=True), [1] * 200).period == 500


def test_the_floor_survives_jit():
    step = jax.jit(lambda scale: scale.adjust(False))
    assert step(jms.DynamicLossScale(128, min_loss_scale=128)).loss_scale == 128
    built_inside = jax.jit(lambda low: step(jms.DynamicLossScale(128, min_loss_scale=low)))
    assert built_inside(100.0).loss_scale == 100


def test_growth_stops_at_the_ceiling():
    assert jms.stats(feed(start(jms.DynamicLossScale(period=1)), [1] * 400)).loss_scale == 2**24


def test_a_restored_counter_above_the_period_grows_at_once():
    assert jms.DynamicLossScale(8, counter=2**31 - 1, period=5).adjust(True).loss_scale == 16


def test_counters_saturate():
    state, top = start(jms.DynamicLossScale()), jnp.int32(2**31 - 1)
    state = state._replace(tally=state.tally._replace(steps=top, skipped=top, backoffs=top))
    stats = jms.stats(feed(state, [0]))
    assert stats.steps == stats.skipped == stats.backoffs == top


def test_the_scale_is_float32_and_widens_what_it_touches():
    scale = jms.DynamicLossScale(jnp.float16(32768))
    assert scale.adjust(True).loss_scale.dtype == jnp.float32
    assert jax.jit(scale.scale)(jnp.float16(4)) == 131072
    assert jax.jit(scale.unscale)(jnp.float16(1e-4)) == pytest.approx(3.05e-9, rel=0.01)


@pytest.mark.parametrize(
    "bad",
    [{"loss_scale": v} for v in (0, -1, np.inf, np.nan, 1e39)]
    + [{"backoff_factor": v} for v in (0, 1.5)]
    + [{"factor": 0.5}, {"period": 0}, {"period": 2.5}, {"hysteresis": 0}, {"counter": -1}]
    + [{"min_loss_scale": -1}, {"min_loss_scale": 8, "max_loss_scale": 4}],
    ids=str,
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        jms.DynamicLossScale(**bad)


def test_editing_and_resetting_inside_a_chain():
    tx = optax.chain(jms.with_loss_scale(), optax.adam(0.1))
    state = tx.init(1.0)
    for grad in (1.0, jnp.inf):
        _, state = jms.apply_gradients(tx, jnp.float32(grad), state, jnp.float32(1))
    assert jms.stats(jms.set_loss_scale(state, 8)).loss_scale == 8
    assert jms.stats(jax.jit(jms.set_loss_scale)(state, 1e30)).loss_scale == 2**24
    assert jms.stats(jms.set_loss_scale(state, max_loss_scale=4)).loss_scale == 4
    with pytest.raises(ValueError, match="min_loss_scale"):
        jms.set_loss_scale(state, min_loss_scale=2.0**25)
    cleared, reset = jms.stats(jms.reset_stats(state)), jms.reset_loss_scale(state)
    assert (cleared.loss_scale, cleared.steps, cleared.first_bad_leaf) == (32768, 0, -1)
    assert (jms.stats(reset).loss_scale, jms.stats(reset).skipped) == (65536, 0)
    assert optax.tree.get(reset, "count") == 1
