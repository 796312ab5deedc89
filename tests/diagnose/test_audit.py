import functools
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec as P

import jmp_scale as jms
from tests.helpers import error, normal


def test_a_tree_on_paper():
    tree = {
        "w": jnp.array([0, 1e-9, -1e-6, 3, 1e5, jnp.nan]),
        "complex": jnp.array([3 - 4j]),
        "empty": jnp.zeros(0),
        "ids": jnp.arange(3),
    }
    report = jms.audit(tree)
    z, empty, w = report.ranges
    assert (z.count, z.min, z.max, z.norm) == (2, -4, 3, 5)
    assert (empty.count, empty.min) == (0, None) and "empty" in str(report).splitlines()[3][8:]
    assert (w.nonfinite, w.max, w.histogram) == (1, 1e5, {-30: 1, -20: 1, 1: 1, 16: 1})
    assert w.shares["float16"] == {"overflow": 0.25, "subnormal": 0.25, "vanish": 0.25}
    assert report.at_risk() == ("w",)
    assert json.loads(report.to_json())["float16"]["suggested_scale"] == 0.125
    assert len(report.plot().axes) == 2


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_shares_agree_with_a_real_cast(name):
    edges = [464, 465, 61439, 61440, 65519, 65520, 2.0**-25, 2.0**-17, 2.0**-10]
    x = np.concatenate([2.0 ** np.linspace(-40, 30, 999), edges]).astype(np.float32)
    (row,) = jms.audit(x).ranges
    for back in (jms.round_trip(x, name), jax.jit(lambda x: jms.round_trip(x, name))(x)):
        assert row.shares[name]["overflow"] == np.mean(~np.isfinite(back))
        assert row.shares[name]["vanish"] == np.mean(np.asarray(back) == 0)


def test_round_trip_saturates_on_request():
    x = {"x": jnp.array([465, jnp.inf, 1.06]), "z": jnp.array([1.06 - 1e3j]), "n": 3}
    out = jms.round_trip(x, "float8_e4m3fn", saturate=True)
    np.testing.assert_array_equal(out["x"], [448, np.nan, 1])
    assert (out["z"][0], out["n"]) == (1 - 448j, 3)


def test_small_values_are_unsafe_in_float16_only():
    report = jms.audit(1e-7 * normal(100))
    assert not report.is_safe() and report.is_safe("bfloat16")
    assert jms.audit(report.suggested_scale() * 1e-7 * normal(100)).is_safe()


def network(params, x):
    for name, gain in (("calm", 1.0), ("loud", 1e6), ("last", 1.0)):
        h = gain * x
        with jax.named_scope(name):
            x = h @ params[name]
        x = jnp.tanh(x / gain)
    masked = jnp.where(jnp.tri(8, dtype=bool), x, jnp.finfo(x.dtype).min)
    return 1e-3 * jax.nn.softmax(masked)[:, 0].sum()


PARAMS = {name: normal(8, 8, seed=i) / 3 for i, name in enumerate(("calm", "loud", "last"))}
X = normal(8, 8, seed=9)


def test_following_a_functions_audit_gives_float32s_gradient():
    report = jms.audit_function(network, PARAMS, X)
    assert report.overrides() == {"loud": "float32"}
    assert "loud" in report.at_risk() and "calm" not in report.at_risk()
    row = next(r for r in report.ranges if (r.name, r.kind) == ("calm", "activation"))
    assert row.norm == pytest.approx(np.linalg.norm(X @ PARAMS["calm"]), rel=1e-5)
    scale = report.suggested_scale()
    mixed = jms.autocast(network, "mixed_float16", overrides=report.overrides())
    grads = jax.jit(jax.grad(lambda p: scale * mixed(p, X)))(PARAMS)
    assert error(optax.tree.scale(1 / scale, grads), jax.grad(network)(PARAMS, X)) < 3e-3


def test_casts_in_the_function_hide_nothing():
    inner = jms.autocast(network, "mixed_float16")
    assert jms.audit_function(lambda p, x: inner(p, x), PARAMS, X).overrides() == {
        "loud": "float32"
    }


@pytest.mark.parametrize("sharded", [False, True])
def test_the_monitor(sharded):
    axis = "d" if sharded else None
    tx = jms.with_loss_scale(optax.sgd(0.1), jms.StaticLossScale(2), monitor=True, axis_name=axis)
    ones = jnp.ones(4)
    params = {"a": {"bias": ones, "kernel": ones}, "b": {"kernel": ones}, "c": ones}
    update = lambda grads, state: tx.update(grads, state)[1]
    if sharded:
        mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
        update = jax.shard_map(update, mesh=mesh, in_specs=(P("d"), P()), out_specs=P())
    state, update = tx.init(params), jax.jit(update)
    for i in range(61):
        c = ones * (jnp.inf if i == 30 else 1)
        b = jnp.array([0, 1e-9, 1e-9, 1e-6])
        state = update(
            {"a": {"bias": 3 * i * ones, "kernel": 4 * i * ones}, "b": {"kernel": b}, "c": c}, state
        )
    a, b, c = jms.layer_report(state).layers
    assert a.norms == pytest.approx([5 * i for i in range(10, 61) if i != 30])
    assert [(x.name, x.flag, x.overflows, x.underflows) for x in (a, b, c)] == [
        ("a", "exploding", 0, 0),
        ("b", "vanishing", 0, 122),
        ("c", None, 1, 0),
    ]
    assert not any(x.flag for x in jms.layer_report(state, exploding=1e3, vanishing=0).layers)
    assert jms.layer_report(jms.reset_stats(state)).layers[0].norms == ()
    with pytest.raises(ValueError, match="monitor=True"):
        jms.layer_report(jms.with_loss_scale().init(params))


def test_profile():
    loss = lambda w, x: (jnp.sum(jnp.tanh(x @ w) ** 2), None)
    report = jms.profile(loss, normal(32, 32) / 6, normal(64, 32), has_aux=True, repeats=2)
    full, bf16, f16, f8 = report.policies
    assert 0 == full.gradient_error < f16.gradient_error < bf16.gradient_error < f8.gradient_error
    assert f8.saved_bytes < bf16.saved_bytes < f16.saved_bytes < full.saved_bytes
    assert 1 < f16.loss_scale <= 2**16
    assert f"use {report.recommended}" in str(report)
    strict = jms.profile(
        loss, PARAMS["calm"], X, has_aux=True, policies="mixed_float16", tolerance=0
    )
    assert strict.recommended == "float32"


def test_only_autocast_itself_is_taken_off():
    mixed = jms.autocast(lambda w: jnp.sum(jnp.tanh(w @ w.T)), "mixed_bfloat16")
    doubled, w = functools.wraps(mixed)(lambda w: 2 * mixed(w)), normal(8, 8)
    assert jms.saved_bytes(jax.jit(mixed), w).float32_total > 0
    assert jms.saved_bytes(doubled, w).float32_total is None
    with pytest.raises(ValueError, match="calls autocast"):
        jms.profile(doubled, w)


def test_matmuls_without_a_scope_are_named_by_their_weight():
    mlp = eqx.nn.MLP(16, 16, 16, 2, key=jax.random.key(0))
    mlp = eqx.tree_at(lambda m: m.layers[2].weight, mlp, jnp.full((16, 16), 1e5))
    cases = {
        "layers/2/weight": (lambda m, x: 1e-5 * jax.vmap(m)(x).mean(), mlp),
        "b": (
            lambda p, x: 1e-5 * (x @ p["a"] @ p["b"].T).mean(),
            {"a": jnp.eye(16), "b": mlp.layers[2].weight},
        ),
    }
    for name, (loss, params) in cases.items():
        overrides = jms.audit_function(loss, params, x := normal(8, 16)).overrides()
        assert overrides == {name: "float32"}
        mixed = jms.autocast(loss, "mixed_float16", overrides=overrides)
        assert error(mixed(params, x), loss(params, x)) < 0.01
    nameless = str(jms.audit_function(lambda w: (w @ w.T).sum(), jnp.full((16, 16), 1e5)))
    assert "Wrap in full_precision" in nameless and "none" not in nameless


def test_a_policy_that_changes_no_matmul_is_not_recommended():
    report = jms.profile(lambda w: (w @ w).sum(), normal(4, 4), policies="mixed_float8", repeats=1)
    assert (report.recommended, report.reason) == ("float32", "no other policy changes a matmul")


def test_python_floats_are_rounded_too():
    assert jms.round_trip([1e6, 1 + 2**-12], "float16") == [np.inf, 1]


def test_aux_keeps_no_bytes():
    fun, w = lambda w: (jnp.sin(w).sum(), jnp.exp(w)), normal(8)
    assert jms.saved_bytes(fun, w, has_aux=True).total == 32
    assert jms.saved_bytes(fun, w).total == 64
