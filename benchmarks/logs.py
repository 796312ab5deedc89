"""`jmp-scale analyze` on large logs: the whole command's time and peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import show

FIELDS = ("step", "loss", "val_loss", "learning_rate", "loss_scale", "skipped", "grad_norm")


def write(path, count):
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        if path.suffix == ".csv":
            print(*FIELDS, sep=",", file=file)
        for step in range(count):
            loss = 1 + (step + 1) ** -0.2 + 0.05 * rng.normal()
            row = (step, loss, None if step % 100 else loss, 3e-4, 65536.0, 0, rng.random())
            if path.suffix == ".csv":
                print(*("" if x is None else x for x in row), sep=",", file=file)
            else:
                print(json.dumps(dict(zip(FIELDS, row, strict=True))), file=file)


def analyze(path):
    start = time.perf_counter()
    command = [sys.executable, "-m", "jmp_scale", "analyze", path]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024  # MiB on Linux


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("csv", "jsonl"):
            for count in (1000, 250_000, 1_000_000, 2_000_000):
                write(path := Path(folder, f"log.{suffix}"), count)
                rows.append((suffix, f"{count:,}", *analyze(path)))
    show("Analysing a log of 7 columns", ("format", "rows", "s", "peak MiB"), rows)
