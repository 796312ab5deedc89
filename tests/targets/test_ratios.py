"""The compiled benchmark's limits. Its models are only shapes, so their full size costs little."""

import jax
import optax
import pytest

from benchmarks import compiled, expert, llama, models, versus_expert
from tests.helpers import needs_compiler

LIMITED = [row for rows in compiled.ROWS.values() for row in rows if row.memory or row.moved]


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(
            row, marks=needs_compiler(row.target), id=f"{row.target}-{row.model}-{row.label}"
        )
        for row in LIMITED
    ],
)
def test_memory_and_traffic(row):
    model = models.MODELS[row.model](remat=row.remat)
    ours = compiled.gradient(model, row.ours, row.target, **row.options)
    figures = compiled.ratios(ours, compiled.gradient(model, row.over, row.target, **row.shared))
    assert compiled.verdict(figures, (row.memory, row.moved)) == "met", figures


@needs_compiler("h100")
@pytest.mark.parametrize(
    ("model", "contender", "formats"),
    [
        ("ResNet", "float16", {"float16"}),
        ("UNet", "float16", {"float16"}),
        ("UNet", "bfloat16", {"bfloat16"}),
        (
            "VisionTransformer",
            "float16 per matmul",
            {"float16", "bfloat16"},
        ),  # cuDNN has no scales.
        ("Scanned", "float8", {"float8", "bfloat16"}),
    ],
)
def test_the_kernels_take_narrow_types(model, contender, formats):
    report = compiled.gradient(models.small(models.MODELS[model]), contender, "h100")
    assert not report.widened
    assert {matmul.arithmetic for matmul in report.matmuls} == formats


@needs_compiler("h100")
@pytest.mark.parametrize(
    "row",
    [row for row in versus_expert.ROWS if row.time],
    ids=lambda row: f"{row.model.__name__}-{row.policy}",
)
def test_time_and_memory_beside_the_expert(row):
    assert compiled.verdict(row.ratios(), (row.time, row.memory)) == "met", row.ratios()


TINY = {"layers": 2, "width": 32, "head_width": 16, "vocabulary": 64, "context": 32}


@pytest.mark.parametrize(
    "model",
    [models.Scanned(**TINY), models.Encoder(**TINY), llama.Llama1B(**TINY, key_heads=1, hidden=64)],
    ids=lambda model: type(model).__name__,
)
def test_the_experts_rewrite_is_the_same_model(model, monkeypatch):
    attend = jax.nn.dot_product_attention
    without_cudnn = lambda *args, implementation, **options: attend(*args, **options)
    monkeypatch.setattr(jax.nn, "dot_product_attention", without_cudnn)
    args = models.values_of(model)
    actual, expected = (jax.jit(jax.grad(m.loss_of(model)))(*args) for m in (expert, models))
    assert optax.tree.norm(optax.tree.sub(actual, expected)) < 0.04 * optax.tree.norm(expected)
