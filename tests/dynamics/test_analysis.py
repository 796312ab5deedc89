"""Synthetic curves with known answers, each under many seeds."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.signal import lfilter

import jmp_scale as jms
from jmp_scale import dynamics
from jmp_scale.dynamics._run import Series, as_run

# Each maps time from 0 to 1, and unit noise, to a loss.
CURVES = {
    "power law": ("converging", lambda t, e: 1 + (t + 0.05) ** -0.5 + 0.01 * e),
    "noisy fall": ("converging", lambda t, e: 3 - 1.5 * t + 0.1 * e),
    "slow and steady": ("converging", lambda t, e: 2 - 0.01 * t + 1e-4 * e),
    "slow and exact": ("converging", lambda t, e: 2 - 0.005 * t),
    "through zero": ("converging", lambda t, e: 2 - 2 * t + 0.01 * e),
    "negative": ("converging", lambda t, e: -1 - t + 0.02 * e),
    "one spike": ("converging", lambda t, e: 3 - t + 0.01 * e + 9 * (t == t[len(t) * 9 // 10])),
    "settled": ("converged", lambda t, e: 0.5 + 2 * np.exp(-20 * t) + 0.01 * e),
    "settled exactly": ("converged", lambda t, e: 0.5 + 2 * np.exp(-20 * t)),
    "settled late": ("converged", lambda t, e: np.maximum(3 - 4 * t, 0.6) + 0.02 * e),
    "settled at zero": ("converged", lambda t, e: np.exp(-30 * t) + 1e-3 * np.abs(e)),
    "settled below zero": ("converged", lambda t, e: -3 + 2 * np.exp(-20 * t) + 0.01 * e),
    "constant": ("plateau", lambda t, e: 2.3 + 0 * t),
    "batch noise": ("plateau", lambda t, e: 2.3 + 0.3 * e),
    "skewed noise": ("plateau", lambda t, e: np.exp(0.5 * e)),
    "smoothed noise": ("plateau", lambda t, e: 2.3 + lfilter([0.03], [1, -0.7], e)),
    "rounded": ("plateau", lambda t, e: np.round(2.3 + 0.004 * e, 2)),
    "stalled early": ("plateau", lambda t, e: 2 + 0.2 * np.exp(-30 * t) + 0.01 * e),
    "waves": ("oscillating", lambda t, e: 2 + 0.5 * np.sin(50 * t) + 0.05 * e),
    "zigzag": ("oscillating", lambda t, e: 2 + 0.3 * (-1) ** np.arange(len(t)) + 0.05 * e),
    "fall, then waves": (
        "oscillating",
        lambda t, e: 1 + 2 * np.exp(-15 * t) + 0.3 * np.sin(70 * t),
    ),
    "rising": ("diverging", lambda t, e: 1 + t + 0.05 * e),
    "creeping up": ("diverging", lambda t, e: 1 + 2 * np.exp(-20 * t) + 0.3 * t + 0.01 * e),
    "exploding": ("diverging", lambda t, e: 2 - t + np.exp(60 * (t - 0.85)) + 0.02 * e),
    "jumped": ("diverging", lambda t, e: np.where(t < 0.6, 4 - 4 * t, 5) + 0.05 * e),
    "NaN ending": ("diverging", lambda t, e: np.where(t < 0.99, 2 - t, np.nan)),
}


def curve(name, points, seed=0):
    noise = np.random.default_rng(seed).standard_normal(points)
    return CURVES[name][1](np.linspace(0, 1, points), noise)


def with_series(losses, **others):
    run = as_run(losses)
    more = {
        k: Series(np.linspace(0, len(losses) - 1, len(v)), np.array(v, float))
        for k, v in others.items()
    }
    return dataclasses.replace(run, series={**run.series, **more})


@pytest.mark.parametrize("name", CURVES)
def test_status(name):
    statuses = []
    for points in (60, 300, 3000):
        for seed in range(10):
            losses = curve(name, points, seed)
            statuses.append(dynamics.analyze(losses).status)
            assert dynamics.analyze(1000 * losses).status == statuses[-1]
    # A statistical test errs now and then, but must not cry divergence.
    assert statuses.count(CURVES[name][0]) >= 28, statuses
    assert "diverging" not in statuses or CURVES[name][0] == "diverging"


@pytest.mark.parametrize(
    ("losses", "status"),
    [
        ([], "unknown"),
        ([3, 2], "unknown"),
        ([3, 2, 3, 2.5, 2, 3, 2.2], "unknown"),
        ([5, 4, 3.2, 2.9, 2.5, 2.4], "converging"),
        ([1, 1.2, 1.5, 2, 3, 5], "diverging"),
        ([3, 2, 1.5, 1.2, 1.1, 1, 4, 9], "diverging"),
        ([1, np.inf], "diverging"),
        ([np.nan], "diverging"),
    ],
)
def test_short_logs(losses, status):
    report = dynamics.analyze(losses)
    assert json.loads(report.to_json())["status"] == status
    assert status in str(report)


def test_the_plateaus_start_length_and_level():
    plateau = dynamics.analyze(curve("settled late", 1001)).plateau
    assert plateau.first_step == pytest.approx(600, abs=15)
    assert plateau.steps == 1000 - plateau.first_step
    assert plateau.level == pytest.approx(0.6, abs=0.01)


def test_stability_spikes_and_efficiency():
    report = dynamics.analyze(curve("one spike", 1001))
    assert (report.stability, report.spikes) == ("stable", (900,))
    assert report.efficiency.improvement == pytest.approx(1 / 3, abs=0.02)
    assert report.efficiency.step_at_90_percent == pytest.approx(880, abs=30)
    assert dynamics.analyze(curve("batch noise", 500)).stability == "high variance"
    spiky = curve("settled", 500)
    spiky[100::40] += 3
    assert dynamics.analyze(spiky).stability == "unstable"


@pytest.mark.parametrize("seed", range(5))
def test_overfitting_needs_worsening_validation(seed):
    t, noise = np.linspace(0, 1, 30), 0.01 * np.random.default_rng(seed).standard_normal(30)
    train = 0.2 + 2 * np.exp(-4 * np.linspace(0, 1, 300))
    verdict = lambda v: dynamics.analyze(with_series(train, val_loss=v + noise)).overfitting
    assert verdict(0.3 + 2 * np.exp(-6 * t) + 0.6 * t) is True
    assert verdict(0.8 + 2 * np.exp(-9 * t)) is False
    assert verdict(0.2 + 2 * np.exp(-4 * t)) is False
    assert dynamics.analyze(train).overfitting is None


def test_underfitting_and_the_order_of_advice():
    run = with_series(curve("constant", 100), accuracy=[10] * 9, learning_rate=[1e-7] * 9)
    report = dynamics.analyze(run)
    assert len(report.underfitting) == 4
    assert [advice.category for advice in report.advice] == ["underfitting", "plateau"]
    decayed = with_series(curve("power law", 100), learning_rate=np.linspace(1e-3, 0, 100))
    assert dynamics.analyze(decayed).advice == ()


def test_precision_faults():
    steps, losses = np.arange(200), curve("power law", 200)
    faults = lambda **series: dynamics.analyze(with_series(losses, **series)).precision_faults
    assert faults(loss_scale=2.0 ** np.maximum(16 - steps, 5), skipped=np.minimum(steps, 11)) == ()
    assert "65536 to 8" in faults(loss_scale=2.0 ** (16 - steps // 15))[0]
    assert "49 steps" in faults(skipped=steps // 4)[0]
    assert "50 steps" in faults(overflow=steps % 4 == 0)[0]


def test_comparing_runs():
    exact, other_batches = curve("noisy fall", 1000), curve("noisy fall", 1000, seed=1)
    assert dynamics.compare(other_batches, exact).tracks
    parted = dynamics.compare(exact + 0.5 * (np.arange(1000) >= 600), exact)
    assert (parted.tracks, parted.from_step) == (False, 600)
    broken = dynamics.compare(np.where(np.arange(1000) < 999, exact, np.nan), exact)
    assert "step 999" in str(broken) and json.loads(broken.to_json())["final_gap"] is None
    with pytest.raises(ValueError, match="share"):
        dynamics.compare([1], exact)


def test_a_history_is_bounded_and_keeps_the_shape(tmp_path):
    history, losses = dynamics.History(capacity=100), curve("settled late", 5000)
    for step, loss in enumerate(losses):
        history.record(step, loss, val_loss=loss if step % 500 == 499 else None)
    steps = [record["step"] for record in history.records]
    assert 50 <= len(steps) <= 100 and (steps[0], steps[-1]) == (0, 4999)
    assert len(set(np.diff(steps[:-1]))) == 1
    assert sum("val_loss" in record for record in history.records) == 10
    assert (history.best_loss, history.steps_since_best) == (losses.min(), 4999 - losses.argmin())
    assert history.analyze().status == "converged" and list(history.verdicts) == [
        (4999, "converged")
    ]
    history.save(tmp_path / "saved")
    assert dynamics.analyze(*dynamics.read_log(tmp_path / "saved")).status == "converged"
    history.clear()
    assert (history.records, history.best_loss, history.analyze().status) == ([], None, "unknown")


def test_recording_does_not_wait_and_survives_donation(monkeypatch):
    tx, history = jms.with_loss_scale(optax.sgd(1)), dynamics.History()
    step = jax.jit(lambda state: tx.update(jnp.inf, state)[1], donate_argnums=0)
    state = tx.init(0.0)
    monkeypatch.setattr(dynamics._history, "_is_ready", lambda record: False)
    for i in range(5):
        history.record(i, jnp.float32(i), stats=jms.stats(state), batch_size=8)
        state = step(state)
    assert len(history._pending) == 5
    assert [record["skipped"] for record in history.records] == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="loss must be a single number"):
        history.record(5, jnp.ones(2))


@pytest.mark.parametrize("steps", [1, 5, 40])
def test_a_late_explosion_does_not_track(steps):
    reference = 0.5 + 2 * np.exp(-np.arange(2000) / 300)
    comparison = dynamics.compare(np.r_[reference[:-steps], [1e4] * steps], reference)
    assert (comparison.tracks, comparison.from_step) == (False, 2000 - steps)
    spiked = dynamics.compare(np.r_[reference[:99], 2 * reference[99]], reference)
    assert (spiked.tracks, spiked.last_step) == (True, 99)


def test_losses_that_were_not_finite_for_a_while_are_counted():
    losses = np.linspace(3, 1, 200)
    losses[50:90] = np.nan
    report = dynamics.analyze(losses)
    assert (report.status, report.nonfinite) == ("converging", 40)
    assert "the first at step 50" in report.advice[0].evidence
