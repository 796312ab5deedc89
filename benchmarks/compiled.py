"""What the GPU and TPU compilers make of our programs, beside their limits. Nothing is run.

`python -m benchmarks.compiled [ROW...] [--models NAME...] [--small]` picks among them.
"""

import argparse
import functools
import itertools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import jmp_scale as jms
from benchmarks import expert, models
from benchmarks.harness import cold, show
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import named

GIB = 2**30
BY_HAND, EXPERT = "bfloat16 by hand", "an expert's rewrite"
TRANSFORMERS = ("Unrolled", "Scanned")
CORE = (*TRANSFORMERS, "ResNet")
OTHERS = ("VisionTransformer", "UNet")
GUARD_PASSES, GUARD_CONDITIONALS = 8.1, 1


def _ours(policy, **options):
    return lambda model, **more: jms.autocast(models.loss_of(model), policy, **options, **more)


CONTENDERS = {
    "float32": models.loss_of,
    BY_HAND: lambda model: models.loss_of(model, jnp.bfloat16),
    EXPERT: expert.loss_of,
    "bfloat16": _ours("mixed_bfloat16"),
    "float16": _ours("mixed_float16"),
    "float16 per matmul": _ours("mixed_float16", per_matmul_scale=True),
    "float8": _ours("mixed_float8"),
}


class Row(NamedTuple):
    """One contender over another, with the most that its memory and its bytes moved may be."""

    target: str
    model: str
    ours: str
    over: str
    memory: float | None = None
    moved: float | None = None
    remat: bool = False
    recompute: str | None = None
    fuse: str | None = None  # For both contenders.

    @property
    def shared(self):
        return {"fuse": self.fuse} if self.fuse else {}

    @property
    def options(self):
        return self.shared | ({"recompute": self.recompute} if self.recompute else {})

    @property
    def label(self):
        return ", ".join([self.ours, *(f"{key}={value}" for key, value in self.options.items())])


ROWS = {
    "bfloat16": [
        Row("h100", "Scanned", "bfloat16", BY_HAND, 0.4, 1.0),
        Row("h100", "Unrolled", "bfloat16", BY_HAND, 0.7, 1.0),
        Row("h100", "Unrolled", "bfloat16", BY_HAND, 0.55, recompute="matmuls"),
        Row("h100", "CausalLayer", "bfloat16", BY_HAND, 0.35, 1.05),
        Row("h100", "ResNet", "bfloat16", BY_HAND, 1.2, 1.1),
        Row("h100", "UNet", "bfloat16", BY_HAND, moved=1.1),
    ],
    "tpu": [Row("v5p", "Unrolled", "bfloat16", BY_HAND, 0.7, 0.7)],
    "float16": [
        *(Row("h100", name, "float16", "float32", 0.85, 0.85) for name in CORE),
        *(Row("h100", name, "float16", "float32") for name in OTHERS),
    ],
    "per-matmul": [Row("h100", name, "float16 per matmul", "float16", moved=1.25) for name in CORE],
    "float8": [
        *(Row("h100", name, "float8", "bfloat16", moved=1.05, fuse="off") for name in TRANSFORMERS),
        *(Row("h100", name, "float8", "bfloat16") for name in TRANSFORMERS),
    ],
    "experts": [
        Row("h100", "MixtureOfExperts", name, BY_HAND) for name in ("bfloat16", "float16", "float8")
    ],
    "remat": [Row("h100", name, "bfloat16", BY_HAND, remat=True) for name in TRANSFORMERS],
}
NAMES = ("cards", *ROWS, "guard")
CARDS = ("a100", "h100", "b200")


@functools.cache
def timed_gradient(model, contender, target, card=None, **options):
    """The estimate for a model's loss and gradient, and the CPU seconds that it took to make."""
    step = jax.value_and_grad(CONTENDERS[contender](model, **options))
    return cold(jms.estimate, step, *models.shapes_of(model), target=target, memory=card)


def gradient(model, contender, target, **options):
    return timed_gradient(model, contender, target, **options)[0]


def ratios(ours, other):
    return ours.temporary_bytes / other.temporary_bytes, ours.bytes_moved / other.bytes_moved


def verdict(figures, limits):
    held = [x <= limit for x, limit in zip(figures, limits, strict=True) if limit is not None]
    return ("met" if all(held) else "MISSED") if held else None


def pair(figures):
    return " / ".join("-" if x is None else f"{x:.2f}" for x in figures)


def costs(report):
    return report.temporary_bytes / GIB, report.bytes_moved / GIB, 1000 * report.seconds


def compare(title, rows, build):
    lines, absolute = [], {}
    for row in rows:
        model = build(row.model, remat=row.remat)
        cost = functools.partial(gradient, model, target=row.target)
        reports = {name: cost(name) for name in ("float32", BY_HAND)}
        reports[row.over] = cost(row.over, **row.shared)
        reports[row.label] = cost(row.ours, **row.options)
        ours, full, hand = (
            ratios(reports[name], reports[row.over]) for name in (row.label, "float32", BY_HAND)
        )
        limits = row.memory, row.moved
        judged = pair(ours), pair(limits), verdict(ours, limits)
        lines.append((row.target, row.model, row.label, row.over, *judged, pair(full), pair(hand)))
        for name, report in reports.items():
            absolute[row.model, name] = (*costs(report), len(report.widened))
    header = ("target", "model", "ours", "over", "ratio", "at most", "", "float32", "by hand")
    show(f"{title}: a gradient's temporary memory / bytes moved (compiled, not run)", header, lines)
    header = ("model", "", "temporary GiB", "moved GiB", "roofline ms", "widened")
    show(f"{title}: the same in full", header, [(*key, *rest) for key, rest in absolute.items()])


def cards(names, build):
    lines = []
    for name, card in itertools.product(names, CARDS):
        ours, *others = (gradient(build(name), c, card) for c in ("bfloat16", "float32", BY_HAND))
        times = (f"{ours.seconds / other.seconds:.2f}" for other in others)
        sizes = (f"{ours.temporary_bytes / other.temporary_bytes:.2f}" for other in others)
        lines.append((name, card, *times, *sizes))
    header = ("model", "card", "time over float32", "over by hand", "memory over float32")
    title = "cards: a bfloat16 gradient's roofline time and temporary memory (compiled, not run)"
    show(title, (*header, "over by hand"), lines)


def via_update(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def guard(width):
    params = {f"w{i}": jax.ShapeDtypeStruct((width, width), jnp.float32) for i in range(32)}
    adamw = optax.adamw(1e-3)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    guarded = jms.with_loss_scale(adamw, jms.DynamicLossScale(), max_norm=1.0)
    chained = optax.chain(jms.with_loss_scale(max_norm=1.0), adamw)
    limits, lines = (GUARD_PASSES, GUARD_CONDITIONALS), []
    for name, tx, route in (
        ("optax's clip + AdamW, unguarded", clipped, via_update),
        ("apply_gradients", guarded, jms.apply_gradients),
        ("tx.update", guarded, via_update),
        ("apply_gradients, at the start of a chain", chained, jms.apply_gradients),
    ):
        args = params, jax.eval_shape(tx.init, params), params
        # The arguments are in the results' order, so that each donated buffer is reused in place.
        step = lambda params, state, grads, route=route, tx=tx: route(tx, grads, state, params)
        report = jms.estimate(step, *args, target="h100", donate_argnums=(0, 1))
        figures = report.bytes_moved / (4 * optax.tree.size(params)), report.conditionals
        judged = ("{}; {}".format(*limits), verdict(figures, limits))
        lines.append((name, *figures, *((None, None) if tx is clipped else judged)))
    title = f"guard: 32 leaves of {width}x{width} on an h100 (compiled, not run)"
    show(title, ("", "passes over the parameters", "conditionals", "at most", ""), lines)


@functools.cache
def sharded_step(model, contender, target, ways=8, **options):
    """The estimate for a whole step whose batch, parameters and AdamW state are all split."""
    mesh = AbstractMesh((ways,), ("data",), (AxisType.Auto,))
    model = model.clone(batch_size=ways * model.batch_size)
    loss = CONTENDERS[contender](model, **options)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def split(shape):
        """Along the longest axis that can be."""
        axes = [i for i, n in enumerate(shape) if n % ways == 0]
        longest = max(axes, key=shape.__getitem__, default=None)
        spec = ("data" if i == longest else None for i in range(len(shape)))
        return NamedSharding(mesh, PartitionSpec(*spec))

    def by_example(method, args, kwargs, context):
        """Keeps activations split by example, so that it is the weights that travel."""
        result = method(*args, **kwargs)
        if isinstance(result, jax.Array) and result.shape[:1] == (model.batch_size,):
            return jax.lax.with_sharding_constraint(result, PartitionSpec("data"))
        return result

    def step(carry, batch):
        params, state = carry
        with nn.intercept_methods(by_example):
            value, grads = jax.value_and_grad(loss)(params, batch)
        carry = via_update(tx, grads, state, params)
        shardings = jax.tree.map(lambda x: split(x.shape), carry)
        return jax.lax.with_sharding_constraint(carry, shardings), value

    params, batch = models.shapes_of(model)
    carry = params, jax.eval_shape(tx.init, params)
    carry = jax.tree.map(lambda x: x.update(sharding=split(x.shape)), carry)
    batch = batch.update(sharding=NamedSharding(mesh, PartitionSpec("data")))
    return jms.estimate(step, carry, batch, target=target, donate_argnums=0, devices=ways)


def exchanged(report):
    """The bytes of the whole arrays that travel. A sum over the cards is a scatter and a gather."""
    return sum(x.bytes * (2 if x.kind == "all-reduce" else 1) for x in report.collectives)


def main(rows=NAMES, chosen=tuple(models.MODELS), small=False):
    def build(name, **fields):
        cls = models.MODELS[name]
        return models.small(cls, **fields) if small else cls(**fields)

    for name in rows:
        if missing := missing_compiler(named("v5p" if name == "tpu" else "h100")):
            print(f"\n{name}: left out. {missing}")
        elif name == "cards":
            cards([model for model in ("Scanned", "ResNet") if model in chosen], build)
        elif name == "guard":
            guard(256 if small else 2048)
        elif picked := [row for row in ROWS[name] if row.model in chosen]:
            compare(name, picked, build)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.MODELS)
    parser.add_argument("--small", action="store_true", help="the limits are for the full size")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(NAMES):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {NAMES}")
    main(args.rows or NAMES, args.models, args.small)
