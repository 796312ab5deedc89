"""Bounding a region's inputs at trace time, even a mask that is built outside its body."""

import dataclasses
import functools

import jax
import numpy as np
from jax.extend import core

from jmp_scale._fusion import bounds
from jmp_scale._fusion.bounds import Bounds, InputBounds, Spans
from jmp_scale._fusion.builder import Builder
from jmp_scale._fusion.graph import graph_of
from jmp_scale._fusion.program import Program
from jmp_scale._fusion.region import Region
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Var, opened
from jmp_scale._kernels.tiles import Tiling


@dataclasses.dataclass(frozen=True)
class Frame:
    """A body in the call stack. `caller` is the equation that calls it, and its frame."""

    jaxpr: Jaxpr
    caller: tuple[Eqn, "Frame"] | None = None

    @property
    def calls(self) -> tuple[Eqn, ...]:
        """The equations around the body, from the outermost in."""
        return (*self.caller[1].calls, self.caller[0]) if self.caller else ()

    @property
    def is_in_loop(self) -> bool:
        return any(walk.kind(eqn) in p.LOOPS for eqn in self.calls)

    def input_bounds(self, builder: Builder) -> dict[int, InputBounds]:
        """A function that bounds each of the builder's inputs. It does no work until called."""
        pairs = zip(builder.inputs, Program(tuple(builder.nodes), ()).inputs, strict=True)
        return {
            i: functools.partial(self._of_input, atom, node.tiling)
            for i, (atom, node) in enumerate(pairs)
        }

    def _of_input(self, atom: Atom, tiling: Tiling, spans: Spans) -> Bounds:
        constants = dict(
            zip(opened(self.jaxpr).constvars, walk.consts_of(self.jaxpr), strict=False)
        )
        value = atom.val if isinstance(atom, core.Literal) else constants.get(atom)
        if value is not None and not isinstance(value, jax.core.Tracer):
            return bounds.of_constant(np.asarray(value), tiling, spans)
        if self.caller is None or not walk.is_var(atom):
            return bounds.ANY
        call, outer = self.caller
        given = _operands(call, self.jaxpr)
        return outer._of_atom(given[atom], tiling, spans) if atom in given else bounds.ANY

    def _of_atom(self, atom: Atom, tiling: Tiling, spans: Spans) -> Bounds:
        builder = Builder(graph_of(self.jaxpr), Region([], {}, []), {}, ())
        target = builder.node(atom, tiling)
        program = Program(tuple(builder.nodes), (target,))
        return bounds.bounds(program, target, spans, {}, self.input_bounds(builder))


def _operands(call: Eqn, body: Jaxpr) -> dict[Var, Atom]:
    """For each input of a body that is one of the call's operands unchanged, that operand."""
    name, inputs = walk.kind(call), opened(body).invars
    if name not in p.BODY_PARAMS:
        return {}
    carried = walk.carries(call, body) if name in p.LOOPS else ()
    pairs = enumerate(zip(inputs, walk.body_operands(call, body), strict=True))
    shape = lambda atom: getattr(atom.aval, "shape", None)  # A scan or a shard_map may cut it.
    return {own: x for i, (own, x) in pairs if i not in carried and shape(own) == shape(x)}
