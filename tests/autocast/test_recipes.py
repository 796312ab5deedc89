"""The 8- and 4-bit recipes, against their definitions written again in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from jmp_scale._precision import blocks
from tests.helpers import assert_same_bits, error, lowered_matmuls, normal

RECIPES = ["float8_rowwise", "int8", "mxfp8", "nvfp4"]
TOLERANCE = {"float8_rowwise": 0.05, "int8": 0.02, "mxfp8": 0.05, "nvfp4": 0.25}
each_recipe = pytest.mark.parametrize("name", RECIPES)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def e4m3(x):
    return x.astype(np.float32).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def rounded(name, x, rows=1):
    """A matrix whose last axis is summed, as the recipe stands for it."""
    x = np.asarray(x, np.float64)
    width, result = {"mxfp8": 32, "nvfp4": 16}.get(name, x.shape[1]), np.zeros_like(x)
    for i, j in itertools.product(range(0, len(x), rows), range(0, x.shape[1], width)):
        part = x[i : i + rows, j : j + width]
        largest = np.abs(part).max()
        if name == "int8":
            part = np.round(part * 127 / largest) * largest / 127
        elif name == "nvfp4":
            overall = np.abs(x).max() / (448 * 6)
            scale = overall * e4m3(largest / (6 * overall))
            nearest = np.abs(np.abs(part / scale)[..., None] - E2M1).argmin(-1)
            part = np.sign(part) * E2M1[nearest] * scale
        else:
            scale = 2 ** np.ceil(np.log2(largest / 448))
            part = e4m3(part / scale) * scale
        result[i : i + rows, j : j + width] = part
    return result


def three_products(fun):
    def run(x, w, g):
        result, pull_back = jax.vjp(fun, x, w)
        return result, *pull_back(g)

    return jax.jit(run)


def mixed(name, fun=jnp.matmul, **options):
    return jms.autocast(fun, f"mixed_{name}", **options)


def uneven(rows, columns, seed=0):
    return normal(rows, columns, seed=seed) * jnp.exp(normal(rows, 1, seed=seed) / 2)


X, W, G = uneven(64, 96), uneven(96, 32), uneven(64, 32)


@each_recipe
@pytest.mark.parametrize(("m", "k", "n"), [(64, 96, 32), (19, 40, 17)])
@pytest.mark.parametrize("recompute", ["elementwise", "off"])
def test_each_product_follows_the_definition(name, m, k, n, recompute):
    x, w, g = uneven(m, k), uneven(k, n), uneven(m, n)
    y, dx, dw = three_products(mixed(name, recompute=recompute))(x, w, g)
    square = 16 if name == "nvfp4" else 1
    # Only the result's own rounding to bfloat16 is left.
    assert error(y, rounded(name, x) @ rounded(name, w.T, square).T) < 2.5e-3
    if name != "nvfp4":
        assert error(dx, rounded(name, g) @ rounded(name, w).T) < 2.5e-3
        saved = rounded(name, x) if name == "int8" else x
        assert error(dw, rounded(name, saved.T) @ rounded(name, g.T).T) < 2.5e-3
    assert error((dx, dw), (g @ w.T, x.T @ g)) < TOLERANCE[name]


def test_stochastic_rounding_is_unbiased_reproducible_and_fresh():
    products = three_products(mixed("nvfp4"))
    # A last column that meets zeros changes the seed, and none of the exact results.
    w = W.at[:, -1].set(0)
    draws = [products(X, w, G.at[0, -1].set(1e-3 * i)) for i in range(200)]
    assert_same_bits(products(X, w, G.at[0, -1].set(0.0)), draws[0])
    turned = lambda a, **options: np.asarray(blocks.rotate(a, 1, **options))
    expected = (
        G @ rounded("nvfp4", w, 16).T,
        turned(rounded("nvfp4", turned(rounded("nvfp4", X).T)), back=True) @ G,
    )
    for i, exact in enumerate(expected, 1):
        samples = np.array([draw[i][:, :-1] for draw in draws])
        once, mean = error(samples[0], exact[:, :-1]), error(samples.mean(0), exact[:, :-1])
        assert once > 0.05 and mean < 1.3 * once / np.sqrt(len(draws))
    assert error(products(X, 1.001 * W, G)[1], products(X, W, G)[1]) > 0.05


def test_the_rotation_is_a_hadamard_matrix():
    matrix = np.asarray(blocks.rotate(jnp.eye(16), 1))
    assert (np.abs(matrix) == 0.25).all() and (matrix @ matrix.T == np.eye(16)).all()


@each_recipe
def test_zeros_stay_zeros_and_faults_come_through(name):
    products = three_products(mixed(name))
    y, dx, dw = products(X.at[3].set(0), W, 0 * G)
    assert not np.any(y[3]) and not np.any(dx) and not np.any(dw) and np.isfinite(y).all()
    for bad, i in itertools.product((np.nan, np.inf, -np.inf), range(3)):
        found = products(*(a.at[1, 2].set(bad) if i == j else a for j, a in enumerate((X, W, G))))
        readers = ((0, 2), (0, 1), (1, 2))[i]
        assert not any(np.isfinite(found[j]).all() for j in readers)
    for size in (2.0**-80, 2.0**80):
        y, dx, _ = products(size * X, W, size * G)
        assert error((y / size, dx / size), (X @ W, G @ W.T)) < TOLERANCE[name]


def layers(w, x):
    return lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, w)[0]


FORMS = {
    "weight first": (lambda x, w: (w["w"] @ x.T).T, X, {"w": W.T}),
    "two summed axes": (
        lambda x, w: jnp.einsum("bthd,dnh->nbt", x, w),
        normal(2, 20, 3, 32),
        normal(32, 16, 3),
    ),
    "scan and remat": (lambda x, w: layers(w, x), normal(32, 32) / 4, normal(1, 32, 32) / 6),
    "experts": (
        lambda x, w: lax.ragged_dot(x, w, jnp.array([21, 0, 40])),
        X,
        normal(3, 96, 16),
    ),
}


@each_recipe
@pytest.mark.parametrize("form", FORMS)
def test_other_forms(name, form):
    fun, *args = FORMS[form]
    assert mixed(name, fun).plan(*args).shares == {name: 1}
    g = normal(*jax.eval_shape(fun, *args).shape)
    assert (
        error(three_products(mixed(name, fun))(*args, g), three_products(fun)(*args, g))
        < TOLERANCE[name]
    )


@each_recipe
def test_vmap_and_forward_mode(name):
    exact = three_products(jnp.matmul)(X, W, G)
    halves = lambda a: a.reshape(2, 32, -1)
    found = three_products(jax.vmap(mixed(name), (0, None)))(halves(X), W, halves(G))
    assert error(found, exact) < 1.2 * TOLERANCE[name]
    single = mixed(name, lambda x, w: x @ w["w"], overrides={"w": name})
    found = three_products(jax.vmap(single, (0, None)))(X, {"w": W}, G)
    assert error(found, exact) < TOLERANCE[name]
    tangent = jax.jit(lambda: jax.jvp(mixed(name), (X, W), (X, W))[1])()
    assert error(tangent, 2 * exact[0]) < TOLERANCE[name]


@each_recipe
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_give_one_devices_results(name, kind):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(kind,))
    x, g = (jax.device_put(a, NamedSharding(mesh, P("data"))) for a in (X, G))
    with jax.set_mesh(mesh):
        found = three_products(mixed(name))(x, W, g)
    assert error(found, three_products(mixed(name))(X, W, G)) < 5e-3


@pytest.mark.parametrize(("name", "element"), [("float8_rowwise", "f8E4M3FN"), ("int8", "i8")])
def test_all_three_products_take_narrow_arrays(name, element):
    found = lowered_matmuls(three_products(mixed(name)), X, W, G)
    assert [types[:2] for types in found] == [(element, element)] * 3


@each_recipe
def test_saved_activations_are_narrow(name):
    loss = lambda w, x: jnp.sum(x @ w)
    x = normal(1024, 96)
    assert jms.saved_bytes(mixed(name, loss), W, x).total < 1.1 * x.size


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_model_that_is_written_in_16_bits_takes_the_format(dtype):
    x, w = X.astype(dtype), {"w": W.astype(dtype)}
    fun = lambda x, w: x @ w["w"]
    expected = rounded("int8", x) @ rounded("int8", w["w"].T).T
    for ours in (mixed("int8", fun), jms.autocast(fun, "float32", overrides={"w": "int8"})):
        assert error(ours(x, w), expected) < 3e-3 < error(fun(x, w), expected)
    wide = mixed("bfloat16", fun, overrides={"w": "float32"})
    assert wide.plan(x, w).shares == {"float32": 1}
    assert [types[0] for types in lowered_matmuls(wide, x, w)] == ["f32"]
    assert jax.grad(lambda w: mixed("float8", fun)(x, w).sum())(w)["w"].dtype == dtype


def test_an_override_sets_a_format_for_each_pass():
    fun = lambda x, w: x @ w["w"]
    ours = mixed("int8", fun, overrides={"w": {"forward": "float32", "input_grad": "bfloat16"}})
    assert ours.plan(X, {"w": W}).shares == pytest.approx(
        dict.fromkeys(("float32", "bfloat16", "int8"), 1 / 3)
    )
    assert "float32 / bfloat16 / int8" in str(ours.plan(X, {"w": W}))
    y, dx, dw = three_products(ours)(X, {"w": W}, G)
    assert error(y, X @ W) < 1e-6 and 1e-3 < error(dx, G @ W.T) < 4e-3
    assert error(dw, rounded("int8", X.T) @ rounded("int8", G.T).T) < 2.5e-3
    with pytest.raises(ValueError, match=r"overrides\['w'\].*weight_grad"):
        mixed("int8", fun, overrides={"w": {"backward": "int8"}})


def test_a_request_that_can_have_no_effect_warns():
    with pytest.warns(UserWarning, match="no matmul of this function in int8: .*under 16"):
        mixed("int8")(X[:8], W)
    exact = jms.full_precision(lambda x, w: x @ w["w"])
    with pytest.warns(UserWarning, match=r"overrides\['w'\] has no effect: full_precision"):
        mixed("bfloat16", exact, overrides={"w": "mxfp8"})(X, {"w": W})


@each_recipe
def test_a_policy_names_its_recipe(name):
    policy = jms.get_policy(f"mixed_{name}")
    assert jms.get_policy(str(policy)) == policy == policy.with_output_dtype("float32")
    assert policy.recipe == name and policy.cast_to_compute(X).dtype == jnp.bfloat16
