"""What `master_bits` and `moment_bits` save, and what they cost in quality.

`python -m benchmarks.state [PART...] [--text FILE]` picks among the parts.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_scale as jms
from benchmarks import models
from benchmarks.compiled import via_update
from benchmarks.harness import show
from jmp_scale._cli.corpus import Corpus, read_text
from jmp_scale._cli.demo import train
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import named

PARTS = ("update", "largest", "training", "fine_tuning")
NARROW = {
    "24 and 8 bits": {"master_bits": 24, "moment_bits": 8},
    "16 and 8 bits": {"master_bits": 16, "moment_bits": 8},
}
ADAMW = optax.adamw(1e-3)


def as_dtype(shapes, dtype):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), shapes)


def update(target):
    """Memory and traffic of the update alone, in bytes for each parameter."""
    shapes = [jax.ShapeDtypeStruct((2048, 2048), jnp.float32)] * 8
    guarded = functools.partial(jms.with_loss_scale, ADAMW, max_norm=1.0)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
    contenders = [
        ("float32 optax, clipped", clipped, via_update, "float32"),
        ("float32 optax, not clipped", ADAMW, via_update, "float32"),
        ("32 and 32 bits", guarded(), jms.apply_gradients, "bfloat16"),
        *((n, guarded(**bits), jms.apply_gradients, "bfloat16") for n, bits in NARROW.items()),
        ("24 and 8 bits, tx.update", guarded(**NARROW["24 and 8 bits"]), via_update, "bfloat16"),
    ]
    rows, size = [], sum(x.size for x in shapes)
    for name, tx, route, dtype in contenders:
        params = as_dtype(shapes, dtype)
        args = params, jax.eval_shape(tx.init, params), params
        step = lambda params, state, grads, tx=tx, route=route: route(tx, grads, state, params)
        report = jms.estimate(step, *args, target=target, donate_argnums=(0, 1))
        held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args))
        moved = report.bytes_moved / size
        ratio = moved / (rows[0][3] if rows else moved)
        rows.append((name, held / size, report.temporary_bytes / size, moved, ratio))
    title = f"AdamW's update on {target}, in bytes a parameter (compiled)"
    show(title, ("", "held", "temporary", "moved", "moved over float32"), rows)


def plain_step(model, dtype):
    loss = models.loss_of(model, dtype)

    def step(state, batch):
        params, moments = state
        return via_update(ADAMW, jax.grad(loss)(params, batch), moments, params)

    return lambda params: (params, ADAMW.init(params)), step


def our_step(model, bits):
    config = jms.Config.preset("bfloat16", param_dtype="bfloat16", **bits)
    return jms.make_train_step(config, models.loss_of(model), ADAMW)


def deepest(build):
    """The most layers with which a step fits, and the parameters that the model then has."""

    @functools.cache
    def compiled(layers):
        model = models.Scanned(layers=layers, width=4096, batch_size=1)
        (variables, batch), (init, step) = models.shapes_of(model), build(model)
        state = jax.eval_shape(init, variables)
        report = jms.estimate(step, state, batch, target="h100", donate_argnums=0)
        return report, sum(x.size for x in jax.tree.leaves(variables))

    # Memory is nearly linear in the depth, so a line through two depths lands beside the answer.
    low, high = compiled(4)[0], compiled(8)[0]
    layers = 8 + 4 * (high.usable_bytes - high.peak_bytes) // (high.peak_bytes - low.peak_bytes)
    while not compiled(layers)[0].fits:
        layers -= 1
    while compiled(layers + 1)[0].fits:
        layers += 1
    return layers, compiled(layers)[1]


def largest():
    contenders = {
        "float32": functools.partial(plain_step, dtype=None),
        "bfloat16 by hand": functools.partial(plain_step, dtype=jnp.bfloat16),
        "24 and 8 bits": functools.partial(our_step, bits=NARROW["24 and 8 bits"]),
    }
    found = {name: deepest(build) for name, build in contenders.items()}
    rows = [
        (name, layers, size / 1e9, size / found["float32"][1], size / found["bfloat16 by hand"][1])
        for name, (layers, size) in found.items()
    ]
    title = "The deepest Scanned of width 4096 that fits one H100 at 2,048 tokens (compiled)"
    show(title, ("", "layers", "billion parameters", "over float32", "over by hand"), rows)


def training(text, width=64, steps=600):
    corpus, rows = Corpus.of(read_text(text)), []
    for name, bits in {"float32": {}, **NARROW}.items():
        policy = "mixed_bfloat16" if bits else "float32"
        runs = [train(corpus, policy, steps, width=width, seed=seed, **bits) for seed in range(3)]
        mean = np.mean([run.validation_loss for run in runs])
        each = " ".join(f"{run.validation_loss:.4f}" for run in runs)
        gap = mean / (float(rows[0][2]) if rows else mean) - 1
        rows.append((name, each, f"{mean:.5f}", f"{gap:+.2%}", runs[0].bytes_per_parameter))
    title = f"Training at width {width} for {steps} steps on {text or 'the default text'} (run)"
    show(title, ("", "three seeds", "mean", "over float32", "bytes a parameter"), rows)


def fine_tuning(text, steps=20, length=64):
    """All start from the same weights, rounded to bfloat16, and compute in float32."""
    from benchmarks import pretrained

    start = optax.tree.cast(pretrained.load_gpt2(), jnp.bfloat16)
    windows = pretrained.tokens(pretrained.GPT2, read_text(text), (steps + 8, 1, length))
    adamw = optax.adamw(1e-5)
    guarded = functools.partial(jms.with_loss_scale, adamw, jms.NoOpLossScale())
    contenders = {
        "float32": (adamw, jnp.float32),
        "plain bfloat16": (adamw, jnp.bfloat16),
        **{name: (guarded(**bits), jnp.bfloat16) for name, bits in NARROW.items()},
    }
    grad, loss = jax.jit(jax.grad(pretrained.gpt2_loss)), jax.jit(pretrained.gpt2_loss)
    validate = lambda params: float(loss(jms.cast_to_full(params), windows[steps:, 0]))
    before, rows = validate(start), []
    for name, (tx, dtype) in contenders.items():
        params = jax.tree.map(lambda x, dtype=dtype: jnp.array(x, dtype), start)
        state = jax.jit(tx.init)(params)
        route = via_update if tx is adamw else jms.apply_gradients
        step = jax.jit(functools.partial(route, tx), donate_argnums=(1, 2))
        for batch in windows[:steps]:
            grads = optax.tree.cast(grad(jms.cast_to_full(params), batch), dtype)
            params, state = step(grads, state, params)
        after = validate(params if tx is adamw else jms.master_weights(state, params))
        share = (before - after) / (before - (float(rows[0][1]) if rows else after))
        rows.append((name, f"{after:.4f}", f"{share:.0%}", f"{validate(params):.4f}"))
    title = (
        f"distilgpt2 at 1e-5, {steps} steps of {length} tokens, from a loss of {before:.4f} (run)"
    )
    show(title, ("", "validation loss", "share of float32's gain", "loss as stored"), rows)


def main(text: Path | None = None, parts=PARTS):
    for target in ("h100", "v5e") if {"update", "largest"} & set(parts) else ():
        if missing_compiler(named(target)):
            print(f"\nThe {target} is left out: its compiler is not installed.")
            continue
        if "update" in parts:
            update(target)
        if "largest" in parts and target == "h100":
            largest()
    if "training" in parts:
        training(text)
    if "fine_tuning" in parts:
        fine_tuning(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.state")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--text", type=Path, help="text to train on (default: the demo's)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {PARTS}")
    main(options.text, options.parts or PARTS)
