"""Fusing leaves a program as it is written where it cannot do better."""

import jax
import jax.numpy as jnp
import pytest

import jmp_scale as jms
from jmp_scale._fusion import fused
from tests.fusion.fused import assert_like_float32, notes, tiny_blocks  # noqa: F401
from tests.helpers import error, normal


def attend(qkv):
    q, k, v = qkv
    return jax.nn.softmax(q @ k.T / 8) @ v


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (lambda self, xs: xs[9], "with IndexError"),
        (lambda self, xs: [xs[0].T], "to keep the types"),
    ],
)
def test_a_rewrite_that_fails_is_not_used(broken, reason, monkeypatch):
    monkeypatch.setattr(fused.Fusion, "restored", broken)
    qkv = [normal(40, 24, seed=i) for i in range(3)]
    assert notes(attend, qkv) == f"attention not fused: its rewrite failed {reason}"
    assert_like_float32(attend, qkv)


@pytest.mark.parametrize("fuse", ["auto", "off"])
@pytest.mark.parametrize("queries", [1, 8, 64, 512])
def test_scores_are_not_rounded_at_any_length(queries, fuse):
    exact = lambda x: x.astype(jnp.bfloat16).astype(jnp.float32)
    q, k, v = (normal(n, 64, seed=i) for i, n in enumerate((queries, 256, 256)))
    qkv = [exact(q + 2), exact(k + 16), v]  # Scores near 256, where bfloat16's step is 1 or 2.
    assert (
        error(jax.jit(jms.autocast(attend, "mixed_bfloat16", fuse=fuse))(qkv), attend(qkv)) < 0.01
    )
