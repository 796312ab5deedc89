"""Writing a region as a program that runs on any block of it."""

import dataclasses
from collections.abc import Callable, Container, Mapping

import jax
from jax.extend import core

from jmp_scale._fusion import axes
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.program import Input, Node, Op, Params, Program, Scalar
from jmp_scale._fusion.region import Region
from jmp_scale._jaxpr import picks, primitives as p
from jmp_scale._jaxpr.walk import Atom, Eqn, Var, aval_of, is_var
from jmp_scale._kernels.tiles import Axis, Tiling
from jmp_scale._matmul.spec import Spec

_LEAST_LOOKUP = 2**22  # A smaller bias costs less to keep than to look up in every pass.


@dataclasses.dataclass
class Builder:
    """Writes a region as a program for one block.

    Masks and biases that follow cheaply from small arrays are computed for each block too.

    Attributes:
      graph: The body.
      region: The part of it to write.
      specs: How its matmuls are computed, with None for one that runs as written.
      taken: The variables of other regions.
      retile: Gives the axes to cut along, from those that the region found.
      nodes: The program so far.
      inputs: The atom behind each of its inputs.
      positions: The node that computes each variable, for each way in which it is tiled.
    """

    graph: Graph
    region: Region
    specs: Mapping[Eqn, Spec | None]
    taken: Container[Var]
    retile: Callable[[Tiling], Tiling] = lambda tiling: tiling
    nodes: list[Node] = dataclasses.field(default_factory=list)
    inputs: list[Atom] = dataclasses.field(default_factory=list)
    positions: dict[tuple[Var, Tiling], int] = dataclasses.field(default_factory=dict)

    def build(self) -> Program:
        outputs = tuple(map(self._node_of, self.region.outputs))
        return Program(tuple(self.nodes), outputs)

    def _node_of(self, var: Var) -> int:
        """The position of the node that computes one of the region's variables."""
        return self.node(var, self.retile(self.region.tilings[var]))

    def _add(self, op: Op, atom: Atom, tiling: Tiling, *args: int, params: Params = ()) -> int:
        self.nodes.append(Node(op, params, args, aval_of(atom), tiling))
        return len(self.nodes) - 1

    def _input(self, atom: Atom, tiling: Tiling) -> int:
        self.inputs.append(atom)
        return self._add(Input(len(self.inputs) - 1), atom, tiling)

    def node(self, atom: Atom, tiling: Tiling, is_operand: bool = False) -> int:
        """The position of the node for a block of any atom. A matmul's operands become inputs."""
        if isinstance(atom, core.Literal):
            if aval_of(atom).shape:
                return self._input(atom, tiling)
            return self._add(Scalar.of(atom), atom, tiling)
        if is_operand and atom not in self.region.tilings:
            return self._input(atom, tiling)
        if (atom, tiling) not in self.positions:
            self.positions[atom, tiling] = self._computed(atom, tiling)
        return self.positions[atom, tiling]

    def _computed(self, var: Var, tiling: Tiling) -> int:
        eqn, is_inside = self.graph.producers.get(var), var in self.region.tilings
        if eqn is None or var in self.taken:
            return self._input(var, tiling)
        if not (is_inside or eqn in self.specs or _is_cheap(self.graph, eqn, tiling)):
            return self._input(var, tiling)
        pick = picks.find(eqn, self.graph.producers)
        try:
            needs = [self._operand_tiling(eqn, i, tiling, pick) for i in range(len(eqn.invars))]
        except UnfusableError:
            if is_inside:
                raise
            return self._input(var, tiling)
        is_dot = eqn.primitive.name == p.DOT
        args = [self.node(v, need, is_dot) for v, need in zip(eqn.invars, needs, strict=True)]
        op = pick or self.specs.get(eqn)
        if op:
            return self._add(op, var, tiling, *args)
        return self._add(eqn.primitive, var, tiling, *args, params=tuple(eqn.params.items()))

    def _operand_tiling(
        self, eqn: Eqn, operand: int, tiling: Tiling, pick: picks.Pick | None
    ) -> Tiling:
        """How an operand must be tiled for the result to be tiled as `tiling`."""
        found: list[Axis | None] = [a and axes.backward(eqn, operand, a, pick) for a in tiling]
        reads = {i: self.region.tilings.get(v) for i, v in enumerate(eqn.invars) if is_var(v)}
        for i, held in reads.items():
            for side, axis in enumerate(self.retile(held) if held else ()):
                if axis and not self.region.tilings[eqn.outvars[0]][side]:  # It is reduced here.
                    found[side] = axis if i == operand else _contracted_with(eqn, i, axis)
        return axes.apart(Tiling(*found))


def _contracted_with(eqn: Eqn, operand: int, axis: Axis) -> Axis | None:
    """The axis of a matmul's other operand that is contracted with this one."""
    if eqn.primitive.name != p.DOT:
        return None
    contracted = eqn.params["dimension_numbers"][0]
    return axis.at(contracted[1 - operand][list(contracted[operand]).index(axis.index)])


def _is_cheap(graph: Graph, eqn: Eqn, tiling: Tiling) -> bool:
    """Whether an equation outside the region is worth computing again for each block."""
    name, types = eqn.primitive.name, list(map(aval_of, (*eqn.invars, *eqn.outvars)))
    if name not in p.ELEMENTWISE | p.REARRANGEMENTS | {"iota", "concatenate", "gather"}:
        return False
    if any(jax.dtypes.issubdtype(t.dtype, jax.dtypes.extended) for t in types):
        return False
    if not all(isinstance(n, int) for t in types for n in t.shape):
        return False
    if name == "gather" and types[-1].size < max(_LEAST_LOOKUP, 2 * types[0].size):
        return False
    # Dropout's mask is far smaller than the random numbers that it is made from.
    if name in p.COMPARISONS and all(tiling) and _reads_random_bits(graph, eqn):
        return False
    shape = types[-1].shape
    return name != "iota" or all(axis is None or axis.multiple(shape) == 1 for axis in tiling)


def _reads_random_bits(graph: Graph, eqn: Eqn) -> bool:
    """Whether an equation reads as many random numbers as it has results."""
    is_bits = lambda step: step.primitive.name == "random_bits"
    drawn = filter(is_bits, graph.before(eqn.invars))
    return any(aval_of(step.outvars[0]).shape == aval_of(eqn.outvars[0]).shape for step in drawn)
