"""The path for CPUs with bfloat16 instructions. XLA's kernel for it runs on any CPU, if slowly."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from jmp_scale._cli.model import Transformer
from jmp_scale._matmul.backends import cpu
from tests.helpers import error, normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about XLA's CPU kernels")


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)


def whole_numbers(*shape):
    """Values that every format holds exactly, so that results can be compared bit for bit."""
    return np.clip(np.round(normal(*shape)), -2, 2)


def dot_operands(fun, *args):
    """The element types that reach a dot after XLA's optimizations."""
    text = jax.jit(fun).lower(*args).compile().as_text()
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    return {types[x] for pair in re.findall(r" dot\((%[\w.-]+), (%[\w.-]+)\)", text) for x in pair}


@st.composite
def einsums(draw):
    large = st.sampled_from([(16,), (33,), (4, 4), (1, 17), (3, 8)])
    small = st.sampled_from([(), (1,), (2, 3)])
    batch, rows, summed, columns = (
        dict(zip(letters, draw(shapes), strict=False))
        for letters, shapes in (("ab", small), ("cd", large), ("ef", large), ("gh", large))
    )
    groups = (batch | rows | summed), (batch | summed | columns), (batch | rows | columns)
    names = ["".join(draw(st.permutations(list(group)))) for group in groups]
    return names, batch | rows | summed | columns


@settings(max_examples=20)
@given(einsums())
def test_any_axis_order_matches_numpy(case):
    (left, right, out), sizes = case
    a, b, cotangent = (whole_numbers(*(sizes[c] for c in name)) for name in (left, right, out))
    mixed = jms.autocast(lambda a, b: jnp.einsum(f"{left},{right}->{out}", a, b), "mixed_bfloat16")

    @jax.jit
    def both_ways(a, b, cotangent):
        result, pull_back = jax.vjp(mixed, a, b)
        return result, *pull_back(cotangent)

    result, of_a, of_b = both_ways(a, b, cotangent)
    np.testing.assert_array_equal(result, np.einsum(f"{left},{right}->{out}", a, b))
    np.testing.assert_array_equal(of_a, np.einsum(f"{out},{right}->{left}", cotangent, b))
    np.testing.assert_array_equal(of_b, np.einsum(f"{left},{out}->{right}", a, cotangent))


def mlp(weights, x):
    for w in weights:
        x = jax.nn.relu(x @ w)
    return jnp.mean(x**2)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float8"])
def test_xla_widens_no_weight_gradient(policy, monkeypatch):
    args = [normal(64, 96), normal(96, 48)], normal(128, 64)
    grad = lambda: jax.grad(jms.autocast(mlp, policy))
    assert dot_operands(grad(), *args) == {"bf16"}
    actual = jax.jit(grad())(*args)
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: False)
    assert dot_operands(grad(), *args) == {"f32"}
    assert error(actual, jax.jit(grad())(*args)) < 1e-3


def test_xla_widens_no_dot_of_a_transformer():
    model = Transformer(40, 64, 1, 2, 32)
    tokens = jax.random.randint(jax.random.key(0), (2, 33), 0, 40)
    params = jax.jit(model.init)(jax.random.key(0), tokens[:, 1:])
    mixed = jax.grad(jms.autocast(model.loss, "mixed_bfloat16"))
    assert dot_operands(mixed, params, tokens) == {"bf16"}
    expected = jax.jit(jax.grad(model.loss))(params, tokens)
    assert error(jax.jit(mixed)(params, tokens), expected) < 2e-2


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_sharded_operands(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    # With these, no sum passes 256, up to which bfloat16 holds every whole number.
    x, w = np.sign(whole_numbers(64, 32)), np.sign(whole_numbers(32, 48))
    specs = P("data"), P(None, "model")
    args = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip((x, w), specs, strict=True)]
    matmul = lambda x, w: x @ w
    if how == "shard_map":
        matmul = jax.shard_map(matmul, in_specs=specs, out_specs=P("data", "model"))
    loss = jms.autocast(lambda x, w: jnp.sum(matmul(x, w) ** 2) / 2, "mixed_bfloat16")
    with jax.set_mesh(mesh):
        of_x, of_w = jax.jit(jax.grad(loss, (0, 1)))(*args)
    np.testing.assert_array_equal(of_x, x @ w @ w.T)
    np.testing.assert_array_equal(of_w, x.T @ x @ w)
