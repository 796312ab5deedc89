"""Running a gradient beside float32's, and finding what must stay in float32 to make it right."""

import collections
import dataclasses
import functools
import glob
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jmp_scale._autocast.api import autocast
from jmp_scale._autocast.matmul import matmul_p
from jmp_scale._common.trees import is_narrow, path_matches
from jmp_scale._diagnose import exact
from jmp_scale._diagnose.interpreter import Interpreter, Observer, Where, everywhere
from jmp_scale._diagnose.program import Program
from jmp_scale._diagnose.sites import Matmul, matmuls_of
from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Value
from jmp_scale._precision.policy import Policy

TOLERANCE = 0.05
_LEAF_FACTOR = 10  # One leaf may be this many times further off than the whole gradient.
_NOISE = 1e-3  # A leaf with a smaller share of the norm may hold only float32's own rounding.
_MOST_RUNS = 32  # For narrowing a remedy down.


class Error(NamedTuple):
    """How far a gradient is from float32's. It is infinite if either is not finite."""

    whole: float
    leaf: str | None = None
    of_leaf: float = 0.0

    def within(self, tolerance: float) -> bool:
        return self.whole <= tolerance and self.of_leaf <= _LEAF_FACTOR * tolerance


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
        parts = [f"Give autocast overrides={self.overrides}."] * bool(self.patterns)
        if self.lines:
            lines = ", ".join(self.lines)
            parts.append(f"Wrap in full_precision, with no cast inside, the code at {lines}.")
        return " ".join(parts)


def gradient(program: Program, scale: float, interpreter: Interpreter) -> list[Value]:
    """The loss, and then the scaled gradients."""
    return [x.value for x in interpreter.run(program.both, program.tagged(jnp.float32(scale)))]


def float32_gradient(program: Program) -> list[Value]:
    return gradient(program, 1, Interpreter(Observer(), everywhere(exact.in_float32)))


def _on_host(x: Value) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def _fewest(names: Sequence[str], works: Callable[[list[str]], bool]) -> list[str] | None:
    """Drops halves, then quarters and so on, while it still works. The result has been tried."""
    if not names or not works(kept := list(names)):
        return None
    blocks, runs = collections.deque([kept]), 0
    while blocks and runs < _MOST_RUNS:
        block = blocks.popleft()
        if rest := [name for name in kept if name not in block]:
            runs += 1
            if works(rest):
                kept = rest
                continue
        if half := len(block) // 2:
            blocks += block[:half], block[half:]
    return kept


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A program in reduced precision, and the float32 result that it should give.

    It is run one operation at a time, so a variant needs no compiling and no rounding is fused
    away.

    Attributes:
      program: The program.
      reference: The float32 loss and gradients.
      recast: A policy for its reduced matmuls to run under, in place of their own formats.
    """

    program: Program
    reference: list[Value]
    recast: Policy | None = None

    @functools.cached_property
    def matmuls(self) -> list[Matmul]:
        return matmuls_of(self.program)

    @functools.cached_property
    def _operations(self) -> list[Where]:
        return list(Where().within(self.program.both))

    def error(self, scale: float, remedy: Remedy = Remedy()) -> Error:
        run = Interpreter(Observer(), functools.partial(self._evaluate, self._covers(remedy)))
        loss, *grads = gradient(self.program, scale, run)
        norms, gaps = [], []
        with np.errstate(all="ignore"):
            for got, wanted in zip(grads, map(_on_host, self.reference[1:]), strict=True):
                norms.append(float(np.linalg.norm(wanted)))
                gaps.append(float(np.linalg.norm(_on_host(got) / scale - wanted)))
        if not np.isfinite([float(loss), *gaps]).all():
            return Error(math.inf)
        names = (self.program.names[i] for i in self.program.differentiated)
        total, leaves = math.hypot(*norms) or 1.0, zip(gaps, norms, names, strict=True)
        shares = [(gap / norm, name) for gap, norm, name in leaves if norm > _NOISE * total]
        worst, name = max(shares, default=(0.0, None))
        return Error(math.hypot(*gaps) / total, name, worst)

    def _covers(self, remedy: Remedy) -> Callable[[Where], bool]:
        """Tells the operations that a remedy puts in float32."""
        patterns = list(remedy.overrides)
        chosen = [m for m in self.matmuls if any(map(m.site.place.matches, patterns))]
        # Every cast and backward product that comes of a matmul shares its traceback object.
        tracebacks = {id(m.site.eqn.source_info.traceback) for m in chosen}
        products = {w.line for w in self._operations if patterns and w.eqn.primitive is matmul_p}

        def covers(where: Where) -> bool:
            if id(where.eqn.source_info.traceback) in tracebacks:
                return True
            # The matmuls of a custom rule are in no plan, but an override reaches them by scope.
            if any(path_matches(pattern, where.scope) for pattern in patterns):
                return where.line in products or where.line in remedy.lines
            return bool(remedy.lines) and where.line in remedy.lines

        return covers

    def _evaluate(
        self, covers: Callable[[Where], bool], where: Where, values: list[Value]
    ) -> list[Value]:
        eqn = where.eqn
        if covers(where):
            return exact.in_float32(eqn, values)
        if self.recast and exact.is_reduced_matmul(eqn):
            product, sides = exact.bare_product(eqn, values)
            # A bare argument counts as a weight, which would make attention look like experts.
            derived = lambda *sides: product(*(1 * x for x in sides))
            return [autocast(product if where.weight else derived, self.recast)(*sides)]
        if self.recast:
            return exact.in_float32(eqn, values)
        if eqn.primitive is matmul_p:
            return exact.as_traced(eqn, values)
        # As in JAX, a value that was widened widens its readers, up to the next cast.
        pairs = zip(values, exact.types_of(eqn), strict=True)
        is_widened = any(exact.is_narrow_type(t) and not is_narrow(x) for x, t in pairs)
        if is_widened and eqn.primitive.name != "convert_element_type":
            return exact.in_float32(eqn, values)
        return bind(eqn, values)

    def cure(self, works: Callable[[Remedy], bool], first: Collection[str] = ()) -> Remedy | None:
        """A small remedy that works, if there is one.

        It looks among `autocast`'s matmuls, and failing that among all lines with narrow values.

        Args:
          works: Tries a remedy.
          first: Patterns to include in any case.
        """
        if first and works(Remedy(tuple(first))):
            return Remedy(tuple(first))
        reduced = [m for m in self.matmuls if m.site.eqn.primitive is matmul_p]
        patterns = {m.pattern for m in reduced}

        def remedy(names: Sequence[str]) -> Remedy:
            named = (*first, *(name for name in names if name in patterns))
            return Remedy(named, tuple(name for name in names if name not in patterns))

        def is_narrow_work(where: Where) -> bool:
            types = [getattr(v.aval, "dtype", None) for v in where.eqn.outvars]
            return exact.is_reduced_matmul(where.eqn) or any(map(exact.is_narrow_type, types))

        leaves = (w for w in self._operations if not walk.rewritable_bodies(w.eqn))
        for names in ((m.name for m in reduced), (w.line for w in leaves if is_narrow_work(w))):
            candidates = [name for name in dict.fromkeys(names) if name not in first]
            if found := _fewest(candidates, lambda some: works(remedy(some))):
                return remedy(found)
        return None
