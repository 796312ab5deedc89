"""Deciding whether and how each attention and each loss in a body is fused."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from jmp_scale._fusion import attention, candidates, loss, stretches
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.candidates import Candidate
from jmp_scale._fusion.graph import graph_of, replaced
from jmp_scale._fusion.inputs import Frame
from jmp_scale._fusion.search import UNTOUCHED, Choice, Dot, Options, Runner, Search
from jmp_scale._jaxpr.meshes import mesh_of
from jmp_scale._jaxpr.walk import Aval, Eqn, Jaxpr, aval_of, opened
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


@functools.lru_cache(maxsize=256)
def _result_types(runner: Runner, given: tuple[Aval, ...]) -> list[Aval]:
    mesh = mesh_of(given)
    named = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    is_typed = mesh.manual_axes or mesh.explicit_axes
    with jax.sharding.use_abstract_mesh(mesh) if is_typed else contextlib.nullcontext():
        return jax.make_jaxpr(lambda *args: runner.run(args, True), axis_env=named)(
            *given
        ).out_avals


def _validated(choose: Callable[[], Choice | None]) -> Choice | None:
    """Chooses a rewrite and traces it. Whatever goes wrong leaves the program as it is written."""
    try:
        choice = choose()
        if choice is None:
            return None
        found = _result_types(choice.runner, tuple(map(aval_of, choice.inputs)))
    except UnfusableError:
        raise
    except Exception as error:
        raise UnfusableError(f"its rewrite failed with {type(error).__name__}") from error
    plain = lambda avals: [(aval.shape, aval.dtype) for aval in avals]
    if plain(found) != plain(map(aval_of, choice.outputs)):
        raise UnfusableError("its rewrite failed to keep the types")
    return choice


def _unfused(search: Search, candidate: Candidate, reason: object) -> dict[Dot, str]:
    """Scores stay in float32 even so, since their rounding error grows with their offset."""
    scores, consumers = candidate
    if not consumers:
        return dict.fromkeys(scores, f"loss not fused: {reason}") if reason else {}
    wide = [each.with_wide_result() for each in scores if not each.may_be_router]
    if not reason or not wide:
        return dict.fromkeys(wide, "")
    later = [search.dots[eqn] for eqn in consumers if eqn in search.dots]
    return dict.fromkeys([*later, *wide], f"attention not fused: {reason}")


def _attempt(
    search: Search, found: Sequence[Candidate], checks_each: bool
) -> tuple[Jaxpr | None, dict[Eqn, Runner], dict[Dot, str]]:
    """The body with its regions replaced, or None if they wait for each other."""
    jaxpr, graph = search.frame.jaxpr, search.graph
    regions: list[tuple[frozenset[Eqn], Eqn]] = []
    runners: dict[Eqn, Runner] = {}
    notes: dict[Dot, str] = {}

    def add(first: Dot, choose: Callable[[], Choice | None]) -> None:
        choice = _validated(choose)
        if choice is None:
            return
        eqn = first.eqn.replace(
            primitive=fused_p, invars=[*choice.inputs], outvars=[*choice.outputs], params={}
        )
        region = frozenset(choice.eqns), eqn
        if checks_each and replaced(graph, jaxpr, [*regions, region]) is None:
            raise UnfusableError("it overlaps another that is fused")
        regions.append(region)
        runners[eqn] = choice.runner
        search.taken.update(v for step in choice.eqns for v in step.outvars)
        notes.update(dict.fromkeys(choice.dots, choice.note))

    for candidate in found:
        if search.options.fuse == "off" or candidate.mixes_experts:
            notes.update(_unfused(search, candidate, None))
            continue
        choose = (attention if candidate.consumers else loss).choose
        try:
            add(candidate.scores[0], functools.partial(choose, search, candidate))
        except UnfusableError as error:
            notes.update(_unfused(search, candidate, error))
    noted = {dot.eqn for dot in notes}
    for group in stretches.candidates(search) if search.options.tiles > 1 else ():
        if noted.isdisjoint(dot.eqn for dot in group):
            with contextlib.suppress(UnfusableError):  # It then runs whole, as it does by default.
                add(group[0], functools.partial(stretches.choose, search, group))
    return replaced(graph, jaxpr, regions) if regions else opened(jaxpr), runners, notes


def fuse(frame: Frame, dots: Mapping[Eqn, Dot], options: Options) -> FusedBody:
    """Decides on each softmax that follows one of the `dots` in the frame's body."""
    if not dots or options.fuse == UNTOUCHED:
        return FusedBody(opened(frame.jaxpr), {}, {})
    graph = graph_of(frame.jaxpr)
    attempt = functools.partial(_attempt, found=candidates.find(graph, dots))
    jaxpr, runners, notes = attempt(Search(graph, dots, frame, options), checks_each=False)
    if jaxpr is None:  # Checking after each region takes time, so it is done only to find the one.
        jaxpr, runners, notes = attempt(Search(graph, dots, frame, options), checks_each=True)
    assert jaxpr is not None
    if as_written.value:
        return FusedBody(opened(frame.jaxpr), {}, notes)
    return FusedBody(jaxpr, runners, notes)
