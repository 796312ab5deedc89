"""Each way to save memory gives float32's gradient, and saves what it should."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmp_scale as jms
from jmp_scale._memory.choices import Choices
from tests.helpers import assert_same_bits, error, matmuls, normal
from tests.memory.small_models import MODELS, force

ALL = 1000
CHOICES = {
    "some": Choices(3),
    "all": Choices(ALL),
    "narrow": Choices(ALL, narrow=True),
    "groups": Choices(ALL, narrow=True, group=2),
    "tiles": Choices(tiles=4),
    "loss": Choices(loss_split=2),
    "host": Choices(ALL, narrow=True, host=True),
    "nested": Choices(ALL, narrow=True, nested=True, tiles=4),
    "batch": Choices(batch_tiles=4),
}
CASES = {
    "scanned": ("some", "host", "nested"),
    "bfloat16": ("all", "nested"),
    "unrolled": ("some", "tiles", "host", "batch"),
    "checkpointed": ("nested",),
    "large head": ("loss",),
    "unet": ("groups", "batch"),
    "resnet": ("all",),
    "nnx": ("narrow", "tiles", "batch"),
    "equinox": ("groups", "batch"),
}


@functools.cache
def in_float32(name):
    loss, args = MODELS[name]()
    return jax.jit(jax.grad(loss))(*args)


def budgeted(loss, policy="mixed_bfloat16"):
    return jms.autocast(loss, policy, memory="1 GiB")


@pytest.mark.parametrize(("name", "choice"), [(k, x) for k, v in CASES.items() for x in v])
def test_the_gradient_is_float32s(name, choice, monkeypatch):
    loss, args = MODELS[name]()
    expected = in_float32("scanned" if name == "bfloat16" else name)
    force(monkeypatch, CHOICES[choice])
    assert budgeted(loss).plan(*args).memory.changes
    assert error(jax.jit(jax.grad(budgeted(loss)))(*args), expected) < (
        0.15 if name == "resnet" else 0.04
    )


@pytest.mark.parametrize("choice", ["groups", "batch"])
def test_a_float32_policy_changes_nothing_but_the_order_of_sums(choice, monkeypatch):
    loss, args = MODELS["unrolled"]()
    force(monkeypatch, CHOICES[choice]._replace(narrow=False))
    assert error(jax.jit(jax.grad(budgeted(loss, "float32")))(*args), in_float32("unrolled")) < 1e-5


@pytest.mark.parametrize("policy", ["mixed_float8", "mixed_float16"])
def test_a_recomputed_matmul_rounds_as_it_did(policy, monkeypatch):
    loss, args = MODELS["scanned"]()
    expected = jax.jit(jax.grad(jms.autocast(loss, policy)))(*args)
    exact = jax.jit(jax.grad(loss))(*args)
    force(monkeypatch, CHOICES["all"])
    found = jax.jit(jax.grad(budgeted(loss, policy)))(*args)
    # Another fusion may change a last bit. In float8, one value that then rounds the other way
    # changes the roundings of every later layer, by a part of the format's own error.
    assert error(found, expected) < max(0.01, 0.5 * error(expected, exact))
    assert error(found, exact) < 1.1 * error(expected, exact)


@pytest.mark.parametrize("name", ["scanned", "unrolled"])
def test_a_layer_keeps_little_but_its_input(name, monkeypatch):
    loss, (params, tokens) = MODELS[name]()
    force(monkeypatch, CHOICES["narrow"])
    more = jnp.concatenate([tokens, tokens])
    small, large = (jms.saved_bytes(budgeted(loss), params, x).total for x in (tokens, more))
    inputs = 4 * (4 * 32 * 32 * 2)  # Those of four layers, in bfloat16.
    assert inputs <= large - small < 2 * inputs


def test_both_passes_round_the_stream_alike(monkeypatch):
    loss, args = MODELS["unrolled"]()
    force(monkeypatch, CHOICES["narrow"])
    exactly = lambda f: jax.jit(f, compiler_options={"xla_allow_excess_precision": False})(*args)
    assert error(exactly(budgeted(loss)), exactly(jax.value_and_grad(budgeted(loss)))[0]) < 1e-6
    assert "bfloat16" in str(budgeted(loss).plan(*args).memory)


@pytest.mark.parametrize("is_scanned", [True, False])
def test_a_solvers_state_is_not_rounded(is_scanned, monkeypatch):
    def solve(w, y):
        step = lambda y, _: (y + 1e-4 * jnp.tanh(y @ w), None)
        if is_scanned:
            return jax.lax.scan(step, y, length=8)[0]
        for _ in range(8):
            y, _ = step(y, None)
        return y

    w, y = normal(16, 16), normal(32, 16)
    force(monkeypatch, CHOICES["narrow"])
    assert error(budgeted(solve)(w, y) - y, solve(w, y) - y) < 0.02


@pytest.mark.parametrize("choice", ["all", "tiles", "host"])
def test_noise_statistics_and_callbacks_are_as_without_a_budget(choice, monkeypatch):
    calls = []

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(16, 64, rngs=rngs), nnx.Linear(64, 16, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            jax.debug.callback(lambda: calls.append(1))
            return x + self.down(self.dropout(nnx.gelu(self.up(self.norm(x)))))

    def run(**options):
        model = nnx.Sequential(*(Block(nnx.Rngs(i)) for i in range(3)))
        loss = jms.autocast(
            lambda model, x: jnp.square(model(x)).mean(), "mixed_bfloat16", **options
        )
        grads = nnx.jit(nnx.grad(loss))(model, normal(64, 16))
        jax.effects_barrier()
        return grads, nnx.state(model, nnx.BatchStat), nnx.state(model, nnx.RngCount)

    grads, statistics, counts = run()
    force(monkeypatch, CHOICES[choice]._replace(narrow=False))
    found = run(memory="1 GiB")
    assert error(found[0], grads) < 0.01 and error(found[1], statistics) < 1e-4
    assert_same_bits(found[2], counts)
    assert len(calls) == 6


def test_examples_that_meet_are_never_run_apart():
    loss, args = MODELS["resnet"]()
    default = jms.autocast(loss, "mixed_bfloat16", memory="1 GiB").plan(*args).memory.expected_bytes
    with pytest.raises(ValueError, match="too small"):  # Only tiles of its batch would do.
        jms.autocast(loss, "mixed_bfloat16", memory=default // 8).plan(*args)


def test_tiles_of_examples_repeat_no_matmul_and_pass_on_any_cotangent(monkeypatch):
    def model(w, x):
        y = jnp.tanh(x @ w[0]) @ w[1]
        return jnp.square(y).mean(), y

    w, x = [normal(16, 32) / 4, normal(32, 16) / 4], normal(64, 16)
    force(monkeypatch, CHOICES["batch"])
    count = lambda f: len(matmuls(jax.value_and_grad(f, has_aux=True), w, x))
    assert count(budgeted(model)) == count(model)
    both = lambda f: jax.grad(lambda w, x: 3 * f(w, x)[0] + f(w, x)[1].sum() / 99, (0, 1))(w, x)
    assert error(both(budgeted(model)), both(model)) < 0.02


def test_a_tiles_gradients_are_summed_in_float32(monkeypatch):
    loss = lambda w, x: (x @ w[0] @ w[1]).astype(jnp.float32).sum()
    w = [jnp.ones((8, 16), jnp.bfloat16), jnp.ones((16, 8), jnp.bfloat16) / 8]
    force(monkeypatch, Choices(tiles=1024))  # A bfloat16 sum of ones stops at 256.
    assert "tiles" in str(budgeted(loss).plan(w, jnp.ones((1024, 8), jnp.bfloat16)).memory)
    assert jax.grad(budgeted(loss))(w, jnp.ones((1024, 8), jnp.bfloat16))[0][0, 0] == 1024


def test_layers_that_differ_are_not_taken_for_each_other(monkeypatch):
    def loss(w, x):
        for i, matrix in enumerate(w):
            x = x + jnp.tanh(x @ matrix) * (1 + 1e-9 * i, 0.5, 2.0)[i % 3]
        return jnp.square(x).mean()

    args = [normal(16, 16, seed=i) / 4 for i in range(6)], normal(32, 16)
    force(monkeypatch, CHOICES["all"])
    assert error(jax.grad(budgeted(loss, "float32"))(*args), jax.grad(loss)(*args)) < 1e-5


def test_transforms_and_closures(monkeypatch):
    loss, (w, x) = MODELS["equinox"]()
    force(monkeypatch, CHOICES["groups"])
    closing = lambda wrap: lambda w, x: wrap(lambda x: loss(w, x))(x)
    each = lambda f: jax.jit(jax.vmap(jax.grad(f), (None, 0)))(w, x.reshape(2, -1, 16))
    assert error(each(closing(budgeted)), each(loss)) < 0.02
    assert error(jax.jvp(budgeted(loss), (w, x), (w, x)), jax.jvp(loss, (w, x), (w, x))) < 0.02
