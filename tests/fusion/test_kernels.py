"""Splash attention and cuDNN in place of the blocks, and kernels that the user calls."""

import functools
import re
import threading
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from jmp_scale._fusion import kernels
from tests.helpers import error, needs_compiler, normal

T = 256
ROWS, KEYS = np.ogrid[:T, :T]
CAUSAL = KEYS <= ROWS
dpa = jax.nn.dot_product_attention


@pytest.fixture
def cudnn(monkeypatch):
    """Tracing asks the library for its version. Lowering needs nothing else of it."""
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000
    )


def qkv(heads=2, kv_heads=2, keys=T, width=64):
    shapes = [(2, T, heads, width), *[(2, keys, kv_heads, width)] * 2]
    return [normal(*shape, seed=i) for i, shape in enumerate(shapes)]


def written(logits=lambda s: s, weights=lambda w: w):
    def fun(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
        return jnp.einsum("bhqk,bkhd->bqhd", weights(jax.nn.softmax(logits(scores))), v)

    return fun


def masked(mask, fill=-1e30):
    return written(lambda s: jnp.where(mask, s, fill))


def gradient(fun):
    def both(*args):
        out, pull_back = jax.vjp(fun, *args)
        return out, *pull_back(normal(*out.shape, seed=9))

    return both


def mixed(fun, **options):
    return jms.autocast(fun, "mixed_bfloat16", **options)


def calls(fun, *args, platform):
    """The names of the kernels in the lowered program."""
    text = jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return sorted(re.findall(r'(?:kernel_name = "splash_mha_|@__cudnn\$fmha)([A-Za-z]+)', text))


def two_devices():
    return Mesh(np.array(jax.devices()[:2]), "x")


def mapped(fun, spec=None, check_vma=False):
    spec = P("x") if spec is None else spec
    return jax.shard_map(
        fun, mesh=two_devices(), in_specs=spec, out_specs=spec, check_vma=check_vma
    )


def assert_close_to_float32(fun, args, **options):
    actual, expected = (jax.jit(gradient(f))(*args) for f in (mixed(fun, **options), fun))
    assert max(map(error, actual, expected)) < 0.01


def capped_window(q, k, v):
    """Grouped queries whose heads are merged for the softmax, with the keys on the left."""
    scores = jnp.einsum("bskd,btkgd->bkgts", k, q.reshape(2, T, 2, 2, 64)).reshape(2, 4, T, T)
    distance = jnp.arange(T)[:, None] - jnp.arange(T)
    logits = jnp.where((distance < 40) & (distance > -4), 2 * jnp.tanh(scores * 0.1), -jnp.inf)
    return jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(logits).reshape(2, 2, 2, T, T), v)


@pytest.mark.parametrize(
    ("fun", "args"),
    [(capped_window, qkv(4)), (functools.partial(dpa, scale=0.1), qkv(2, 1, keys=640))],
    ids=["capped window", "cross"],
)
def test_splash_agrees_with_float32(fun, args, monkeypatch):
    made, make = [], splash_attention.make_splash_mha_single_device
    interpreted = lambda *a, **k: made.append(a) or make(*a, **k, interpret=True)
    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", interpreted)
    monkeypatch.setattr(kernels.SplashKernel, "platform", None)
    assert_close_to_float32(fun, args)
    assert len(made) == 2


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_splash_runs_on_each_device_under_jit(kind, monkeypatch):
    made, make = [], splash_attention.make_splash_mha_single_device
    interpreted = lambda mask, **k: made.append(mask.shape) or make(mask, **k, interpret=True)
    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", interpreted)
    monkeypatch.setattr(kernels.SplashKernel, "platform", None)
    mesh, args = jax.make_mesh((2, 2), ("batch", "heads"), (kind, kind)), qkv()
    grad = lambda fun: jax.jit(jax.grad(lambda *x: jnp.sum(fun(*x) ** 2), (0, 1, 2)))
    expected = grad(masked(CAUSAL))(*args)
    with jax.set_mesh(mesh):
        found = grad(mixed(masked(CAUSAL)))(*jax.device_put(args, P("batch", None, "heads")))
    assert made == [(1, T, T)] * 2 and error(found, expected) < 0.01


def test_splash_is_lowered_only_where_a_device_has_its_own_operands():
    fun, args = functools.partial(dpa, is_causal=True), qkv()
    assert mixed(fun).plan(*args).matmuls[0].fusion.endswith("or splash attention on a TPU")
    assert calls(gradient(mixed(fun)), *args, platform="tpu") == ["dkv", "fwd"]
    assert not calls(mixed(fun, fuse="portable"), *args, platform="tpu")
    sharded = jax.device_put(args, NamedSharding(two_devices(), P("x")))
    assert calls(gradient(mixed(fun)), *sharded, platform="tpu") == ["dkv", "fwd"]
    one_head = jax.device_put([x[:1, :, :1] for x in args], NamedSharding(two_devices(), P()))
    assert not calls(mixed(fun), *one_head, platform="tpu")
    assert calls(gradient(mapped(mixed(fun))), *sharded, platform="tpu") == ["dkv", "fwd"]
    for spec in (P("x"), P()):
        assert not calls(mapped(mixed(fun), spec, check_vma=True), *args, platform="tpu")


@needs_compiler("v5p")
@pytest.mark.parametrize("length", [2048, 8192])
def test_splash_compiles(length):
    args = [jax.ShapeDtypeStruct((1, length, 4, 64), jnp.float32)] * 3
    fun = mixed(lambda *args: dpa(*args, is_causal=True).sum())
    report = jms.estimate(jax.grad(fun, (0, 1, 2)), *args, target="v5p")
    assert report.temporary_bytes < 4 * length**2 * 2  # One bfloat16 matrix for each head.


def test_cudnn_is_lowered_in_a_checked_shard_map_and_on_explicit_axes(cudnn):
    fun = jax.grad(lambda *args: mixed(masked(CAUSAL))(*args).sum())
    lowered = lambda fun, *args: jax.jit(fun).trace(*args).lower(lowering_platforms=("cuda",))
    checked = jax.shard_map(fun, mesh=two_devices(), in_specs=P("x"), out_specs=P("x"))
    texts = [lowered(checked, *qkv()).as_text()]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        texts.append(lowered(fun, *jax.device_put(qkv(), P("x"))).as_text())
    assert all("fmhaSoftmaxBackward" in text and "dot_general" not in text for text in texts)


def test_cudnn_is_lowered_and_tangents_use_the_blocks(cudnn):
    fun, (q, k, v) = mixed(masked(CAUSAL)), qkv()
    assert "or cuDNN on an NVIDIA GPU" in fun.plan(q, k, v).matmuls[0].fusion
    shared_keys = jax.vmap(gradient(fun), (0, None, None))
    found = calls(shared_keys, jnp.stack([q] * 3), k, v, platform="cuda")
    assert found == ["Softmax", "SoftmaxBackward"]
    assert calls(lambda *x: jax.jvp(fun, x, x), q, k, v, platform="cuda") == ["Softmax"]
    assert calls(gradient(mapped(fun)), q, k, v, platform="cuda") == found
    sharded = jax.device_put((q, k, v), NamedSharding(two_devices(), P("x")))
    backward = jax.eval_shape(lambda *x: jax.vjp(fun, *x)[1], q, k, v)
    assert "SoftmaxBackward" in calls(lambda f, x: f(x), backward, q, platform="cuda")
    text = jax.jit(fun).trace(*sharded).lower(lowering_platforms=("cuda",)).as_text()
    assert "CustomSPMDPartitioning" in text


def test_heads_that_change_places_get_no_kernel():
    note = mixed(written(weights=lambda w: w.swapaxes(0, 1))).plan(*qkv()).matmuls[0].fusion
    assert "no kernel: its heads are laid out in an unusual way" in note


def test_a_card_that_refuses_the_kernel_gets_the_blocks(monkeypatch):
    def too_old():
        raise RuntimeError("cuDNN is too old")

    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", too_old)
    assert not calls(gradient(mixed(masked(CAUSAL))), *qkv(), platform="cuda")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for capability, reason in (("7.0", "compute capability is 7.0"), ("9.0", "cuDNN is too old")):
        card = types.SimpleNamespace(compute_capability=capability)
        monkeypatch.setattr(jax, "local_devices", lambda card=card: [card])
        assert reason in mixed(masked(CAUSAL)).plan(*qkv()).matmuls[0].fusion


@pytest.mark.parametrize(
    "setting", [lambda: jax.enable_x64(True), lambda: jax.default_matmul_precision("float32")]
)
def test_splash_is_lowered_alike_under_global_settings(setting):
    args, attend = [x.astype(jnp.bfloat16) for x in qkv()], mixed(masked(CAUSAL))
    fun = jax.grad(lambda *args: attend(*args).sum(), (0, 1, 2))
    with setting():
        assert calls(fun, *args, platform="tpu") == ["dkv", "fwd"]


def test_a_float32_model_can_ask_for_cudnn(cudnn):
    others = []

    @jax.jit
    def model(q, k, v):
        attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        out = attend(q, k, v, mask=CAUSAL)
        assert out.dtype == jnp.float32

        def in_another_thread():
            with pytest.raises(NotImplementedError, match="float32") as caught:
                jax.eval_shape(attend, *qkv())
            others.append(caught)

        (thread := threading.Thread(target=in_another_thread)).start()
        thread.join()
        return out

    (row,) = mixed(model).plan(*qkv(4)).matmuls
    assert (row.dtype, row.flops) == ("bfloat16", 2 * (2 * 2 * 4 * T * T * 64))
    assert calls(gradient(mixed(model)), *qkv(4), platform="cuda") == [
        "ScaleBiasSoftmax",
        "ScaleBiasSoftmaxBackward",
    ]
    assert others and jax.nn.dot_product_attention is dpa
    with pytest.raises(ValueError, match="Unsupported dtype"):  # No trace was left in the cache.
        model.trace(*qkv(4))


def test_cudnn_under_another_name_needs_the_wrapper(cudnn):
    attend = functools.partial(dpa, implementation="cudnn")
    with pytest.raises(NotImplementedError, match="narrow_inputs"):
        mixed(attend).plan(*qkv())
    assert jax.nn.dot_product_attention is dpa
    assert mixed(jms.narrow_inputs(attend)).plan(*qkv()).reduced_share == 1


def pallas_matmul(x, w):
    def kernel(x, w, out):
        out[...] = jnp.dot(x[...], w[...], preferred_element_type=jnp.float32).astype(out.dtype)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((32, 48), x.dtype),
        grid=(2, 3),
        in_specs=[
            pl.BlockSpec((16, 64), lambda i, j: (i, 0)),
            pl.BlockSpec((64, 16), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((16, 16), lambda i, j: (i, j)),
        interpret=True,
    )(x, w)


def test_a_pallas_kernel_gets_narrow_inputs_only_under_autocast():
    x, w, model = normal(32, 64), normal(64, 48), jax.jit(jms.narrow_inputs(pallas_matmul))
    assert error(model(x, w), x @ w) < 1e-6
    with warnings.catch_warnings(action="error"):
        result = mixed(model, cast_outputs=False)(x, w)
    assert result.dtype == jnp.float32 and 1e-3 < error(result, x @ w) < 5e-3
    for fun, dtype in (
        (mixed(model), "bfloat16"),
        (jms.autocast(model, "mixed_float16"), "float16"),
        (jms.autocast(model, "mixed_float8"), "bfloat16"),
        (mixed(jms.full_precision(model)), "float32"),
        (mixed(jms.autocast(model, "float32")), "float32"),
    ):
        (row,) = fun.plan(x, w).matmuls
        assert (row.dtype, row.flops) == (dtype, 2 * 32 * 64 * 48)
    with pytest.warns(UserWarning, match="narrow_inputs"):
        mixed(pallas_matmul).plan(x, w)
