"""The one pass that decides what becomes of each matmul. It traces nothing.

`apply.py` runs its result and `report.py` prints it, so the two cannot disagree.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping

import jax.numpy as jnp

from jmp_scale._autocast import accumulation, arithmetic, biases, origins, rules, uses
from jmp_scale._autocast.origins import Kind, Leaf, Place
from jmp_scale._autocast.settings import Settings
from jmp_scale._autocast.sites import Site
from jmp_scale._fusion.choose import fuse
from jmp_scale._fusion.inputs import Frame
from jmp_scale._fusion.search import UNTOUCHED, Options, Runner
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.flat import Path
from jmp_scale._jaxpr.meshes import is_sharded_lookup
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, opened
from jmp_scale._matmul.ops import kernels
from jmp_scale._matmul.primitive import holds_matmul, matmul_p
from jmp_scale._memory import group_sums
from jmp_scale._memory.choices import Saving
from jmp_scale._precision.recipes import Role

_NARROW_KERNEL = "Pallas kernel with narrow inputs"


@dataclasses.dataclass(frozen=True)
class Lookup:
    """A gather from a table whose gradient is summed in float32, and may travel in bfloat16."""

    eqn: Eqn
    travels_narrow: bool

    @property
    def key(self) -> Hashable:
        return self.eqn, self.travels_narrow

    def sites(self) -> Iterator[Site]:
        yield from ()


@dataclasses.dataclass(frozen=True)
class Call:
    """An equation with bodies that hold matmuls."""

    eqn: Eqn
    place: Place
    bodies: tuple["Body", ...]

    @property
    def key(self) -> Hashable:
        # A custom rule is planned later, when JAX asks for it, so its plan depends on the place.
        later = self.place if walk.kind(self.eqn) in p.CUSTOM_RULES else None
        return later, *(body.key for body in self.bodies)

    def sites(self) -> Iterator[Site]:
        for body in self.bodies:
            yield from body.sites()


@dataclasses.dataclass(frozen=True)
class Body:
    """The plan for one jaxpr.

    Attributes:
      jaxpr: The jaxpr.
      steps: What to do with each equation that holds a matmul.
      weights: The inputs that are parameters of matmuls that are rewritten.
      resident: Those that stay in memory whatever is saved, and so cost nothing to keep.
      fused: The open jaxpr that is run. It has one equation in place of each fused region.
      fusions: What to run for each of those equations, and for the additions of biases.
      saving: What a budget changes.
    """

    jaxpr: Jaxpr
    steps: dict[Eqn, "Step"]
    weights: frozenset[walk.Var]
    resident: frozenset[walk.Var]
    fused: Jaxpr
    fusions: dict[Eqn, Runner]
    saving: Saving = dataclasses.field(default_factory=Saving)

    @property
    def key(self) -> Hashable:
        """Equal for two plans of one jaxpr that give the same program."""
        steps = (step.key for step in self.steps.values())
        return self.weights, self.resident, self.saving, *self.fusions.values(), *steps

    def sites(self) -> Iterator[Site]:
        for step in self.steps.values():
            yield from step.sites()


Step = Site | Lookup | Call


def plan_body(
    jaxpr: Jaxpr,
    at: Place,
    settings: Settings,
    repeats: int = 1,
    hidden_in: str | None = None,
    caller: tuple[Eqn, Frame] | None = None,
    reasons: Mapping[Path, str] | None = None,
) -> Body:
    """Plans every matmul in a jaxpr.

    Args:
      jaxpr: The function, or the body of one of its equations.
      at: What is known of its inputs and results.
      settings: The arguments of `autocast`.
      repeats: How often the scans and kernel grids around it run it.
      hidden_in: The equation around it that cannot be rewritten, by name, if there is one.
      caller: The equation that calls it, and the frame of that equation.
      reasons: The whole program's matmuls that are arithmetic. They are found if not given.
    """
    reasons = arithmetic.find(jaxpr, at.origins) if reasons is None else reasons
    frame = Frame(jaxpr, caller)
    sources = origins.origins_in(jaxpr, at.origins)
    destinations = uses.destinations_in(jaxpr, at.destinations)
    near_softmax = uses.nearness(jaxpr, at.near_softmax, p.EXPONENTIALS | p.CHOICES)
    live = uses.live_in(jaxpr, at.feeds_loss) if at.feeds_loss else None

    def feeds_loss(eqn: Eqn) -> tuple[bool, ...]:
        if walk.is_transposed(eqn) and not at.is_backward:  # The function calls `jax.grad` itself.
            return (False,) * len(eqn.outvars)
        return () if live is None else tuple(v in live for v in eqn.outvars)

    steps: dict[Eqn, Step] = {}
    number = at.number
    for eqn in opened(jaxpr).eqns:
        if not holds_matmul(eqn) and not accumulation.holds_lookup(eqn):
            continue
        place = Place(
            scope=at.scope + walk.scopes(eqn),
            origins=origins.look_up(sources, eqn.invars),
            destinations=origins.look_up(destinations, eqn.outvars),
            arithmetic=at.arithmetic or reasons.get((*frame.calls, eqn), ""),
            near_softmax=tuple(near_softmax.get(v, 0) for v in eqn.outvars),
            feeds_loss=feeds_loss(eqn),
            is_backward=at.is_backward,
            number=number,
            shares_number=at.shares_number or origins.has_one_number(eqn),
        )
        number += 0 if at.shares_number else origins.numbers_in(eqn)
        if walk.kind(eqn) == p.GATHER:
            travels = is_sharded_lookup(eqn) and rules.may_round_table(place, settings)
            is_table = not isinstance(place.origins[0], Kind)  # An activation is none.
            if travels or (is_table and accumulation.is_lookup(eqn)):
                steps[eqn] = Lookup(eqn, travels)
        elif walk.bodies(eqn):
            steps[eqn] = _plan_call(frame, eqn, place, settings, repeats, hidden_in, reasons)
        else:
            steps[eqn] = _plan_site(eqn, place, settings, repeats, hidden_in)
    sites = {eqn: step for eqn, step in steps.items() if isinstance(step, Site) and not hidden_in}
    dots = {eqn: site.as_dot() for eqn, site in sites.items() if eqn.primitive.name == p.DOT}
    fused, runners, notes = fuse(
        frame, dots, Options(settings.fuse, settings.recompute, settings.loss_split, settings.tiles)
    )
    steps.update((dot.eqn, sites[dot.eqn].after_fusion(dot, note)) for dot, note in notes.items())
    recipes = {eqn: x.recipe for eqn, x in steps.items() if isinstance(x, Site) and x.recipe}
    if recipes and settings.fuse not in ("off", UNTOUCHED):
        fused, sums = group_sums.rewritten(fused)
        runners.update(sums)
    runners.update(biases.find(fused, recipes))
    found = [site for step in steps.values() for site in step.sites()]
    weights = _weights(jaxpr, at, (site for site in found if site.recipe))
    dense = (site for site in found if walk.kind(site.eqn) in p.MATMULS)
    resident = _weights(jaxpr, at, (x for x in dense if x.recipe or x.is_narrow or settings.memory))
    return Body(jaxpr, steps, weights, resident, fused, runners)


def _weights(jaxpr: Jaxpr, at: Place, sites: Iterable[Site]) -> frozenset[walk.Var]:
    """The inputs that are arguments of the function, and the weight of one of these matmuls."""
    leaves = {site.place.origins[site.roles.index(Role.WEIGHT)] for site in sites}
    inputs = zip(opened(jaxpr).invars, at.origins, strict=True)
    return frozenset(v for v, x in inputs if isinstance(x, Leaf) and x in leaves)


def _plan_site(
    eqn: Eqn, place: Place, settings: Settings, repeats: int, hidden_in: str | None
) -> Site:
    name = walk.kind(eqn)
    if eqn.primitive is matmul_p:
        return Site(eqn, place, None, rules.Left.INNER, repeats)
    if name == p.CUDNN_ATTENTION:
        return Site(eqn, place, None, "cuDNN attention kernel", repeats)
    if hidden_in == _NARROW_KERNEL:  # Its float32 matmuls are deliberate, so there is no warning.
        return Site(eqn, place, None, hidden_in, repeats)
    hidden = lambda name: Site(eqn, place, None, f"hidden in {name}", repeats, hidden_in=name)
    if name in p.MATMULS:
        place = dataclasses.replace(place, origins=place.origins[:2])  # Group sizes are no weight.
        recipe, reason, exact, is_overridden = rules.decide(eqn, place, settings)
        if recipe and hidden_in:
            return hidden(hidden_in)
        return Site(eqn, place, recipe, reason, repeats, exact, is_overridden=is_overridden)
    if all(walk.aval_of(x).dtype != jnp.float32 for x in eqn.invars):
        return Site(eqn, place, None, "not float32", repeats)
    if rules.FULL_PRECISION in place.scope:
        return Site(eqn, place, None, rules.FULL_PRECISION, repeats)
    return hidden(name)


def _inside(place: Place, eqn: Eqn, body: Jaxpr) -> Place:
    """The place at the top of one of the equation's rewritable bodies."""
    known = {v: x for v, x in zip(eqn.invars, place.origins, strict=True) if walk.is_var(v)}
    sources = origins.look_up(known, walk.body_operands(eqn, body))
    if walk.kind(eqn) in p.LOOPS:  # A carry need not stay a probability or a mask.
        carries = walk.carries(eqn, body)
        sources = tuple(
            Kind.ACTIVATION if isinstance(x, Kind) and i in carries else x
            for i, x in enumerate(sources)
        )
    earlier = itertools.takewhile(lambda other: other is not body, walk.rewritable_bodies(eqn))
    return dataclasses.replace(
        place,
        origins=sources,
        number=place.number
        + (0 if place.shares_number else sum(map(origins.numbers_in_body, earlier))),
        destinations=() if walk.is_loop_condition(eqn, body) else place.destinations,
        near_softmax=() if walk.kind(eqn) in p.LOOPS else place.near_softmax,
        feeds_loss=place.feeds_loss and uses.wanted_inside(eqn, body, place.feeds_loss),
    )


def _plan_call(
    frame: Frame,
    eqn: Eqn,
    place: Place,
    settings: Settings,
    repeats: int,
    hidden_in: str | None,
    reasons: Mapping[Path, str],
) -> Call:
    name = walk.kind(eqn)
    if name == p.SCAN:
        repeats *= walk.nominal(eqn.params["length"])
    if name in p.CUSTOM_RULES:
        settings = settings.within_rule
    if name in p.BODY_PARAMS:
        inside = [(body, _inside(place, eqn, body)) for body in walk.rewritable_bodies(eqn)]
    else:
        hidden_in = _NARROW_KERNEL if kernels.is_narrow_pallas_call(eqn) else hidden_in or name
        repeats *= kernels.grid_steps(eqn)
        unknown = functools.partial(Place, place.scope, number=place.number, shares_number=True)
        inside = [(body, unknown((None,) * len(body.invars))) for body in walk.bodies(eqn)]
    bodies = (plan_body(*x, settings, repeats, hidden_in, (eqn, frame), reasons) for x in inside)
    return Call(eqn, place, tuple(bodies))
