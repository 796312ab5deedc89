"""Following each non-finite value back to the operation that first produced it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from jmp_scale._common.trees import is_inexact, widen
from jmp_scale._diagnose.interpreter import Location, Observer, Tagged
from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Value

# How likely a non-finite value is to be a mistake. Where several meet, the likeliest is blamed.
# A tensor whose only such value is -inf may well be a mask.
FAULT, NEGATIVE_INFINITY, PROBABLE_MASK, CONSTANT = range(4)


@dataclasses.dataclass(frozen=True)
class Blame:
    """The origin of an array's non-finite values.

    Attributes:
      rank: How likely they are to be a mistake, from `FAULT` to `CONSTANT`.
      order: When they arose in the run.
      where: The operation that produced them, or that first read them from an argument.
      inputs: A description of that operation's inputs.
      result: A description of the first array that held them.
      argument: The name of the argument that held them, if no operation produced them.
      from_mask: Whether an infinite mask or constant turned into NaN.
    """

    rank: int
    order: int
    where: Location | None
    inputs: tuple[str, ...] = ()
    result: str = ""
    argument: str | None = None
    from_mask: bool = False


def bad_values(x: Value) -> set[str]:
    """Which of "nan", "inf" and "-inf" an array holds."""
    if not is_inexact(x):
        return set()
    x = widen(np.asarray(x))
    if np.isfinite(x).all():
        return set()
    x = np.stack([x.real, x.imag]) if np.iscomplexobj(x) else x
    tests: dict[str, Callable[[Value], Value]] = {
        "nan": np.isnan,
        "inf": np.isposinf,
        "-inf": np.isneginf,
    }
    return {name for name, test in tests.items() if test(x).any()}


def describe(x: Value) -> str:
    """An array's type and range."""
    text = f"{x.dtype}{list(x.shape)}"
    if not is_inexact(x):
        return text
    values = widen(np.asarray(x))
    finite = values[np.isfinite(values)]
    finite = np.abs(finite) if np.iscomplexobj(finite) else finite
    if finite.size:
        text += f" from {finite.min():.4g} to {finite.max():.4g}"
    bad = bad_values(x)
    if bad:
        text += f", {values.size - finite.size} not finite ({', '.join(sorted(bad))})"
    return text


def blame_argument(x: Value, name: str) -> Blame | None:
    bad = bad_values(x)
    if not bad:
        return None
    rank = PROBABLE_MASK if bad == {"-inf"} else FAULT
    return Blame(rank, -1, None, result=describe(x), argument=name)


class Tracker(Observer):
    """An observer that tags each non-finite array with its `Blame`."""

    def __init__(self) -> None:
        self._counter = itertools.count()
        self.origins: list[Blame] = []

    def merge(self, tags: Sequence[Blame | None]) -> Blame | None:
        return min(filter(None, tags), key=lambda b: (b.rank, b.order), default=None)

    def tag(
        self, where: Location, inputs: list[Tagged], outputs: list[Value]
    ) -> list[Blame | None]:
        return [
            self._blame(where, inputs, x, i) if bad_values(x) else None
            for i, x in enumerate(outputs)
        ]

    def _blame(self, where: Location, inputs: list[Tagged], output: Value, index: int) -> Blame:
        name = where.eqn.primitive.name
        sources = [x for x in _contributing(name, inputs) if bad_values(x.value)]
        # An untagged source is a literal, or an array that the function closes over.
        tags = [x.tag or self._constant(where, inputs, x.value) for x in sources]
        worst = self.merge(tags)
        if worst is None or (worst.rank != FAULT and _fails_alone(where, inputs, index)):
            only_negative = bad_values(output) == {"-inf"}
            rank = PROBABLE_MASK if name == "convert_element_type" else NEGATIVE_INFINITY
            return self._new_origin(rank if only_negative else FAULT, where, inputs, output)
        if worst.where is None:
            worst = dataclasses.replace(worst, where=where, inputs=_described(inputs))
        if "nan" not in bad_values(output) or any("nan" in bad_values(x.value) for x in sources):
            return worst
        # An infinity has just turned into NaN.
        is_given_mask = worst.rank == PROBABLE_MASK and worst.argument and name == "sub"
        if worst.rank == CONSTANT or is_given_mask:
            return self._new_origin(FAULT, where, inputs, output, from_mask=True)
        return dataclasses.replace(worst, rank=FAULT)

    def _constant(self, where: Location, inputs: list[Tagged], x: Value) -> Blame:
        values = widen(np.asarray(x))
        is_data = bad_values(x) != {"-inf"} and np.isfinite(values).any()
        argument = "an array that the function closes over" if is_data else None
        rank = FAULT if is_data else CONSTANT
        return Blame(rank, next(self._counter), where, _described(inputs), describe(x), argument)

    def _new_origin(
        self,
        rank: int,
        where: Location,
        inputs: list[Tagged],
        output: Value,
        from_mask: bool = False,
    ) -> Blame:
        described = _described(inputs), describe(output)
        self.origins.append(
            Blame(rank, next(self._counter), where, *described, from_mask=from_mask)
        )
        return self.origins[-1]


def _described(inputs: list[Tagged]) -> tuple[str, ...]:
    return tuple(describe(x.value) for x in inputs if is_inexact(x.value))


def _contributing(name: str, inputs: list[Tagged]) -> list[Tagged]:
    """The inputs whose non-finite values can be in the output."""
    if name != "select_n":
        return inputs
    which, cases = np.asarray(inputs[0].value).astype(int), enumerate(inputs[1:])
    return [x for i, x in cases if (~np.isfinite(widen(np.asarray(x.value))) & (which == i)).any()]


def _fails_alone(where: Location, inputs: list[Tagged], index: int) -> bool:
    """Whether the operation would fail even without the non-finite values that it was given."""
    if where.eqn.effects:
        return False
    clean = [
        jnp.where(jnp.isfinite(x), x, jnp.ones_like(x)) if bad_values(x) else x for x, *_ in inputs
    ]
    return bool(bad_values(bind(where.eqn, clean)[index]))
