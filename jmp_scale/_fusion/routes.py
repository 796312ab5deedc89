"""Deciding how a region of attention is computed: by a platform's kernel, or in blocks."""

from collections.abc import Mapping

from jmp_scale._fusion import kernels, skipping
from jmp_scale._fusion.bounds import InputBounds
from jmp_scale._fusion.fused import Fusion, fusion_of
from jmp_scale._fusion.program import Program
from jmp_scale._fusion.search import Options

_LEAST_SIDE, _LEAST_AREA = 256, 2**20


def is_large(queries: int, keys: int) -> bool:
    return min(queries, keys) >= _LEAST_SIDE and queries * keys >= _LEAST_AREA


def choose(
    program: Program, inputs: Mapping[int, InputBounds], options: Options
) -> tuple[Fusion, str]:
    """What to run, and what the plan says of it."""
    queries, keys = (max(a.length for n in program.nodes if (a := n.tiling[i])) for i in (0, 1))
    blocking = skipping.in_blocks(program, queries, keys, inputs)
    count = sum(group.trips for group in blocking.groups)
    share = sum(g.rows * g.trips * len(g.keys) for g in blocking.groups) / (queries * keys)
    note = f"attention in {count} blocks" + f", {1 - share:.0%} skipped" * (share < 1)
    available, remark = kernels.available(program, inputs, options)
    return fusion_of(program, blocking, available), note + remark
