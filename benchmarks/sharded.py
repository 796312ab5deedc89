"""What many cards exchange, beside an expert's step. Nothing is run.

`python -m benchmarks.sharded [PART...]` picks among the parts.
"""

import argparse
import functools
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jmp_scale as jms
from benchmarks import compiled, llama, models
from benchmarks.budget import SMALL_STATE, fine_tuning
from benchmarks.compiled import BY_HAND, CONTENDERS, EXPERT, GIB, exchanged, pair, verdict
from benchmarks.harness import cold, show
from benchmarks.versus_expert import ROOMY, TARGET
from jmp_scale._common.trees import path_name
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import named

PARTS = ("limits", "largest", "growth")
FULLY_SHARDED, TENSOR_PARALLEL, ONE_SEQUENCE = "fully sharded", "tensor parallel", "one sequence"
DATA_PARALLEL = "data parallel"


def _split_axis(layout, name, x):
    """The axis of a weight, or of its optimizer state, that is split between the cards."""
    name = name.rpartition("/")[2]
    if layout in (DATA_PARALLEL, ONE_SEQUENCE) or x.ndim < 2 or name.endswith("gain"):
        return None
    if layout == TENSOR_PARALLEL:
        return x.ndim - (2 if name in ("out", "down", "embedding") else 1)
    return x.ndim - (1 if name in ("out", "down", "embedding") else 2)  # Along the stream's width.


def placed(layout, cards, tree, batch):
    mesh = AbstractMesh((cards,), ("cards",), (AxisType.Auto,))

    def split(x, axis):
        fits = axis is not None and x.shape[axis] % cards == 0
        spec = jax.P(*[None] * axis, "cards") if fits else jax.P()
        return x.update(sharding=NamedSharding(mesh, spec))

    each = lambda path, x: split(x, _split_axis(layout, path_name(path), x))
    axis = {TENSOR_PARALLEL: None, ONE_SEQUENCE: 1}.get(layout, 0)
    return jax.tree.map_with_path(each, tree), split(batch, axis)


def like(tree, types):
    return jax.lax.with_sharding_constraint(tree, jax.tree.map(lambda x: x.sharding, types))


def with_stream(layout, model):
    """The model with the one constraint that a sharded program has: that on its embedded tokens."""
    specs = {TENSOR_PARALLEL: jax.P(), ONE_SEQUENCE: jax.P(None, "cards")}
    return model.clone(stream=specs.get(layout, jax.P("cards")))


@functools.cache
def gradient(layout, model, contender, cards=8, **options):
    params, batch = placed(layout, cards, *models.shapes_of(model))
    loss = CONTENDERS[contender](with_stream(layout, model), **options)

    def step(weights, batch):
        value, grads = jax.value_and_grad(loss)(weights, batch)
        return value, like(grads, params)

    return jms.estimate(step, params, batch, target=TARGET, memory=ROOMY)


class Row(NamedTuple):
    """One contender over another, with the most that its exchange and its memory may be."""

    layout: str
    model: models.Model
    ours: str
    over: str
    limits: tuple[float, float]
    fuse: str | None = None  # For the other contender.

    @property
    def label(self):
        other = f'fuse="{self.fuse}"' if self.fuse else self.over
        return f"{type(self.model).__name__}, {self.layout}, {self.ours} over {other}"

    def reports(self):
        if isinstance(self.model, models.Unrolled):
            return [compiled.sharded_step(self.model, x, TARGET) for x in (self.ours, self.over)]
        cost = functools.partial(gradient, self.layout, self.model)
        return cost(self.ours), cost(self.over, **({"fuse": self.fuse} if self.fuse else {}))

    def ratios(self):
        ours, other = self.reports()
        return exchanged(ours) / exchanged(other), ours.temporary_bytes / other.temporary_bytes


_8B = llama.Llama8B(batch_size=8, context=4096)
_LONG = llama.Llama1B(batch_size=1, context=32768)
ROWS = (
    Row(FULLY_SHARDED, _8B, "bfloat16", EXPERT, (1.0, 1.1)),
    Row(FULLY_SHARDED, _8B, "float8", "bfloat16", (0.7, 1.25)),
    Row(FULLY_SHARDED, models.Unrolled(), "bfloat16", BY_HAND, (1.05, 0.7)),
    Row(ONE_SEQUENCE, _LONG, "bfloat16", "bfloat16", (1.1, 0.5), fuse="off"),
    Row(TENSOR_PARALLEL, llama.Llama8B(), "bfloat16", EXPERT, (1.05, 1.1)),
)


def limits():
    lines = []
    for row in ROWS:
        figures, (ours, other) = row.ratios(), row.reports()
        costs = exchanged(ours) / GIB, ours.temporary_bytes / GIB, ours.seconds / other.seconds
        lines.append(
            (row.label, pair(figures), pair(row.limits), verdict(figures, row.limits), *costs)
        )
    header = ("work", "ratio", "at most", "", "GiB exchanged", "temporary GiB", "time ratio")
    show("Bytes exchanged / memory, on each of 8 cards (compiled, not run)", header, lines)


def fitted(model, cards):
    """A whole step with a small state, on 4,096 tokens for each card."""
    model = model.clone(batch_size=cards, context=4096)
    loss = jms.autocast(models.loss_of(with_stream(FULLY_SHARDED, model)), "mixed_bfloat16")
    step, *carry, batch = fine_tuning(model, loss, **SMALL_STATE)
    carry, batch = placed(FULLY_SHARDED, cards, carry, batch)

    def sharded(params, state, batch):
        *new, value = step(params, state, batch)
        return *like(new, carry), value

    return cold(jms.fit, sharded, *carry, batch, target=TARGET, donate_argnums=(0, 1))


def largest():
    step, seconds = fitted(llama.Llama70B(), 16)
    print(f"\nLlama 70B on 16 cards, fitted in {seconds:.0f} CPU seconds\n{step}")


def growth(counts=(8, 16, 64, 256)):
    lines = []
    for cards in counts:
        cost = fitted(llama.Llama8B(), cards)[0].estimate
        lines.append((cards, exchanged(cost) / GIB, cost.peak_bytes / GIB, 1000 * cost.seconds))
    header = ("cards", "GiB exchanged", "peak GiB", "roofline ms")
    show("Llama 8B, fully sharded, 4,096 tokens a card (compiled, not run)", header, lines)


def main(parts=PARTS):
    missing = missing_compiler(named(TARGET))
    if missing:
        print(f"\nsharded: left out. {missing}")
        return
    for part in parts:
        globals()[part]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    chosen = parser.parse_args().parts
    if not set(chosen) <= set(PARTS):
        parser.error(f"choose from {PARTS}, got {chosen}")
    main(chosen or PARTS)
