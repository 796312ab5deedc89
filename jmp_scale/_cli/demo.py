"""`jmp-scale demo`: a character-level transformer, trained in float32 and in mixed precision."""

import argparse
import contextlib
import dataclasses
import functools
import json
import statistics
import textwrap
import time
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.console import Console
from rich.progress import Progress

import jmp_scale as jms
from jmp_scale._cli.corpus import BATCH, CONTEXT, Corpus, read_text
from jmp_scale._cli.model import Transformer
from jmp_scale._cli.savings import print_savings
from jmp_scale._common.report import printable, table
from jmp_scale._common.trees import PyTree
from jmp_scale._precision.policy import format_of

WIDTH, LAYERS, HEADS, LOOKBACK = 96, 2, 4, 4
TEMPERATURE = 0.6


class Trainer(NamedTuple):
    start: jax.stages.Wrapped  # From a key to the first state.
    step: jax.stages.Wrapped
    shapes: tuple[PyTree, ...]  # Of the step's arguments.
    rates: np.ndarray  # The learning rate at each step.


@dataclasses.dataclass(frozen=True)
class Result:
    program: Trainer
    params: PyTree
    validation_loss: float
    step_seconds: float
    skipped: int
    bytes_per_parameter: float  # Of weights, gradients and optimizer state.


def _model(corpus: Corpus, width: int | None = None) -> Transformer:
    return Transformer(len(corpus.alphabet), width or WIDTH, LAYERS, HEADS, CONTEXT, LOOKBACK)


@functools.cache  # Runs that differ only in their seed compile once.
def _program(model: Transformer, config: jms.Config, steps: int, learning_rate: float) -> Trainer:
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / 10, learning_rate, steps // 10, steps, learning_rate / 50
    )
    init, step = jms.make_train_step(config, model.loss, optax.adamw(schedule))
    example = np.zeros((BATCH, CONTEXT + 1), np.int32)
    start = jax.jit(lambda key: init(model.init(key, example[:, 1:])))
    shapes = start.eval_shape(jax.random.key(0)), example
    rates = np.asarray(schedule(jnp.arange(steps)))
    return Trainer(start, jax.jit(step, donate_argnums=0), shapes, rates)


# In float32, so that all policies are judged alike.
_validate = jax.jit(Transformer.loss, static_argnums=0)


def train(
    corpus: Corpus,
    policy: str,
    steps: int,
    *,
    per_matmul_scale: bool = False,
    master_bits: int = 32,
    moment_bits: int = 32,
    learning_rate: float = 5e-3,
    seed: int = 0,
    width: int | None = None,
    on_step: Callable[[dict[str, Any]], None] | None = None,
) -> Result:
    """Trains from scratch. One seed gives every policy the same start and the same batches."""
    model, rng = _model(corpus, width), np.random.default_rng(seed)
    chosen = jms.get_policy(policy)
    half = "float16" if chosen.compute_dtype == jnp.float16 else "bfloat16"
    config = jms.Config.preset(
        policy,
        per_matmul_scale=per_matmul_scale or chosen.per_matmul_scale,
        param_dtype=half if master_bits < 32 else "float32",
        master_bits=master_bits,
        moment_bits=moment_bits,
    )
    program = _program(model, config, steps, learning_rate)
    compiled = program.step.lower(*program.shapes).compile()  # So that no step's time includes it.
    state, seconds = program.start(jax.random.key(seed)), []
    for i in range(steps):
        batch = corpus.batch(rng)
        start = time.perf_counter()
        state, metrics = compiled(state, batch)
        metrics = {name: value.item() for name, value in jax.device_get(metrics).items()}
        seconds.append(time.perf_counter() - start)
        is_due = i == steps - 1 or (on_step and i % max(steps // 20, 1) == 0)
        params = jms.cast_to_full(state.params) if is_due else None
        validation_loss = float(_validate(model, params, corpus.validation)) if is_due else None
        if on_step is None:
            continue
        on_step(
            {
                "step": i,
                "loss": metrics["loss"],
                "val_loss": validation_loss,
                # A skipped step does not advance the schedule.
                "learning_rate": float(program.rates[metrics["applied"] - metrics["finite"]]),
                "loss_scale": metrics["previous_scale"],
                "skipped": metrics["skipped"],
                "grad_norm": metrics["grad_norm"] if metrics["finite"] else None,
                "throughput": BATCH * CONTEXT / seconds[-1],
            }
        )
    assert validation_loss is not None
    size = optax.tree.size(params)
    held = sum(x.nbytes for x in jax.tree.leaves(state)) / size
    gradient = 2 if config.param_dtype == "bfloat16" else 4
    median = statistics.median(seconds)
    return Result(program, params, validation_loss, median, metrics["skipped"], held + gradient)


def sample(corpus: Corpus, params: PyTree, length: int = 300) -> str:
    def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jnp.asarray(_model(corpus).apply(params, window[None]))[0, -1]
        token = jax.random.categorical(key, logits / TEMPERATURE).astype(window.dtype)
        return jnp.append(window[1:], token), token

    keys = jax.random.split(jax.random.key(0), length)
    _, tokens = jax.lax.scan(extend, jnp.asarray(corpus.validation[0, :-1]), keys)
    text = "".join(corpus.alphabet[token] for token in np.asarray(tokens))
    return "\n".join(textwrap.fill(printable(line.expandtabs()), 80) for line in text.split("\n"))


def _open_log(args: argparse.Namespace) -> contextlib.AbstractContextManager[IO[str] | None]:
    if args.log is None:
        return contextlib.nullcontext()
    if args.text is not None and args.log.exists() and args.log.samefile(args.text):
        raise ValueError("--log names the text to train on, and would overwrite it.")
    return args.log.open("w", buffering=1)


def run(args: argparse.Namespace) -> int:
    corpus = Corpus.of(read_text(args.text))
    options = {"learning_rate": args.learning_rate, "seed": args.seed}
    if args.policy == "float32" and args.master_bits < 32:
        raise ValueError("--master-bits stores 16-bit weights, so it needs a mixed --policy.")
    widths = {"master_bits": args.master_bits, "moment_bits": args.moment_bits}
    results = {}
    with _open_log(args) as log, Progress(console=Console(stderr=True)) as progress:
        for policy in dict.fromkeys([args.policy, "float32"]):
            is_chosen = policy == args.policy
            scaled = is_chosen and args.per_matmul_scale
            name = f"mixed ({format_of(jms.get_policy(policy))})" if policy == "mixed" else policy
            name += ", per-matmul scale" if scaled else ""
            bits = {key: n for key, n in widths.items() if is_chosen and n < 32}
            name += "".join(f", {key}={n}" for key, n in bits.items())
            task = progress.add_task(name, total=args.steps)

            def on_step(record: dict[str, Any], task: Any = task, write: bool = is_chosen) -> None:
                progress.advance(task)
                if log and write:
                    print(json.dumps(record), file=log)

            results[name] = train(
                corpus,
                policy,
                args.steps,
                per_matmul_scale=scaled,
                on_step=on_step,
                **options,
                **bits,
            )
    rows = [
        (
            *(name, f"{r.validation_loss:.4f}", f"{1000 * r.step_seconds:.1f} ms", r.skipped),
            f"{r.bytes_per_parameter:.2f}",
        )
        for name, r in results.items()
    ]
    header = ("policy", "validation loss", "step time", "skipped steps", "bytes a parameter")
    print(table(header, rows))
    if jax.default_backend() == "cpu":
        print("\nA CPU gains speed only with bfloat16 instructions, and never in float16.")
    name, chosen = next(iter(results.items()))
    print(f"\nA sample from the {name} model:\n\n{sample(corpus, chosen.params)}")
    if args.policy != "float32":
        steps = {name: (r.program.step, *r.program.shapes) for name, r in results.items()}
        print_savings(steps, args.policy)
    return 0
