"""Fitting a planned function into a budget: what there is to choose, and what a choice changes."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jmp_scale._autocast.plan import Body, Call
from jmp_scale._autocast.rules import FULL_PRECISION
from jmp_scale._autocast.sites import Site
from jmp_scale._fusion.fused import Fusion
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.slices import Dataflow
from jmp_scale._jaxpr.walk import Eqn, Var, is_var
from jmp_scale._kernels.primitive import fused_p
from jmp_scale._matmul.ops import OPERATIONS
from jmp_scale._memory import layers, scans
from jmp_scale._memory.choices import Choices, Saving

Address = tuple[int, ...]  # The position of an equation, after those of its calls and their bodies.
_ENTERED = {p.JIT, p.CLOSED_CALL, p.SCAN, p.COND, p.SHARD_MAP}


class _Rank(NamedTuple):
    """Sorts first the results that take the fewest FLOPs to compute again, for their bytes."""

    is_attention: bool
    depth: int
    minus_size: int
    address: Address


def _is_attention(body: Body, eqn: Eqn) -> bool:
    runner = body.fusions.get(eqn)
    return isinstance(runner, Fusion) and any(tiling.key for tiling in runner.inputs)


def _ranks(body: Body, at: Address = ()) -> Iterator[_Rank]:
    for i, eqn in enumerate(body.fused.eqns):
        step, name = body.steps.get(eqn), walk.kind(eqn)
        if isinstance(step, Call) and name in _ENTERED:
            for j, inner in enumerate(step.bodies):
                yield from _ranks(inner, (*at, i, j))
        elif isinstance(step, Site) and name in OPERATIONS:
            depth = OPERATIONS[name].sizes(eqn).depth
            yield _Rank(False, depth, -walk.size(eqn.outvars[0]), (*at, i))
        elif _is_attention(body, eqn):
            yield _Rank(True, 0, 0, (*at, i))


def bodies_in(body: Body) -> Iterator[Body]:
    yield body
    for step in body.steps.values():
        for inner in step.bodies if isinstance(step, Call) else ():
            yield from bodies_in(inner)


def kernel_count(body: Body) -> int:
    return sum(1 for _ in _ranks(body))


def _kernels(body: Body) -> dict[Eqn, bool]:
    """The equations that hold a matmul, and whether one in each has narrow operands."""
    found = {eqn: True for eqn in body.fusions if eqn.primitive is fused_p}
    for eqn, step in body.steps.items():
        sites = list(step.sites())
        if sites:
            found[eqn] = any(site.is_narrow for site in sites)
    return found


def layer_count(body: Body) -> int:
    calls = (step for eqn, step in body.steps.items() if walk.kind(eqn) in _ENTERED - {p.SCAN})
    inner = (layer_count(x) for call in calls if isinstance(call, Call) for x in call.bodies)
    return max([len(layers.boundaries(body.fused, _kernels(body))), *inner])


def _stream_test(body: Body) -> Callable[[Var], bool]:
    """Whether a value that passes between layers is one that a hand-cast model keeps narrow."""
    flow, kernels = Dataflow(body.fused.eqns), _kernels(body)
    narrow = {eqn for eqn, is_narrow in kernels.items() if is_narrow}

    def is_stream(var: Var) -> bool:
        if getattr(var.aval, "dtype", None) != jnp.float32:
            return False
        if var in flow.producers and FULL_PRECISION in walk.scopes(flow.producers[var]):
            return False
        return layers.feeds(flow, var, narrow, kernels)

    return is_stream


def _unrolled(body: Body, choices: Choices) -> Saving:
    found = layers.boundaries(body.fused, _kernels(body))
    starts = [boundary.position for boundary in found]
    found, narrow = found[:: choices.group], frozenset[Var]()
    if choices.narrow and not layers.repeats_weights(body.fused, starts, body.weights):
        narrow = frozenset(filter(_stream_test(body), {v for x in found for v in x.crossing}))
    return Saving(starts=frozenset(x.position for x in found), narrow=narrow)


def _scanned(call: Call, choices: Choices) -> Saving:
    (body,), (_, carried, sliced) = call.bodies, walk.scan_inputs(call.eqn)
    inner, length = body.fused, call.eqn.params["length"]
    narrow: set[Var] = set()
    # With the same weights in each trip it is a solver or a recurrent cell, and carries a state.
    has_layers = any(inner.invars[i] in body.resident for i in sliced)
    for i, result in zip(
        carried if choices.narrow and has_layers else (), inner.outvars, strict=False
    ):
        if is_var(result) and _stream_test(body)(inner.invars[i]):
            narrow |= {inner.invars[i], result}
    names = set(map(walk.kind, walk.all_eqns(body.jaxpr)))
    may_repeat = not call.eqn.effects and isinstance(length, int) and "pure_callback" not in names
    nested = scans.inner_length(length) if choices.nested and may_repeat else 0
    return Saving(narrow=frozenset(narrow), inner_length=nested)


def with_choices(body: Body, choices: Choices) -> Body:
    """The plan, with what each of its bodies saves."""
    again = {rank.address for rank in sorted(_ranks(body))[: choices.recomputed]}
    if not again and not choices.narrow and not choices.nested:
        return body

    def changed(body: Body, at: Address, saving: Saving | None) -> Body:
        steps = dict(body.steps)
        for i, eqn in enumerate(body.fused.eqns):
            call = steps.get(eqn)
            if isinstance(call, Call) and walk.kind(eqn) in _ENTERED:
                own = _scanned(call, choices) if walk.kind(eqn) == p.SCAN else None
                own = own or (Saving() if walk.kind(eqn) == p.JIT else None)
                bodies = (changed(x, (*at, i, j), own) for j, x in enumerate(call.bodies))
                steps[eqn] = dataclasses.replace(call, bodies=tuple(bodies))
        recomputed = frozenset(i for i in range(len(body.fused.eqns)) if (*at, i) in again)
        saving = saving or _unrolled(body, choices)
        saving = dataclasses.replace(saving, recomputed=recomputed, host=choices.host)
        return dataclasses.replace(body, steps=steps, saving=saving)

    return changed(body, (), None)
