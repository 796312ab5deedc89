"""The report of what `autocast` does with each matmul, and the checks made on it."""

import collections
import dataclasses
import difflib
import warnings
from collections.abc import Iterable, Sequence

import jax

from jmp_scale._autocast import opaque
from jmp_scale._autocast.matmul import matmul_p, replaced_equation
from jmp_scale._autocast.ops import OPERATIONS
from jmp_scale._autocast.plan import HIDDEN, Body
from jmp_scale._autocast.rules import FULL_PRECISION, REQUESTED
from jmp_scale._autocast.settings import Override, Passes, Settings
from jmp_scale._autocast.sites import Site
from jmp_scale._common.report import Report, table
from jmp_scale._common.trees import path_matches
from jmp_scale._jaxpr.primitives import CHECKPOINT_NAME
from jmp_scale._jaxpr.walk import Eqn, all_eqns, aval_of, kind, params
from jmp_scale._precision.recipes import FLOAT32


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
    """

    matmuls: tuple[PlannedMatmul, ...]
    reduced_share: float
    shares: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        rows = [
            (m.scope, m.weight, m.number, m.shape, f"{m.flops:,}", _formats(m), _why(m))
            for m in self.matmuls
        ]
        text = table(("scope", "weight", "number", "shape", "FLOPs", "dtype", "reason"), rows)
        text += f"\n{self.reduced_share:.1%} of matmul FLOPs are in reduced precision."
        shares = ", ".join(f"{share:.1%} {name}" for name, share in self.shares.items())
        return text + f"\nOver all three passes: {shares}." * (len(self.shares) > 1)


def _formats(matmul: PlannedMatmul) -> str:
    if len(set(matmul.passes)) > 1:
        return " / ".join(matmul.passes)
    is_dtype = set(matmul.passes) <= {matmul.dtype}
    return matmul.dtype + " scaled" * matmul.scaled if is_dtype else matmul.passes[0]


def _why(matmul: PlannedMatmul) -> str:
    return "; ".join(filter(None, (matmul.reason, matmul.fusion)))


def _flops(eqn: Eqn) -> int:
    if operation := OPERATIONS.get(eqn.primitive.name):
        return operation.sizes(eqn).flops
    return opaque.attention_flops(eqn)


def _row(site: Site) -> PlannedMatmul:
    eqn, recipe = site.eqn, site.recipe
    if eqn.primitive is matmul_p:
        eqn, recipe = replaced_equation(eqn), eqn.params["spec"].recipe
    avals = list(map(aval_of, eqn.invars[:2]))
    widest = max((aval.dtype for aval in avals), key=lambda dtype: dtype.itemsize)
    dtype = jax.numpy.dtype(recipe.element) if recipe else widest
    # A bare index beside a real name is a batch's place in its tuple, and no weight.
    leaves = list(filter(None, site.place.paths))
    return PlannedMatmul(
        scope="/".join(part for part in site.place.scope if part != FULL_PRECISION),
        weight=", ".join([name for name in leaves if not name.isdigit()] or leaves),
        shape=" x ".join(str(list(aval.shape)) for aval in avals),
        flops=_flops(eqn) * site.repeats,
        dtype=dtype.name,
        reduced=dtype.itemsize < 4,
        scaled=recipe is not None and recipe.scaled,
        reason=site.reason,
        fusion=site.fusion,
        passes=tuple(x.name for x in recipe.products) if recipe else (dtype.name,) * 3,
        number=site.place.label,
    )


def make_plan(body: Body) -> Plan:
    rows = tuple(map(_row, body.sites()))
    total = sum(row.flops for row in rows)
    if not total:
        return Plan(rows, 0.0)
    flops: collections.Counter[str] = collections.Counter()
    for row in rows:
        for name in row.passes:
            flops[name] += row.flops
    shares = {name: count / (3 * total) for name, count in flops.most_common()}
    return Plan(rows, sum(row.flops for row in rows if row.reduced) / total, shares)


def _not_found(what: str, name: str, known: Iterable[str]) -> ValueError:
    known = sorted(filter(None, known))
    close = difflib.get_close_matches(name, known, n=5, cutoff=0.4) or known[:10]
    return ValueError(f"{what} Did you mean one of {close}?" if close else what)


def check_plan(body: Body, settings: Settings) -> None:
    """Raises for an option that matches nothing, and warns of matmuls left in float32."""
    found = list(body.sites())
    for pattern, _ in settings.overrides:
        if not any(site.place.matches(pattern) for site in found):
            paths = {p for s in found for p in ("/".join(s.place.scope), *s.place.paths)}
            message = f"overrides: {pattern!r} matches the scope or weight of no matmul."
            raise _not_found(message, pattern, paths)
    if settings.keep:
        tags = (eqn for eqn in all_eqns(body.jaxpr) if kind(eqn) == CHECKPOINT_NAME)
        names = {params(eqn)["name"] for eqn in tags}
        for name in set(settings.keep) - names:
            message = f"keep: no value is tagged with checkpoint_name(x, {name!r})."
            raise _not_found(message, name, names)
    _check_effect(found, settings)
    reasons = {site.reason for site in found}
    if hidden := sorted(r.removeprefix(HIDDEN) for r in reasons if r.startswith(HIDDEN)):
        _warn(
            f"autocast cannot rewrite the matmuls in {', '.join(hidden)}, so they stay float32. "
            "Wrap the call in narrow_inputs to cast its operands, or in full_precision to accept "
            "this."
        )
    default = jax.config.jax_default_matmul_precision
    if REQUESTED in reasons and default and not any(site.recipe for site in found):
        _warn(
            f"autocast changed no matmul: jax_default_matmul_precision={default!r} sets the "
            "precision of them all. Unset it, and use full_precision where it is needed."
        )


def _check_effect(found: Sequence[Site], settings: Settings) -> None:
    """Warns of a format that was asked for, and that no matmul can take."""
    names = lambda site: (
        {product.name for product in site.recipe.products} if site.recipe else set()
    )
    why = lambda sites: "; ".join(sorted({site.reason for site in sites})) or "it has no matmul"
    for pattern, override in settings.overrides:
        sites = [site for site in found if site.place.matches(pattern)]
        # A later pattern may take a matmul, and a matmul may have the format already.
        if not any(site.reason.startswith("override") or _has(site, override) for site in sites):
            _warn(f"overrides[{pattern!r}] has no effect: {why(sites)}.", depth=1)
    wanted = settings.recipe and settings.recipe.forward
    is_chosen = any(site.reason.startswith(("override", "inner")) for site in found)
    is_used = wanted and any(wanted.name in names(site) for site in found)
    if wanted and wanted.bytes == 1 and not is_chosen and not is_used:
        _warn(f"The policy runs no matmul of this function in {wanted.name}: {why(found)}.", 1)


def _has(site: Site, override: Override) -> bool:
    products = (override or FLOAT32).products if not isinstance(override, Passes) else override
    pairs = zip(products, _row(site).passes, strict=True)
    return all(product is None or product.name == name for product, name in pairs)


def check_exempt(patterns: Iterable[str], paths: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(path_matches(pattern, path) for path in paths):
            message = f"The policy's exempt pattern {pattern!r} matches no argument or result."
            _warn(str(_not_found(message, pattern, paths)))


def _warn(message: str, depth: int = 0) -> None:
    warnings.warn(message, stacklevel=5 + depth)
