"""Deciding how a region of attention is computed: by a platform's kernel, or in blocks."""

from collections.abc import Mapping

from jmp_scale._fusion import skipping
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.bounds import InputBounds
from jmp_scale._fusion.fused import Fusion, fusion_of
from jmp_scale._fusion.kernels import CudnnKernel, SplashKernel
from jmp_scale._fusion.program import Program
from jmp_scale._fusion.search import Options
from jmp_scale._fusion.standard import recognize
from jmp_scale._kernels.schedule import PlatformKernel
from jmp_scale._matmul.spec import Spec

SMALL = "it is small"
_LEAST_FOR_KERNELS, _LEAST_FOR_BLOCKS = 16, 128


def is_large(queries: int, keys: int) -> bool:
    """Whether a kernel pays. Under that, the scores are smaller than the queries."""
    return min(queries, keys) >= _LEAST_FOR_KERNELS


def _kernels(
    program: Program, inputs: Mapping[int, InputBounds], options: Options
) -> tuple[tuple[PlatformKernel, ...], str]:
    """The kernels that can run a region, and what the plan says of them."""
    if options.fuse == "portable":
        return (), ""
    try:
        if options.recompute == "off":
            raise UnfusableError("recompute='off' keeps the weights")
        standard = recognize(program, inputs)
    except UnfusableError as error:
        return (), f", no kernel: {error}"
    found: list[PlatformKernel] = []
    remarks = []
    specs = (node.op for node in program.nodes if isinstance(node.op, Spec))
    dtype = f" in {standard.dtype}" if any(spec.recipe.scaled for spec in specs) else ""
    for name, place, kind in (
        ("cuDNN", "an NVIDIA GPU", CudnnKernel),
        ("splash attention", "a TPU", SplashKernel),
    ):
        try:
            found.append(kind(standard))
            remarks.append(f", or {name}{dtype} on {place}")
        except UnfusableError as error:
            remarks.append(f", not {name}: {error}")
    return tuple(found), "".join(remarks)


def choose(
    program: Program, shape: tuple[int, int], inputs: Mapping[int, InputBounds], options: Options
) -> tuple[Fusion, str]:
    """What to run for a `shape` of queries and keys, and what the plan says of it."""
    queries, keys = shape
    kernels, remark = _kernels(program, inputs, options)
    if not kernels and min(queries, keys) < _LEAST_FOR_BLOCKS:
        raise UnfusableError(SMALL + remark)
    blocking = skipping.in_blocks(program, queries, keys, inputs)
    count = sum(group.trips for group in blocking.groups)
    share = sum(g.rows * g.trips * len(g.keys) for g in blocking.groups) / (queries * keys)
    note = "attention in one block" if count == 1 else f"attention in {count} blocks"
    if share < 1:
        note += f", {1 - share:.0%} skipped"
    return fusion_of(program, blocking, kernels), note + remark
