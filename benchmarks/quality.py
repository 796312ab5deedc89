"""Validation loss after training in each mode, over float32's. It needs a text file."""

from pathlib import Path

import numpy as np

from benchmarks.harness import show
from jmp_scale._cli.corpus import Corpus, read_text
from jmp_scale._cli.demo import WIDTH, train

MODES = {
    "float32": {"policy": "float32"},
    "float16": {"policy": "mixed_float16"},
    "bfloat16": {"policy": "mixed_bfloat16"},
    "float16, per-matmul": {"policy": "mixed_float16", "per_matmul_scale": True},
    "float8": {"policy": "mixed_float8"},
}
RECIPES = {
    "float32": {"policy": "float32"},
    "float8": {"policy": "mixed_float8"},
    "row-wise float8": {"policy": "mixed_float8_rowwise"},
    "int8": {"policy": "mixed_int8"},
    "MXFP8": {"policy": "mixed_mxfp8"},
    "NVFP4": {"policy": "mixed_nvfp4"},
}


def compare(modes, text, width, steps):
    corpus, rows = Corpus.of(read_text(text)), []
    for name, mode in modes.items():
        runs = [train(corpus, steps=steps, width=width, seed=seed, **mode) for seed in range(3)]
        losses = [run.validation_loss for run in runs]
        gap = np.mean(losses) / (rows[0][2] if rows else np.mean(losses)) - 1
        each = " ".join(f"{loss:.4f}" for loss in losses)
        rows.append((name, each, np.mean(losses), f"{gap:+.2%}", sum(r.skipped for r in runs)))
    title = f"Quality: width {width}, {steps} steps on {text or 'the default text'}"
    show(title, ("", "three seeds", "mean", "over float32", "skipped"), rows)


def main(text: Path | None = None):
    compare(MODES, text, WIDTH, steps=800)
    compare(RECIPES, text, width=64, steps=300)  # Smaller, as a CPU emulates them slowly.
