"""Logs that look like something they are not."""

import json

import numpy as np
import pytest

from jmp_scale import dynamics


@pytest.fixture
def read(tmp_path):
    def read(lines, **options):
        (tmp_path / "log").write_text("\n".join(lines) + "\n")
        return dynamics.read_log(tmp_path / "log", **options)[0]

    return read


def records(**columns):
    rows = zip(*(np.asarray(x).tolist() for x in columns.values()), strict=True)
    return [json.dumps(dict(zip(columns, row, strict=True))) for row in rows]


def falling(count):
    return 0.2 + 2 * np.exp(-np.arange(count) / count)


def policy_log(rewards, name="reward", losses=("loss",)):
    steps = np.arange(len(rewards))
    return records(step=steps, **dict.fromkeys(losses, 1e-5 * steps), **{name: rewards})


@pytest.mark.parametrize("noise", [0.1, 0.3, 0.6])
def test_a_rising_reward_is_healthy(noise, read):
    for seed in range(5):
        rewards = 0.2 + 1.4 / (1 + np.exp((100 - np.arange(250)) / 25))
        rewards += np.random.default_rng(seed).normal(0, noise, 250)
        report = dynamics.analyze(read(policy_log(rewards)))
        assert report.status in ("converging", "converged") and report.healthy


def test_a_reward_that_stalls_or_collapses_is_not(read):
    noise = np.random.default_rng(0).normal(0, 0.05, 200)
    stalled = dynamics.analyze(read(policy_log(0.5 + noise)))
    assert [(x.category, x.priority) for x in stalled.advice] == [("reward", 3)]
    collapsed = np.interp(np.arange(200), [0, 120, 199], [0.2, 1, 0.1]) + noise
    assert dynamics.analyze(read(policy_log(collapsed))).status == "diverging"


def test_which_logs_have_a_reward(read):
    rewards = np.linspace(0, 1, 50)
    ppo = policy_log(rewards, "objective/rlhf_reward", ("loss/policy_avg", "loss/value_avg"))
    assert dynamics.analyze(read(ppo)).status == "converging"
    assert "reward" not in read(policy_log(rewards, "rewards/chosen")).series
    assert dynamics.analyze(read(policy_log(rewards), loss="loss")).status == "diverging"


STEPS = np.arange(200, 15_001, 200)


@pytest.mark.parametrize(
    ("line", "scale", "slack"),
    [
        (lambda n, x: f"step:{n if n < 1000 else f'{n / 1000:.0f}K'} loss:{x}", 1, 200),
        (lambda n, x: f"step {n / 1e6:.2f}M | loss {x}", 100, 0),
        (lambda n, x: json.dumps({"loss": x, "global_step/max_steps": f"{n}/20000"}), 1, 0),
        (lambda n, x: json.dumps({"loss": x, "step": f"{n / 1000:g}k"}), 1, 0),
        (lambda n, x: f"I0101 10:00:00.1 7 logging_writer.py:48] [{n}] loss={x}, lr=0.1", 1, 0),
    ],
)
def test_steps_that_are_written_for_people(line, scale, slack, read):
    losses = falling(len(STEPS)).round(4)
    steps, values = read(map(line, (scale * STEPS).tolist(), losses.tolist())).series["loss"]
    np.testing.assert_array_equal(values, losses)
    np.testing.assert_allclose(steps, scale * STEPS, atol=slack)


def test_a_rank_in_brackets_is_no_step(read):
    run = read(f"[{i % 2}] loss={x:.3f}" for i, x in enumerate(falling(40)))
    assert len(run.values("loss")) == 40


def share_converging(curve, rng):
    """Over curves of many lengths, depths and kinds of noise."""
    verdicts = []
    for _ in range(100):
        count, noise = rng.choice([50, 100, 300, 1000]), rng.choice([0.01, 0.03, 0.07])
        losses = curve(np.linspace(0, 1, count)) * rng.lognormal(0, noise, count)
        verdicts.append(dynamics.analyze(losses).status)
    return verdicts.count("converging") / len(verdicts)


def test_a_flat_tail_is_flat_and_a_slow_fall_is_not():
    rng = np.random.default_rng(0)
    depth, power = lambda: rng.uniform(2, 40), lambda: rng.uniform(1, 3)
    ended = lambda t: 1 + depth() * np.clip(1 - t / 0.6, 0, 1) ** power()
    assert share_converging(ended, rng) <= 0.03
    assert share_converging(lambda t: 0.05 + 2 * np.exp(-((t / 0.15) ** 1.5)), rng) <= 0.1
    assert share_converging(lambda t: (t + 0.02) ** -rng.uniform(0.4, 1), rng) >= 0.95


@pytest.mark.parametrize("evaluations", [4, 30])
def test_no_advice_to_stop_while_validation_falls(evaluations, read):
    steps = np.arange(600)
    losses = 1 + 2 * np.exp(-steps / 20) + np.random.default_rng(0).normal(0, 0.1, 600)
    lines = records(step=steps, loss=losses)
    assert "Stop" in str(dynamics.analyze(read(lines)))
    at = np.linspace(0, 599, evaluations + 1)[1:].round()
    report = dynamics.analyze(read(lines + records(step=at, eval_loss=1.2 - at / 4000)))
    assert report.status == "converging" and "stop" not in str(report).lower()


def test_a_total_beside_its_parts(read):
    columns = {"learning/mtp_loss": falling(9) / 9, "learning/loss": falling(9)}
    assert read(records(step=range(9), **columns)).columns["loss"] == "learning/loss"


@pytest.mark.parametrize(("bad", "healthy"), [(np.s_[1::3], False), (np.s_[:6], True)])
def test_many_bad_gradient_norms_are_a_fault(bad, healthy, read):
    norms = np.ones(90)
    norms[bad] = np.nan
    report = dynamics.analyze(read(records(step=range(90), loss=falling(90), grad_norm=norms)))
    assert (report.status, report.healthy) == ("converging", healthy)


@pytest.mark.parametrize("units", ["count,nats,s", "(-),(nats),(s)", ",nats,"])
def test_a_row_of_units(units, read):
    run = read(["step,loss,time", units, "0,2.5,1", "10,1.5,2"])
    assert run.values("loss").tolist() == [2.5, 1.5] and "Line 2" in run.notes[0]
