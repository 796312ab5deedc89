"""The description of one product, which the matmul primitive takes as its parameter."""

import dataclasses
from typing import TypeVar

from jmp_scale._jaxpr.walk import Aval
from jmp_scale._matmul.ops import bilinear
from jmp_scale._matmul.ops.dot import Names
from jmp_scale._precision.quantizers import Quantizer
from jmp_scale._precision.recipes import Product, Recipe, Role

T = TypeVar("T")
RESULT = 2


def _swap(triple: tuple[T, ...], side: int) -> tuple[T, ...]:
    swapped = list(triple)
    swapped[side], swapped[RESULT] = triple[RESULT], triple[side]
    return tuple(swapped)


@dataclasses.dataclass(frozen=True)
class Spec:
    """One product of a reduced-precision matmul.

    Triples list the left operand, the right operand and the result. Transposing swaps an operand's
    entry with the result's, which selects another of the recipe's products.

    Attributes:
      op: The same product in float32.
      recipe: How all three products are computed.
      roles: Which of the matmul's tensors these are.
      bounded: Which of them are known to be at most 1 in magnitude.
      saves_narrow: Whether the derivative keeps rounded operands, or the operands themselves.
      names: A number for each of their axes, like the letters of an einsum.
      rotated: Which of them were saved after a Hadamard rotation.
      mapped: For each enclosing vmap, outermost first: which of the three it maps, along axis 0.
    """

    op: bilinear.Bilinear
    recipe: Recipe
    roles: tuple[Role, ...]
    bounded: tuple[bool, ...]
    saves_narrow: bool
    names: Names
    rotated: tuple[bool, ...] = (False,) * 3
    mapped: tuple[tuple[bool, ...], ...] = ()

    def __repr__(self) -> str:
        left, right = self.quantizer(0), self.quantizer(1)
        return f"{left.element}*{right.element}" + (",scaled" if left.group else "")

    @property
    def product(self) -> Product:
        return self.recipe.product(self.roles[RESULT])

    def quantizer(self, side: int) -> Quantizer:
        return self.recipe.quantizer(self.roles[side], self.roles[RESULT])

    def axes(self, side: int) -> tuple[int, ...]:
        """The names of a tensor's axes, with those that vmap added."""
        levels = enumerate(self.mapped, -len(self.mapped))
        return *(name for name, level in levels if level[side]), *self.names[side]

    def transposed(self, side: int, aval: Aval) -> "Spec":
        return dataclasses.replace(
            self,
            op=bilinear.Transposed(self.op, side, bilinear.as_float32(aval)),
            roles=_swap(self.roles, side),
            bounded=_swap(self.bounded, side),
            names=_swap(self.names, side),
            rotated=_swap(self.rotated, side),
            mapped=tuple(_swap(level, side) for level in self.mapped),
        )

    def of_tangent(self, side: int) -> "Spec":
        """The product with a tangent in place of one operand."""
        bounded = tuple(x and i != side for i, x in enumerate(self.bounded))
        return dataclasses.replace(self, bounded=bounded)

    def with_rotated(self, side: int, is_rotated: bool) -> "Spec":
        rotated = tuple(is_rotated if i == side else x for i, x in enumerate(self.rotated))
        return dataclasses.replace(self, rotated=rotated)

    def batched(self, left: bool, right: bool) -> "Spec":
        op = bilinear.Batched(self.op, (0 if left else None, 0 if right else None))
        return dataclasses.replace(self, op=op, mapped=((left, right, True), *self.mapped))
