"""`calibrate` on SmolLM2: the share of 8-bit FLOPs, the error on other batches, and the time."""

import time

import jax
import optax

import jmp_scale as jms
from benchmarks import pretrained
from benchmarks.accuracy import exactly
from benchmarks.harness import cold, show
from jmp_scale._cli.corpus import read_text

OTHER_BATCHES = 4


def error(actual, expected):
    return float(optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected))


def main(text=None):
    loss, params = pretrained.smollm2_loss, pretrained.smollm2()
    ids, *others = pretrained.tokens(
        pretrained.SMOLLM2, read_text(text), (1 + OTHER_BATCHES, 2, 64)
    )
    rows = []
    for tolerance in (0.05, 0.15):
        start = time.perf_counter()
        options = {"policy": "mixed_float8_rowwise", "tolerance": tolerance}
        report, seconds = cold(jms.calibrate, loss, params, ids, **options)
        wall = time.perf_counter() - start
        print(f"\n{report}", flush=True)
        mixed, exact = (jax.jit(jax.grad(f)) for f in (report.autocast(loss), exactly(loss)))
        errors = ", ".join(f"{error(mixed(params, x), exact(params, x)):.1%}" for x in others)
        figures = f"{report.share:.1%}", f"{report.error:.1%}", errors
        rows.append((f"{tolerance:.0%}", *figures, round(wall), round(seconds)))
    header = ("tolerance", "in 8 bits", "error", "on other batches", "seconds", "CPU seconds")
    show(f"{pretrained.SMOLLM2}, row-wise float8, 2x64 tokens", header, rows)
