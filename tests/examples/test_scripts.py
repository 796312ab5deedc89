"""Each one-file example at its small size, against the float32 run that it makes beside its own."""

import jax
import numpy as np
from flax import nnx
from sklearn.datasets import load_sample_image

import jmp_scale as jms
from examples import experts, neural_ode, vision
from tests.helpers import assert_same_bits, error


def assert_trains_like_float32(mixed, full, tolerance):
    assert mixed[-1] < mixed[0] / 2
    # Equal losses would mean that nothing ran in reduced precision.
    assert 0 < error(np.array(mixed), np.array(full)) < tolerance


def test_the_pretrained_resnet_recognises_a_photograph():
    model = vision.pretrained()
    model.eval()
    pagoda = load_sample_image("china.jpg")[None, :, :427] / 255
    logits = nnx.jit(vision.ResNet18.__call__)(
        model, jax.image.resize(pagoda, (1, 224, 224, 3), "linear")
    )
    # ImageNet has no pagoda. These are its bell cote, castle, monastery and palace.
    assert set(np.argsort(-logits[0])[:4]) == {442, 483, 663, 698}


def test_vision(capsys):
    mixed, full = vision.main(small=True).values()
    assert_trains_like_float32(mixed.losses, full.losses, 0.1)
    assert "1 step skipped; weights and batch statistics finite: True" in capsys.readouterr().out

    before = jax.tree.map(np.array, nnx.state(mixed.model))
    bad = np.full((vision.BATCH, 32, 32, 3), np.nan, np.float32), np.zeros(vision.BATCH, np.int32)
    vision.step(mixed.model, mixed.optimizer, bad, "mixed")
    assert_same_bits(nnx.state(mixed.model), before)


def test_experts(capsys):
    mixed, full = experts.main(small=True).values()
    assert_trains_like_float32(mixed.losses, full.losses, 0.02)
    assert mixed.accuracy > 0.7 and abs(mixed.accuracy - full.accuracy) < 0.03
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "float32" in rows["router"] and "feeds a discrete choice" in rows["router"]
    assert "bfloat16" in rows["experts_up"] and "bfloat16" in rows["experts_down"]


def test_the_mixture_equals_running_every_expert_on_every_token():
    params = jax.tree.map(np.asarray, experts.init())
    x = np.random.default_rng(1).standard_normal((16, experts.WIDTH), np.float32)
    scores = np.exp(x @ params["router"])
    gates = scores / scores.sum(-1, keepdims=True)
    gates *= gates >= np.sort(gates)[:, [-experts.CHOSEN]]
    outputs = jax.nn.gelu(x @ params["experts_up"]) @ params["experts_down"]
    expected = np.einsum("te,etd->td", gates, outputs)
    assert error(jax.jit(experts.mixture)(params, x)[0], expected) < 1e-5


def test_keras_fit(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Importing it writes a settings file.
    from examples import keras_fit

    mixed, full = keras_fit.main(small=True).values()
    assert_trains_like_float32(mixed.losses, full.losses, 0.02)
    assert mixed.accuracy > 0.8 and abs(mixed.accuracy - full.accuracy) < 0.03
    assert "0 steps applied; weights and batch statistics finite: True" in capsys.readouterr().out

    def after_a_bad_batch(model):
        images = np.full((keras_fit.BATCH, 8, 8, 1), np.nan, np.float32)
        model.train_on_batch(images, np.zeros(keras_fit.BATCH, np.int32))
        return [variable.numpy() for variable in model.variables + model.optimizer.variables]

    before = [
        variable.numpy() for variable in mixed.model.variables + mixed.model.optimizer.variables
    ]
    assert_same_bits(after_a_bad_batch(mixed.model), before)
    assert not jms.all_finite(after_a_bad_batch(full.model))


def test_neural_ode():
    results = neural_ode.main(small=True)
    assert_trains_like_float32(results.losses["mixed"], results.losses["float32"], 0.02)
    assert results.losses["mixed"][0] != results.losses["float32"][0]
    steps = results.solver_steps
    for tolerance in (neural_ode.TIGHT, neural_ode.LOOSE):
        assert steps["mixed", tolerance] == steps["float32", tolerance]
