"""Fused attention and losses under JAX's transformations, on several devices, and in reports."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from tests.autocast.test_jax_modes import FLAGS, flags
from tests.fusion.fused import (
    TOLERANCES,
    assert_close,
    notes,
    tiny_blocks,  # noqa: F401
)
from tests.helpers import assert_same_bits, error, needs_compiler, normal

pytestmark = pytest.mark.usefixtures("tiny_blocks")
T, HEADS, D, WORDS = 16, 2, 16, 24
W = {"qkv": normal(3, D, HEADS, D) / 4, "head": normal(D, WORDS) / 4}
X, LABELS = normal(2, T, D), np.arange(2 * T, dtype=np.int32).reshape(2, T) % WORDS
BOTH = "attention in 2 blocks, 25% skipped | loss in 4 chunks"


def attend(w, x):
    q, k, v = (jnp.einsum("...td,dhe->...hte", x, part) for part in w["qkv"])
    scores = jnp.where(jnp.tri(T, dtype=bool), jnp.einsum("...qd,...kd->...qk", q, k) / 4, -1e9)
    return jnp.einsum("...qk,...kd->...qd", jax.nn.softmax(scores), v).sum(-3)


def loss(w, x, labels, layer=attend):
    logits = (layer(w, x) @ w["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mixed(fun=loss, **options):
    return jms.autocast(fun, "mixed_float16", **options)


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.value_and_grad(loss))(W, X, LABELS)


def test_every_recompute_level_gives_the_same_values():
    levels = ("elementwise", "matmuls", "off")
    first, *others = (jax.jit(mixed(attend, recompute=level))(W, X) for level in levels)
    assert_same_bits(others, [first, first])
    assert error(mixed(attend)(W, X), first) < 1e-6  # Without jit.


@pytest.mark.filterwarnings("ignore:.*float8")
def test_float8(expected):
    assert notes(loss, W, X, LABELS, policy="mixed_float8", recompute="matmuls") == BOTH
    fun = jms.autocast(loss, "mixed_float8", recompute="matmuls")
    actual = jax.jit(jax.value_and_grad(fun))(W, X, LABELS)
    assert_close(actual, expected, TOLERANCES["mixed_float8"])


def test_a_model_written_in_bfloat16(expected):
    narrow = lambda w, x: loss(*jax.tree.map(lambda a: a.astype(jnp.bfloat16), (w, x)), LABELS)
    assert notes(narrow, W, X, recompute="matmuls") == BOTH
    actual = jax.jit(jax.value_and_grad(mixed(narrow, recompute="matmuls")))(W, X)
    assert_close(actual, expected, TOLERANCES["mixed_bfloat16"])


def test_per_example_gradients():
    each = lambda fun: jax.jit(jax.vmap(jax.grad(fun), (None, 0, 0)))(W, X, LABELS)
    assert notes(loss, W, X[0], LABELS[0]) == BOTH
    assert notes(jax.vmap(loss, (None, 0, 0)), W, X, LABELS).startswith(f"{BOTH}, computed twice")
    assert_close(each(mixed()), each(loss), 3e-3)


def test_tangents_and_second_derivatives():
    def along_w(fun):
        at = lambda w: fun(w, X, LABELS)
        return jax.jit(lambda w: jax.jvp(jax.value_and_grad(at), (w,), (w,))[1])(W)

    assert_close(along_w(mixed()), along_w(loss), 5e-3)


def scanned(w, x):
    one = jax.checkpoint(lambda w, x: attend(w, x))
    return lax.scan(lambda _, example: (None, one(w, example)), None, x)[1]


def test_a_scan_over_checkpoints_under_the_coming_defaults(expected):
    with flags(*FLAGS):
        fun = lambda w: loss(w, X, LABELS, scanned)
        assert notes(fun, W) == BOTH
        assert_close(jax.jit(jax.value_and_grad(mixed(fun)))(W), expected, 3e-3)


def sharded(kind):
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), (kind, kind))
    specs = {"qkv": P(None, None, "heads"), "head": P()}, P("batch"), P("batch")
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return mesh, jax.device_put((W, X, LABELS), shardings)


both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


@both_kinds
def test_batch_and_head_sharding_gather_nothing(kind, expected):
    mesh, args = sharded(kind)
    with jax.set_mesh(mesh):
        in_halves = BOTH.replace("4 chunks", "2 chunks")
        assert notes(loss, *args).startswith(f"{in_halves}, computed twice: its float16 gradients")
        compiled = jax.jit(jax.value_and_grad(mixed())).lower(*args).compile()
        assert_close(compiled(*args), expected, 3e-3)
    kinds = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\S*\("
    assert set(re.findall(kinds, compiled.as_text())) == {"all-reduce"}


@needs_compiler("h100")
@both_kinds
def test_fusing_adds_no_collective_on_an_h100(kind):
    def collectives(fuse):
        step = jax.value_and_grad(mixed(fuse=fuse))
        report = jms.estimate(step, *sharded(kind)[1], target="h100")
        return [(each.kind, each.runs, each.bytes) for each in report.collectives]

    # Around the kernel, each pass asks whether any score is as low as this model's mask of -1e9.
    flags = [("all-reduce", 1, 1)] * 2
    assert sorted(collectives("auto")) == sorted(collectives("off") + flags) != flags


def test_shard_map_around_a_scan(expected):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
    mean = lambda *args: lax.pmean(loss(*args, scanned), "batch")
    fun = jax.shard_map(mean, mesh=mesh, in_specs=(P(), P("batch"), P("batch")), out_specs=P())
    assert notes(fun, W, X, LABELS) == BOTH
    assert_close(jax.jit(jax.value_and_grad(mixed(fun)))(W, X, LABELS), expected, 3e-3)


def bare(qkv):
    q, k, v = qkv
    return (jax.nn.softmax(q @ k.T) @ v).sum()


QKV = [normal(T, T, seed=i) for i in range(3)]


def test_explain_overflow_looks_inside_and_leaves_a_jitted_function_fused():
    fun, (q, k, v) = jax.jit(mixed(bare)), QKV
    is_fused = lambda: "mixed_blocks" in str(fun.trace(QKV).jaxpr)
    assert is_fused()
    report = jms.explain_overflow(fun, [q, k, v * 1e6])
    assert (report.phase, report.operation) == ("forward", "cast to float16")
    # Scores beyond float16's range are no fault, as they stay in float32.
    assert np.isfinite(fun([q * 300, k * 300, v]))
    assert jms.explain_overflow(fun, [q * 300, k * 300, v]).operation is None
    assert is_fused()


def test_audit_and_profile():
    ranges = jms.audit_function(mixed(bare), QKV).ranges
    assert max(r.max for r in ranges if r.kind == "matmul input") == pytest.approx(np.max(QKV))
    _, row = jms.profile(mixed(bare), QKV, policies="mixed_float16", repeats=1).policies
    assert row.saved_bytes == jms.saved_bytes(mixed(bare), QKV).total
    assert 0 < row.gradient_error < 5e-3
    with pytest.raises(ValueError, match="fun calls autocast"):
        jms.profile(lambda qkv: mixed(bare)(qkv), QKV)
