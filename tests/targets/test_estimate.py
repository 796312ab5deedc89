"""`estimate` on the attached CPU, and its checks. These need no other compiler."""

import inspect
import json
import os

import flax.nnx as nnx
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from jmp_scale._targets import compilers
from jmp_scale._targets.devices import named


def shape(*sizes, dtype=jnp.float32, sharding=None):
    return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding)


X = shape(256, 256)
SIZE = 4 * 256 * 256


def test_one_matmul():
    line = inspect.currentframe().f_lineno + 1
    report = jms.estimate(lambda a, b: a @ b, shape(128, 256), shape(256, 512))
    assert report.peak_bytes == report.bytes_moved == 4 * (128 * 256 + 256 * 512 + 128 * 512)
    assert (report.temporary_bytes, report.flops) == (0, 2 * 128 * 256 * 512)
    assert report.kernels[0].source == report.matmuls[0].source == f"{__file__}:{line}"
    assert report.fits and report.seconds > 0 and not report.widened
    assert "compiled, not run" in str(report)
    assert json.loads(report.to_json())["basis"] == "compiled, not run"


def test_nothing_runs_or_is_allocated():
    calls = []

    def fun(x):
        jax.debug.callback(calls.append, x[0, 0])
        return x + 1

    report = jms.estimate(fun, shape(2**20, 2**20))
    assert report.peak_bytes >= 2 * 4 * 2**40 and report.fits is False
    assert "DOES NOT FIT" in str(report) and not calls


def test_a_donated_argument_counts_once_and_stays_usable():
    x = jnp.ones((256, 256))
    fun = lambda factor, x: factor * x
    assert jms.estimate(fun, 2.0, x).peak_bytes == 2 * SIZE
    assert jms.estimate(fun, 2.0, x, donate_argnums=-1).peak_bytes == SIZE
    assert x.sum() == 256 * 256


def repeated(trips):
    return lambda x, w: jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=trips)[0]


def test_nested_loops_count_every_trip():
    report = jms.estimate(
        lambda x, w: jax.lax.fori_loop(0, 3, lambda _, x: repeated(5)(x, w), x), X, X
    )
    assert [m.runs for m in report.matmuls] == [15]
    assert (report.flops, report.unknown_loops) == (15 * 2 * 256**3, 0)


def test_a_loop_of_unknown_length_counts_once_and_says_so():
    report = jms.estimate(
        lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x), X
    )
    assert (report.flops, report.unknown_loops) == (2 * 256**3, 1)
    assert "unknown length: 1" in str(report)


def test_a_conditional_counts_its_dearer_branch():
    fun = lambda flag, x: jax.lax.cond(flag, lambda: x @ x, lambda: jnp.sin(x @ x) @ x)
    report = jms.estimate(fun, shape(dtype=bool), X)
    assert (report.conditionals, report.flops, len(report.matmuls)) == (1, 4 * 256**3, 3)


def test_a_convolution_counts_no_padding():
    fun = lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME")
    report = jms.estimate(fun, shape(2, 4, 8, 8), shape(16, 4, 3, 3))
    # Along each side, 8 outputs have 3 taps, of which 2 in all fall outside.
    assert report.flops == 2 * 2 * 4 * 16 * (8 * 3 - 2) ** 2
    assert report.matmuls[0].kind == "convolution"


def test_sharded_arguments_give_one_devices_share():
    mesh = AbstractMesh((4,), ("model",), (AxisType.Auto,))
    a = shape(64, 256, sharding=NamedSharding(mesh, P(None, "model")))
    b = shape(256, 32, sharding=NamedSharding(mesh, P("model")))
    report = jms.estimate(jnp.matmul, a, b)
    assert (report.devices, report.flops) == (4, 2 * 64 * 64 * 32)
    assert [(c.kind, c.bytes) for c in report.collectives] == [("all-reduce", 4 * 64 * 32)]
    with pytest.raises(ValueError, match="devices is 2, but the mesh"):
        jms.estimate(jnp.matmul, a, b, devices=2)


def test_a_device_count_gives_a_data_axis():
    fun = lambda x, w: jax.lax.with_sharding_constraint(x, P("data")) @ w
    assert jms.estimate(fun, X, X, devices=4).flops == 2 * 256**3 // 4


def test_nnx_modules_are_arguments():
    layer = nnx.Linear(256, 8, rngs=nnx.Rngs(0))
    assert jms.estimate(lambda layer, x: layer(x), layer, X).flops == 2 * 256 * 256 * 8


def test_a_scopes_name_cannot_drive_the_terminal():
    text = str(jms.estimate(jax.named_scope("red\x1b[31m")(lambda x: x @ x), X))
    assert "red" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "h1000"}, "target must be one of a100, h100, .*, tpu7x"),
        ({"target": 100}, "target must be one of"),
        ({"devices": 0}, "devices must be a positive integer"),
        ({"devices": 2.0}, "devices must be a positive integer"),
        ({"devices": 64}, "needs 64 devices, but there are 4"),
        ({"donate_argnums": 1}, "donate_argnums must be positions"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jms.estimate(jnp.sin, X, **options)


def test_it_refuses_to_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jms.estimate(jnp.sin, x)).trace(X)


@pytest.mark.parametrize(("target", "extra"), [("a100", "gpu-compiler"), ("v6e", "tpu-compiler")])
def test_a_missing_compiler_is_named(target, extra, monkeypatch):
    monkeypatch.setattr(compilers, "_installed", lambda module: False)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    with pytest.raises(ImportError, match=rf'pip install ".\[{extra}\]"'):
        jms.estimate(jnp.sin, X, target=target)


@pytest.fixture
def locked_libtpu(monkeypatch):
    """Stands in for a libtpu that another process holds, and records the environment it saw."""
    seen = {}

    def refuse(*args, **kwargs):
        seen.update(os.environ)
        raise jax.errors.JaxRuntimeError(
            "ABORTED: Internal error when accessing libtpu multi-process lockfile."
        )

    monkeypatch.setattr(compilers, "_installed", lambda module: True)
    monkeypatch.setattr(compilers.topologies, "get_topology_desc", refuse)
    return seen


def test_a_locked_libtpu_is_explained_and_respected(locked_libtpu):
    before = dict(os.environ)
    with pytest.raises(RuntimeError, match="another process has loaded libtpu"):
        jms.estimate(jnp.sin, X, target="v5e")
    assert set(locked_libtpu) == set(before)


def test_libtpu_is_told_to_stay_offline_and_the_environment_is_put_back(locked_libtpu, monkeypatch):
    names = ("TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE", "TPU_WORKER_HOSTNAMES")
    for name in names:
        monkeypatch.delenv(name)
    before = dict(os.environ)
    with pytest.raises(RuntimeError):
        jms.estimate(jnp.sin, X, target="v5e")
    assert [locked_libtpu[name] for name in names] == ["1", "v5litepod-4", "localhost"]
    assert dict(os.environ) == before


def test_a_real_tpus_environment_is_left_alone(locked_libtpu, monkeypatch):
    monkeypatch.setattr(compilers, "_platforms", lambda: "tpu,cpu")
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-8")
    before = dict(os.environ)
    with pytest.raises(RuntimeError):
        jms.estimate(jnp.sin, X, target="v5e")
    assert locked_libtpu == before


@pytest.mark.parametrize(
    ("target", "count", "expected"),
    [("v5e", 1, "2x2"), ("v6e", 8, "2x4"), ("v5p", 8, "2x2x2"), ("tpu7x", 8, "2x2x1")],
)
def test_the_smallest_slice_is_chosen(target, count, expected):
    assert compilers.tpu_slice(named(target), count) == f"{target}:{expected}"
