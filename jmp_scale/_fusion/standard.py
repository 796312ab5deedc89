"""Proving that a region is standard attention, which a platform's kernel can then compute."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jmp_scale._fusion import layouts, logits, skipping
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.bounds import InputBounds
from jmp_scale._fusion.layouts import Layouts
from jmp_scale._fusion.logits import Logits
from jmp_scale._fusion.program import Node, Program
from jmp_scale._fusion.terms import Term
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels.flash import Core, Flash, Kept, Operands
from jmp_scale._kernels.masks import Mask
from jmp_scale._matmul.spec import Spec


@dataclasses.dataclass(frozen=True)
class StandardAttention:
    """`softmax(logits) @ v`, and how a kernel's arguments follow from the region's inputs.

    Attributes:
      program: The region.
      softmax: Its parts.
      layouts: How its arrays are laid out.
      logits: How its logits follow from the scores.
      dtype: What a kernel reads.
    """

    program: Program
    softmax: skipping.Softmax
    layouts: Layouts
    logits: Logits
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch, the heads, the queries and the keys."""
        return self.layouts.of_step(self.softmax.logits).shape

    @property
    def widths(self) -> tuple[int, int]:
        """The size of a key's head, and of a value's."""
        _, k, v = self.layouts.operands
        return k.shape[3], v.shape[3]

    @property
    def explicit_spec(self) -> jax.P | None:
        """How the kernel's queries are sharded, on a mesh with explicit axes."""
        q = self.program.inputs[self.layouts.positions[0]].aval
        return self.layouts.operands[0].spec_of(q) if q.sharding.mesh.explicit_axes else None

    def flash(self, core: Core) -> Flash:
        found = self.logits
        may_be_empty = bool(found.conditions) or found.band.has_empty_rows
        fill = None if isinstance(found.fill, Term) else found.fill
        return Flash(core, fill, may_be_empty, found.may_absorb)

    def arguments(self, inputs: Sequence[Value]) -> tuple[Operands, Mask]:
        program, fill, filled = self.program, self.logits.fill, None
        pairs = zip(self.layouts.positions, self.layouts.operands, strict=True)
        q, k, v = (layout.apply(inputs[i].astype(self.dtype)) for i, layout in pairs)
        if isinstance(fill, Term):
            (scores,) = skipping.scores(program)
            zeros = jnp.zeros(program.nodes[scores].aval.shape, program.nodes[scores].aval.dtype)
            filled = fill.value(program, inputs, {scores: zeros}).astype(jnp.float32)
        mask = self.logits.mask(program, inputs)
        if mask.lengths is not None:
            mask = dataclasses.replace(mask, lengths=jnp.broadcast_to(mask.lengths, len(q)))
        return Operands(q, k, v, self.logits.bias(program, inputs), filled), mask

    def for_kernel(self, results: Sequence[jax.Array]) -> Kept:
        (result, shift, rest), rows = results, self.layouts.of_step(self.softmax.logits)
        sums = map(rows.for_each_row().apply, (shift, rest))
        return Kept(self.layouts.result.apply(result.astype(self.dtype)), *sums)

    def for_region(self, kept: Kept) -> list[jax.Array]:
        nodes, rows = self.program.nodes, self.layouts.of_step(self.softmax.logits)
        result = self.layouts.result.undo(kept.result, nodes[self.program.outputs[0]].aval.shape)
        sums = (rows.undo(x, nodes[self.softmax.shift].aval.shape) for x in kept[1:])
        return [result.astype(skipping.result_dtype(self.program)), *sums]


def _path(program: Program, start: int, end: int) -> list[int]:
    """The nodes that lead from one to another, both included. There must be only one way."""
    path = [start]
    for i in program.needed([end], [start]):
        read = [j for j in program.nodes[i].args if j in path]
        if read:
            if read != path[-1:]:
                raise UnfusableError("its scores are read twice")
            if program.nodes[i].aval.size != program.nodes[start].aval.size:
                raise UnfusableError("its scores are broadcast or sliced")
            path.append(i)
    if path[-1] != end:
        raise UnfusableError("its softmax is not of its scores")
    return path


def _element(program: Program, dot: Node) -> str:
    if not isinstance(dot.op, Spec):
        return jnp.result_type(*(program.nodes[i].aval.dtype for i in dot.args)).name
    recipe = dot.op.recipe
    if len({product.name for product in recipe.products}) > 1:
        raise UnfusableError("its passes have different formats")
    if recipe.scaled and jnp.dtype(recipe.element).itemsize != 2:
        raise UnfusableError("its operands have scales")
    return "bfloat16" if recipe.scaled else recipe.element  # It has the range without a scale.


def recognize(program: Program, inputs: Mapping[int, InputBounds]) -> StandardAttention:
    """Describes the region, or raises an `UnfusableError` that says what no kernel computes."""
    nodes, softmax, found = program.nodes, skipping.find_softmax(program), skipping.scores(program)
    if not softmax or len(found) != 1:
        raise UnfusableError("it is not one matmul, a softmax and a weighted sum")
    (scores,), result = found, nodes[program.outputs[0]]
    head = _path(program, scores, softmax.logits)
    tail = _path(program, softmax.result, softmax.weights)
    if not all(logits.only_moves(nodes[i], nodes[softmax.result]) for i in tail[1:]):
        raise UnfusableError("its weights are changed after the softmax, as by dropout")
    dtypes = {_element(program, dot) for dot in (nodes[scores], result)}
    if len(dtypes) > 1:
        raise UnfusableError("its matmuls have different dtypes")
    laid_out = layouts.find(program, head + tail)
    read = logits.LogitsReader(program, head, laid_out, inputs).read()
    return StandardAttention(program, softmax, laid_out, read, dtypes.pop())
