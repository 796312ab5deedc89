"""Time to trace, lower and compile, from cold caches."""

import jax
import numpy as np

import jmp_scale as jms
from benchmarks import update, workloads
from benchmarks.harness import interleave, show, spread


def compile_times(programs, rounds):
    def cold(fun, args):
        jax.clear_caches()
        jax.jit(fun).lower(*args).compile()

    contenders = {name: lambda p=program: cold(*p) for name, program in programs.items()}
    times = interleave(contenders, rounds, warm_up=0)
    base = next(iter(times.values()))
    return [(name, float(np.median(t)), spread(t / base)) for name, t in times.items()]


def autocast(depths=(6, 12, 24)):
    rows = []
    for layers in depths:
        work = workloads.transformer(width=256, layers=layers, batch=8, context=128)
        modes = {"float32": work.loss}
        modes |= {d: jms.autocast(work.loss, f"mixed_{d}") for d in ("bfloat16", "float16")}
        programs = {k: (jax.value_and_grad(f), (work.params, work.batch)) for k, f in modes.items()}
        rows += [(layers, *row) for row in compile_times(programs, rounds=3)]
    show("Compiling a transformer's gradient", ("layers", "", "s", "over float32"), rows)


def guard():
    rows = []
    for count, rounds in ((500, 5), (5000, 1)):
        params = update.leaves(count, 256)
        args = lambda tx, params=params: ((params, jax.eval_shape(tx.init, params)), params)
        programs = {
            "AdamW alone": (update.plain(update.ADAMW), args(update.ADAMW)),
            "jmp_scale apply_gradients": (update.fused, args(update.GUARDED)),
            "jmp_scale tx.update": (update.plain(update.GUARDED), args(update.GUARDED)),
        }
        if count == 500:  # At 5,000 leaves it takes several minutes.
            programs["clip + AdamW, unguarded"] = update.plain(update.CLIPPED), args(update.CLIPPED)
        rows += [(count, *row, 1000 * row[1] / count) for row in compile_times(programs, rounds)]
    show("Compiling the update", ("leaves", "", "s", "over AdamW alone", "ms a leaf"), rows)


def main():
    autocast()
    guard()
