"""What fusing attention and the loss saves and costs, compiled for an H100. Nothing is run.

`python -m benchmarks.attention [PART...]` picks among the parts.
"""

import argparse
import bisect
import functools

import jax
import numpy as np

from benchmarks import compiled, models
from benchmarks.compiled import BY_HAND, EXPERT, GIB, TRANSFORMERS, verdict
from benchmarks.harness import cold, show
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import named

TARGET, COMPILE_TIME = "h100", 2.0
CONTENDERS = ("float32", BY_HAND, EXPERT, "bfloat16")
LENGTHS = (2048, 8192, 32768)
# Neighbours are at most 12.5% apart.
CONTEXTS = sorted({n << shift for n in range(8, 16) for shift in range(11, 18)})


def layer(contender, context):
    return compiled.gradient(models.CausalLayer(context=context), contender, TARGET)


def growth():
    lines = []
    for contender in CONTENDERS:
        sizes = [layer(contender, n).temporary_bytes / GIB for n in LENGTHS]
        lines.append((contender, *sizes, np.polyfit(np.log(LENGTHS), np.log(sizes), 1)[0]))
    header = ("", *(f"{n:,} tokens" for n in LENGTHS), "exponent (1 is linear)")
    show("growth: temporary GiB for CausalLayer's gradient (compiled, not run)", header, lines)


def fitting(contender):
    """The longest of `CONTEXTS` that fits, and the next. Guessing keeps the compiles few."""
    reports = {n: layer(contender, n) for n in LENGTHS}
    room = reports[LENGTHS[0]].usable_bytes
    while True:
        low = max(n for n, report in reports.items() if report.fits)
        high = min((n for n, report in reports.items() if not report.fits), default=None)
        untried = [n for n in CONTEXTS if low < n < (high or np.inf)]
        if not untried:
            return low, high
        nearest = sorted(reports, key=lambda n: abs(np.log(reports[n].peak_bytes / room)))[:2]
        line = np.polyfit(np.log([reports[n].peak_bytes for n in nearest]), np.log(nearest), 1)
        guess = np.exp(np.polyval(line, np.log(room)))
        context = untried[max(0, bisect.bisect(untried, guess) - 1)]
        reports[context] = layer(contender, context)


def longest():
    lines = []
    for contender in CONTENDERS:
        cells = ((n, n and layer(contender, n).peak_bytes / GIB) for n in fitting(contender))
        lines.append((contender, *(x for cell in cells for x in cell)))
    header = ("", "tokens that fit", "peak GiB", "tokens that do not", "peak GiB")
    show("longest: CausalLayer's gradient on one h100 (compiled, not run)", header, lines)


def compile_seconds(model, contender, target):
    if target != "cpu":
        return compiled.timed_gradient(model, contender, target)[1]
    step, args = jax.value_and_grad(compiled.CONTENDERS[contender](model)), models.shapes_of(model)
    with jax.default_device("cpu"):
        return cold(lambda: jax.jit(step).lower(*args).compile())[1]


def compile_time():
    lines = []
    for target in (TARGET, "cpu"):
        compile_seconds(models.small(models.ResNet), "bfloat16", target)  # Loads the compiler.
        for name in TRANSFORMERS:
            timed = functools.partial(compile_seconds, models.MODELS[name](), target=target)
            seconds = {c: None if (c, target) == (EXPERT, "cpu") else timed(c) for c in CONTENDERS}
            ratio = seconds["bfloat16"] / seconds["float32"]
            judged = ratio, COMPILE_TIME, verdict([ratio], [COMPILE_TIME])
            lines.append((target, name, *seconds.values(), *judged))
    header = ("target", "model", *CONTENDERS, "bfloat16 over float32", "at most", "")
    show("compile_time: CPU seconds to trace, lower and compile a gradient", header, lines)


PARTS = {part.__name__: part for part in (growth, longest, compile_time)}


def main(parts=tuple(PARTS)):
    if missing := missing_compiler(named(TARGET)):
        print(f"\nattention: left out. {missing}")
        return
    for name in parts:
        PARTS[name]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {tuple(PARTS)}")
    main(args.parts or PARTS)
