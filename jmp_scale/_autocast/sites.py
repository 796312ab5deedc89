"""One matmul of the program, and what becomes of it."""

import dataclasses
from collections.abc import Hashable, Iterator

from jmp_scale._autocast import rules
from jmp_scale._autocast.origins import Kind, Leaf, Place
from jmp_scale._fusion.search import Dot
from jmp_scale._jaxpr.walk import Eqn
from jmp_scale._matmul.ops import OPERATIONS, bilinear
from jmp_scale._matmul.spec import Spec
from jmp_scale._precision.recipes import Recipe, Role


@dataclasses.dataclass(frozen=True)
class Site:
    """A matmul of the program, and what becomes of it.

    Attributes:
      eqn: Its equation.
      place: Its scope, and where its operands come from.
      recipe: How it is computed, or None if it runs as written.
      reason: Why, in words for the user.
      repeats: How often the scans around it run it.
      exact: Whether, with no recipe, it runs in true float32.
      fusion: What it is fused into, or why it is not, in words for the user.
      is_overridden: Whether an override set its format.
      hidden_in: The operation that keeps it from being rewritten, if any.
    """

    eqn: Eqn
    place: Place
    recipe: Recipe | None
    reason: str
    repeats: int
    exact: bool = False
    fusion: str = ""
    is_overridden: bool = False
    hidden_in: str = ""

    @property
    def roles(self) -> tuple[Role, Role, Role]:
        left = rules.left_role(self.place)
        return left, Role(1 - left), Role.OUTPUT

    @property
    def bounded(self) -> tuple[bool, ...]:
        return *(x is Kind.PROBABILITY for x in self.place.origins[:2]), False

    @property
    def key(self) -> Hashable:
        return self.recipe, self.roles, self.bounded, self.exact

    @property
    def is_narrow(self) -> bool:
        return (
            self.recipe.forward.bytes < 4
            if self.recipe
            else self.reason is rules.Left.ALREADY_REDUCED
        )

    def spec(self, saves_narrow: bool) -> Spec:
        assert self.recipe
        op = bilinear.Forward.of(self.eqn)
        names = OPERATIONS[self.eqn.primitive.name].names(self.eqn)
        return Spec(op, self.recipe, self.roles, self.bounded, saves_narrow, names)

    def as_dot(self) -> Dot:
        """What fusion needs to know of a `dot_general`."""
        kinds = {x.is_named if isinstance(x, Leaf) else None for x in self.place.origins[:2]}
        is_batched = bool(self.eqn.params["dimension_numbers"][1][0])
        return Dot(
            eqn=self.eqn,
            spec=self.spec(saves_narrow=False) if self.recipe else None,
            stays_wide="" if self.is_narrow else self.reason,
            weight=self.roles.index(Role.WEIGHT),
            may_be_router=not is_batched and (len(kinds) > 1 or bool(self.place.arithmetic)),
        )

    def after_fusion(self, dot: Dot, note: str) -> "Site":
        return dataclasses.replace(self, recipe=dot.spec.recipe if dot.spec else None, fusion=note)

    def sites(self) -> Iterator["Site"]:
        yield self
