"""Choosing a function's plan for a budget, once it is known which inputs are differentiated."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._autocast import budget, origins
from jmp_scale._autocast.apply import apply
from jmp_scale._autocast.origins import Place
from jmp_scale._autocast.plan import Body, plan_body
from jmp_scale._autocast.settings import Settings
from jmp_scale._autocast.sites import Site
from jmp_scale._common.report import byte_size
from jmp_scale._common.trees import is_inexact
from jmp_scale._jaxpr import derivatives, walk
from jmp_scale._jaxpr.inline import inline, jit_body
from jmp_scale._jaxpr.replay import Env
from jmp_scale._jaxpr.staging import Staged
from jmp_scale._jaxpr.walk import Aval, Eqn, Jaxpr, Value, aval_of, opened
from jmp_scale._matmul.primitive import holds_matmul
from jmp_scale._memory import examples, footprint
from jmp_scale._memory.choices import Choices
from jmp_scale._memory.examples import Examples
from jmp_scale._memory.footprint import Footprint
from jmp_scale._memory.search import Room, search
from jmp_scale._memory.shared import SharedLayers

_MOST_BATCH_TILES = 64


class Fitted(NamedTuple):
    """A plan for a budget.

    Attributes:
      body: The plan.
      budget: The bytes that it was to stay within.
      choices: How it differs from the default.
      cost: What the model expects of it.
      seconds: What the model expects of the default.
      gradients: The bytes of the gradients.
      devices: How many devices are assumed to share each activation.
    """

    body: Body
    budget: int
    choices: Choices
    cost: Footprint
    seconds: float
    gradients: int
    devices: int


# What the model said of each choice, for one function and one set of differentiated inputs.
Costs = dict[Hashable, dict[Choices, Footprint]]


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """What `fit` asks of the `autocast` functions in a step, which `note` their plans."""

    memory: int
    costs: Costs
    note: Callable[[Fitted], None] | None = None


requested = jax.make_user_context(None)


def _flattened(jaxpr: Jaxpr) -> Jaxpr:
    """Inlines the jitted parts of a model, so that its layers lie side by side."""
    body_of = lambda eqn: jit_body(eqn) if holds_matmul(eqn) else None
    inner = opened(jaxpr)
    eqns, renamed = inline(inner.eqns, body_of)
    flat = inner.replace(eqns=eqns, outvars=renamed(inner.outvars))
    return flat if inner is jaxpr else jaxpr.replace(jaxpr=flat)


def _outline(eqn: Eqn) -> Hashable:
    """Enough of an equation to tell what it costs."""
    return walk.kind(eqn), *(v.aval for v in eqn.outvars)


def _formats(site: Site) -> list[str]:
    return [product.name for product in site.recipe.products] if site.recipe else []


def _automatic_devices(aval: Aval) -> int:
    mesh = aval.sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def _share(weights: Container[tuple[int, ...]], aval: Aval) -> float:
    """The part of an array on one device. An automatic mesh is taken to split all but weights."""
    names = jax.tree.leaves(tuple(aval.sharding.spec))
    count = math.prod(aval.sharding.mesh.shape[name] for name in names)
    return 1 / count / (1 if aval.shape in weights else _automatic_devices(aval))


class Planner:
    """Finds and runs the plans of one traced call."""

    def __init__(self, staged: Staged, settings: Settings, costs: Costs) -> None:
        self.request: Request | None = requested.value
        self.costs = self.request.costs if self.request else costs
        self.settings = settings
        self.memory = min(filter(None, (settings.memory, self.request and self.request.memory)))
        self.jaxpr, self.at = _flattened(staged.jaxpr), Place.of_arguments(staged.names())
        self.consts = walk.consts_of(staged.jaxpr)
        self.fused, self.shared = functools.cache(self._fused), SharedLayers(has_names=False)
        self.default = self.fused(1, 1, 1)
        # Until a gradient is taken, it is assumed to be in the first argument that can have one.
        owners = zip(opened(self.jaxpr).invars, staged.positions(), strict=True)
        floats = {i: x for i, (v, x) in enumerate(owners, len(self.consts)) if walk.is_float(v)}
        self.assumed = [i for i, owner in floats.items() if owner == next(iter(floats.values()))]

    @functools.cached_property
    def examples(self) -> Examples | None:
        """The function in parts, unless tiles of examples would change its scales."""
        recipes = [site.recipe for site in self.default.sites() if site.recipe]
        is_scaled = any(x.scaled or "float16" in (y.element for y in x.products) for x in recipes)
        return None if is_scaled else examples.find(self.jaxpr, self.default.resident)

    def _fused(self, loss_split: int, tiles: int, batch_tiles: int) -> Body:
        jaxpr, at = self.jaxpr, self.at
        if batch_tiles > 1 and self.examples:
            known = origins.origins_in(jaxpr, at.origins)
            at = Place((), origins.look_up(known, [v for v, _ in self.examples.inputs]))
            jaxpr = self.examples.tile(batch_tiles)
        changes = {"memory": self.memory, "loss_split": loss_split, "tiles": tiles}
        return plan_body(jaxpr, at, dataclasses.replace(self.settings, **changes))  # type: ignore[arg-type]

    def _body(self, choices: Choices) -> Body:
        fused = self.fused(choices.loss_split, choices.tiles, choices.batch_tiles)
        return budget.with_choices(fused, choices)

    def _batch_tiles(self) -> list[int]:
        """Divisors of the batch, each at least twice the one before. No tile cuts across shards."""
        found, count = [1], self.examples.count if self.examples else 1
        devices = max(
            (_automatic_devices(aval_of(v)) for v in opened(self.jaxpr).invars), default=1
        )
        count //= math.gcd(count, devices)
        for tiles in range(2, min(count, _MOST_BATCH_TILES) + 1):
            if count % tiles == 0 and tiles >= 2 * found[-1]:
                found.append(tiles)
        return found[1:]

    def _keeps_formats(self, choices: Choices) -> bool:
        """Whether smaller shapes leave each matmul's operands as they were."""
        formats = lambda body: sorted(_formats(site) for site in body.sites())
        live = self.examples.graph.order if self.examples else ()
        own = sorted(_formats(x) for x in self.default.sites() if x.eqn in live)
        return choices.batch_tiles == 1 or formats(self._body(choices)) == own

    def _run(self, choices: Choices, shared: SharedLayers, *values: Value) -> list[Value]:
        body, inner = self._body(choices), opened(self.jaxpr)
        if choices.batch_tiles == 1 or not self.examples:
            return apply(body, values, self.settings, shared)
        consts = walk.consts_of(body.jaxpr)
        tile = lambda *parts: apply(body, [*consts, *parts], self.settings, shared)
        env = Env(zip([*inner.constvars, *inner.invars], values, strict=True))
        return self.examples.run(env, tile, choices.batch_tiles)

    def _measure(self, live: Sequence[int], choices: Choices) -> Footprint:
        inner = opened(self.jaxpr)

        def run(*values: Value) -> tuple[list[Value], list[Value]]:
            results = self._run(choices, self.shared, *values)
            return list(filter(is_inexact, results))[:1], results

        def gradient(*values: Value) -> Value:
            loss, pull_back, results = jax.vjp(
                *derivatives.restrict(run, values, live), has_aux=True
            )
            return results, pull_back(list(map(jnp.ones_like, loss)))

        # A scanned stack of weights counts with the shape of one layer too.
        shapes = {aval_of(v).shape[i:] for v in self.default.resident for i in (0, 1)}
        traced = jax.make_jaxpr(gradient)(*(v.aval for v in (*inner.constvars, *inner.invars)))
        return footprint.measure(traced, functools.partial(_share, shapes), not self.request)

    def _cost(self, live: Sequence[int], choices: Choices) -> Footprint:
        """A rewrite that cannot be traced, or that changes a format, is never chosen."""
        if choices == Choices():
            return self._measure(live, choices)
        with contextlib.suppress(Exception):
            if self._keeps_formats(choices):
                return self._measure(live, choices)
        return Footprint(np.array([2.0**62]), 2.0**62)

    def fit(self, live: Sequence[int]) -> Fitted:
        """The plan for a gradient in the inputs at `live`, where the constants come first."""
        inner = opened(self.jaxpr)
        inputs = [aval_of(v) for v in (*inner.constvars, *inner.invars)]
        outline = tuple(map(_outline, walk.all_eqns(inner)))
        known = self.costs.setdefault((self.settings, *live, *inputs, outline), {})

        def cost(choices: Choices) -> Footprint:
            if choices not in known:
                known[choices] = self._cost(live, choices)
            return known[choices]

        default, recipe = self.default, self.settings.recipe
        may_narrow = recipe is not None and recipe.in_16_bits().element == "bfloat16"
        room = Room(
            budget.kernel_count(default),
            budget.layer_count(default),
            may_narrow,
            self._batch_tiles(),
        )
        choices = search(cost, room, self.memory)
        if cost(choices).peak > self.memory and not self.request:
            raise ValueError(
                f"memory={byte_size(self.memory)} is too small: the least that this function's "
                f"gradient can take is about {byte_size(cost(choices).peak)}. Raise memory, or "
                "use a smaller batch."
            )
        gradients = sum(inputs[i].size * inputs[i].dtype.itemsize for i in live)
        devices = max(map(_automatic_devices, inputs), default=1)
        seconds = cost(Choices()).seconds
        return Fitted(
            self._body(choices), self.memory, choices, cost(choices), seconds, gradients, devices
        )

    def run(self, args: Sequence[Value]) -> list[Value]:
        """Runs the function. Without a gradient it rounds as one in the `assumed` inputs would."""
        shared = SharedLayers(has_names=True)

        def primal(*values: Value) -> list[Value]:
            choices = self.fit(self.assumed).choices if self.settings.memory else Choices()
            return self._run(choices, shared, *values)

        def rule(values: Sequence[Value], tangents: Sequence[Value]) -> Value:
            live = derivatives.nonzero(tangents)
            fitted = self.fit(list(live))
            if self.request and self.request.note:
                self.request.note(fitted)
            run = functools.partial(self._run, fitted.choices, shared)
            restricted, primals = derivatives.restrict(run, values, live)
            results, linear = jax.linearize(restricted, primals)
            return results, linear(live)

        call = jax.custom_jvp(primal)
        call.defjvp(rule, symbolic_zeros=True)
        return call(*self.consts, *args)
