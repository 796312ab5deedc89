"""A whole program as one graph, in which calls and loops are only links between values."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.slices import reachable
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Var, is_var, opened

Path = tuple[Eqn, ...]  # An equation, after the calls around it.
# A link passes a value into a body or out of it, and a carry to the next trip of a loop.
LINK, CARRY = "link", "carry"


@dataclasses.dataclass(frozen=True, eq=False)
class FlatValue:
    """A value. A body that is called twice has two of each."""

    atom: Atom

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(walk.nominal, getattr(self.atom.aval, "shape", ())))


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    name: str
    path: Path
    inputs: tuple[FlatValue, ...]
    outputs: tuple[FlatValue, ...]


class Flat:
    """A program's steps.

    Attributes:
      steps: In program order. A call with bodies has a step with no outputs, and links.
      inputs: The program's inputs.
      outputs: Its results.
      results: The results of each equation.
      bodies: The inputs and the results of each body, by its call and its `id`.
      exits: The result of each while loop's condition, and that loop.
      writers: The steps that give each value. A carry or a branch's result has several.
      readers: The steps that read each value.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.steps: list[Step] = []
        self.exits: list[tuple[FlatValue, Path]] = []
        self.results: dict[Path, tuple[FlatValue, ...]] = {}
        self.bodies: dict[tuple[Path, int], tuple[list[FlatValue], list[FlatValue]]] = {}
        self.inputs, self.outputs = self._add_body(jaxpr, ())
        self.writers: dict[FlatValue, list[Step]] = collections.defaultdict(list)
        self.readers: dict[FlatValue, list[Step]] = collections.defaultdict(list)
        for step in self.steps:
            for index, nodes in ((self.readers, step.inputs), (self.writers, step.outputs)):
                for node in nodes:
                    index[node].append(step)

    def _add_body(self, jaxpr: Jaxpr, path: Path) -> tuple[list[FlatValue], list[FlatValue]]:
        nodes: dict[Var, FlatValue] = {}
        node = lambda x: nodes.setdefault(x, FlatValue(x)) if is_var(x) else FlatValue(x)
        for eqn in opened(jaxpr).eqns:
            inputs, outputs = tuple(map(node, eqn.invars)), tuple(map(node, eqn.outvars))
            self.results[*path, eqn] = outputs
            bodies = walk.rewritable_bodies(eqn)
            self.steps.append(Step(walk.kind(eqn), (*path, eqn), inputs, () if bodies else outputs))
            for body in bodies:
                given = map(node, walk.body_operands(eqn, body))
                self._add_call(body, (*path, eqn), list(given), outputs)
        return list(map(node, opened(jaxpr).invars)), list(map(node, opened(jaxpr).outvars))

    def _add_call(
        self, body: Jaxpr, path: Path, given: Sequence[FlatValue], outputs: Sequence[FlatValue]
    ) -> None:
        def links(
            name: str, sources: Iterable[FlatValue], targets: Iterable[FlatValue]
        ) -> list[Step]:
            return [Step(name, path, (a,), (b,)) for a, b in zip(sources, targets, strict=False)]

        eqn, start = path[-1], len(self.steps)
        inputs, results = self._add_body(body, path)
        self.bodies[path, id(body)] = inputs, results
        self.steps[start:start] = links(LINK, given, inputs)
        carried = [inputs[i] for i in walk.carries(eqn, body)] if walk.kind(eqn) in p.LOOPS else []
        if walk.is_loop_condition(eqn, body):
            self.exits.append((results[0], path))
            self.steps += links(CARRY, outputs, carried)
        else:
            self.steps += links(LINK, results, outputs) + links(CARRY, results, carried)

    def before(self, nodes: Iterable[FlatValue], passes: Callable[[Step], bool]) -> set[FlatValue]:
        """The `nodes`, and what they come from through the steps that pass."""
        sources = lambda node: (x for s in self.writers[node] if passes(s) for x in s.inputs)
        return reachable(nodes, sources)

    def after(self, nodes: Iterable[FlatValue], passes: Callable[[Step], bool]) -> set[FlatValue]:
        """The `nodes`, and what comes from them through the steps that pass."""
        results = lambda node: (x for s in self.readers[node] if passes(s) for x in s.outputs)
        return reachable(nodes, results)

    def source(self, node: FlatValue) -> FlatValue:
        """The value of which this one is a part, a cast or a rearrangement."""
        steps = [step for step in self.writers[node] if step.name != CARRY]
        is_moved = len(steps) == 1 and (steps[0].name == LINK or steps[0].name in p.MOVES)
        return self.source(steps[0].inputs[0]) if is_moved else node
