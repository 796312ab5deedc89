"""Validation loss after training in each mode, over float32's. It needs a text file."""

from pathlib import Path

import numpy as np

from benchmarks.harness import show
from jmp_scale._cli.demo import Corpus, read_text, train

MODES = {
    "float32": {"policy": "float32"},
    "float16": {"policy": "mixed_float16"},
    "bfloat16": {"policy": "mixed_bfloat16"},
    "float16, per-matmul": {"policy": "mixed_float16", "per_matmul_scale": True},
    "float8": {"policy": "mixed_float8"},
}


def main(text: Path | None = None, steps=800):
    corpus, rows = Corpus.of(read_text(text)), []
    for name, mode in MODES.items():
        runs = [train(corpus, steps=steps, seed=seed, **mode) for seed in range(3)]
        losses = [run.validation_loss for run in runs]
        gap = np.mean(losses) / (rows[0][2] if rows else np.mean(losses)) - 1
        each = " ".join(f"{loss:.4f}" for loss in losses)
        rows.append((name, each, np.mean(losses), f"{gap:+.2%}", sum(r.skipped for r in runs)))
    title = f"Quality: the demo's model, {steps} steps on {text or 'the default text'}"
    show(title, ("", "three seeds", "mean", "over float32", "skipped"), rows)
