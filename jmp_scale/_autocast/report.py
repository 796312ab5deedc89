"""The report of what `autocast` does with each matmul."""

import collections
import dataclasses

import jax.numpy as jnp

from jmp_scale._autocast import budget
from jmp_scale._autocast.fitting import Fitted
from jmp_scale._autocast.plan import Body
from jmp_scale._autocast.rules import FULL_PRECISION
from jmp_scale._autocast.sites import Site
from jmp_scale._common.report import Report, byte_size, table
from jmp_scale._jaxpr.primitives import FOREIGN
from jmp_scale._jaxpr.walk import Eqn, aval_of
from jmp_scale._matmul.ops import OPERATIONS, kernels
from jmp_scale._matmul.primitive import matmul_p, replaced_equation
from jmp_scale._memory.choices import Choices


@dataclasses.dataclass(frozen=True)
class PlannedMatmul:
    """One row of a `Plan`: a matmul or a convolution, and how it is computed.

    Attributes:
      scope: The module path and named scopes around it.
      weight: The path of its weight within the function's arguments, or `""` if it has none.
      shape: The shapes of its two operands, as in `"[32, 16] x [16, 64]"`.
      flops: Its FLOPs in the forward pass as written, over all the iterations of any scan.
      dtype: The dtype of its operands in the forward pass.
      reduced: Whether that dtype is narrower than float32.
      scaled: Whether the operands of any pass are scaled before they are rounded.
      reason: Why it has this format.
      fusion: For attention or a loss, how it is computed in blocks, or why it is not.
      passes: The formats of the forward pass, the input's gradient and the weight's gradient.
      number: Its number, such as `"#3"`, which is a key for `overrides`. Use it for a matmul that
        has no scope or weight of its own.
      recomputed: Whether a budget makes the backward pass compute it again, if that needs it.
    """

    scope: str
    weight: str
    shape: str
    flops: int
    dtype: str
    reduced: bool
    scaled: bool
    reason: str
    fusion: str = ""
    passes: tuple[str, ...] = ()
    number: str = dataclasses.field(default="", compare=False)
    recomputed: bool = False


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """How a function is fitted into a budget. The figures come from a model of the compiler.

    Attributes:
      budget: The bytes that its gradient may take.
      expected_bytes: The temporary bytes that it is expected to take.
      time: Its expected time, over that of the plan without a budget.
      devices: How many devices of an automatic mesh are assumed to share each activation.
      changes: How it differs from the plan without a budget, in words.
    """

    budget: int
    expected_bytes: int
    time: float
    devices: int
    changes: tuple[str, ...]

    def __str__(self) -> str:
        size = f"about {byte_size(self.expected_bytes)} of {byte_size(self.budget)}"
        lines = [
            f"The gradient takes {size} on one device, in {self.time:.2f} of the default's time."
        ]
        if self.devices > 1:
            lines.append(
                f"An automatic mesh hides its shardings, so this assumes that its {self.devices} "
                "devices split each activation evenly, and hold each weight whole."
            )
        return "\n".join([*lines, *(f"- It {change}." for change in self.changes)])


@dataclasses.dataclass(frozen=True)
class Plan(Report):
    """What `autocast(fun, policy).plan(*args)` returns: how each matmul of `fun` is computed.

    Print it for a table. The shares count every iteration of a scan, each branch of a cond, and one
    iteration of a while loop.

    Attributes:
      matmuls: The matmuls and convolutions, in program order.
      reduced_share: The share of the forward FLOPs that run in reduced precision, from 0 to 1.
      shares: For each format, its share of the FLOPs of the forward pass and both backward
        matmuls, largest first.
      memory: With a budget, what is chosen to stay within it, for a gradient in the first argument.
    """

    matmuls: tuple[PlannedMatmul, ...]
    reduced_share: float
    shares: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    memory: MemoryPlan | None = None

    def __str__(self) -> str:
        rows = [
            (m.scope, m.weight, m.number, m.shape, f"{m.flops:,}", _formats(m), _why(m))
            for m in self.matmuls
        ]
        text = table(("scope", "weight", "number", "shape", "FLOPs", "dtype", "reason"), rows)
        text += f"\n{self.reduced_share:.1%} of matmul FLOPs are in reduced precision."
        shares = ", ".join(f"{share:.1%} {name}" for name, share in self.shares.items())
        if len(self.shares) > 1:
            text += f"\nOver all three passes: {shares}."
        return f"{text}\n{self.memory}" if self.memory else text


def _formats(matmul: PlannedMatmul) -> str:
    if len(set(matmul.passes)) > 1:
        return " / ".join(matmul.passes)
    is_dtype = set(matmul.passes) <= {matmul.dtype}
    if not is_dtype:
        return matmul.passes[0]
    return f"{matmul.dtype} scaled" if matmul.scaled else matmul.dtype


def _why(matmul: PlannedMatmul) -> str:
    again = "recomputed" if matmul.recomputed else ""
    return "; ".join(filter(None, (matmul.reason, matmul.fusion, again)))


def _flops(eqn: Eqn) -> int:
    operation = OPERATIONS.get(eqn.primitive.name)
    if operation:
        return operation.sizes(eqn).flops
    return 0 if eqn.primitive.name in FOREIGN else kernels.attention_flops(eqn)


def describe(site: Site) -> PlannedMatmul:
    """The row of the plan for one matmul."""
    eqn, recipe = site.eqn, site.recipe
    if eqn.primitive is matmul_p:
        eqn, recipe = replaced_equation(eqn), eqn.params["spec"].recipe
    avals = list(map(aval_of, eqn.invars[:2]))
    widest = max(
        (aval.dtype for aval in avals),
        key=lambda dtype: dtype.itemsize,
        default=jnp.dtype("float32"),
    )
    dtype = jnp.dtype(recipe.element) if recipe else widest
    # Beside a real name, a bare index is a batch's place in its tuple, and not a weight.
    leaves = list(filter(None, site.place.paths))
    return PlannedMatmul(
        scope="/".join(part for part in site.place.scope if part != FULL_PRECISION),
        weight=", ".join([name for name in leaves if not name.isdigit()] or leaves),
        shape=" x ".join(str(list(aval.shape)) for aval in avals),
        flops=_flops(eqn) * site.repeats,
        dtype=dtype.name,
        reduced=dtype.itemsize < 4,
        scaled=recipe is not None and recipe.scaled,
        reason=str(site.reason),
        fusion=site.fusion,
        passes=tuple(x.name for x in recipe.products) if recipe else (dtype.name,) * 3,
        number=site.place.label,
    )


def _changes(body: Body) -> tuple[str, ...]:
    """What a budget changes in a plan, in words for the user."""
    bodies = list(budget.bodies_in(body))
    again = [(x, x.fused.eqns[i]) for x in bodies for i in x.saving.recomputed]
    attentions = sum(eqn in x.fusions for x, eqn in again)
    notes = {site.fusion for site in body.sites() if site.fusion.startswith(("in ", "loss in "))}
    lines = {
        f"computes {len(again) - attentions} of its matmuls again in the backward pass": again,
        "computes attention again too": attentions,
        "carries the residual stream in bfloat16, which changes the results by its rounding": any(
            x.saving.narrow for x in bodies
        ),
        "keeps the layers' inputs in the host's memory": again and body.saving.host,
    }
    found = [line for line, is_so in lines.items() if is_so]
    found += sorted(f"runs the {'MLPs ' if note.startswith('in ') else ''}{note}" for note in notes)
    lengths = sorted({x.saving.inner_length for x in bodies} - {0})
    return *found, *(f"runs its layers in nested loops of {length}" for length in lengths)


def describe_budget(fitted: Fitted) -> MemoryPlan:
    changes = () if fitted.choices == Choices() else _changes(fitted.body)
    if fitted.choices.group > 1:
        changes += (f"keeps one input for each {fitted.choices.group} layers",)
    if fitted.choices.batch_tiles > 1:
        changes += (f"runs the batch in {fitted.choices.batch_tiles} tiles, of the shapes above",)
    ratio = fitted.cost.seconds / fitted.seconds if fitted.seconds else 1.0
    return MemoryPlan(fitted.budget, fitted.cost.peak, ratio, fitted.devices, changes)


def _rows(body: Body) -> tuple[PlannedMatmul, ...]:
    again = set()
    for inner in budget.bodies_in(body):
        eqns = (inner.fused.eqns[i] for i in inner.saving.recomputed)
        again |= {id(inner.steps[eqn]) for eqn in eqns if eqn in inner.steps}
    return tuple(dataclasses.replace(describe(x), recomputed=id(x) in again) for x in body.sites())


def make_plan(body: Body, fitted: Fitted | None = None) -> Plan:
    rows, memory = _rows(fitted.body if fitted else body), fitted and describe_budget(fitted)
    total = sum(row.flops for row in rows)
    if not total:
        return Plan(rows, 0.0, memory=memory or None)
    flops: collections.Counter[str] = collections.Counter()
    for row in rows:
        for name in row.passes:
            flops[name] += row.flops
    shares = {name: count / (3 * total) for name, count in flops.most_common()}
    return Plan(rows, sum(row.flops for row in rows if row.reduced) / total, shares, memory or None)
