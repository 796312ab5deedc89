"""The 8- and 4-bit recipes reach each card's own kernel, with the emulation's numbers."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from jmp_scale._matmul.backends import block_scaled
from jmp_scale._precision.formats import is_emulated, warn_if_emulated
from jmp_scale._targets.compilers import compile_only_devices
from jmp_scale._targets.devices import named
from tests.autocast.test_recipes import mixed, three_products
from tests.helpers import error, needs_compiler, normal

CALL = "@__op$block_scaled_dot"
ODD = [jax.ShapeDtypeStruct(x, jnp.float32) for x in ((3, 19, 41), (41, 17), (3, 19, 17))]


def lowered(fun, *args):
    return fun.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def blackwell(monkeypatch):
    monkeypatch.setattr(block_scaled, "has_kernel", lambda module, name: True)
    block_scaled._warn.cache_clear()


def written_out(a, b, a_scales, b_scales, dtype):
    """What NVIDIA documents for the call, and the shapes that it takes without padding."""
    length = {"float8_e4m3fn": 32, "float4_e2m1fn": 16}[a.dtype.name]
    wide = []
    for x, scales in ((a, a_scales), (b, b_scales)):
        assert x.shape == (*scales.shape[:2], length * scales.shape[2])
        assert x.shape[1] % 128 == scales.shape[2] % 4 == 0
        x, scales = (v.astype(jnp.float32) for v in jax.lax.optimization_barrier((x, scales)))
        wide.append(x * scales.repeat(length, 2))
    return jax.lax.optimization_barrier(jnp.einsum("bmk,bnk->bmn", *wide).astype(dtype))


def forward(fun):
    return jax.jit(lambda x, w, g: (fun(x, w),))


# NVFP4 differs in its square blocks, which the forward product has too.
@pytest.mark.parametrize(("name", "products"), [("mxfp8", three_products), ("nvfp4", forward)])
def test_the_calls_operands_give_the_emulations_results(name, products, monkeypatch):
    """It has a mapped axis, two free and two summed axes out of order, and incomplete blocks."""
    layer = mixed(name, lambda x, w: jnp.einsum("bthd,dnh->nbt", x, w))
    rng, shapes = np.random.default_rng(0), [(2, 2, 19, 3, 35), (2, 35, 17, 3), (2, 17, 2, 19)]
    args = [rng.standard_t(2, shape).astype(np.float32) for shape in shapes]  # Blocks differ.
    expected, calls = products(jax.vmap(layer))(*args), []
    monkeypatch.setattr(block_scaled, "has_kernel", lambda module, name: True)
    monkeypatch.setattr(block_scaled, "call", lambda *a: calls.append(a) or written_out(*a))
    found = products(jax.vmap(layer))(*args)
    # Another order of adding moves a few results to the next bfloat16.
    assert len(calls) == len(found) and max(map(error, found, expected)) < 3e-4


def test_a_program_for_no_card_in_particular_is_emulated():
    assert CALL not in lowered(forward(mixed("mxfp8")), *ODD)


def test_the_call_serves_shard_map_but_not_other_shardings_or_groups(blackwell):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    x, w = jax.device_put(normal(64, 32), NamedSharding(mesh, P("data"))), normal(32, 16)
    layer = mixed("mxfp8")
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    assert lowered(three_products(mapped), x, w, x[:, :16]).count(CALL) == 3
    with pytest.warns(UserWarning, match="mxfp8 has no native matmul when sharded outside"):
        assert CALL not in lowered(jax.jit(layer), x, w)
    experts = mixed("mxfp8", lambda x, w: jax.lax.ragged_dot(x, w, jnp.array([24, 40])))
    with pytest.warns(UserWarning, match="for a ragged product"):
        assert CALL not in lowered(jax.jit(experts), normal(64, 32), normal(2, 32, 16))


@pytest.mark.parametrize(
    ("platform", "model", "native"),
    [
        ("gpu", "7.0", ""),
        ("gpu", "8.0", "int8"),
        ("gpu", "8.9", "int8 float8_e4m3fn float8_rowwise"),
        ("gpu", "10.0", "int8 float8_e4m3fn float8_rowwise mxfp8 nvfp4"),
        ("gpu", "gfx942", "int8"),
        ("gpu", "gfx950", "int8 float8_e4m3fn float8_rowwise"),
        ("tpu", "TPU v5 lite", "int8"),
        ("tpu", "TPU7x", "float8_e4m3fn float8_rowwise"),
    ],
)
def test_which_recipes_an_accelerator_has(platform, model, native):
    device = types.SimpleNamespace(platform=platform, device_kind=model, compute_capability=model)
    names = ["int8", "float8_e4m3fn", "float8_rowwise", "mxfp8", "nvfp4"]
    assert [name for name in names if not is_emulated(name, device)] == native.split()


def test_an_mi300_warns_once_of_float8(monkeypatch, recwarn):
    mi300 = types.SimpleNamespace(platform="gpu", device_kind="MI300X", compute_capability="gfx942")
    monkeypatch.setattr(jax, "local_devices", lambda: [mi300])
    warn_if_emulated.cache_clear()
    for _ in range(2):
        jax.eval_shape(forward(mixed("float8_rowwise")), *ODD)
    warn_if_emulated.cache_clear()
    (warning,) = (w for w in recwarn if "no native" in str(w.message))
    assert "MI300X has no native float8_rowwise" in str(warning.message)


def on(target, name, arithmetic):
    return pytest.param(target, name, arithmetic, marks=needs_compiler(target))


@pytest.mark.parametrize(
    ("target", "name", "arithmetic"),
    [
        on("h100", "float8_rowwise", "float8"),
        on("a100", "int8", "int8"),
        on("v5e", "int8", "int8"),
        on("b200", "mxfp8", "float8"),
        on("b200", "nvfp4", "float4"),
        on("h100", "mxfp8", "bfloat16"),
        on("a100", "nvfp4", "bfloat16"),
    ],
)
def test_all_three_products_are_the_librarys_calls(target, name, arithmetic):
    report = jms.estimate(three_products(mixed(name)), *ODD, target=target)
    assert [matmul.arithmetic for matmul in report.matmuls] == [arithmetic] * 3
    assert report.uncompiled_matmuls == 3 * (target == "b200")
    assert ("need NVIDIA's driver" in str(report)) == (target == "b200")
    if target != "v5e":  # A kernel that XLA writes itself would not use the matrix units.
        assert not [k for k in report.kernels if k.flops and k.name.startswith(("wrap", "loop"))]


@needs_compiler("b200")
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_xla_hands_the_call_to_cudnn(name):
    """With no driver, that is as far as its compiler gets."""
    mesh = Mesh(np.array(compile_only_devices(named("b200"), 1)), "data")
    layer = jax.jit(mixed(name), in_shardings=NamedSharding(mesh, P()))
    program = layer.lower(*ODD[:2])
    try:
        outcome = program.compile().as_text()
    except jax.errors.JaxRuntimeError as refusal:
        outcome = str(refusal)
    assert "__cudnn$blockScaledDot" in outcome
