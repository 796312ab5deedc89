import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jmp_scale as jms
from benchmarks import budget, llama, models
from jmp_scale import tuning
from jmp_scale._targets.api import planned_bytes
from jmp_scale._targets.devices import TARGETS, named
from tests.helpers import error, needs_compiler, normal

GIB = 2**30
W, X = [normal(32, 32, seed=i) / 6 for i in range(8)], normal(1024, 32)
TX = jms.with_loss_scale(optax.adam(1e-2))


def loss(w, x):
    for matrix in w:
        x = x + jnp.tanh(x @ matrix)
    return jnp.square(x).mean()


MIXED = jms.autocast(loss, "mixed_bfloat16")


def step(w, state, x):
    value, grads = jms.value_and_scaled_grad(MIXED, state)(w, x)
    return *jms.apply_gradients(TX, grads, state, w), value


def test_the_step_is_within_its_memory_and_trains_alike(capsys):
    args = W, TX.init(W), X
    memory = jms.estimate(step, *args).peak_bytes * 2 // 3
    jitted = jax.jit(step)
    expected = jitted(*args)  # Its cached trace must not hide the budget.
    fitted = jms.fit(jitted, *jax.eval_shape(lambda: args), memory=memory)
    assert fitted.estimate.fits and fitted.estimate.peak_bytes <= memory
    assert all(change in str(fitted) for change in fitted.plans[0].changes)
    assert capsys.readouterr().err.count("fit: ") >= 2
    for lowered in (fitted.lower(*args), jax.jit(fitted).lower(*args)):
        assert planned_bytes(lowered.compile().memory_analysis()) <= memory
    assert error(fitted(*args)[1].inner_state[0].mu, expected[1].inner_state[0].mu) < 0.03
    assert planned_bytes(jitted.lower(*args).compile().memory_analysis()) > memory


def test_a_step_that_fits_is_left_alone_and_donates():
    args = jax.tree.map(jnp.copy, (W, TX.init(W), X))
    fitted = jms.fit(step, *args, donate_argnums=(0, 1))
    assert fitted.plans[0].changes == ()
    assert error(fitted(*args)[2], loss(W, X)) < 0.01 and args[0][0].is_deleted()


def test_the_error_says_what_would_make_room():
    with pytest.raises(ValueError, match="smallest peak") as raised:
        jms.fit(step, W, TX.init(W), X[:8], memory="40 KiB")
    rows = dict(line.rsplit("  ", 1) for line in str(raised.value).splitlines() if "  " in line)
    sizes = {name.strip(): size for name, size in rows.items()}
    assert sizes["gradients"] == "32 KiB" and sizes["optimizer state"].startswith("64.")
    assert sizes["with_loss_scale(moment_bits=8)"] == "46 KiB"  # 16,384 moments, less 9/8 bytes.
    assert sizes["donate_argnums"].startswith("96.")
    with pytest.raises(ValueError, match="no autocast"):
        jms.fit(jax.grad(loss), W, X, memory="40 KiB")


def test_more_than_the_card_is_refused():
    with pytest.raises(ValueError, match="more than the 24 GiB"):
        jms.fit(step, W, TX.init(W), X, target="rtx4090", memory="25 GiB")


def test_nnx_and_equinox_steps():
    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    optimizer = jms.flax.Optimizer(model, TX, wrt=nnx.Param)
    mixed = jms.autocast(lambda model, x: jnp.square(model(x)).mean(), "mixed")

    def nnx_step(model, optimizer, x):
        optimizer.update(model, optimizer.value_and_scaled_grad(mixed)(model, x)[1])

    before = mixed(model, X)
    jms.fit(nnx_step, model, optimizer, X, donate_argnums=(0, 1))(model, optimizer, X)
    assert mixed(model, X) < before

    mlp = eqx.nn.MLP(32, 32, 32, 1, key=jax.random.key(0))
    exact = lambda mlp, x: jax.vmap(mlp)(x).sum()
    grad = eqx.filter_grad(jms.autocast(exact, "mixed"))
    with pytest.raises(TypeError, match="filter_jit"):
        jms.fit(grad, mlp, X)
    assert (
        error(jms.fit(eqx.filter_jit(grad), mlp, X)(mlp, X), eqx.filter_grad(exact)(mlp, X)) < 0.05
    )


def test_the_batch_tuner_drops_the_sizes_that_do_not_fit():
    args_for = lambda size: [jax.ShapeDtypeStruct((size, 256), jnp.float32)]
    tuner = tuning.BatchTuner(size=64, devices=1)
    tuner, fitted = tuner.fit(jnp.negative, args_for, memory="100 KiB")  # Each row takes 2 KiB.
    assert tuner.size == tuner.sizes[-1] == 48 and fitted.estimate.peak_bytes == 96 * 1024


def test_usable_memory(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert named("h100").usable_bytes == 60 * GIB
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    assert named("h100").usable_bytes == 76 * GIB
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    assert named("h100").usable_bytes == 40 * GIB
    assert named("v6e").usable_bytes == pytest.approx(31.24 * GIB)
    assert jms.estimate(jnp.negative, X, memory="200 KiB").fits is False


@needs_compiler("h100")
@pytest.mark.parametrize("card", ["a100-40gb", "l4", "l40s", "t4", "rtx4090", "rtx5090"])
def test_each_card_compiles_a_model(card):
    model = models.Scanned(layers=2, width=256, context=256, vocabulary=512)
    mixed = jms.autocast(models.loss_of(model), "mixed_float16")
    report = jms.estimate(jax.grad(mixed), *models.shapes_of(model), target=card)
    assert report.fits and report.memory_bytes == TARGETS[card].memory_bytes
    assert bool(report.uncompiled_attention) == (card != "t4")


@needs_compiler("h100")
def test_fits_is_judged_by_what_jax_can_use():
    x = jax.ShapeDtypeStruct((39, GIB // 4), jnp.float32)
    report = jms.estimate(jnp.negative, x, target="h100")
    assert not report.fits and "76 GiB" in str(report) and "XLA_CLIENT_MEM_FRACTION" in str(report)


@needs_compiler("h100")
def test_the_report_shows_what_xla_recomputes():
    model = llama.Llama1B(layers=3)
    gradient, args = jax.grad(models.loss_of(model)), models.shapes_of(model)
    roomy = jms.estimate(gradient, *args, target="h100", memory="1 TiB")
    tight = jms.estimate(gradient, *args, target="h100", memory=roomy.peak_bytes * 3 // 4)
    assert not roomy.recomputed_kernels and "XLA repeats" in str(tight)
    assert tight.recomputed_flops == tight.flops - roomy.flops > 0


@needs_compiler("h100")
def test_8b_fits_32768_tokens_in_72_gib():
    report = budget.fitted_8b()[0].estimate
    assert report.peak_bytes <= 72 * GIB and not report.recomputed_kernels


@needs_compiler("h100")
def test_two_micro_batches_take_three_more_bytes_a_parameter():
    params = [jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)] * 8
    tx = jms.with_loss_scale(optax.adam(1e-3), **budget.SMALL_STATE)

    def peak(gradient, *shape):
        def step(w, state, x):
            return jms.apply_gradients(tx, gradient(MIXED, state)(w, x)[1], state, w)

        args = params, jax.eval_shape(tx.init, params), jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        return jms.estimate(step, *args, target="h100", donate_argnums=(0, 1)).peak_bytes

    added = peak(jms.accumulate_scaled_grad, 2, 16, 4096) - peak(
        jms.value_and_scaled_grad, 16, 4096
    )
    assert added <= 3 * optax.tree.size(params)
