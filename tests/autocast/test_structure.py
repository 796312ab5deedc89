"""What plan-then-apply promises: one value on every platform and at every level, as planned."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jmp_scale as jms
from jmp_scale._jaxpr import assumptions, primitives, walk
from jmp_scale._matmul.backends import accelerator, cpu, reference
from tests.autocast.test_programs import BLOCKS, W, X, attention
from tests.helpers import assert_same_bits, backend, error, lowered_matmuls, normal

MODES = [
    ("mixed_bfloat16", {}),
    ("mixed_float16", {}),
    ("mixed_float16", {"per_matmul_scale": True}),
    ("mixed_float8", {}),
]


def test_every_backend_gives_the_references_bits(monkeypatch):
    # Sums of small whole numbers are exact in any order, and many are too long for bfloat16.
    x, w, image, kernel = (
        jnp.round(5 * normal(*shape)) for shape in [(32, 48), (48, 16), (2, 4, 6, 6), (3, 4, 3, 3)]
    )

    def everything():
        found = []
        for op, args in (
            (jnp.matmul, (x, w)),
            (lambda a, b: lax.conv(a, b, (1, 1), "SAME"), (image, kernel)),
        ):
            for policy, options in MODES:
                result, pull_back = jax.vjp(jms.autocast(op, policy, **options), *args)
                found.append((result, pull_back(jnp.round(normal(*result.shape)))))
        return found

    with backend(reference.multiply):
        expected = jax.jit(everything)()
    assert (np.asarray(expected[0][0]) != np.asarray(x @ w)).any()
    for multiply, native in (
        (accelerator.multiply, False),
        (cpu.multiply, False),
        (cpu.multiply, True),
    ):
        monkeypatch.setattr(cpu, "has_bfloat16", lambda native=native: native)
        with backend(multiply):
            assert_same_bits(jax.jit(everything)(), expected)


@pytest.mark.parametrize(("policy", "options"), MODES, ids=str)
def test_recompute_never_changes_a_forward_result(policy, options):
    def program(x, w):
        for block in (BLOCKS["gated"], attention, BLOCKS["norm"]):
            x = block(x, w)
        return x

    # A compiler's fusions move float32's last bit, with or without autocast.
    with jax.disable_jit():
        plain = jms.autocast(program, policy, **options)(X, W)
        for level in ("off", "elementwise", "matmuls"):
            mixed = jms.autocast(program, policy, recompute=level, **options)
            assert_same_bits(jax.vjp(mixed, X, W)[0], plain)


def test_a_variable_has_one_value():
    def gate(x, w):
        z = x @ w
        kept = jnp.where(z >= lax.top_k(z, 2)[0][:, -1:], z, -jnp.inf)
        return jnp.sum(jax.nn.softmax(kept) * z), jnp.isfinite(kept).sum(-1)

    grad = jax.jit(jax.grad(jms.autocast(gate, "mixed_bfloat16"), 1, has_aux=True))
    gradient, experts = grad(normal(256, 16), W)
    assert experts.min() == 2 and jms.all_finite(gradient)


def test_an_override_reaches_one_weight_of_a_custom_rule():
    @jax.custom_vjp
    def both(x, a, b):
        return x @ a + x @ b[:, :1]

    def backward(saved, g):
        x, a, b = saved
        row = g.sum(1, keepdims=True) * jnp.ones((1, 16))
        return g @ a.T + row @ b.T, x.T @ g, 2 * (x.T @ row)

    both.defvjp(lambda x, a, b: (both(x, a, b), (x, a, b)), backward)
    loss = lambda p, x: both(x, p["a"], p["b"]).sum()
    mixed = jms.autocast(loss, "mixed_bfloat16", overrides={"a": "float32"})
    args = {"a": W, "b": W}, X
    assert [m.dtype for m in mixed.plan(*args).matmuls] == ["float32", "bfloat16"]
    lowered = lowered_matmuls(jax.value_and_grad(mixed, (0, 1)), *args)
    assert collections.Counter(types[0] for types in lowered) == {"f32": 3, "bf16": 3}


def test_a_large_mask_is_saved_in_bits():
    x = normal(4096, 16)
    mlp = lambda w, x: jnp.sum(jax.nn.relu(x @ w) @ w)
    mixed = jms.autocast(mlp, "mixed_float16")
    assert jms.saved_bytes(mixed, W, x).by_dtype["uint8"] == x.size // 8
    unpacked = jms.autocast(mlp, "mixed_float16", recompute="off")
    assert error(jax.grad(mixed)(W, x), jax.grad(unpacked)(W, x)) < 1e-6


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("axis", [0, 1])
def test_picking_a_label_needs_no_scatter(axis, mode):
    labels = jnp.expand_dims(jnp.array([0, 15, -1, 3, 99, 7, 7, 2] * 2), axis)

    def loss(w):
        picked = jnp.take_along_axis(jnp.sin(w) * 2, labels, axis, mode=mode)
        return jnp.nansum(picked * jnp.expand_dims(jnp.arange(16.0), axis))

    grad = jax.grad(jms.autocast(loss, "mixed_bfloat16"))
    np.testing.assert_allclose(grad(W), jax.grad(loss)(W), rtol=1e-6)
    assert "scatter" not in str(jax.make_jaxpr(grad)(W))


def test_the_tangent_of_a_softmax_is_not_taken_for_bounded():
    f = lambda x: jax.nn.softmax(x) @ W
    mixed = jms.autocast(f, "mixed_float16", per_matmul_scale=True)
    assert error(jax.jvp(mixed, (X,), (1e9 * X,)), jax.jvp(f, (X,), (1e9 * X,))) < 2e-3


@pytest.mark.parametrize(
    ("module", "name", "value", "complaint"),
    [
        (walk, "_Scope", type(None), "named scopes cannot be read"),
        (primitives, "BODY_PARAMS", {"scan": ("body",)}, "scan has no parameter 'body'"),
        (assumptions, "_PARAMS", {"matmul": ()}, "no primitive is called 'matmul'"),
    ],
)
def test_a_changed_jax_is_refused(monkeypatch, module, name, value, complaint):
    assumptions.check_jax.cache_clear()
    monkeypatch.setattr(module, name, value)
    with pytest.raises(RuntimeError, match=complaint):
        jms.autocast(jnp.matmul, "mixed_float16")(X, W)
