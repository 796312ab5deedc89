"""What the search for attention and losses in one body is given, and what it finds."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from jmp_scale._fusion import axes, region
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.builder import Builder
from jmp_scale._fusion.graph import Graph
from jmp_scale._fusion.inputs import Frame
from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.walk import Atom, Eqn, Value, Var, aval_of
from jmp_scale._kernels.tiles import Axis
from jmp_scale._matmul.ops import dot
from jmp_scale._matmul.primitive import holds_matmul
from jmp_scale._matmul.spec import Spec
from jmp_scale._precision.recipes import Recipe, Role

UNTOUCHED = "untouched"  # As `fuse`: unlike "off", it does not even keep the scores wide.


@dataclasses.dataclass(frozen=True)
class Dot:
    """What the plan has decided about a `dot_general`.

    Attributes:
      eqn: Its equation.
      spec: How it is computed, or None if it runs as written.
      stays_wide: Why it runs in float32, or "" if its operands are narrow.
      weight: Which of its operands is the weight, or stands for one.
      may_be_router: Whether it may choose experts, since one operand is a matrix of weights.
    """

    eqn: Eqn
    spec: Spec | None
    stays_wide: str
    weight: int
    may_be_router: bool

    def with_wide_result(self, result: Role = Role.OUTPUT) -> "Dot":
        """A copy that does not round one of its three products."""
        return self.using(self.spec.recipe.with_wide_result(result)) if self.spec else self

    def using(self, recipe: Recipe) -> "Dot":
        assert self.spec
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, recipe=recipe))


class Options(NamedTuple):
    """The arguments of `autocast`, and the choices for its budget, with the same names."""

    fuse: str
    recompute: str
    loss_split: int = 1
    tiles: int = 1


class Runner(Hashable, Protocol):
    """What runs in place of an equation."""

    def run(self, args: Sequence[Value], recompute: bool) -> list[Value]: ...


class Choice(NamedTuple):
    """One rewrite of a body.

    Attributes:
      runner: Gives the `outputs` from the `inputs`.
      eqns: The equations that it replaces.
      inputs: Its operands.
      outputs: The results of those equations that are read elsewhere.
      dots: The matmuls among them, as they are computed there.
      note: What the plan says of those.
    """

    runner: Runner
    eqns: Sequence[Eqn]
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    dots: Sequence[Dot]
    note: str


@dataclasses.dataclass
class Search:
    """The state of the search in one body.

    Attributes:
      graph: The body's dataflow.
      dots: Its `dot_general`s.
      frame: Its place in the call stack.
      options: What the user asked for.
      taken: The variables that the rewrites so far compute.
    """

    graph: Graph
    dots: Mapping[Eqn, Dot]
    frame: Frame
    options: Options
    taken: set[Var] = dataclasses.field(default_factory=set)

    def builder(self, found: region.Region, dots: Sequence[Dot]) -> Builder:
        """A builder for a region whose matmuls are the `dots`."""
        if any(eqn.outvars[0] in self.taken for eqn in found.eqns):
            raise UnfusableError("it overlaps another that is fused")
        for each in dots:
            if each.stays_wide:
                raise UnfusableError(f"a matmul stays wide ({each.stays_wide})")
        if sum(map(holds_matmul, found.eqns)) != sum(each.eqn in found.eqns for each in dots):
            raise UnfusableError("another matmul reads it")
        return Builder(self.graph, found, {each.eqn: each.spec for each in dots}, self.taken)


def longest_axis(eqn: Eqn, side: int) -> Axis:
    """Where the longest free axis of one operand is in a matmul's result."""
    shape = aval_of(eqn.invars[side]).shape
    free = dot.free_axes(eqn.params["dimension_numbers"], side, len(shape))
    if not free:
        raise UnfusableError("it is small")
    index = max(reversed(free), key=lambda i: walk.nominal(shape[i]))
    found = axes.forward(eqn, side, Axis(index, walk.nominal(shape[index])), None)
    assert found
    return found
