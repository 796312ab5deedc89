"""Deciding whether a head and its loss are computed in chunks of tokens."""

import dataclasses

import jax.numpy as jnp

from jmp_scale._fusion import region
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.candidates import Candidate
from jmp_scale._fusion.fused import fusion_of
from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.search import Choice, Search, longest_axis
from jmp_scale._fusion.skipping import Blocking
from jmp_scale._jaxpr.walk import is_var, size
from jmp_scale._kernels.blocks import in_groups
from jmp_scale._kernels.tiles import Tiling
from jmp_scale._matmul.ops import dot

_LEAST_LOGITS = 2**20
_LEAST_CHUNKS, _CHUNK_ROWS = 4, 2048


def _row_count(graph: Graph, found: region.Region) -> int:
    """How many rows a loss has left at its end, after any slice that shifts the tokens."""
    last = (v if found.tilings[v].row else graph.producers[v].invars[0] for v in found.outputs)
    lengths = {row.length for v in last if is_var(v) and (row := found.tilings[v].row)}
    if len(lengths) != 1:
        raise UnfusableError("only a part of it is sliced")
    return lengths.pop()


def choose(search: Search, candidate: Candidate) -> Choice | None:
    head, recompute = candidate.scores[0], search.options.recompute
    eqn, weight = head.eqn, head.weight
    # Logits that are smaller than the weight cost less than summing its gradient over chunks.
    is_small = size(eqn.outvars[0]) < max(_LEAST_LOGITS, size(eqn.invars[weight]))
    if is_small or recompute == "off" or head.stays_wide:
        return None
    has_wide_logits = head.spec and jnp.dtype(head.spec.recipe.forward.result).itemsize >= 4
    if not has_wide_logits and recompute != "matmuls":
        raise UnfusableError("its logits are kept narrow; recompute='matmuls' chunks them")
    start = Tiling(longest_axis(eqn, 1 - weight), longest_axis(eqn, weight))
    found = region.find(search.graph, eqn, start)
    builder, length = search.builder(found, [head]), _row_count(search.graph, found)
    tokens = size(eqn.invars[1 - weight]) // dot.sizes(eqn).depth
    # Half of the logits in float32 are as large as all in 16 bits. More chunks cost traffic.
    count = max(_LEAST_CHUNKS, tokens // _CHUNK_ROWS) if recompute == "matmuls" else 2
    # If possible a chunk is every `count`th row, which leaves a sharded axis as it is.
    length = count if length % count == 0 else length
    builder.retile = lambda at: Tiling(at.row and dataclasses.replace(at.row, length=length))
    groups = in_groups(length, max(length // count, 1), lambda _: range(0), 1)
    note = f"loss in {sum(group.trips for group in groups)} chunks"
    fusion = fusion_of(builder.build(), Blocking(groups))
    return Choice(fusion, found.eqns, builder.inputs, found.outputs, [head], note)
