"""Time against memory under a budget, beside an expert's checkpoints. Nothing is run.

`python -m benchmarks.budget [PART...]` picks among the parts. "plot" redraws the manual's figure.
"""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jmp_scale as jms
from benchmarks import compiled, expert, llama, models
from benchmarks.compiled import EXPERT, GIB, pair, verdict
from benchmarks.harness import cold, show
from benchmarks.versus_expert import ROOMY, TARGET
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import named

PARTS = ("limits", "whole_step", "compile_time")
FIGURE = Path(__file__).parents[1] / "docs" / "time-against-memory.svg"
SMALL_STATE = {"master_bits": 24, "moment_bits": 8}


def gradient(model, contender, **options):
    return compiled.gradient(model, contender, TARGET, card=ROOMY, **options)


class Row(NamedTuple):
    """A budget that is a share of a baseline's memory, and the most time over that baseline's.

    The baseline is the expert that keeps these values, or with None, our default.
    """

    model: models.Model
    keep: str | None
    share: float
    time: float

    @property
    def label(self):
        baseline = f"the expert keeping {self.keep}" if self.keep else "our default"
        return f"{type(self.model).__name__}, {self.share} of {baseline}"

    def reports(self):
        options = {"keep": self.keep} if self.keep else {}
        base = gradient(self.model, EXPERT if self.keep else "bfloat16", **options)
        return gradient(self.model, "bfloat16", memory=int(self.share * base.temporary_bytes)), base

    def ratios(self):
        """The time over the baseline's, and the memory over the budget."""
        ours, base = self.reports()
        return ours.seconds / base.seconds, ours.temporary_bytes / base.temporary_bytes / self.share


ROWS = (
    *(
        Row(model, *limit)
        for model in (llama.Llama1B(), llama.Llama8B())
        for limit in (("attention", 1, 1.0), ("input", 1, 1.0), ("input", 0.7, 1.1))
    ),
    Row(models.Unrolled(layers=6), None, 0.5, 1.35),
    Row(models.VisionTransformer(), None, 0.5, 1.35),
    Row(models.UNet(), None, 0.5, 1.35),
)


def limits():
    lines = []
    for row in ROWS:
        figures, most = row.ratios(), (row.time, 1)
        costs = (x for r in row.reports() for x in (1000 * r.seconds, r.temporary_bytes / GIB))
        lines.append((row.label, pair(figures), pair(most), verdict(figures, most), *costs))
    header = ("budget", "ratio", "at most", "", "ms", "GiB", "baseline's ms", "baseline's GiB")
    show("Time over the baseline's / memory over the budget (compiled, not run)", header, lines)


def fine_tuning(model, loss, **options):
    """A whole step on bfloat16 parameters, and the shapes of its arguments."""
    tx = jms.with_loss_scale(optax.adamw(1e-5), max_norm=1.0, **options)

    def step(params, state, batch):
        value, grads = jms.value_and_scaled_grad(loss, state)(params, batch)
        return *jms.apply_gradients(tx, grads, state, params), value

    params, batch = models.shapes_of(model)
    params = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), params)
    return step, params, jax.eval_shape(tx.init, params), batch


def fitted_8b():
    """Full fine-tuning on 32,768 tokens in 72 GiB, and the CPU seconds that `fit` took."""
    model = llama.Llama8B(context=32768)
    loss = jms.autocast(models.loss_of(model), "mixed_bfloat16")
    step = fine_tuning(model, loss, **SMALL_STATE)
    return cold(jms.fit, *step, target=TARGET, memory="72 GiB", donate_argnums=(0, 1))


def whole_step():
    step, seconds = fitted_8b()
    print(f"\nLlama 8B on 32,768 tokens, fitted in {seconds:.0f} CPU seconds\n{step}")


def compile_time(layers=32):
    model = llama.Llama1B(layers=layers, is_scanned=False, batch_size=2)
    ours = functools.partial(jms.autocast, models.loss_of(model), "mixed_bfloat16")
    contenders = {
        "cast by hand, with 32-bit state": (models.loss_of(model, jnp.bfloat16), {}),
        "the default, with a small state": (ours(), SMALL_STATE),
        "a budget, with a small state": (ours(memory="8 GiB"), SMALL_STATE),
    }
    times = {}
    for name, (loss, state) in contenders.items():
        step = fine_tuning(model, loss, **state)
        options = {"target": TARGET, "memory": ROOMY, "donate_argnums": (0, 1)}
        _, times[name] = cold(jms.estimate, *step, **options)
    rows = [(name, x, x / next(iter(times.values()))) for name, x in times.items()]
    show(f"Compiling a step of {layers} unrolled layers", ("", "CPU seconds", "ratio"), rows)


def plot():
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    budgets = (2, 2.5, 4, 6, 10), (3, 4, 6, 8, 12, 18)
    for axes, model, sizes in zip(panels, (llama.Llama1B(), llama.Llama8B()), budgets, strict=True):
        ours = [gradient(model, "bfloat16", memory=f"{size} GiB") for size in sizes]
        theirs = [gradient(model, EXPERT, keep=keep) for keep in expert.KEPT]
        for label, style, reports in (
            ("autocast(memory=)", "o-", [*ours, gradient(model, "bfloat16")]),
            ("an expert's three checkpoints", "s", theirs),
        ):
            points = sorted((x.temporary_bytes / GIB, 1000 * x.seconds) for x in reports)
            axes.plot(*zip(*points, strict=True), style, label=label)
        title = f"{type(model).__name__}, {model.batch_size} x {model.context:,} tokens"
        axes.set(title=title, xlabel="temporary GiB", ylabel="roofline ms", xlim=0)
    panels[0].legend()
    figure.suptitle("A gradient, compiled for an H100 and not run")
    figure.savefig(FIGURE, metadata={"Date": None})


def main(parts=PARTS):
    missing = missing_compiler(named(TARGET))
    if missing:
        print(f"\nbudget: left out. {missing}")
        return
    for part in parts:
        globals()[part]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.budget")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}, plot")
    chosen = parser.parse_args().parts
    if not set(chosen) <= {*PARTS, "plot"}:
        parser.error(f"choose from {(*PARTS, 'plot')}, got {chosen}")
    main(chosen or PARTS)
