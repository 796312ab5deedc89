import re
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jmp_scale as jms
from benchmarks import pretrained
from examples.smollm2 import __main__ as example, checkpoint, data, generate, train
from examples.smollm2.model import Size, SmolLM2, load
from tests.fusion.emulated_gpu import emulated_gpu
from tests.helpers import assert_same_bits, error

TEXT = "The lighthouse keeper rowed out at dawn, and counted the seals on the rocks."


@pytest.fixture(scope="module")
def model():
    return load(example.SMALL)


@pytest.fixture(scope="module")
def tokenizer():
    return data.load_tokenizer(example.SMALL.vocabulary)


@pytest.fixture
def text_file(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def run(*args):
    return example.main(["--small", *map(str, args)])


def train_only(*args):
    """Leaves out the fitting and the samples, which take most of a run's time to compile."""
    unfitted = mock.patch.object(jms, "fit", lambda step, *_, **__: mock.Mock(side_effect=step))
    with unfitted, mock.patch.object(example, "generate") as sample:
        sample.return_value = []
        return run(*args)


def losses(output):
    return {int(n): float(x) for n, x in re.findall(r"^Step (\d+): loss (.*)$", output, re.M)}


def test_logits_match_the_plain_function(model, tokenizer):
    weights = {
        name: value
        for name, value in pretrained.smollm2().items()
        if not name.startswith("layers.") or int(name.split(".")[1]) < model.size.layers
    }
    weights["embed_tokens.weight"] = weights["embed_tokens.weight"][: model.size.vocabulary]
    tokens = np.array([tokenizer.encode(TEXT).ids])
    logits, _ = jax.jit(SmolLM2.__call__)(model, tokens)
    assert logits.dtype == jnp.float32
    assert error(logits, jax.jit(pretrained.smollm2_logits)(weights, tokens)) < 1e-5


def test_a_gpu_trains_it_on_cudnn(model, tokenizer, monkeypatch):
    batch = data.from_text(tokenizer, TEXT * 4, 30)
    graph, state = nnx.split(model)
    gradient = lambda loss: jax.jit(jax.grad(lambda state: loss(nnx.merge(graph, state), batch)))
    mixed = jms.autocast(train.loss_fn, "mixed_bfloat16")
    with emulated_gpu() as calls:
        assert error(gradient(mixed)(state), gradient(train.loss_fn)(state)) < 0.03
    assert calls and all(call == {"causal"} for call in calls)
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000
    )
    text = gradient(mixed).trace(state).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"@__cudnn\$fmha(\w+)", text)) == {"Softmax", "SoftmaxBackward"}


def test_only_the_answer_of_a_chat_is_scored(tokenizer):
    examples = data.from_chats(tokenizer, data.CHATS)
    for tokens, scored, answer in zip(*examples, data.CHATS.values(), strict=True):
        assert tokenizer.decode(tokens[scored], skip_special_tokens=False) == answer + "<|im_end|>"


def test_the_whole_vocabulary_gives_the_published_tokens():
    expected = pretrained.tokenizer(pretrained.SMOLLM2).encode(TEXT).ids
    assert data.load_tokenizer(Size().vocabulary).encode(TEXT).ids == expected


def test_cached_generation_matches_uncached(model, tokenizer):
    prompt, limit = tokenizer.encode(data.chat_prompt(data.QUESTION)).ids, example.NEW_TOKENS
    seen, predict = [], generate.predict

    def recorded(*args):
        logits, cache = predict(*args)
        assert cache.keys.dtype == cache.values.dtype == jnp.bfloat16
        seen.append(logits)
        return logits, cache

    with mock.patch.object(generate, "predict", recorded):
        new = generate.generate(model, prompt, limit)
    uncached, _ = jax.jit(jms.autocast(SmolLM2.__call__, "mixed"))(model, np.array([prompt + new]))
    uncached = np.asarray(uncached)[0, len(prompt) - 1 : -1]
    assert len(new) == limit and new == uncached.argmax(-1).tolist()
    assert error(np.stack(seen), uncached) < 0.01


def test_full_training_learns_and_resumes_exactly(tmp_path, capsys, monkeypatch):
    def save_and_copy(folder, *args, save=checkpoint.save):
        save(folder, *args)
        if not (tmp_path / "halfway").exists():
            shutil.copytree(folder, tmp_path / "halfway")

    monkeypatch.setattr(checkpoint, "save", save_and_copy)
    monkeypatch.setattr(example, "SAVE_EVERY", 2)
    args = "--steps", 4, "--batch-size", 1, "--learning-rate", 1e-3, "--checkpoint"

    model, optimizer = run(*args, tmp_path / "unbroken")
    output = capsys.readouterr().out
    assert "Peak memory" in output and "After 0 steps" in output and "After 4 steps" in output
    unbroken = losses(output)
    assert unbroken[4] < 0.8 * unbroken[1]
    sizes = jms.stats(optimizer).state_bytes
    count = sum(x.size for x in jax.tree.leaves(model))
    assert (sizes["master"] + sizes["moments"]) / count == pytest.approx(3.25, abs=0.01)

    resumed = train_only(*args, tmp_path / "halfway")
    assert losses(capsys.readouterr().out) == {3: unbroken[3], 4: unbroken[4]}
    assert_same_bits(nnx.state(resumed), nnx.state((model, optimizer)))


def test_lora_learns_and_leaves_the_base_weights(model, text_file, tmp_path, capsys):
    args = "--lora", "--text", text_file, "--length", 24, "--checkpoint", tmp_path / "run"
    tuned, _ = train_only(*args, "--steps", 4, "--batch-size", 1)
    seen = losses(capsys.readouterr().out)
    assert seen[4] < seen[3] < seen[2] < seen[1]  # The text fills one row, so each batch is alike.
    _, adapters, base = nnx.split(tuned, nnx.LoRAParam, ...)
    assert_same_bits(jax.tree.leaves(base), jax.tree.leaves(nnx.state(model)))
    assert all(np.any(x) for x in jax.tree.leaves(adapters))

    restored, _ = train_only(*args, "--steps", 4, "--batch-size", 1)
    assert_same_bits(nnx.state(restored), nnx.state(tuned))
    with pytest.raises(SystemExit, match="saved with batch_size=1, but this run has 2"):
        train_only(*args, "--batch-size", 2)


def test_lora_on_quantized_layers_learns_generates_and_merges(text_file, tmp_path, capsys):
    args = "--lora", "--quantize", "nf4", "--text", text_file, "--length", 24, "--batch-size", 1
    tuned, _ = run(*args, "--steps", 3, "--merge", tmp_path / "merged.safetensors")
    output = capsys.readouterr().out
    seen = losses(output)
    assert seen[3] < seen[2] < seen[1] and "After 3 steps" in output
    stored = tuned.layers.mlp.up_proj.base_module.kernel.get_value()
    assert 8 * stored.nbytes < 4.2 * stored.size

    merged = load_file(tmp_path / "merged.safetensors")
    assert {x.dtype.name for x in merged.values()} == {"bfloat16"}
    weights = {name.removeprefix("model."): x.astype(np.float32) for name, x in merged.items()}
    tokens = np.arange(24)[None]
    logits = lambda model: jax.jit(SmolLM2.__call__)(jms.dequantize(model), tokens)[0]
    expected, untrained = logits(tuned), logits(train.quantized(example.SMALL, "nf4"))
    merged_error = error(jax.jit(pretrained.smollm2_logits)(weights, tokens), expected)
    assert merged_error < min(0.01, 0.2 * error(untrained, expected))


def test_calibration_is_used_and_survives_a_resume(text_file, tmp_path, monkeypatch):
    # Calibration runs the model about a hundred times, so a narrow one stands in for the real one.
    tiny = Size(layers=1, vocabulary=2048, width=16, hidden=16, head_width=16, kv_heads=1)
    narrow = lambda x: x.astype(jnp.bfloat16)
    weights = jax.jit(lambda: jax.tree.map(narrow, SmolLM2(tiny, nnx.Rngs(0))))
    monkeypatch.setattr(example, "load", lambda _: weights())
    reports, trained_with = [], []

    def calibrate(*args, real=jms.calibrate, **kwargs):
        reports.append(real(*args, **kwargs))
        return reports[-1]

    def autocast(*args, real=jms.autocast, **kwargs):
        trained_with.append(real(*args, **kwargs))
        return trained_with[-1]

    monkeypatch.setattr(jms, "calibrate", calibrate)
    monkeypatch.setattr(jms, "autocast", autocast)
    args = "--text", text_file, "--length", 17, "--batch-size", 1, "--checkpoint", tmp_path / "run"
    for _ in range(2):
        model, _ = train_only(*args, "--steps", 1, "--calibrate", "mixed_float8_rowwise")

    (report,) = reports
    assert report.policy_error > 0.05 >= report.error and 0 < report.share < 1
    batch = data.Examples(np.zeros((1, 17), np.int32), np.ones((1, 17), bool))
    assert [loss.plan(model, batch).shares for loss in trained_with] == [report.shares] * 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--steps -1", "--steps must be above -1"),
        ("--learning-rate nan", "--learning-rate must be above 0"),
        ("--tolerance 0.1", "--tolerance needs --calibrate"),
        ("--length 8", "--length needs --text"),
        ("--calibrate mixed", "--calibrate: invalid choice"),
        ("--target h1000", "--target: .*h100"),
        ("--quantize nf4", "--quantize needs --lora"),
        ("--lora --merge missing/file", "--merge must name a file"),
        ("--memory lots", "--memory: .*lots"),
        ("--text missing.txt", "--text: .*missing.txt"),
        ("--text text.txt", r"--text: The text has \d+ tokens, but one row needs 128"),
        ("--lora --checkpoint text.txt", "--checkpoint: .*text.txt"),
    ],
)
def test_bad_arguments_are_named(args, message, text_file, monkeypatch, capsys):
    monkeypatch.chdir(text_file.parent)
    with pytest.raises(SystemExit) as stop:
        run(*args.split())
    assert re.search(message, f"{stop.value} {capsys.readouterr().err}")
