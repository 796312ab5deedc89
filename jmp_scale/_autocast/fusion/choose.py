"""Deciding whether and how each attention and each loss in a body is run in blocks."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jmp_scale._autocast.fusion import attention, axes, bias, candidates, kernels, primitive, region
from jmp_scale._autocast.fusion.attention import Blocking
from jmp_scale._autocast.fusion.axes import Axis, Tiling, UnfusableError
from jmp_scale._autocast.fusion.blocks import in_groups
from jmp_scale._autocast.fusion.fused import Fusion, fusion_of
from jmp_scale._autocast.fusion.graph import Graph, graph_of, replaced
from jmp_scale._autocast.fusion.inputs import Frame
from jmp_scale._autocast.ops import dot
from jmp_scale._autocast.origins import holds_matmul
from jmp_scale._autocast.settings import Settings
from jmp_scale._autocast.sites import Site
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Var, aval_of, is_var, opened, size
from jmp_scale._precision.recipes import Role

_LEAST_LOGITS = 2**20
_LEAST_CHUNKS, _CHUNK_ROWS = 4, 2048

# Within `with as_written(True)`, matmuls get the formats that fusing gives them, but are not fused,
# so that a diagnostic can look at each. It is part of `jax.jit`'s cache key.
as_written = jax.make_user_context(False)


class FusedBody(NamedTuple):
    jaxpr: Jaxpr  # An open jaxpr, with one equation in place of each fused region.
    fusions: dict[Eqn, Fusion | bias.BiasAdd]
    sites: dict[Eqn, Site]  # The sites whose recipe or note has changed.


class _Choice(NamedTuple):
    fusion: Fusion
    builder: region.Builder
    sites: list[Site]
    note: str  # What the plan says of those sites.


def _longest_axis(eqn: Eqn, side: int) -> Axis:
    """Where the longest free axis of one operand is in a matmul's result."""
    shape = aval_of(eqn.invars[side]).shape
    if not (free := dot.free_axes(eqn.params["dimension_numbers"], side, len(shape))):
        raise UnfusableError("it is small")
    index = max(reversed(free), key=lambda i: walk.nominal(shape[i]))
    found = axes.forward(eqn, side, Axis(index, walk.nominal(shape[index])), None)
    assert found
    return found


def _attention_region(graph: Graph, scores: Eqn, sides: Sequence[Axis], last: Eqn) -> region.Region:
    """Tries each of the two `sides` as the queries, which are the ones that `last` keeps."""
    errors = []
    for row, key in itertools.permutations(sides):
        try:
            found = region.find(graph, scores, Tiling(row, key))
        except UnfusableError as error:
            errors.append(error)
            continue
        if found.tilings.get(last.outvars[0], Tiling()).row:
            return found
    # The wrong way round always mixes the rows, so any other reason says more.
    raise next((e for e in errors if str(e) != axes.MIXED), UnfusableError(axes.MIXED))


def _row_count(graph: Graph, found: region.Region) -> int:
    """How many rows a loss has left at its end, after any slice that shifts the tokens."""
    last = (v if found.tilings[v].row else graph.producers[v].invars[0] for v in found.outputs)
    lengths = {row.length for v in last if is_var(v) and (row := found.tilings[v].row)}
    if len(lengths) != 1:
        raise UnfusableError("only a part of it is sliced")
    return lengths.pop()


@dataclasses.dataclass
class _Chooser:
    """Collects the decisions for one body, a candidate at a time.

    Attributes:
      graph: The body's dataflow.
      dots: The sites of its `dot_general`s.
      frame: Its place in the call stack.
      settings: The arguments of `autocast`.
      taken: The variables of the regions so far.
      regions: The equations of each region, and the one that replaces them.
      fusions: What to run for each of the latter.
      biases: The additions of a bias to logits that are not fused.
      changed: The sites whose recipe or note has changed.
    """

    graph: Graph
    dots: Mapping[Eqn, Site]
    frame: Frame
    settings: Settings
    taken: set[Var] = dataclasses.field(default_factory=set)
    regions: list[tuple[frozenset[Eqn], Eqn]] = dataclasses.field(default_factory=list)
    fusions: dict[Eqn, Fusion] = dataclasses.field(default_factory=dict)
    biases: dict[Eqn, bias.BiasAdd] = dataclasses.field(default_factory=dict)
    changed: dict[Eqn, Site] = dataclasses.field(default_factory=dict)

    def consider(self, candidate: candidates.Candidate) -> None:
        scores, consumers = candidate
        if any(eqn.outvars[0] in self.taken for eqn in (scores[0].eqn, *consumers)):
            return
        try:
            choice = self._attention(scores, consumers) if consumers else self._loss(scores[0])
        except UnfusableError as error:
            if not consumers:
                self._note(scores, f"loss not fused: {error}")
            elif not candidate.may_be_router:
                later = (self.dots[eqn] for eqn in consumers if eqn in self.dots)
                self._note([*scores, *later], f"attention not fused: {error}")
            return
        if choice:
            found, inputs = choice.builder.region, choice.builder.inputs
            eqn = scores[0].eqn.replace(
                primitive=primitive.fused_p, invars=inputs, outvars=found.outputs, params={}
            )
            self.regions.append((frozenset(found.eqns), eqn))
            self.fusions[eqn] = choice.fusion
            self.taken.update(found.tilings)
            self._note(choice.sites, choice.note)

    def _note(self, sites: Sequence[Site], note: str) -> None:
        self.changed.update((site.eqn, dataclasses.replace(site, fusion=note)) for site in sites)

    def _builder(self, found: region.Region, sites: Sequence[Site]) -> region.Builder:
        if kept := [site for site in sites if not site.is_narrow]:
            raise UnfusableError(f"a matmul stays wide ({kept[0].reason})")
        if sum(map(holds_matmul, found.eqns)) != sum(site.eqn in found.eqns for site in sites):
            raise UnfusableError("another matmul reads it")
        specs = {site.eqn: site.spec(saves_narrow=False) if site.recipe else None for site in sites}
        return region.Builder(self.graph, found, specs, self.taken)

    def _attention(self, scores: Sequence[Site], consumers: Sequence[Eqn]) -> _Choice:
        first, last = scores[0].eqn, consumers[0]
        sides = [_longest_axis(first, side) for side in range(2)]
        if not attention.is_large(*(axis.length for axis in sides)):
            raise UnfusableError("it is small")
        if len(consumers) > 1:
            raise UnfusableError("its weights are read twice")
        if last not in self.dots:
            raise UnfusableError(f"it goes through {walk.kind(last)}")
        sites = [*(site.with_wide_result() for site in scores), self.dots[last]]
        builder = self._builder(_attention_region(self.graph, first, sides, last), sites)
        program, inputs = builder.build(), self.frame.input_bounds(builder)
        queries, keys = (max(a.length for n in program.nodes if (a := n.tiling[i])) for i in (0, 1))
        blocking = attention.in_blocks(program, queries, keys, inputs)
        count = sum(group.trips for group in blocking.groups)
        share = sum(g.rows * g.trips * len(g.keys) for g in blocking.groups) / (queries * keys)
        note = f"attention in {count} blocks" + f", {1 - share:.0%} skipped" * (share < 1)
        available, remark = kernels.available(program, inputs, self.settings)
        return _Choice(fusion_of(program, blocking, available), builder, sites, note + remark)

    def _loss(self, head: Site) -> _Choice | None:
        eqn, weight, recompute = head.eqn, head.roles.index(Role.WEIGHT), self.settings.recompute
        # Logits that are smaller than the weight cost less than summing its gradient over chunks.
        is_small = size(eqn.outvars[0]) < max(_LEAST_LOGITS, size(eqn.invars[weight]))
        if is_small or recompute == "off" or not head.is_narrow:
            return None
        has_wide_logits = head.recipe and jnp.dtype(head.recipe.forward.result).itemsize >= 4
        if not has_wide_logits and recompute != "matmuls":
            self.biases.update(bias.find(self.graph, head))
            raise UnfusableError("its logits are kept narrow; recompute='matmuls' chunks them")
        start = Tiling(_longest_axis(eqn, 1 - weight), _longest_axis(eqn, weight))
        found = region.find(self.graph, eqn, start)
        builder, length = self._builder(found, [head]), _row_count(self.graph, found)
        tokens = size(eqn.invars[1 - weight]) // dot.sizes(eqn).depth
        # Half of the logits in float32 are as large as all in 16 bits. More chunks cost traffic.
        count = max(_LEAST_CHUNKS, tokens // _CHUNK_ROWS) if recompute == "matmuls" else 2
        # If possible a chunk is every `count`th row, which leaves a sharded axis as it is.
        length = count if length % count == 0 else length
        builder.retile = lambda at: Tiling(at.row and dataclasses.replace(at.row, length=length))
        groups = in_groups(length, max(length // count, 1), lambda _: range(0), 1)
        note = f"loss in {sum(group.trips for group in groups)} chunks"
        return _Choice(fusion_of(builder.build(), Blocking(groups)), builder, [head], note)


def fuse(frame: Frame, sites: Mapping[Eqn, Site], settings: Settings) -> FusedBody:
    """Decides on each softmax that follows a matmul in the frame's body."""
    jaxpr = frame.jaxpr
    dots = {eqn: site for eqn, site in sites.items() if eqn.primitive.name == p.DOT}
    if not dots or settings.fuse == "off":
        return FusedBody(opened(jaxpr), {}, {})
    graph = graph_of(jaxpr)
    chooser = _Chooser(graph, dots, frame, settings)
    for candidate in candidates.find(graph, dots):
        chooser.consider(candidate)
    if not chooser.regions or as_written.value:
        return FusedBody(opened(jaxpr), {**chooser.biases}, chooser.changed)
    fused = replaced(graph, jaxpr, chooser.regions)
    return FusedBody(fused, {**chooser.fusions, **chooser.biases}, chooser.changed)
