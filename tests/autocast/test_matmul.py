import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jmp_scale as jms
from jmp_scale._cli.model import Transformer
from jmp_scale._matmul.backends import cpu
from tests.helpers import error, lowered_matmuls, normal, operand_types

TOLERANCE = {"float16": 3e-3, "bfloat16": 2e-2}
SHORT = {"float16": "f16", "bfloat16": "bf16"}
NHWC = ("NHWC", "HWIO", "NHWC")
OPS = {
    "dense": (jnp.matmul, (4, 6, 8), (8, 5)),
    "vector": (jnp.matmul, (5, 8), (8,)),
    "attention": (lambda a, b: jnp.einsum("bqhd,bkhd->bhqk", a, b), (2, 5, 3, 8), (2, 6, 3, 8)),
    "strided": (lambda a, b: lax.conv(a, b, (2, 1), "SAME"), (2, 3, 6, 6), (4, 3, 3, 3)),
    "transposed": (
        lambda a, b: lax.conv_transpose(a, b, (2, 2), "SAME"),
        (2, 4, 4, 3),
        (3, 3, 3, 2),
    ),
    "grouped": (
        lambda a, b: lax.conv_general_dilated(a, b, (1, 1), "SAME", None, (2, 2), NHWC, 2),
        (2, 6, 6, 4),
        (3, 3, 2, 6),
    ),
}
CONVOLUTIONS = ("strided", "transposed", "grouped")


def smooth(op):
    return lambda a, b: jnp.sum(jnp.sin(op(a, b) / 4))


@pytest.mark.parametrize("dtype", SHORT)
@pytest.mark.parametrize("name", OPS)
def test_all_three_matmuls_take_half_operands(name, dtype):
    op, *shapes = OPS[name]
    args = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    grad = lambda f: jax.jit(jax.grad(f, (0, 1)))
    mixed = grad(jms.autocast(smooth(op), f"mixed_{dtype}"))
    assert 1e-6 < error(mixed(*args), grad(smooth(op))(*args)) < TOLERANCE[dtype]
    result = "f32" if dtype == "float16" and name not in CONVOLUTIONS else SHORT[dtype]
    for platform in ("cuda", "tpu"):
        found = lowered_matmuls(mixed, *args, platform=platform)
        assert found == [(SHORT[dtype], SHORT[dtype], result)] * 3


TRANSFORMS = {
    "jvp": lambda f: lambda a, b: jax.jvp(f, (a, b), (jnp.cos(a), jnp.cos(b)))[1],
    "jacfwd": jax.jacfwd,
    "hessian": lambda f: jax.hessian(f, 1),
    "grad of grad": lambda f: jax.grad(lambda a, b: jnp.sum(jax.grad(f)(a, b) ** 2), (0, 1)),
    "vmap of grad": lambda f: (
        lambda a, b: jax.vmap(jax.grad(f, (0, 1)), (1, None))(jnp.stack([a, 9 * a], 1), b / 9)
    ),
    "grad of vmap": lambda f: jax.grad(
        lambda a, b: jax.vmap(jax.vmap(f, (0, None)), (None, 0))(
            jnp.stack([a, a / 9]), jnp.stack([b, b / 5, -b])
        ).sum(),
        (0, 1),
    ),
}


@pytest.mark.parametrize(
    "options", [{}, {"recompute": "matmuls"}, {"per_matmul_scale": True}], ids=str
)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["dense", "strided"])
def test_transformations(name, transform, options):
    op, *shapes = OPS[name]
    args = [normal(*shape) for shape in shapes]
    mixed = TRANSFORMS[transform](jms.autocast(smooth(op), "mixed_float16", **options))
    assert error(jax.jit(mixed)(*args), jax.jit(TRANSFORMS[transform](smooth(op)))(*args)) < 5e-3
    assert operand_types(mixed, *args) == {"f16"}


def test_a_result_beyond_float16():
    matmul = jax.jit(jms.autocast(jnp.matmul, "mixed_float16"))
    assert matmul(jnp.array([[200.0, 100]]), jnp.array([[300.0], [60]])) == 66000


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e3, 1e12])
def test_a_float16_convolution_is_right_far_outside_float16(size):
    # All ones make every sum as large as it can be, in all three products.
    x, w = size * jnp.ones((4, 32, 12, 12)), jnp.ones((32, 32, 3, 3))
    total = lambda x, w: size * lax.conv(x, w, (1, 1), "SAME").sum()
    both = lambda f: jax.jit(jax.value_and_grad(f, (0, 1)))(x, w)
    ours, exact = (jax.tree.leaves(both(f)) for f in (jms.autocast(total, "mixed_float16"), total))
    assert all(error(a, b) < 2e-3 for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize("dtype", SHORT)
def test_operands_really_are_rounded(dtype):
    a, b = normal(40, 64), normal(64, 48)
    rounded = [np.asarray(x).astype(dtype).astype(np.float64) for x in (a, b)]
    actual = jax.jit(jms.autocast(jnp.matmul, f"mixed_{dtype}"))(a, b)
    written = "float32" if dtype == "float16" else dtype
    assert error(actual, (rounded[0] @ rounded[1]).astype(written)) < 1e-6
    assert error(actual, a @ b) > 1e-5


def test_masks_and_epsilons_stay_float32():
    def f(a, b):
        scores = a @ b
        return jnp.where(scores > 0, jnp.finfo(jnp.float32).min, 0 * scores + 1e-12)

    a, b = normal(4, 8), normal(8, 4)
    np.testing.assert_array_equal(jax.jit(jms.autocast(f, "mixed_float16"))(a, b), f(a, b))


@pytest.mark.parametrize("dtype", SHORT)
def test_a_stock_transformer(dtype, monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: False)  # test_cpu.py has the other path.
    model = Transformer(40, 64, 1, 2, 32)
    tokens = jax.random.randint(jax.random.key(0), (2, 33), 0, 40)
    params = jax.jit(model.init)(jax.random.key(0), tokens[:, 1:])
    mixed = jax.grad(jms.autocast(model.loss, f"mixed_{dtype}"))
    expected = jax.jit(jax.grad(model.loss))(params, tokens)
    assert error(jax.jit(mixed)(params, tokens), expected) < TOLERANCE[dtype]
    lowered = jax.jit(mixed).trace(params, tokens).lower(lowering_platforms=("cuda",)).as_text()
    softmax = [line for line in lowered.splitlines() if "stablehlo.exponential" in line]
    assert softmax and all(line.endswith("xf32>") for line in softmax)
    assert operand_types(mixed, params, tokens) == {SHORT[dtype]}
