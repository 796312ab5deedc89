"""Timing shared by the benchmarks: contenders take turns, and results are ratios."""

import os
import platform
import time
from pathlib import Path

import jax
import numpy as np

from jmp_scale._common.report import table
from jmp_scale._matmul.backends.cpu import has_bfloat16
from jmp_scale._targets.api import planned_bytes


def hardware():
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
        name = f"{names[0]}, {len(names)} cores" if names else platform.processor()
        name += f", {'with' if has_bfloat16() else 'no'} bfloat16 instructions"
    return f"{name}; jax {jax.__version__}; Python {platform.python_version()}"


def on_accelerator():
    return jax.default_backend() != "cpu"


class Stepper:
    """Calls a compiled `step(carry, *args) -> carry` on its own donated carry."""

    def __init__(self, step, carry, *args):
        # The carry goes in flat, as jmp's loss scale cannot pass through `lower`.
        leaves, tree = jax.tree.flatten(carry)
        flat = lambda leaves, *args: jax.tree.leaves(step(tree.unflatten(leaves), *args))
        self.carry, self.args = [jax.numpy.array(leaf) for leaf in leaves], args
        self.compiled = jax.jit(flat, donate_argnums=0).lower(self.carry, *args).compile()

    def __call__(self):
        self.carry = jax.block_until_ready(self.compiled(self.carry, *self.args))

    @property
    def temporary_bytes(self):
        return self.compiled.memory_analysis().temp_size_in_bytes

    @property
    def peak_bytes(self):
        return planned_bytes(self.compiled.memory_analysis())


def interleave(contenders, rounds, warm_up=1, calls=1):
    """Returns each contender's times. The order is shuffled, so that drift hits all alike."""
    rng, names = np.random.default_rng(0), list(contenders)
    times = {name: [] for name in names}
    for _ in range(warm_up + rounds):
        for name in rng.permutation(names):
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: np.array(values[warm_up:]) for name, values in times.items()}


def cold(fun, *args, **kwargs):
    """Calls `fun` with JAX's caches empty. Returns its result, and the CPU seconds that it took.

    They include child processes, as the GPU compiler's assembler is one.
    """
    jax.clear_caches()
    start = sum(os.times()[:4])
    result = fun(*args, **kwargs)
    return result, sum(os.times()[:4]) - start


def spread(ratios):
    """The median ratio, with its quartiles."""
    low, median, high = np.percentile(ratios, [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def show(title, header, rows):
    print(f"\n{title}\n{table(header, rows)}", flush=True)


def race(title, contenders, rounds, calls=1):
    """Prints each contender's time and XLA's memory. The first is the yardstick."""
    times = interleave(contenders, rounds, calls=calls)
    base = next(iter(times))
    peak = contenders[base].peak_bytes
    rows = [
        (
            name,
            1000 * float(np.median(times[name])),
            spread(times[name] / times[base]),
            run.temporary_bytes / 2**20 if isinstance(run, Stepper) else None,
            f"{run.peak_bytes / peak:.2f}" if isinstance(run, Stepper) else None,
        )
        for name, run in contenders.items()
    ]
    show(title, ("", "ms", f"time over {base} (quartiles)", "temporary MiB", "peak ratio"), rows)
    return times
