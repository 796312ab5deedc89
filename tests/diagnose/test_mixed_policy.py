"""The tools take the policy "mixed", which is scaled float16 on a GPU with no bfloat16."""

import jax
import jax.numpy as jnp
import pytest

import jmp_scale as jms
from jmp_scale._precision import policy
from tests.helpers import error, normal

W, X = normal(16, 16) / 4, 1e6 * normal(16, 16, seed=1)  # Plain float16 would overflow on X.


def loss(w, x):
    with jax.named_scope("layer"):
        return jnp.sum(jnp.tanh(x @ w / 1e6))


@pytest.fixture
def real_error(monkeypatch):
    monkeypatch.setattr(policy, "is_emulated", lambda name, device: name == "bfloat16")
    found = error(jax.jit(jax.grad(jms.autocast(loss, "mixed")))(W, X), jax.grad(loss)(W, X))
    assert 1e-4 < found < 1e-3  # The rounding of float16. That of bfloat16 is 8 times as much.
    return pytest.approx(found, rel=0.1)


def test_an_audit_tries_it_with_its_scaling(real_error):
    for fun in (loss, jms.autocast(loss, "mixed")):
        report = jms.audit_function(fun, W, X)
        assert report.trial("mixed").gradient_error == real_error
        assert report.is_safe("mixed") and report.overrides(jms.get_policy("mixed")) == {}
        assert not report.is_safe("float16")
    assert "Safe in scaled float16" in str(report)


def test_a_profile_gives_it_no_loss_scale_and_tells_it_from_plain_float16(real_error):
    policies = jms.get_policy("mixed"), jms.get_policy("mixed_float16")
    _, scaled, plain = jms.profile(loss, W, X, policies=policies, repeats=1).policies
    assert (scaled.loss_scale, scaled.gradient_error) == (1, real_error)
    assert plain.gradient_error == jnp.inf


def test_a_calibration_keeps_its_scaling(real_error):
    report = jms.calibrate(loss, W, X, policy="mixed", progress=False)
    assert (report.error, report.share, report.overrides) == (real_error, 1, {})
    assert report.to_dict()["per_matmul_scale"] and jnp.isfinite(report.autocast(loss)(W, X))
