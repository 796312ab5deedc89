"""The operations that autocast replaces. Each module offers what `Operation` lists."""

from typing import Protocol

from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import Eqn
from jmp_scale._matmul.ops import convolution, dot, ragged
from jmp_scale._precision.recipes import Recipe, Role


class Operation(Protocol):
    def sizes(self, eqn: Eqn) -> dot.Sizes:
        """The operation as a stack of matrix products."""

    def names(self, eqn: Eqn) -> dot.Names:
        """The names of its axes. They are empty if it cannot have a scale for each row."""

    def adapt(self, recipe: Recipe, eqn: Eqn, left: Role) -> Recipe:
        """The nearest recipe that the operation's kernels can follow."""


OPERATIONS: dict[str, Operation] = {p.DOT: dot, p.CONVOLUTION: convolution, p.RAGGED_DOT: ragged}
