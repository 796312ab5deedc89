import contextlib
import functools
import json
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmp_scale as jms
from jmp_scale._calibrate import api
from jmp_scale._precision.recipes import PASSES

ROWWISE = "mixed_float8_rowwise"


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def distance(actual, expected):
    flat = lambda tree: np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(tree)])
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected))


def gradient(loss, *args):
    return jax.jit(jax.grad(loss))(*args)


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, duration, **_):
        found.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def layers(params, x):
    for name in sorted(params):
        x = jnp.tanh(x @ params[name])
    return jnp.mean((x - 0.3) ** 2)


ARGS = {f"layer_{i}": normal(i, 32, 32) / 5 for i in range(3)}, normal(9, 32, 32)


@pytest.fixture(scope="module")
def report():
    with compilations() as compiled:
        found = jms.calibrate(layers, *ARGS, policy=ROWWISE, progress=False)
    # The probe and the verification, for 16 measurements and a search.
    assert 2 <= len(compiled) <= 3
    return found


def test_the_mix_has_the_error_and_share_that_are_reported(report):
    stored = jms.Config(compute_dtype="float8_rowwise", overrides=report.overrides).to_json()
    overrides = jms.Config.from_json(stored).overrides
    assert dict(overrides) == report.overrides == json.loads(report.to_json())["overrides"]
    mixed = pickle.loads(pickle.dumps(report)).autocast(layers)
    error = distance(gradient(mixed, *ARGS), gradient(layers, *ARGS))
    assert report.error == pytest.approx(error, rel=1e-3)
    assert report.met and 0.03 < error <= 0.05 < report.policy_error
    formats = [name for matmul in mixed.plan(*ARGS).matmuls for name in matmul.passes]
    assert report.share == pytest.approx(formats.count("float8_rowwise") / 9)
    assert set(formats) == {"float8_rowwise", "bfloat16"}


def test_a_contribution_is_the_error_of_that_pass_alone(report):
    alone = jms.autocast(layers, "float32", overrides={"layer_1": {"input_grad": "float8_rowwise"}})
    error = distance(gradient(alone, *ARGS), gradient(layers, *ARGS))
    found = {(x.module, x.pass_name): x.error for x in report.contributions}
    assert found["layer_1", "input_grad"] == pytest.approx(error, rel=0.01)
    assert len(found) == 8  # The batch has no gradient.


def test_it_names_the_worst_offender_and_draws_a_map(report):
    worst = max(report.contributions, key=lambda x: x.error)
    first = str(report).split("The worst offenders:\n")[1].splitlines()[2].split()
    assert first[:2] == [worst.module, worst.pass_name] and worst.format == "bfloat16"
    assert first[-1] == f"{__file__}:{layers.__code__.co_firstlineno + 2}"
    axes = report.plot().axes[0]
    assert [x.get_text() for x in axes.get_xticklabels()] == list(PASSES)
    assert [x.get_text() for x in axes.get_yticklabels()] == sorted(ARGS[0])
    cell = int(worst.module[-1]), PASSES.index(worst.pass_name)
    assert axes.images[0].get_array()[cell] == pytest.approx(min(worst.error, 0.05))


def test_the_estimate_for_large_models_agrees_with_measuring(report, monkeypatch, capsys):
    monkeypatch.setattr(api, "_MAX_RUNS", 6)
    monkeypatch.setenv("FORCE_COLOR", "1")  # As in a notebook, which must get no moving bar.
    with compilations() as compiled:
        found = jms.calibrate(layers, *ARGS, policy=ROWWISE)
    assert found.met and len(compiled) <= 4
    errors = ([x.error for x in r.contributions] for r in (found, report))
    np.testing.assert_allclose(*errors, rtol=0.25)
    shown = capsys.readouterr()
    assert "Estimating" in shown.err and "Verifying" in shown.err and not shown.out
    assert "\x1b" not in shown.err


def test_it_mends_a_gated_outlier_by_the_output_and_by_numbers():
    x, gate, up, down = (normal(i, 64, 64) / n for i, n in enumerate((1, 8, 8, 8)))
    gate[:, 0] *= 300
    up[:, 0] = gate[:, 0]
    down[0] /= 300**2
    gated = lambda gate, up, down, x: (jax.nn.silu(x @ gate) * (x @ up)) @ down
    args = gate, up, down, x
    found = jms.calibrate(gated, *args, policy="mixed_float8", tolerance=0.1)
    assert found.judged_by == "output" and found.policy_error > 0.5
    assert found.overrides == {"#2": "bfloat16"} and found.share == pytest.approx(2 / 3)
    assert distance(jax.jit(found.autocast(gated))(*args), jax.jit(gated)(*args)) < 0.1


def test_it_mends_padding_that_sets_the_scale():
    real, w = np.arange(32)[:, None] < 24, normal(0, 32, 32) / 6
    x = np.where(real, normal(1, 32, 32), np.float32(1e6))
    loss = lambda w, x: jnp.sum(jnp.where(real, x @ w, 0) ** 2)
    found = jms.calibrate(loss, w, x, policy="mixed_float8")
    assert found.policy_error > 0.5
    assert found.overrides == {"#0": {"forward": "bfloat16", "weight_grad": "bfloat16"}}
    assert distance(gradient(found.autocast(loss), w, x), 2 * x[:24].T @ (x[:24] @ w)) < 0.01


def test_float32_goes_only_where_16_bits_are_too_few(monkeypatch):
    """The loop has no reverse derivative, so there is no estimate and groups are halved."""

    def centred(w, x):
        y = (x + 1000) @ w["offset"] - 1000 * w["offset"].sum(0)
        step = lambda carry: (carry[0] + 1, functools.reduce(jnp.dot, w["plain"], carry[1]))
        return (jax.lax.while_loop(lambda c: c[0] < 2, step, (0, y))[1] ** 2).sum()

    monkeypatch.setattr(api, "_MAX_RUNS", 5)
    w = {"offset": normal(0, 16, 16), "plain": normal(1, 5, 16, 16) / 4}
    found = jms.calibrate(centred, w, normal(2, 16, 16), policy="mixed_bfloat16")
    assert (found.judged_by, found.overrides) == ("output", {"offset": "float32"})
    # The slices of one stacked weight can each have a format.
    assert [x.pattern for x in found.contributions] == ["offset", "#1", "#2", "#3", "#4", "#5"]


class Stack(nnx.Module):
    def __init__(self, dtype):
        self.kernels = nnx.Param(jnp.asarray(normal(0, 2, 32, 32) / 5, jnp.bfloat16).astype(dtype))
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def loss(self, x):
        self.calls[...] += 1
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        y = jax.lax.scan(layer, x.astype(self.kernels.dtype), self.kernels[...])[0]
        return optax.l2_loss(y - 0.25).mean(), y


def test_a_scanned_bfloat16_module_is_held_to_true_float32():
    model, x = Stack(jnp.bfloat16), jnp.asarray(normal(1, 32, 32), jnp.bfloat16)
    with pytest.warns(UserWarning, match="No mix meets the tolerance of 0.01%"):
        found = jms.calibrate(model.loss, x, policy="mixed_int8", tolerance=1e-4, has_aux=True)
    assert not found.met and str(found).startswith("No mix") and model.calls[...] == 0
    assert found.overrides == {"kernels": "bfloat16"}
    grad = nnx.jit(nnx.grad(lambda model, x: model.loss(x)[0]))
    error = distance(grad(model, x), grad(Stack(jnp.float32), x))
    assert found.error == pytest.approx(error, rel=0.1) and error > 1e-3


def test_a_number_names_one_matmul_in_calls_branches_and_rules():
    shared = jax.jit(lambda x: x @ x)
    ruled = jax.custom_vjp(lambda x: x @ x @ x)
    ruled.defvjp(lambda x: (x @ x @ x, x), lambda x, g: (g @ x,))
    f = lambda x: (shared(ruled(jax.lax.cond(x[0, 0] > 0, shared, lambda x: x @ x, x)))).sum()
    mixed = jms.autocast(f, "float32", overrides={"#1": "float16", "#2": "bfloat16"})
    plan = mixed.plan(ARGS[1])
    assert [m.number for m in plan.matmuls] == ["#0", "#1", "#2", "#2", "#3"] and "#3" in str(plan)
    assert [m.dtype for m in plan.matmuls] == ["float32", "float16", *["bfloat16"] * 2, "float32"]
    assert str(jax.make_jaxpr(jax.grad(mixed))(ARGS[1])).count("spec=bfloat16*") == 3


@pytest.mark.parametrize(
    ("fun", "options", "error", "message"),
    [
        (lambda w: 0 * (w @ w).sum(), {}, ValueError, "float32 gradient is zero"),
        (lambda w: jnp.log(-abs(w @ w)), {}, ValueError, "float32 output is not finite"),
        (lambda w: (w @ w).sum() + jnp.inf, {}, ValueError, "float32 loss is not finite"),
        (lambda w: (w @ w).argmax(), {}, TypeError, "no floating-point array"),
        (jnp.sum, {"tolerance": math.nan}, ValueError, "tolerance must be"),
        (jnp.sum, {"tolerance": "5%"}, ValueError, "tolerance must be"),
        (jnp.sum, {"argnums": 3}, ValueError, "argnums"),
        (None, {}, TypeError, "fun must be a function"),
    ],
)
def test_plain_answers(fun, options, error, message):
    with pytest.raises(error, match=message):
        jms.calibrate(fun, ARGS[1], policy="mixed_bfloat16", **options)
