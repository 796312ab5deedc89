"""Deciding whether and how each attention and each loss in a body is fused."""

from collections.abc import Mapping
from typing import NamedTuple

import jax

from jmp_scale._fusion import attention, bias, candidates, loss
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.graph import graph_of, replaced
from jmp_scale._fusion.inputs import Frame
from jmp_scale._fusion.search import Dot, Options, Runner, Search
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, opened
from jmp_scale._kernels.primitive import fused_p

# Within `with as_written(True)`, matmuls get the formats that fusing gives them, but are not fused,
# so that a diagnostic can look at each. It is part of `jax.jit`'s cache key.
as_written = jax.make_user_context(False)


class FusedBody(NamedTuple):
    """A body after fusion.

    Attributes:
      jaxpr: An open jaxpr, with one equation in place of each fused region.
      runners: What to run for each of those equations.
      notes: The matmuls of each attention and loss as they are now computed, and what the plan
        says of them.
    """

    jaxpr: Jaxpr
    runners: dict[Eqn, Runner]
    notes: dict[Dot, str]


def fuse(frame: Frame, dots: Mapping[Eqn, Dot], options: Options) -> FusedBody:
    """Decides on each softmax that follows one of the `dots` in the frame's body."""
    jaxpr = frame.jaxpr
    if not dots or options.fuse == "off":
        return FusedBody(opened(jaxpr), {}, {})
    search = Search(graph_of(jaxpr), dots, frame, options)
    regions: list[tuple[frozenset[Eqn], Eqn]] = []
    fused: dict[Eqn, Runner] = {}
    biases: dict[Eqn, Runner] = {}
    notes: dict[Dot, str] = {}
    for candidate in candidates.find(search.graph, dots):
        scores, consumers = candidate
        if any(eqn.outvars[0] in search.taken for eqn in (scores[0].eqn, *consumers)):
            continue
        try:
            choice = (attention if consumers else loss).choose(search, candidate)
        except UnfusableError as error:
            if not consumers:
                biases.update(bias.find(search.graph, scores[0]))
                notes.update(dict.fromkeys(scores, f"loss not fused: {error}"))
            elif not scores[0].may_be_router:
                later = [dots[eqn] for eqn in consumers if eqn in dots]
                notes.update(dict.fromkeys([*scores, *later], f"attention not fused: {error}"))
            continue
        if choice is None:
            continue
        eqn = scores[0].eqn.replace(
            primitive=fused_p, invars=list(choice.inputs), outvars=list(choice.outputs), params={}
        )
        regions.append((frozenset(choice.eqns), eqn))
        fused[eqn] = choice.runner
        search.taken.update(v for step in choice.eqns for v in step.outvars)
        notes.update(dict.fromkeys(choice.dots, choice.note))
    if not regions or as_written.value:
        return FusedBody(opened(jaxpr), biases, notes)
    return FusedBody(replaced(search.graph, jaxpr, regions), {**fused, **biases}, notes)
