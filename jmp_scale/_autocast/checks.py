"""Errors and warnings for arguments of `autocast` that do nothing to the traced function."""

import difflib
import warnings
from collections.abc import Iterable, Sequence

import jax

from jmp_scale._autocast.plan import Body
from jmp_scale._autocast.report import describe
from jmp_scale._autocast.rules import Left
from jmp_scale._autocast.settings import Override, Passes, Settings
from jmp_scale._autocast.sites import Site
from jmp_scale._common.trees import path_matches
from jmp_scale._jaxpr.primitives import CHECKPOINT_NAME
from jmp_scale._jaxpr.walk import all_eqns, kind, params
from jmp_scale._precision.recipes import FLOAT32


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
    hidden = sorted({site.hidden_in for site in found if site.hidden_in})
    if hidden:
        _warn(
            f"autocast cannot rewrite the matmuls in {', '.join(hidden)}, so they stay float32. "
            "Wrap the call in narrow_inputs to cast its operands, or in full_precision to accept "
            "this."
        )
    default = jax.config.jax_default_matmul_precision
    is_requested = any(site.reason is Left.REQUESTED for site in found)
    if is_requested and default and not any(site.recipe for site in found):
        _warn(
            f"autocast changed no matmul: jax_default_matmul_precision={default!r} sets the "
            "precision of them all. Unset it, and use full_precision where it is needed."
        )


def _check_effect(found: Sequence[Site], settings: Settings) -> None:
    """Warns of a format that was asked for, and that no matmul can take."""
    why = lambda sites: "; ".join(sorted({site.reason for site in sites})) or "it has no matmul"
    for pattern, override in settings.overrides:
        sites = [site for site in found if site.place.matches(pattern)]
        # It is no mistake if a later pattern wins, or if a matmul has the format already.
        if not any(site.is_overridden or _already_has(site, override) for site in sites):
            _warn(f"overrides[{pattern!r}] has no effect: {why(sites)}.", depth=1)
    if settings.recipe is None or settings.recipe.forward.bytes > 1:
        return
    wanted = settings.recipe.forward.name
    used = {product.name for site in found if site.recipe for product in site.recipe.products}
    is_deliberate = any(site.is_overridden or site.reason is Left.INNER for site in found)
    if wanted not in used and not is_deliberate:
        _warn(f"The policy runs no matmul of this function in {wanted}: {why(found)}.", depth=1)


def _already_has(site: Site, override: Override) -> bool:
    products = (override or FLOAT32).products if not isinstance(override, Passes) else override
    pairs = zip(products, describe(site).passes, strict=True)
    return all(product is None or product.name == name for product, name in pairs)


def check_exempt(patterns: Iterable[str], paths: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(path_matches(pattern, path) for path in paths):
            message = f"The policy's exempt pattern {pattern!r} matches no argument or result."
            _warn(str(_not_found(message, pattern, paths)))


def _warn(message: str, depth: int = 0) -> None:
    warnings.warn(message, stacklevel=5 + depth)
