"""LoRA on quantized weights: its memory and time, compiled, and its error and loss, run.

`python -m benchmarks.frozen [PART...] [--text FILE]` picks among the parts.
"""

import argparse
import functools
import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_scale as jms
from benchmarks import llama, models
from benchmarks.compiled import GIB, verdict
from benchmarks.harness import show
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import named

PARTS = ("limits", "bitsandbytes", "held_out")
TARGET, RANK, MOST_TIME = "rtx4090", 16, 1.15
LIMITS = {(2, 2048): 8, (1, 81920): 22}  # The most GiB for so many rows of so many tokens.


def lora_loss(head_width, adapters, base, tokens):
    """Llama in bfloat16, with an adapter beside each of a layer's seven matrices."""

    def layer(x, weights):
        w, adapter = weights
        low_rank = lambda name, y: y @ adapter[name]["a"] @ adapter[name]["b"]
        times = lambda name, y: y @ w[name] + low_rank(name, y).astype(y.dtype)
        return llama.layer(head_width, None, x, w, times)

    x = base["Embed_0"]["embedding"][tokens[:, :-1]]
    x, _ = jax.lax.scan(layer, x, (base["layers"], adapters))
    logits = llama.rms_norm(x, base["gain"]) @ base["head"]["kernel"]
    return models.cross_entropy(logits, tokens[:, 1:])


def lora_step(model, format):
    """A whole step, and the shapes of its arguments."""
    variables, tokens = models.shapes_of(model)
    base = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), variables["params"])
    floats = lambda *shape: jax.ShapeDtypeStruct((model.layers, *shape), jnp.float32)
    adapters = {
        name: {"a": floats(w.shape[1], RANK), "b": floats(RANK, w.shape[2])}
        for name, w in base["layers"].items()
        if w.ndim == 3
    }
    base = jms.quantize(base, format, exempt=("Embed_0", "head")) if format else base
    loss = jms.autocast(functools.partial(lora_loss, model.head_width), "mixed_bfloat16")
    tx = jms.with_loss_scale(optax.adamw(1e-4), max_norm=1.0)

    def step(adapters, state, base, tokens):
        value, grads = jms.value_and_scaled_grad(loss, state)(adapters, base, tokens)
        return *jms.apply_gradients(tx, grads, state, adapters), value

    return step, adapters, jax.eval_shape(tx.init, adapters), base, tokens


def fitted(rows, tokens, format, memory, target=TARGET):
    step = lora_step(llama.Llama8B(batch_size=rows, context=tokens), format)
    return jms.fit(*step, target=target, memory=memory, donate_argnums=(0, 1)).estimate


def beside_bfloat16(target):
    """At 2 x 2,048 tokens. The bfloat16 base gets as much room as the NF4 one has beside it."""
    ours = fitted(2, 2048, "nf4", f"{LIMITS[2, 2048]} GiB", target)
    _, *args = lora_step(llama.Llama8B(batch_size=2, context=2048), None)
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args))
    room = LIMITS[2, 2048] * GIB - (ours.peak_bytes - ours.temporary_bytes)
    return ours, fitted(2, 2048, None, held + room, target)


def limits(_):
    missing = missing_compiler(named(TARGET))
    if missing:
        print(f"\nfrozen: its limits are left out. {missing}")
        return
    lines = []
    for target in (TARGET, "h100"):
        ours, wide = beside_bfloat16(target)
        figures = ours.peak_bytes / GIB, ours.seconds / wide.seconds
        judged = verdict(figures, (LIMITS[2, 2048], MOST_TIME))
        lines.append((target, "2 x 2,048", *figures, judged, 1000 * ours.seconds, 0))
    long = fitted(1, 81920, "nf4", f"{LIMITS[1, 81920]} GiB")
    peak = long.peak_bytes / GIB
    judged = verdict([peak], [LIMITS[1, 81920]])
    lines.append(
        (TARGET, "1 x 81,920", peak, None, judged, 1000 * long.seconds, long.host_bytes / GIB)
    )
    header = ("card", "tokens", "peak GiB", "time over bfloat16", "", "ms", "host GiB")
    show("LoRA on Llama 8B in NF4 (compiled, not run)", header, lines)


def bitsandbytes(_):
    if not importlib.util.find_spec("bitsandbytes"):
        print("\nfrozen: bitsandbytes is not installed, so that comparison is left out.")
        return
    import torch
    from bitsandbytes import functional

    from benchmarks import pretrained
    from jmp_scale._precision.codes import NF4_LEVELS

    weights = {"normal, 1,024 x 1,024": np.random.default_rng(0).normal(size=(1024, 1024))}
    weights |= {k: v for k, v in pretrained.smollm2().items() if "s.10." in k and v.ndim == 2}
    lines = []
    for name, matrix in weights.items():
        matrix = np.array(matrix, np.float32)  # Outputs by inputs, as torch has it.
        packed, state = functional.quantize_4bit(
            torch.tensor(matrix), blocksize=64, quant_type="nf4", compress_statistics=True
        )
        theirs = functional.dequantize_4bit(packed, state).numpy()
        ours = jms.dequantize(jms.quantize(matrix.T)).T
        errors = [np.linalg.norm(x - matrix) / np.linalg.norm(matrix) for x in (ours, theirs)]
        lines.append((name, *(f"{x:.4f}" for x in errors)))
    show("NF4's relative error (run)", ("matrix", "ours", "bitsandbytes"), lines)
    print("The levels differ by at most", np.abs(NF4_LEVELS - state.code.numpy()).max())


def held_out(text, steps=40, length=128, held=16):
    """SmolLM2's loss on the last rows of a text, before and after LoRA on the other rows."""
    if text is None:
        print("\nfrozen: the loss on held-out text needs --text FILE.")
        return
    from flax import nnx

    from examples.smollm2 import data, train
    from examples.smollm2.model import Size, add_lora, load, merge_lora

    rows = data.from_text(data.load_tokenizer(Size().vocabulary), text.read_text(), length)
    seen, unseen = (data.Examples(*(x[s] for x in rows)) for s in (np.s_[:-held], np.s_[-held:]))
    evaluate = jax.jit(jms.autocast(train.loss_fn, "mixed_bfloat16"))
    loss = lambda model: f"{evaluate(model, unseen):.3f}"
    lines = []
    for format in (None, "int8", "nf4"):
        model = train.quantized(Size(), format) if format else load(Size())
        before = loss(model)
        add_lora(model, RANK, nnx.Rngs(0))
        optimizer, step = train.lora_optimizer(model, 1e-3), train.make_step("mixed_bfloat16")
        for number in range(steps):
            step(model, optimizer, data.batch_at(seen, number, 2))
        merge_lora(merged := jms.dequantize(model))
        lines.append((format or "bfloat16", before, loss(model), loss(merged)))
    header = ("layers", "before", f"after {steps} steps", "merged")
    show("SmolLM2's loss on held-out text (run)", header, lines)


def main(parts=PARTS, text=None):
    for part in parts:
        globals()[part](text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frozen")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--text", type=Path, metavar="FILE")
    args = parser.parse_args()
    if not set(args.parts) <= set(PARTS):
        parser.error(f"choose from {PARTS}, got {args.parts}")
    main(args.parts or PARTS, args.text)
