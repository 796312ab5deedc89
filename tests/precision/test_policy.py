import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scale as jms
from jmp_scale._precision import formats


@pytest.mark.parametrize(
    ("name", "size", "largest", "smallest", "eps"),
    [
        ("float64", 8, (2 - 2.0**-52) * 2.0**1023, 2.0**-1074, 2.0**-52),
        ("float32", 4, (2 - 2.0**-23) * 2.0**127, 2.0**-149, 2.0**-23),
        ("float16", 2, 65504, 2.0**-24, 2.0**-10),
        ("bfloat16", 2, (2 - 2.0**-7) * 2.0**127, 2.0**-133, 2.0**-7),
        ("float8_e4m3fn", 1, 448, 2.0**-9, 2.0**-3),
        ("float8_e5m2", 1, 57344, 2.0**-16, 2.0**-2),
    ],
)
def test_formats(name, size, largest, smallest, eps):
    f = jms.number_format(name)
    assert (f.bytes, f.max, f.min_subnormal, f.eps) == (size, largest, smallest, eps)
    assert f.reduced == (size < 4)
    assert jms.number_format(jnp.dtype(name)) == f


@pytest.mark.parametrize("name", ["float17", "c=int4", "q=f16", "mixed_float64", "", "c=f16,"])
def test_bad_names_list_the_good_ones(name):
    with pytest.raises(ValueError, match=r"Unknown .* Use"):
        jms.get_policy(name)


def test_a_bad_dtype_names_its_field():
    with pytest.raises(ValueError, match="compute_dtype"):
        jms.Policy(jnp.float32, jnp.int32, jnp.float32)


def test_a_policy_is_hashable_and_a_jit_argument():
    policy = jms.get_policy("mixed_bfloat16")
    assert {policy: 1}[jms.Policy(np.float32, "bf16", jnp.dtype("float32"))] == 1
    assert jms.get_policy(str(policy)) == policy
    assert jax.jit(lambda p, x: p.cast_to_compute(x))(policy, jnp.ones(2)).dtype == jnp.bfloat16


def test_casts_touch_only_floating_leaves_that_are_not_exempt():
    tree = {
        "dense": {"kernel": jnp.ones(2)},
        "table": {"rows": jnp.ones(2)},
        "tablet": np.ones(2),
        "other": [jnp.arange(2), jax.random.key(0), jnp.ones(2, jnp.complex64), "text", 1.5],
    }
    out = jms.get_policy("mixed_float16", exempt="table").cast_to_compute(tree)
    assert out["dense"]["kernel"].dtype == out["tablet"].dtype == jnp.float16
    assert out["table"]["rows"].dtype == jnp.float32
    assert all(a is b for a, b in zip(out["other"], tree["other"], strict=True))


def test_a_cast_to_float8_saturates_but_keeps_infinity_visible():
    out = jax.jit(jms.get_policy("mixed_float8").cast_to_compute)(jnp.array([465, -1e9, jnp.inf]))
    assert out[:2].tolist() == [448, -448]
    assert not jms.all_finite(out)


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("gpu", "7.0", "float16"),
        ("gpu", "7.5", "float16"),
        ("gpu", "8.0", "bfloat16"),
        ("gpu", "10.0", "bfloat16"),
        ("gpu", "gfx942", "bfloat16"),
        ("tpu", "", "bfloat16"),
        ("cpu", "", "bfloat16"),
    ],
)
def test_mixed_suits_the_device_and_needs_no_loss_scale(
    platform, capability, expected, monkeypatch
):
    fake = types.SimpleNamespace(platform=platform, compute_capability=capability, device_kind="v4")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: [fake])
        policy, config = jms.get_policy("mixed"), jms.Config.preset("mixed", max_norm=None)
    assert policy.compute_dtype == jnp.dtype(expected) and config.compute_dtype == expected
    assert policy.param_dtype == policy.output_dtype == jnp.float32
    assert jms.get_policy(str(policy)) == policy

    # Plain float16 would overflow on the input, and lose the cotangent.
    loss = lambda w, x: 2.0**-40 * jnp.sum(x @ w)
    w, x = jnp.zeros((32, 32)), jnp.full((32, 32), 2.0**20)
    np.testing.assert_array_equal(jax.jit(jax.grad(jms.autocast(loss, policy)))(w, x), 2.0**-15)
    init, step = jms.make_train_step(config, loss, optax.sgd(1.0))
    state, metrics = jax.jit(step)(init(w), x)
    np.testing.assert_array_equal(state.params, -(2.0**-15))
    assert metrics["loss_scale"] == 1


@pytest.mark.parametrize(
    ("device", "policy", "warns"),
    [
        ({"platform": "gpu", "compute_capability": "7.0"}, "mixed_bfloat16", 1),
        ({"platform": "gpu", "compute_capability": "8.0"}, "mixed_float8", 1),
        ({"platform": "gpu", "compute_capability": "10.0"}, "mixed_float8", 0),
        ({"platform": "gpu", "compute_capability": "gfx942"}, "mixed_bfloat16", 0),
        ({"platform": "tpu"}, "mixed_float16", 1),
        ({"platform": "tpu"}, "mixed_bfloat16", 0),
        ({"platform": "cpu"}, "mixed_float8", 0),
    ],
)
def test_an_emulated_format_warns_once(device, policy, warns, monkeypatch, recwarn):
    fake = types.SimpleNamespace(device_kind="Card v4", **device)
    monkeypatch.setattr(jax, "local_devices", lambda: [fake])
    formats.warn_if_emulated.cache_clear()
    for _ in range(2):
        jms.get_policy(policy).cast_to_compute(np.ones(2))
    formats.warn_if_emulated.cache_clear()
    assert len([w for w in recwarn if "no native" in str(w.message)]) == warns
