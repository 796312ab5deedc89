"""Running a plan. Matmuls are replaced, and every other value keeps its own dtype."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax

from jmp_scale._autocast import accumulation, custom_rules, embeddings
from jmp_scale._autocast.origins import Place
from jmp_scale._autocast.plan import Body, Call, Lookup, plan_body
from jmp_scale._autocast.rules import FULL_PRECISION
from jmp_scale._autocast.settings import Settings
from jmp_scale._autocast.sites import Site
from jmp_scale._jaxpr import patterns, primitives as p, walk
from jmp_scale._jaxpr.replay import Env, bind, shard_map_like
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value, opened
from jmp_scale._matmul.backends.reference import HIGHEST
from jmp_scale._matmul.ops import bilinear, ragged
from jmp_scale._matmul.primitive import matmul
from jmp_scale._matmul.rounding import Operand
from jmp_scale._memory import scans, segments
from jmp_scale._memory.residuals import RECOMPUTED
from jmp_scale._memory.shared import SharedLayers


@dataclasses.dataclass(frozen=True)
class _Context:
    settings: Settings
    # In a scan or a checkpoint, XLA cannot merge recomputed work with the forward pass's.
    prevents_cse: bool = False
    in_segment: bool = False  # An enclosing segment decides what is saved.
    shared: SharedLayers | None = dataclasses.field(default=None, compare=False)


def apply(
    body: Body, args: Sequence[Value], settings: Settings, shared: SharedLayers | None = None
) -> list[Value]:
    """Evaluates a planned jaxpr on `args`. With `shared`, those start with its constants."""
    if shared is None:
        return _run_body(body, args, _Context(settings))
    env = Env(zip([*body.fused.constvars, *body.fused.invars], args, strict=True))
    return _run_in(env, body, _Context(settings, shared=shared))


def _run_body(body: Body, args: Sequence[Value], context: _Context) -> list[Value]:
    return _run_in(Env.of(body.jaxpr, args), body, context)


def _run_in(env: Env, body: Body, context: _Context) -> list[Value]:
    jaxpr = body.fused
    again = {jaxpr.eqns[i] for i in body.saving.recomputed}

    def run(context: _Context, eqn: Eqn, args: list[Value]) -> list[Value]:
        with jax.named_scope(RECOMPUTED) if eqn in again else contextlib.nullcontext():
            return _run_equation(body, context, eqn, args)

    if context.in_segment or context.settings.recompute == "off":
        env.run(jaxpr.eqns, functools.partial(run, context))
        return env.read(jaxpr.outvars)
    inner = functools.partial(run, dataclasses.replace(context, in_segment=True))
    for part in segments.split(jaxpr, body.saving.starts):
        if not isinstance(part, segments.Segment):
            env.run([part], functools.partial(run, context))
            continue
        options, args = _options(part, body, context), env.read(part.inputs)
        differentiable = functools.partial(segments.run, options=options)
        if context.shared and len(body.saving.starts) > 2:
            steps = (_plan_of(body, eqn) for eqn in part.eqns)
            plan = options, context, *steps, *(eqn in again for eqn in part.eqns)
            env.write(part.outputs, context.shared.run(part, args, inner, plan, differentiable))
        else:
            env.write(part.outputs, differentiable(part, args, inner))
    return env.read(jaxpr.outvars)


def _plan_of(body: Body, eqn: Eqn) -> Hashable:
    step = body.steps.get(eqn)
    return body.fusions.get(eqn), step and step.key, FULL_PRECISION in walk.scopes(eqn)


def _options(segment: segments.Segment, body: Body, context: _Context) -> segments.SegmentOptions:
    places = lambda variables, among: tuple(i for i, v in enumerate(variables) if v in among)
    return segments.SegmentOptions(
        keeping=context.settings.keeping,
        resident=places(segment.inputs, body.resident),
        prevents_cse=context.prevents_cse,
        narrow_inputs=places(segment.inputs, body.saving.narrow),
        narrow_outputs=places(segment.outputs, body.saving.narrow),
        host=body.saving.host,
    )


def _run_equation(body: Body, context: _Context, eqn: Eqn, args: list[Value]) -> list[Value]:
    fusion = body.fusions.get(eqn)
    if fusion:
        return fusion.run(args, context.settings.recompute != "off")
    step = body.steps.get(eqn)
    if isinstance(step, Site):
        return _run_site(step, args, context.settings)
    if isinstance(step, Lookup):
        return [(embeddings if step.travels_narrow else accumulation).look_up(eqn, *args)]
    if isinstance(step, Call) and walk.kind(eqn) in p.BODY_PARAMS:
        return _run_call(step, args, context)
    if patterns.is_logsumexp(eqn):
        # JAX's rule finds the maximum and the sum again, in two more passes over the logits.
        inner = walk.bodies(eqn)[0]
        env = Env.of(inner, args)
        env.run(inner.eqns)
        return env.read(inner.outvars)
    return bind(eqn, args)


def _run_site(site: Site, args: list[Value], settings: Settings) -> list[Value]:
    if site.recipe is None:
        is_algorithm = not isinstance(site.eqn.params.get("precision"), tuple | None)
        changes = {"precision": HIGHEST} if site.exact and not is_algorithm else {}
        # The scope tells an enclosing autocast that this one has decided.
        with jax.named_scope(FULL_PRECISION):
            return bind(site.eqn, args, **changes)
    spec = site.spec(saves_narrow=settings.recompute != "off")
    product = lambda a, b, *groups: matmul(spec, Operand(a), Operand(b), *groups)
    has_padding = site.recipe.scaled and walk.kind(site.eqn) == p.RAGGED_DOT
    result = ragged.without_padding(site.eqn, product, *args) if has_padding else product(*args)
    return [result.astype(walk.aval_of(site.eqn.outvars[0]).dtype)]


def _run_call(call: Call, args: list[Value], context: _Context) -> list[Value]:
    eqn, name, settings = call.eqn, walk.kind(call.eqn), context.settings
    if name in p.CUSTOM_RULES:
        return _run_custom_rule(call, args, _Context(settings.within_rule))
    if name == p.SCAN:
        return _run_scan(call, args, dataclasses.replace(context, prevents_cse=True))
    if name == p.SHARD_MAP:
        return shard_map_like(eqn, lambda *shards: _run_body(call.bodies[0], shards, context), args)
    if name == p.WHILE:  # It has no backward pass.
        context = _Context(dataclasses.replace(settings, recompute="off"))
    elif name == p.REMAT:
        context = _Context(settings.within_checkpoint, prevents_cse=True)
    bodies = [_retraced(body, context) for body in call.bodies]
    return bind(eqn, args, **walk.body_params(eqn, bodies))


def _run_custom_rule(call: Call, args: list[Value], context: _Context) -> list[Value]:
    def primal(*values: Value) -> list[Value]:
        return _run_body(call.bodies[0], values, context)

    def rewrite(jaxpr: Jaxpr, values: Sequence[Value], at: Place) -> list[Value]:
        return _run_body(plan_body(jaxpr, at, context.settings), values, context)

    return custom_rules.call(call.eqn, args, call.place, primal, rewrite)


def _run_scan(call: Call, args: list[Value], context: _Context) -> list[Value]:
    eqn, (body,) = call.eqn, call.bodies
    inputs = opened(body.jaxpr).invars
    shared = [i for i in walk.scan_inputs(eqn)[0] if inputs[i] in body.weights]
    # A weight that all iterations share is cast only once, so its narrow copy is cheap to save.
    fixed = {inputs[i] for i in walk.scan_inputs(eqn)[0]}
    body = dataclasses.replace(body, resident=body.resident - fixed)

    def scan(wide: tuple[int, ...], values: Sequence[Value]) -> list[Value]:
        if not body.saving.narrow and not body.saving.inner_length:
            return bind(eqn, values, **walk.body_params(eqn, [_retraced(body, context, wide)]))
        streams = [i for i, v in enumerate(inputs) if v in body.saving.narrow]
        return scans.run(
            eqn, _retraced(body, context, wide), values, streams, body.saving.inner_length
        )

    narrow = tuple(i for i in shared if accumulation.is_16_bit(inputs[i]) and not eqn.effects)
    return accumulation.over_scan(scan, narrow, args)


@walk.per_jaxpr
def _versions(jaxpr: Jaxpr) -> dict[Hashable, Jaxpr]:
    """The cache of `_retraced` for one body."""
    return {}


def _retraced(body: Body, context: _Context, wide: tuple[int, ...] = ()) -> Jaxpr:
    """Traces the rewritten body, which takes its inputs at the positions `wide` in float32.

    JAX caches compiled code by a jaxpr's identity, so an equal request returns the same object.
    """
    versions, key = _versions(body.jaxpr), (body.key, context, wide)
    if key not in versions:
        own = list(map(walk.aval_of, opened(body.jaxpr).invars))

        def run(*args: Value) -> list[Value]:
            narrowed = [x.astype(own[i].dtype) if i in wide else x for i, x in enumerate(args)]
            return _run_body(body, narrowed, context)

        avals = [bilinear.as_float32(aval) if i in wide else aval for i, aval in enumerate(own)]
        new = jax.make_jaxpr(run)(*avals)
        versions[key] = opened(new) if body.jaxpr is opened(body.jaxpr) else new
    return versions[key]
