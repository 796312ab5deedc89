"""Whatever the program, the result is float32's to within rounding, with no float32 matmul."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from tests.helpers import error, normal, operand_types

X, W = normal(8, 16), normal(16, 16) / 4
PICKS = np.random.default_rng(0).integers(16, size=(8, 16))


def layer(x, w):
    return jnp.tanh(x @ w)


# Both rules are deliberately not the true derivative, to show that they are kept.
doubled_vjp = jax.custom_vjp(layer)
doubled_vjp.defvjp(lambda x, w: (layer(x, w), (x, w)), lambda r, g: (2 * g @ r[1].T, r[0].T @ g))
tripled_jvp = jax.custom_jvp(layer)
tripled_jvp.defjvp(lambda p, t: (tripled_jvp(*p), 3 * t[0] @ p[1] + p[0] @ t[1]))

# Under vmap over `x`, its second result is shared by all the examples.
with_a_shared_result = jax.custom_vjp(lambda x, w: (x @ w, w.sum()))
with_a_shared_result.defvjp(
    lambda x, w: ((x @ w, w.sum()), (x, w)), lambda r, g: (g[0] @ r[1].T, r[0].T @ g[0] + g[1])
)


def with_integers(x, w):
    f = jax.custom_vjp(lambda x, w, n: (layer(x, w), n + 1))
    f.defvjp(lambda x, w, n: (f(x, w, n), w), lambda w, g: (g[0] @ w.T, None, None))
    return f(x, w, jnp.int32(1))[0] + layer(x, w)


def with_callbacks(x, w):
    jax.debug.callback(lambda _: None, x)
    shift = io_callback(lambda: np.float32(0.5), jax.ShapeDtypeStruct((), jnp.float32))
    return jnp.sin(layer(x, w) + shift)


def with_a_ref(x, w):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] += layer(x, w)
    return jnp.sin(ref[...])


def attention(x, w):
    q = (x @ w).reshape(1, 8, 2, 8)
    return jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape)


BLOCKS = {
    "layer": layer,
    "jit": jax.jit(lambda x, w: jax.jit(layer)(x, w) + x),
    "scan": lambda x, w: lax.scan(lambda c, k: (layer(c, k * w), c), x, jnp.arange(1.0, 3))[0],
    "cond": lambda x, w: lax.cond(x.size > w[0, 0], layer, lambda x, w: x, x, w),
    "remat": jax.checkpoint(layer),
    "custom_vjp": doubled_vjp,
    "custom_jvp": tripled_jvp,
    "integers": with_integers,
    "gated": lambda x, w: jax.nn.silu(x @ w) * (x @ w.T),
    "norm": lambda x, w: jax.nn.standardize(x + x @ w),
    "softmax": lambda x, w: jax.nn.softmax(x @ x.T / 16) @ x @ w,
    "vmap": jax.vmap(layer, (0, None)),
    "unknown": lambda x, w: jnp.fft.fft(x @ w).real / 4,
    "inner grad": lambda x, w: jax.grad(lambda x: layer(x, w).sum())(x),
    "comparison": lambda x, w: jnp.where((z := x @ w) > 0, z * z, 0) / 2,
    "gather": lambda x, w: jnp.take_along_axis(layer(x, w), PICKS, 1)[PICKS[0, :8] // 2],
    "cumulative": lambda x, w: lax.associative_scan(jnp.add, layer(x, w)) / 3,
    "scan of rows": lambda x, w: lax.scan(lambda c, r: (layer(c + r, w),) * 2, x[0], x)[1],
    "vmapped vjp": lambda x, w: jax.vmap(with_a_shared_result, (0, None))(
        jnp.stack([x, jnp.sin(x)]), w
    )[0].mean(0),
    "vmapped jvp": jax.vmap(tripled_jvp, (0, None)),
}


def top_k_gate(x, w):
    z = x @ w
    return jax.nn.softmax(jnp.where(z >= lax.top_k(z, 2)[0][:, -1:], z, -jnp.inf)) @ w


# The matmuls that feed these choices stay in float32.
CHOICES = {
    "top_k": top_k_gate,
    "sort": lambda x, w: jnp.sort(x @ w) @ w,
    "argsort": lambda x, w: jnp.take_along_axis(x, jnp.argsort(x @ w), 1) @ w,
    "argmax": lambda x, w: (x + w[jnp.argmax(x @ w, 1)]) @ w,
}


def closed_call(x, w):
    """Differentiating a scan under a checkpoint puts its forward pass in a `closed_call`."""
    saving = jax.checkpoint(BLOCKS["scan"], policy=jax.checkpoint_policies.everything_saveable)
    return jax.grad(lambda x: saving(x, w).sum())(x)


PROGRAMS = {
    **BLOCKS,
    "closed call": closed_call,
    "callbacks": with_callbacks,
    "ref": with_a_ref,
    "attention": attention,
}
MODES = [
    ("mixed_float16", {}),
    ("mixed_float16", {"per_matmul_scale": True}),
    ("mixed_float16", {"recompute": "off"}),
    ("mixed_bfloat16", {}),
    ("mixed_bfloat16", {"recompute": "matmuls"}),
]


def value_and_grads(fun):
    def run(x, w):
        value, pull_back = jax.vjp(fun, x, w)
        return value, pull_back(jnp.ones_like(value) * jnp.cos(jnp.arange(16.0)))

    return jax.jit(run)


def assert_matches(fun, policy, options, args=(X, W)):
    mixed = value_and_grads(jms.autocast(fun, policy, **options))
    for actual, expected in zip(mixed(*args), value_and_grads(fun)(*args), strict=True):
        assert 0 < error(actual, expected) < (0.05 if "bf" in policy else 0.01)
    return mixed


@pytest.mark.parametrize("mode", [MODES[1], MODES[3]], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_construct(name, mode):
    mixed = assert_matches(PROGRAMS[name], *mode)
    if name != "callbacks":  # They cannot be lowered for a backend that is absent.
        assert "f32" not in operand_types(mixed, X, W)


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "scan": lambda f: lambda x, w: lax.scan(lambda c, _: (f(c, w), None), x, length=1)[0],
    "residual": lambda f: lambda x, w: x + f(x, w),
}


def forward_matmuls(fun):
    """The element type and operand sizes of each lowered matmul, once for each call of it."""
    text = jax.jit(fun).trace(X, W).lower(lowering_platforms=("cuda",)).as_text()
    functions = dict(re.findall(r"func\.func \w+ @(\S+?)\((.*?)\n  }", text, re.DOTALL))

    def found_in(name):
        for line in functions[name].splitlines():
            if called := re.search(r"call @(\S+?)\(", line):
                yield from found_in(called[1])
            elif "hlo.dot_general" in line:
                *sides, _ = re.findall(r"tensor<([\dx]*)(\w+)>", line)[-3:]
                sizes = (math.prod(map(int, shape.split("x")[:-1])) for shape, _ in sides)
                yield {dtype for _, dtype in sides}.pop(), *sorted(sizes)

    return collections.Counter(found_in("main"))


def planned_matmuls(plan):
    size = lambda shape: math.prod(map(int, re.findall(r"\d+", shape)))
    return collections.Counter(
        (m.dtype.replace("float", "f"), *sorted(map(size, m.shape.split(" x "))))
        for m in plan.matmuls
    )


STEPS = st.tuples(
    st.sampled_from([*BLOCKS]) | st.sampled_from([*CHOICES]), st.sampled_from([*WRAPPERS])
)


@settings(max_examples=25)
@given(st.lists(STEPS, min_size=1, max_size=3), st.sampled_from(MODES))
@example([("top_k", "plain"), ("vmapped vjp", "remat"), ("gather", "scan")], MODES[3])
@example([("comparison", "jit"), ("vmapped jvp", "scan"), ("top_k", "residual")], MODES[3])
def test_random_programs(recipe, mode):
    def program(x, w):
        for block, wrapper in recipe:
            x = WRAPPERS[wrapper]((BLOCKS | CHOICES)[block])(x, w)
        return x

    policy, options = mode
    choices = [block in CHOICES for block, _ in recipe]
    # A choice made from values that earlier layers rounded may rightly differ from float32's.
    if not any(choices[1:]):
        both_passes = assert_matches(program, *mode)
        assert choices[0] or "f32" not in operand_types(both_passes, X, W)

    mixed = jms.autocast(program, policy, **options)
    assert forward_matmuls(mixed) == planned_matmuls(mixed.plan(X, W))

    # Each is compiled apart, with what it saves, so that the compiler cannot merge them.
    strict = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    expected = strict(mixed)(X, W)
    assert jnp.isfinite(expected).all()
    for recompute in ("off", "elementwise", "matmuls"):
        saving = jms.autocast(program, policy, **options | {"recompute": recompute})
        # How XLA fuses a float32 tanh can change its last bit. One more rounding would be 1e-4.
        assert error(strict(functools.partial(jax.vjp, saving))(X, W)[0], expected) < 1e-6


def test_while_loops():
    def f(x, w):
        going = lambda c: (c[0] < 3) & jnp.isfinite(c[1] @ w).all()
        return lax.while_loop(going, lambda c: (c[0] + 1, layer(c[1], w)), (0, x))[1]

    push = lambda g: lambda x, w: jax.jvp(g, (x, w), (x, w))
    mixed = push(jms.autocast(f, "mixed_float16"))
    assert error(mixed(X, W), push(f)(X, W)) < 3e-3
    assert operand_types(mixed, X, W) == {"f16"}


@pytest.mark.parametrize("mode", [MODES[1], MODES[3]], ids=str)
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "unchecked", "inside"])
def test_sharding(how, mode):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    specs = P("data"), P(None, "model")
    args = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip((X, W), specs, strict=True)]
    mapped = functools.partial(
        jax.shard_map, in_specs=specs, out_specs=P("data", "model"), check_vma=how != "unchecked"
    )
    block = lambda x, w: jax.nn.gelu(x @ w)
    mixed = jms.autocast(
        mapped(block) if how in ("shard_map", "unchecked") else block, mode[0], **mode[1]
    )
    with jax.set_mesh(mesh):
        sharded = value_and_grads(mapped(mixed) if how == "inside" else mixed)
        actual = sharded(*args)
        assert "f32" not in operand_types(sharded, *args)
    whole = value_and_grads(jms.autocast(block, mode[0], **mode[1]))(X, W)
    # Under shard_map, each shard rounds its own part of a sum.
    is_split = mode[0] == "mixed_bfloat16" and how not in ("auto", "explicit")
    assert error(actual, whole) < (2**-8 if is_split else 1e-5)


def test_static_and_keyword_arguments_and_odd_results():
    def f(x, mode, *, w, repeats, act=None):
        for _ in range(repeats if mode == "train" else 0):
            x = act(x @ w)
        return {"x": x, "mode": mode, "count": jnp.int32(repeats), "nothing": None}

    out = jms.autocast(f, "c=f16")(np.asarray(X), "train", w=W, repeats=2, act=jnp.tanh)
    assert (out["mode"], out["count"].dtype, out["x"].dtype) == ("train", jnp.int32, jnp.float16)
    assert error(out["x"], layer(layer(X, W), W)) < 3e-3


def test_a_float32_policy_is_the_identity():
    text = lambda f: str(jax.make_jaxpr(f)(X, W))
    assert text(jms.autocast(layer, "float32")) == text(layer)


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_parameters_stored_in_half_precision(stored):
    grad = jax.grad(lambda w: jms.autocast(layer, "mixed_float16")(X, w).sum())
    w = W.astype(stored)
    assert grad(w).dtype == stored
    assert error(grad(w), jax.grad(lambda w: layer(X, w).sum())(w)) < 0.01
    assert operand_types(grad, w) == {"f16"}


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "complex64"])
def test_other_matmuls_run_as_written(dtype):
    a, b = (10 * X).astype(dtype), (10 * W).astype(dtype)
    policy = jms.get_policy("mixed_float16")
    np.testing.assert_array_equal(jms.autocast(jnp.dot, policy)(a, b), policy.cast_to_output(a @ b))


def test_repeated_eager_calls_compile_nothing(caplog):
    scanned = jax.jit(BLOCKS["scan"])
    f = lambda x, w: jax.nn.gelu(scanned(doubled_vjp(x, w), w) @ w).sum()
    mixed = jms.autocast(f, "mixed_bfloat16", per_matmul_scale=True)
    run = lambda: (mixed(X, W), jax.grad(mixed, 1)(X, W))
    run()
    with jax.log_compiles():
        run()
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_a_closure_is_never_stale():
    box = [W]
    mixed = jms.autocast(lambda x: x @ box[0], "mixed_float16")
    first = mixed(X)
    box[0] = 2 * W
    assert error(mixed(X), 2 * first) < 1e-5


def test_profiles_point_at_the_users_line():
    grad = jax.grad(lambda w: jms.autocast(jax.named_call(layer), "mixed_float16")(X, w).sum())
    (eqn, *_) = [e for e in jax.make_jaxpr(grad)(W).eqns if e.primitive.name == "mixed_matmul"]
    line = f"{__file__}:{layer.__code__.co_firstlineno + 1}"
    assert line in jax.extend.source_info_util.summarize(eqn.source_info)
    assert "layer" in str(eqn.source_info.name_stack)
