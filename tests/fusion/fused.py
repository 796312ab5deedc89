"""What the tests of fused attention and losses share."""

import re

import jax
import jax.numpy as jnp
import pytest

import jmp_scale as jms
from jmp_scale._fusion import loss, routes, skipping
from tests.helpers import error, normal

TOLERANCES = {"mixed_float16": 3e-3, "mixed_bfloat16": 0.025, "mixed_float8": 0.2}


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Fuses from 16 tokens on, in blocks of 8."""
    monkeypatch.setattr(routes, "_LEAST_FOR_BLOCKS", 16)
    for name, value in {"_MOST_ROWS": 8, "_KEY_STEP": 8, "_MOST_GROUPS": 2}.items():
        monkeypatch.setattr(skipping, name, value)
    monkeypatch.setattr(loss, "_LEAST_LOGITS", 256)


def full_notes(fun, *args, policy="mixed_float16", **options):
    """What the plan says of fusing, without repeats."""
    plan = jms.autocast(fun, policy, **options).plan(*args)
    return " | ".join(dict.fromkeys(m.fusion for m in plan.matmuls if m.fusion))


def notes(fun, *args, **options):
    """The same without the remarks on kernels."""
    return re.sub(r", (or |not |no kernel)[^|]*?(?= \||$)", "", full_notes(fun, *args, **options))


def with_gradient(fun):
    """Gives the results, and the gradient of a random sum of them in the first argument."""

    def total(*args):
        results = jax.tree.map(lambda x: x.astype(jnp.float32), fun(*args))
        terms = (x * normal(*x.shape) if x.ndim else x for x in jax.tree.leaves(results))
        return sum(map(jnp.sum, terms)), results

    return jax.jit(lambda *args: jax.grad(total, has_aux=True)(*args)[::-1])


def assert_close(actual, expected, tolerance):
    """Checks each leaf, so that a small gradient cannot hide behind a large one."""
    pairs = list(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True))
    assert all(a.shape == b.shape for a, b in pairs)
    errors = [error(*pair) for pair in pairs]
    assert all(each < tolerance for each in errors), errors


def assert_like_float32(fun, *args, policy="mixed_float16", **options):
    actual = with_gradient(jms.autocast(fun, policy, **options))(*args)
    assert_close(actual, with_gradient(fun)(*args), TOLERANCES[policy])
