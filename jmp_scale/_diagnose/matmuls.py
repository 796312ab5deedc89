"""A program's matmuls as `autocast`'s plan sees them, under names that a user can act on."""

import glob
from collections.abc import Iterator
from typing import NamedTuple

from jmp_scale._autocast.origins import Leaf
from jmp_scale._autocast.plan import Body
from jmp_scale._autocast.settings import Settings, make_settings
from jmp_scale._autocast.sites import Site
from jmp_scale._diagnose.interpreter import Location
from jmp_scale._diagnose.program import TracedLoss
from jmp_scale._diagnose.reference import is_reduced_matmul
from jmp_scale._diagnose.rewrite import operand_dtypes
from jmp_scale._jaxpr.walk import Eqn, all_eqns
from jmp_scale._matmul.primitive import matmul_p
from jmp_scale._precision.formats import FORMATS
from jmp_scale._precision.policy import get_policy
from jmp_scale._precision.recipes import PRESETS, Recipe, bits_of


class Matmul(NamedTuple):
    site: Site
    where: Location
    pattern: str  # The name by which an override can select it, or an empty string.

    @property
    def name(self) -> str:
        return self.pattern or self.where.line

    def matches(self, name: str) -> bool:
        return self.site.place.matches(glob.escape(name))


def _located(body: Body, around: tuple[Eqn, ...]) -> Iterator[tuple[Site, tuple[Eqn, ...]]]:
    for eqn, step in body.steps.items():
        if isinstance(step, Site):
            yield step, (*around, eqn)
        for inner in getattr(step, "bodies", ()):
            yield from _located(inner, (*around, eqn))


def matmuls_of(program: TracedLoss, settings: Settings | None = None) -> list[Matmul]:
    """The forward pass's matmuls, as `settings` would run them. Their numbers never change."""
    settings = settings or make_settings(get_policy("float32"), False, 0, None, "off", (), "off")
    found = []
    for site, eqns in _located(program.plan(settings), ()):
        leaves = [x for x in site.place.origins if isinstance(x, Leaf)]
        weights = [x.path for x in leaves if program.is_weight(x.position)]
        where = Location(eqns, weight=weights[-1] if weights else None)
        is_reachable = where.module and site.place.matches(glob.escape(where.module))
        found.append(Matmul(site, where, where.module if is_reachable else ""))
    return found


def recipes_of(program: TracedLoss) -> set[Recipe]:
    eqns = all_eqns(program.forward)
    return {eqn.params["spec"].recipe for eqn in eqns if eqn.primitive is matmul_p}


def coarsest_format(program: TracedLoss) -> str | None:
    """The coarsest format that the program's matmuls already run in, in any pass."""
    eqns = filter(is_reduced_matmul, all_eqns(program.forward))
    names = {str(operand_dtypes(eqn)[0]) for eqn in eqns if eqn.primitive is not matmul_p}
    names |= {product.name for recipe in recipes_of(program) for product in recipe.products}
    return max((name for name in PRESETS if name in names), key=_coarseness, default=None)


def _coarseness(name: str) -> tuple[int, float]:
    element = FORMATS.get(PRESETS[name].element)
    return -bits_of(name), element.eps if element else 1.0
