import copy
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from scipy import stats

import jmp_scale as jms
from jmp_scale._precision.frozen import quantized_paths
from tests.helpers import assert_same_bits, error, normal

STORED = Path(__file__).parent / "stored"
both_formats = pytest.mark.parametrize("format", ["nf4", "int8"])


def round_trip(x, format="nf4"):
    return jms.dequantize(jms.quantize({"kernel": x}, format))["kernel"]


def nf4_levels():
    """As the QLoRA paper defines them."""
    top = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (stats.norm.ppf(np.linspace(top, 0.5, n)[:-1]) for n in (9, 8))
    return np.sort([*above, 0, *-below]) / above[0]


def exact_nf4(x):
    """With an exact scale for each 64 inputs."""
    blocks = np.asarray(x, np.float64).reshape(-1, 64, x.shape[1])
    scales, levels = np.abs(blocks).max(1, keepdims=True), nf4_levels()
    nearest = np.abs((blocks / scales)[..., None] - levels).argmin(-1)
    return (levels[nearest] * scales).reshape(x.shape)


def test_nf4_keeps_its_levels():
    x = np.tile(nf4_levels().astype(np.float32)[:, None], (8, 128))
    scaled = round_trip(x)
    np.testing.assert_allclose(scaled / scaled.max(), x, atol=1e-6)
    assert not scaled[7].any() and abs(scaled.max() - 1) < 0.01


@pytest.mark.parametrize("spread", [0, 2])
def test_nf4_errs_as_it_would_with_exact_scales(spread):
    x = normal(256, 384) * jnp.exp(spread * normal(384))
    assert error(round_trip(x), x) == pytest.approx(error(exact_nf4(x), x), rel=0.01)
    columns = np.linalg.norm(round_trip(x) - x, axis=0) / np.linalg.norm(x, axis=0)
    assert columns.max() < 0.12


@pytest.mark.parametrize(
    "shape",
    [(129, 131), (250, 1001), (256, 8, 64), (8, 32, 256), (3, 192, 128), (2, 3, 128, 160)],
)
@pytest.mark.parametrize(("format", "bits", "most"), [("nf4", 4.2, 0.1), ("int8", 8.5, 0.007)])
def test_size_and_error_in_any_shape(shape, format, bits, most):
    x = normal(*shape).astype(jnp.bfloat16)
    stored = jms.quantize(x, format)
    assert 8 * sum(part.nbytes for part in jax.tree.leaves(stored)) / x.size <= bits
    back = jms.dequantize(stored)
    assert (back.shape, back.dtype) == (stored.shape, stored.dtype) == (x.shape, x.dtype)
    assert 0 < error(back, x) < most


@both_formats
@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 65504), ("float32", 3.4e38), ("float32", 1e-30), ("float32", 0)]
)
def test_the_ends_of_the_range(format, dtype, size):
    x = (size * jnp.sign(normal(128, 128))).astype(dtype)
    assert error(round_trip(x, format), x) < 0.03


def test_only_matrices_are_chosen():
    ones = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    chosen = {"kernel": ones(4, 256, 256), "embedding": ones(1000, 128), "wq": ones(256, 4, 64)}
    left = {
        "scale": ones(128, 4096),
        "input_layernorm": {"weight": ones(128, 4096)},
        "bias": ones(128, 128, 128),
        "bq": ones(32, 32, 128),
        "attention": ones(32, 4096),
        "lora_a": ones(4096, 128),
        "up": ones(32, 16, 4096),
        "ids": jax.ShapeDtypeStruct((256, 256), jnp.int32),
        "name": "text",
    }
    assert quantized_paths(jms.quantize(chosen | left)) == sorted(chosen)
    assert quantized_paths(jms.quantize(chosen, exempt=["emb*", "wq"])) == ["kernel"]


def test_a_module_keeps_its_ties_and_is_not_changed():
    model = nnx.Dict(a=nnx.Linear(128, 128, rngs=nnx.Rngs(0)), cache=nnx.Cache(normal(128, 128)))
    model.b = model.a
    frozen = jms.quantize(model)
    assert frozen.a is frozen.b and quantized_paths(nnx.state(frozen)) == ["a/kernel"]
    assert not quantized_paths(model)
    assert error(jms.dequantize(frozen).a.kernel[...], model.a.kernel[...]) < 0.1


def test_bad_input_is_named():
    tree = {"layer": {"kernel": normal(128, 128).at[5, 7].set(jnp.nan)}}
    with pytest.raises(ValueError, match=r"'layer/kernel' holds a NaN"):
        jms.quantize(tree)
    with pytest.raises(ValueError, match=r"'nf4', 'int8'.*'int4'"):
        jms.quantize(tree, "int4")
    with pytest.raises(ValueError, match=r"'head' matches no weight.*layer/kernel"):
        jms.quantize(tree, exempt="head")
    assert not np.isfinite(jax.jit(round_trip)(tree["layer"]["kernel"])[5, 7])


@both_formats
def test_every_route_gives_the_same_bits(format, capsys):
    x = normal(2, 1024, 1024)
    stored, convert = jms.quantize(x, format), lambda x: jms.quantize(x, format)
    for other in (convert(np.asarray(x)), jax.jit(convert)(x), jax.vmap(convert)(x)):
        assert_same_bits(other, stored)
    shapes = jax.eval_shape(lambda: stored)
    for other in (jax.eval_shape(convert, x), convert(jax.ShapeDtypeStruct(x.shape, x.dtype))):
        assert jax.tree.leaves(other) == jax.tree.leaves(shapes)
    assert_same_bits(jax.vmap(jms.dequantize)(stored), jms.dequantize(stored))
    assert not capsys.readouterr().err


def test_a_large_tree_shows_progress(capsys):
    jms.quantize([np.zeros((8, 1024, 1024), np.float16)] * 2, "int8")
    assert "16,777,216 weights" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")])
def test_it_shards_like_the_original(kind, spec):
    mesh, x = jax.make_mesh((4,), ("x",), (kind,)), normal(256, 512)
    expected = round_trip(x)
    with jax.set_mesh(mesh):
        sharding = jax.NamedSharding(mesh, spec)
        stored = jms.quantize(jax.device_put(x, sharding))
        assert all(part.sharding.is_equivalent_to(sharding, 2) for part in jax.tree.leaves(stored))
        back = jms.dequantize(stored)
        assert back.sharding.is_equivalent_to(sharding, 2)
        local = jax.shard_map(jms.dequantize, in_specs=spec, out_specs=spec)(stored)
    assert_same_bits([back, local], [expected, expected])


def test_shards_that_split_a_block_are_refused():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    spec = jax.P(None, "x")
    split = jax.shard_map(jms.dequantize, mesh=mesh, in_specs=spec, out_specs=spec)
    with pytest.raises(ValueError, match="split its blocks"):
        jax.jit(split)(jms.quantize(normal(1020, 1023)))


def sample():
    """The weights from which the stored files were made."""
    waves = lambda *shape: np.sin(np.arange(np.prod(shape)) ** 1.5).reshape(shape)
    return {"kernel": waves(128, 128).astype(jnp.bfloat16), "odd": waves(121, 123).astype("f4")}


def test_orbax_flax_and_pickle_store_it(tmp_path):
    stored = jms.quantize(sample())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", stored)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "weights", jax.eval_shape(lambda: stored))
    from_flax = serialization.from_bytes(stored, serialization.to_bytes(stored))
    for other in (restored, from_flax, pickle.loads(pickle.dumps(stored)), copy.deepcopy(stored)):
        assert_same_bits(other, stored)
    with pytest.raises(ValueError, match="nf4_codes_v1"):
        serialization.from_bytes(jms.quantize(sample(), "int8"), serialization.to_bytes(stored))


@pytest.mark.parametrize(("format", "most"), [("nf4", 0.15), ("int8", 0.005)])
def test_stored_files_open(format, most):
    from_pickle = pickle.loads((STORED / f"v1_{format}.pickle").read_bytes())
    target = jax.eval_shape(lambda: jms.quantize(sample(), format))
    from_flax = serialization.from_bytes(target, (STORED / f"v1_{format}.msgpack").read_bytes())
    assert_same_bits(from_flax, from_pickle)
    assert error(jms.dequantize(from_flax), sample()) < most
