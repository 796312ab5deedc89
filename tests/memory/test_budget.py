"""`autocast(memory=)`: the plan, its errors, and its model beside the GPU compiler."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scale as jms
from benchmarks import budget, compiled, llama, models
from jmp_scale._memory.sizes import as_bytes
from tests.helpers import error, needs_compiler
from tests.memory.small_models import MODELS


def planned(loss, args, memory, policy="mixed_bfloat16"):
    return jms.autocast(loss, policy, memory=memory).plan(*args)


@pytest.mark.parametrize(
    ("size", "count"), [("12 GiB", 12 * 2**30), ("1.5gb", 15 * 10**8), (" 7 ", 7), (2e3, 2000)]
)
def test_sizes(size, count):
    assert as_bytes(size) == count


@pytest.mark.parametrize("size", ["lots", "12 GiBs", "", "-1 GiB", 0, 0.5, True, float("nan"), [1]])
def test_a_budget_that_is_no_size(size):
    with pytest.raises(ValueError, match="memory must be"):
        jms.autocast(jnp.matmul, "mixed", memory=size)
    with pytest.raises(ValueError, match="memory must be"):
        jms.fit(jnp.negative, jnp.ones(1), memory=size)


def test_a_budget_that_is_too_small_gives_the_least():
    loss, args = MODELS["equinox"]()
    with pytest.raises(ValueError, match=r"too small: the least .* about [\d.]+ KiB"):
        jax.grad(jms.autocast(loss, "mixed", memory=100))(*args)
    with pytest.raises(ValueError, match="recompute"):
        jms.autocast(loss, "mixed", memory="1 GiB", recompute="off")


def test_a_large_budget_changes_nothing():
    loss, args = MODELS["scanned"]()
    assert planned(loss, args, "1 GiB").memory.changes == ()
    ours, default = (jms.autocast(loss, "mixed", memory=x) for x in ("1 GiB", None))
    assert error(jax.jit(jax.grad(ours))(*args), jax.jit(jax.grad(default))(*args)) < 1e-6
    assert default.plan(*args).memory is None


def test_attention_is_recomputed_last_and_float16_keeps_its_stream():
    model = llama.Llama1B()
    loss, args = models.loss_of(model), models.shapes_of(model)
    roomy, tight = (planned(loss, args, size) for size in ("6 GiB", "3 GiB"))
    assert roomy.memory.expected_bytes <= 6 * 2**30 and tight.memory.expected_bytes <= 3 * 2**30
    assert 1 < roomy.memory.time < tight.memory.time
    again = lambda plan: {row.weight for row in plan.matmuls if row.recomputed}
    assert set() < again(roomy) < again(tight)
    assert "attention" not in str(roomy.memory) and "attention" in str(tight.memory)
    assert "bfloat16" not in str(planned(loss, args, "6 GiB", "mixed_float16").memory)


def test_an_automatic_mesh_is_assumed_to_split_the_activations():
    loss, (params, x) = MODELS["nnx"]()
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    whole, part = (planned(loss, (params, y), "1 GiB").memory for y in (x, split))
    assert part.devices == 4 and "assumes" in str(part)
    assert part.expected_bytes < 0.4 * whole.expected_bytes
    mixed = jms.autocast(loss, "mixed", memory=part.expected_bytes * 2 // 3)
    assert error(jax.jit(jax.grad(mixed))(params, split), jax.grad(loss)(params, x)) < 0.02


def test_a_config_carries_the_budget():
    config = jms.Config.preset("mixed", memory="0.1 KiB")
    assert jms.Config.from_json(config.to_json()).memory == 102
    loss, (params, x) = MODELS["equinox"]()
    init, step = jms.make_train_step(config, loss, optax.sgd(0.1))
    with pytest.raises(ValueError, match="too small"):
        step(init(params), x)


def test_recomputing_matmuls_saves_as_much_in_a_bfloat16_model():
    loss = lambda w, x: jnp.sin((jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2]).astype("float32").sum()
    shape = lambda *sizes: jax.ShapeDtypeStruct(sizes, jnp.bfloat16)
    w, x = (shape(1024, 4096), shape(1024, 4096), shape(4096, 1024)), shape(8192, 1024)
    saved = jms.saved_bytes(jms.autocast(loss, "mixed_bfloat16", recompute="matmuls"), w, x)
    assert saved.total <= 2 * (3 * 1024 * 4096 + 2 * 8192 * 1024)  # Weights, input and result.


@needs_compiler("h100")
@pytest.mark.parametrize("row", budget.ROWS, ids=lambda row: row.label)
def test_time_within_a_budget(row):
    assert compiled.verdict(row.ratios(), (row.time, 1)) == "met", row.ratios()


@needs_compiler("h100")
@pytest.mark.parametrize(
    ("model", "size"),
    [(models.Scanned(), "1.5 GiB"), (llama.Llama1B(batch_size=1, context=32768), "4 GiB")],
    ids=["linen", "long"],
)
def test_the_model_is_a_little_above_the_compiler(model, size):
    expected = planned(models.loss_of(model), models.shapes_of(model), size).memory.expected_bytes
    real = budget.gradient(model, "bfloat16", memory=size).temporary_bytes
    assert 0.65 * expected <= real <= expected
