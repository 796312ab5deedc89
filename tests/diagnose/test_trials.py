"""A verdict is checked against the real gradient, and a remedy by following it."""

import inspect
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jmp_scale as jms
from jmp_scale._diagnose import gradients, reference, rewrite
from jmp_scale._jaxpr.walk import all_eqns
from tests.helpers import error, normal

X = normal(16, 16) / jnp.linalg.norm(normal(16, 16), axis=1, keepdims=True)
TWINS = X + 2e-3 * normal(16, 16, seed=1)
PARAMS = {"points": X, "head": normal(16, 16, seed=2)}


def distances(x, y, product=jnp.matmul):
    cross = product(x, y.T)
    return jnp.sqrt((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * cross)


def pairs(params, y):
    with jax.named_scope("pairs"):
        d = distances(params["points"], y)
    with jax.named_scope("head"):
        return jnp.trace(d) + 1e-2 * jnp.sum(jnp.tanh(d @ params["head"]))


def line_of(fun, text):
    lines, first = inspect.getsourcelines(fun)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def real_error(fun, policy, params, *args, scale=1.0, **options):
    mixed = jms.autocast(fun, policy, **options)
    grads = jax.jit(jax.grad(lambda p, *a: scale * mixed(p, *a)))(params, *args)
    return error(jax.tree.map(lambda g: g / scale, grads), jax.jit(jax.grad(fun))(params, *args))


def test_cancellation_is_not_safe_though_everything_is_in_range():
    report = jms.audit_function(pairs, PARAMS, TWINS)
    assert not real_error(pairs, "mixed_bfloat16", PARAMS, TWINS) < 0.05
    assert not report.is_safe("bfloat16") and report.at_risk("bfloat16") == ("pairs",)
    assert report.overrides("bfloat16") == {"pairs": "float32"}
    cured = real_error(pairs, "mixed_bfloat16", PARAMS, TWINS, overrides={"pairs": "float32"})
    assert report.trial("bfloat16").remedied_error == pytest.approx(cured, rel=0.5)
    assert "Not safe in float16, because of rounding: pairs." in str(report)
    assert report.to_dict()["float16"]["trial"]["accurate"] is False
    assert report.trial("float32") is None and report.is_safe("float32")


def test_an_audit_judges_the_options_that_autocast_was_given():
    mixed = jms.autocast(pairs, "mixed_bfloat16", overrides={"pairs": "float32"})
    report = jms.audit_function(mixed, PARAMS, TWINS)
    assert report.is_safe("bfloat16") and report.overrides("bfloat16") == {}


def test_a_function_that_calls_autocast_is_tried_in_the_format_asked_about():
    inner = jms.autocast(lambda w, x: jnp.sum(jnp.tanh(x @ w)), "mixed_float16")
    report = jms.audit_function(lambda w, x: inner(w, x), X, TWINS, tolerance=1e-3)
    assert report.is_safe("float16") and not report.is_safe("bfloat16")


def test_the_matmul_behind_a_nan_is_named_and_its_format_is_not_advised():
    report = jms.explain_overflow(jms.autocast(pairs, "mixed_bfloat16"), PARAMS, TWINS)
    assert (report.operation, report.cause) == ("sqrt", "precision")
    assert report.matmuls == (f"pairs at {line_of(distances, 'cross =')}",)
    assert "overrides={'pairs': 'float32'}" in report.remedy
    assert "float16" not in report.remedy and "per_matmul_scale" not in report.remedy


def test_a_matmul_with_no_name_is_given_by_its_line():
    loss = lambda x, y, **options: jnp.trace(distances(x, y, **options))
    line, mixed = line_of(distances, "cross ="), jms.autocast(loss, "mixed_bfloat16")
    assert jms.explain_overflow(mixed, X, TWINS).matmuls == (line,)
    text = str(jms.audit_function(mixed, X, TWINS))
    assert "Not safe in bfloat16" in text and f"with no cast inside, the code at {line}." in text
    wrapped = lambda x, y: loss(x, y, product=jms.full_precision(jnp.matmul))
    assert real_error(wrapped, "mixed_bfloat16", X, TWINS) < 1e-3


def test_another_policy_is_offered_if_it_works():
    loss = lambda p, x: jnp.sum(jnp.tanh((1e6 * x) @ p["head"] / 1e6))
    remedy = jms.explain_overflow(jms.autocast(loss, "mixed_float16"), PARAMS, X).remedy
    assert "overrides={'head': 'float32'}" in remedy and "'mixed_bfloat16'" in remedy
    assert real_error(loss, "mixed_bfloat16", PARAMS, X) < 0.05


def test_a_cast_by_hand_is_not_told_to_change_its_policy():
    def loss(w):
        h = jnp.exp((50 * w).astype(jnp.float16))
        return jnp.log1p(h.astype(jnp.float32)).sum()

    remedy = jms.explain_overflow(loss, X).remedy
    assert line_of(loss, "jnp.exp") in remedy and "autocast" not in remedy


def test_a_filter_that_is_forced_into_bfloat16_is_not_safe():
    def contrast(image):
        with jax.named_scope("blur"):
            both = jnp.stack([image, image**2])[:, None]
            mean, square = lax.conv(both, jnp.full((1, 1, 5, 5), 1 / 25), (1, 1), "VALID")
        return jnp.mean(1 / (square - mean**2 + 1e-2))

    image, forced = 0.8 + 0.01 * X, {"blur": "bfloat16"}
    report = jms.audit_function(jms.autocast(contrast, "mixed_bfloat16", overrides=forced), image)
    assert real_error(contrast, "mixed_bfloat16", image, overrides=forced) > 0.05
    assert report.at_risk("bfloat16") == ("blur",)
    assert report.overrides("bfloat16") == {"blur": "float32"}
    assert jms.audit_function(contrast, image).is_safe("bfloat16")


def test_a_gradient_that_the_loss_scale_never_reaches_is_not_safe():
    def forward(w, x):
        slope = (x.astype(jnp.float16).T @ (5e-8 * jnp.cos(x @ w)).astype(jnp.float16)).astype(
            float
        )
        return 5e-8 * jnp.sin(x @ w).sum(), slope

    fused = jax.custom_vjp(lambda w, x: 5e-8 * jnp.sin(x @ w).sum())
    fused.defvjp(forward, lambda slope, g: (g * slope, None))
    trial = jms.audit_function(fused, X, TWINS).trial()
    assert not trial.accurate and trial.gradient_error > 0.2
    assert trial.remedy.lines == (line_of(forward, "slope ="),)


def test_a_small_leaf_that_is_wrong_is_not_hidden_by_a_large_one():
    def loss(params, y):
        return jnp.trace(distances(params["points"], y + 0.03)) + 30 * params["head"].sum()

    trial = jms.audit_function(loss, PARAMS, X, tolerance=0.005).trial("bfloat16")
    assert trial.gradient_error < 0.005 and trial.worst_leaf == "args[0]/points"
    assert not trial.accurate and "and that of args[0]/points" in str(trial)


def test_an_audit_outlives_its_arguments_and_a_pickle():
    w = jnp.copy(X)
    report = jms.audit_function(lambda w: jnp.trace(distances(w, TWINS)), w)
    w.delete()
    loaded = pickle.loads(pickle.dumps(report))
    assert str(loaded) == str(report) and not loaded.is_safe("bfloat16")
    with pytest.raises(ValueError, match="tolerance"):
        jms.audit_function(jnp.sum, X, tolerance=math.nan)


def layers(w, x):
    h = lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0]
    return lax.conv(h[None, None], w[None, None, :3, :3], (1, 1), "SAME", precision="default").sum()


def test_the_profiles_reference_asks_for_true_float32():
    compiled = gradients.CompiledGradient(layers, (X, TWINS), 0, highest_precision=True)
    assert "highest" in compiled.executable.as_text()
    gradient = jax.make_jaxpr(jax.grad(layers))(X, TWINS)
    found = [
        e.params["precision"]
        for e in all_eqns(rewrite.with_highest_precision(gradient))
        if "precision" in e.params
    ]
    assert len(found) >= 5 and set(found) == {(lax.Precision.HIGHEST,) * 2}


def test_the_audits_reference_asks_for_true_float32(monkeypatch):
    asked, bind = [], reference.bind

    def spy(eqn, values, **changes):
        if "precision" in eqn.params:
            asked.append(changes.get("precision"))
        return bind(eqn, values, **changes)

    monkeypatch.setattr(reference, "bind", spy)
    rows = jms.audit_function(layers, X, TWINS).ranges
    assert len(asked) >= 5 and set(asked) == {(lax.Precision.HIGHEST,) * 2}
    assert np.isfinite([row.norm for row in rows]).all()
