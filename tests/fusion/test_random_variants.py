"""Random attention and losses give float32's values and gradients, on blocks and on the kernel.

`FUSION_SEEDS=100:3000` runs those seeds in place of the sample.
"""

import os

import jax
import numpy as np
import pytest

import jmp_scale as jms
from tests.fusion import variants
from tests.fusion.emulated_gpu import emulated_gpu
from tests.fusion.fused import full_notes, tiny_blocks, with_gradient  # noqa: F401

SEEDS = range(*map(int, os.environ.get("FUSION_SEEDS", "0:24").split(":")))


def assert_close(actual, expected, tolerance, names):
    """A leaf that is nearly zero by cancellation is judged beside the largest."""
    pairs = list(zip(*map(jax.tree.leaves, (actual, expected)), strict=True))
    if not jms.all_finite(expected):  # Two masks may add up to -inf.
        assert not jms.all_finite(actual), names
        return
    floor = 0.02 * max(np.linalg.norm(b) for _, b in pairs)
    errors = [np.linalg.norm(a - b) / max(np.linalg.norm(b), floor, 1e-3) for a, b in pairs]
    assert all(each < tolerance for each in errors), (names, errors)


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("seed", SEEDS)
def test_like_float32(seed):
    fun, weights, data, names = variants.case(seed)
    policy, tolerance = [("mixed_bfloat16", 0.05), ("mixed_float16", 0.006)][seed % 2]
    expected, note = (
        with_gradient(fun)(weights, data),
        full_notes(fun, weights, data, policy=policy),
    )
    assert "failed" not in note, names
    run = lambda: with_gradient(jms.autocast(fun, policy))(weights, data)
    assert_close(run(), expected, tolerance, [*names, note])
    if "or cuDNN" in note:
        with emulated_gpu() as calls:
            assert_close(run(), expected, 0.05, [*names, note, "on the kernel"])
        assert calls
