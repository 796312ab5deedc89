import contextlib
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scale as jms
from jmp_scale._matmul.backends import BACKENDS
from jmp_scale._matmul.primitive import register_backend
from jmp_scale._targets.devices import named

ROOT = Path(__file__).parents[1]


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is outside data that this checkout does not have")
    return path


def needs_compiler(target):
    """Marks a test that compiles for `target`. It runs only under `pytest --compilers`."""
    return pytest.mark.compiler(platform=named(target).platform)


@contextlib.contextmanager
def backend(multiply):
    """Makes a CPU run another platform's form of each matmul."""
    jax.clear_caches()
    register_backend("cpu", multiply)
    try:
        yield
    finally:
        register_backend("cpu", BACKENDS["cpu"])
        jax.clear_caches()


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), jnp.float32)


def error(actual, expected):
    """The relative distance between two pytrees."""
    a, b = (
        np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-300)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def via_update(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


both_paths = pytest.mark.parametrize("apply", [jms.apply_gradients, via_update])


def matmuls(fun, *args, platform="cuda"):
    """For each matmul, the (element type, size) of its left operand, right operand and result."""
    text = jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    lines = [line for line in text.splitlines() if re.search(r"hlo\.(dot_gen|convol|ragged)", line)]
    lines = [re.sub(r", tensor<[\dx]+i32>\)", ")", line) for line in lines]  # The group sizes.
    tensors = (re.findall(r"tensor<((?:\d+x)*)(\w+)>", line)[-3:] for line in lines)
    size = lambda shape: math.prod(map(int, shape.split("x")[:-1]))
    return [[(dtype, size(shape)) for shape, dtype in three] for three in tensors]


def lowered_matmuls(fun, *args, platform="cuda"):
    """The (left, right, result) element types of each matmul in the lowered program."""
    return [tuple(t for t, _ in three) for three in matmuls(fun, *args, platform=platform)]


def operand_types(fun, *args, platform="cuda"):
    return {t for types in lowered_matmuls(fun, *args, platform=platform) for t in types[:2]}
