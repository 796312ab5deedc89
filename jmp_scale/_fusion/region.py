"""The equations that hold a large matrix, from the matmul that makes it to those that shrink it."""

import dataclasses
from collections.abc import Callable, Container, Mapping

import jax
from jax.extend import core

from jmp_scale._fusion import axes
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.program import Input, Node, Op, Params, Program, Scalar
from jmp_scale._jaxpr import picks, primitives as p
from jmp_scale._jaxpr.walk import Atom, Eqn, Var, aval_of, is_var
from jmp_scale._kernels.tiles import Axis, Tiling
from jmp_scale._matmul.spec import Spec


@dataclasses.dataclass(frozen=True)
class Region:
    """Equations that treat each row by itself.

    Attributes:
      eqns: In program order, from the matmul on.
      tilings: Where the rows and the keys are in each of their results.
      outputs: The results that are read elsewhere. None of them has the keys.
    """

    eqns: list[Eqn]
    tilings: dict[Var, Tiling]
    outputs: list[Var]


@dataclasses.dataclass(frozen=True)
class _Earlier:
    """The variables that are computed before an equation."""

    graph: Graph
    eqn: Eqn

    def __contains__(self, var: object) -> bool:
        producer = self.graph.producers.get(var)  # type: ignore[call-overload]
        return producer is None or self.graph.order[producer] < self.graph.order[self.eqn]


def _result_tiling(graph: Graph, eqn: Eqn, known: Mapping[Var, Tiling]) -> Tiling:
    pick, found = picks.find(eqn, graph.producers), []
    given = [(i, known[v]) for i, v in enumerate(eqn.invars) if is_var(v) and v in known]
    for side in range(2):
        moved = {axes.forward(eqn, i, a, pick) for i, tiling in given if (a := tiling[side])}
        if len(moved) > 1:
            raise UnfusableError(axes.MIXED)
        found.append(moved.pop() if moved else None)
    result = Tiling(*found)
    if result.row and result.key and result.row.index == result.key.index:
        raise UnfusableError("a reshape merges its rows and keys")
    axes.check_unsharded(eqn.outvars[0], result)
    return result


def find(graph: Graph, dot: Eqn, start: Tiling) -> Region:
    """Follows a matmul's result, which is tiled as `start`, for as long as it has the keys."""
    if not all(isinstance(n, int) for n in aval_of(dot.outvars[0]).shape):
        raise UnfusableError("its shape is symbolic")
    axes.check_unsharded(dot.outvars[0], start)
    tilings, eqns = {dot.outvars[0]: start}, [dot]

    def add(eqn: Eqn) -> None:
        """Adds an equation, after any that it needs which work on a reduction of the matrix."""
        for step in graph.before((), known=_Earlier(graph, dot), also=[eqn]):
            reads = [tilings[v] for v in step.invars if is_var(v) and v in tilings]
            if reads and step.outvars[0] not in tilings:
                if not all(row for row, _ in reads):
                    raise UnfusableError(axes.MIXED)
                tilings[step.outvars[0]] = _result_tiling(graph, step, tilings)
                eqns.append(step)

    for eqn in eqns:  # The list grows.
        if eqn.effects or len(eqn.outvars) != 1:
            raise UnfusableError(f"it goes through {eqn.primitive.name}")
        if not tilings[eqn.outvars[0]].key:
            continue
        if eqn.outvars[0] in graph.results:
            raise UnfusableError("the whole matrix is returned")
        for consumer in graph.consumers.get(eqn.outvars[0], ()):
            if len(consumer.outvars) != 1:
                raise UnfusableError(f"it goes through {consumer.primitive.name}")
            add(consumer)
    eqns.sort(key=graph.order.__getitem__)
    return Region(eqns, tilings, _outputs(graph, eqns, tilings))


def _outputs(graph: Graph, eqns: list[Eqn], tilings: Mapping[Var, Tiling]) -> list[Var]:
    """The results of a region that are read outside it. Raises if blocks cannot supply them."""
    members = set(eqns)
    is_read = lambda v: v in graph.results or not members.issuperset(graph.consumers.get(v, ()))
    outputs = [eqn.outvars[0] for eqn in eqns if is_read(eqn.outvars[0])]
    for var in outputs:  # The blocks' results are joined along the rows, or added up.
        if not tilings[var].row and graph.producers[var].primitive.name != "reduce_sum":
            raise UnfusableError(axes.MIXED)
    # What reads the region will wait for its last equation, and an effect must not be moved.
    end = graph.order[eqns[-1]]
    followers = graph.after(outputs, lambda v: graph.order[graph.producers[v]] < end)
    if any(eqn.effects and graph.order[eqn] < end for eqn in followers):
        raise UnfusableError("an effect reads a part of it")
    return outputs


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
        axes.check_unsharded(atom, tiling)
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
        if op := pick or self.specs.get(eqn):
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
        return Tiling(*found)


def _contracted_with(eqn: Eqn, operand: int, axis: Axis) -> Axis | None:
    """The axis of a matmul's other operand that is contracted with this one."""
    if eqn.primitive.name != p.DOT:
        return None
    contracted = eqn.params["dimension_numbers"][0]
    return axis.at(contracted[1 - operand][list(contracted[operand]).index(axis.index)])


def _is_cheap(graph: Graph, eqn: Eqn, tiling: Tiling) -> bool:
    """Whether an equation outside the region is worth computing again for each block."""
    name, types = eqn.primitive.name, list(map(aval_of, (*eqn.invars, *eqn.outvars)))
    if name not in p.ELEMENTWISE | p.REARRANGEMENTS | {"iota"}:
        return False
    if any(jax.dtypes.issubdtype(t.dtype, jax.dtypes.extended) for t in types):
        return False
    if not all(isinstance(n, int) for t in types for n in t.shape):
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
