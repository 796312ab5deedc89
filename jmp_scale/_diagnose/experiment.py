"""Running a gradient beside float32's, and finding what must stay in float32 to make it right."""

import collections
import dataclasses
import functools
import glob
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jmp_scale._autocast.api import autocast
from jmp_scale._common.trees import is_narrow, path_matches
from jmp_scale._diagnose.interpreter import Interpreter, Location
from jmp_scale._diagnose.matmuls import Matmul, matmuls_of
from jmp_scale._diagnose.program import TracedLoss
from jmp_scale._diagnose.reference import (
    Reference,
    as_traced,
    in_float32,
    is_reduced_matmul,
    unrounded_matmul,
)
from jmp_scale._diagnose.rewrite import is_narrow_dtype, operand_dtypes
from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Value
from jmp_scale._matmul.primitive import matmul_p
from jmp_scale._precision.policy import Policy

_LEAF_FACTOR = 10  # One leaf may be this many times further off than the whole gradient.
_NOISE = 1e-3  # A leaf with a smaller share of the norm may hold only float32's own rounding.
_MAX_RUNS = 32  # The most runs to spend on making a remedy smaller.


class GradientError(NamedTuple):
    """The relative error of a gradient. It is infinite if the loss or gradient is not finite."""

    whole: float
    worst_leaf: str | None = None
    worst_leaf_error: float = 0.0

    def within(self, tolerance: float) -> bool:
        return self.whole <= tolerance and self.worst_leaf_error <= _LEAF_FACTOR * tolerance


@dataclasses.dataclass(frozen=True)
class Remedy:
    """The parts of a function to keep in float32. It is empty if none need be.

    Attributes:
      patterns: The scopes or weights' paths of matmuls, which `overrides` can select.
      lines: The `file:line` of other code, to wrap in `full_precision`.
    """

    patterns: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()

    @property
    def overrides(self) -> dict[str, str]:
        """The patterns, as the `overrides` of `autocast`."""
        return {glob.escape(name): "float32" for name in self.patterns}

    def __str__(self) -> str:
        parts = [f"Give autocast overrides={self.overrides}."] if self.patterns else []
        if self.lines:
            lines = ", ".join(self.lines)
            parts.append(f"Wrap in full_precision, with no cast inside, the code at {lines}.")
        return " ".join(parts)


def _minimize(names: Sequence[str], works: Callable[[list[str]], bool]) -> list[str] | None:
    """Finds a small subset of `names` that `works`, by dropping halves, then quarters and so on."""
    if not names or not works(kept := list(names)):
        return None
    blocks, runs = collections.deque([kept]), 0
    while blocks and runs < _MAX_RUNS:
        block = blocks.popleft()
        rest = [name for name in kept if name not in block]
        if rest:
            runs += 1
            if works(rest):
                kept = rest
                continue
        half = len(block) // 2
        if half:
            blocks += block[:half], block[half:]
    return kept


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A program in reduced precision, and the float32 result that it should give.

    It is run one operation at a time, so a variant needs no compiling and no rounding is fused
    away.

    Attributes:
      program: The program.
      reference: The float32 gradient.
      recast: A policy for its reduced matmuls to run under, in place of their own formats.
    """

    program: TracedLoss
    reference: Reference
    recast: Policy | None = None

    @functools.cached_property
    def matmuls(self) -> list[Matmul]:
        return matmuls_of(self.program)

    @functools.cached_property
    def _operations(self) -> list[Location]:
        return list(Location().within(self.program.value_and_grad))

    def error(self, scale: float, remedy: Remedy = Remedy()) -> GradientError:
        """Runs the gradient at a loss scale, with the parts that `remedy` names in float32."""
        evaluate = functools.partial(self._evaluate, self._covers(remedy))
        loss, *grads = self.program.interpret(Interpreter(evaluate=evaluate), scale)
        distances = self.reference.distances(grads, scale)
        if not all(map(math.isfinite, [float(loss), *distances])):
            return GradientError(math.inf)
        total = self.reference.norm or 1.0
        leaves = zip(distances, self.reference.norms, self.program.trained, strict=True)
        errors = [
            (distance / norm, self.program.names[i])
            for distance, norm, i in leaves
            if norm > _NOISE * total
        ]
        worst, name = max(errors, default=(0.0, None))
        return GradientError(math.hypot(*distances) / total, name, worst)

    def error_after_backoff(self, scale: float, remedy: Remedy = Remedy()) -> GradientError:
        """The error at `scale`, or if that overflows, at the lower scale that backs off enough."""
        while math.isinf((error := self.error(scale, remedy)).whole) and scale > 1:
            scale = max(scale / 16, 1)
        return error

    def _covers(self, remedy: Remedy) -> Callable[[Location], bool]:
        """Returns a test for the operations that a remedy puts in float32."""
        patterns = list(remedy.overrides)
        chosen = [m for m in self.matmuls if any(map(m.site.place.matches, patterns))]
        # Every cast and backward product that derives from a matmul shares its traceback object.
        tracebacks = {id(m.site.eqn.source_info.traceback) for m in chosen}
        products = {w.line for w in self._operations if patterns and w.eqn.primitive is matmul_p}

        def covers(where: Location) -> bool:
            if id(where.eqn.source_info.traceback) in tracebacks:
                return True
            # The matmuls of a custom rule are in no plan, but an override reaches them by scope.
            if any(path_matches(pattern, where.scope) for pattern in patterns):
                return where.line in products or where.line in remedy.lines
            return bool(remedy.lines) and where.line in remedy.lines

        return covers

    def _evaluate(
        self, covers: Callable[[Location], bool], where: Location, values: list[Value]
    ) -> list[Value]:
        eqn = where.eqn
        if covers(where):
            return in_float32(eqn, values)
        if self.recast and is_reduced_matmul(eqn):
            product, sides = unrounded_matmul(eqn, values)
            # autocast takes an argument for a weight. Multiplying by 1 makes it an activation, as
            # the operands of attention are.
            derived = lambda *sides: product(*(1 * x for x in sides))
            return [autocast(product if where.weight else derived, self.recast)(*sides)]
        if self.recast:
            return in_float32(eqn, values)
        if eqn.primitive is matmul_p:
            return as_traced(eqn, values)
        # As under JAX's type promotion, a widened value widens its consumers, up to the next cast.
        pairs = zip(values, operand_dtypes(eqn), strict=True)
        is_widened = any(is_narrow_dtype(t) and not is_narrow(x) for x, t in pairs)
        if is_widened and eqn.primitive.name != "convert_element_type":
            return in_float32(eqn, values)
        return bind(eqn, values)

    def find_remedy(
        self, works: Callable[[Remedy], bool], required: Collection[str] = ()
    ) -> Remedy | None:
        """A small remedy that works, if there is one.

        It looks among `autocast`'s matmuls, and failing that among all lines with narrow values.

        Args:
          works: Tries a remedy.
          required: Patterns to include in any case.
        """
        if required and works(Remedy(tuple(required))):
            return Remedy(tuple(required))
        reduced = [m for m in self.matmuls if m.site.eqn.primitive is matmul_p]
        patterns = {m.pattern for m in reduced}

        def remedy(names: Sequence[str]) -> Remedy:
            named = (*required, *(name for name in names if name in patterns))
            return Remedy(named, tuple(name for name in names if name not in patterns))

        def is_narrow_work(where: Location) -> bool:
            types = [getattr(v.aval, "dtype", None) for v in where.eqn.outvars]
            return is_reduced_matmul(where.eqn) or any(map(is_narrow_dtype, types))

        leaves = (w for w in self._operations if not walk.rewritable_bodies(w.eqn))
        for names in ((m.name for m in reduced), (w.line for w in leaves if is_narrow_work(w))):
            candidates = [name for name in dict.fromkeys(names) if name not in required]
            found = _minimize(candidates, lambda some: works(remedy(some)))
            if found:
                return remedy(found)
        return None
