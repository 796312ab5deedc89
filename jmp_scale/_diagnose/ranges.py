"""The range of a set of values, and what each format would do to them."""

import collections
import dataclasses
import math
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmp_scale._common.trees import is_floating, is_inexact
from jmp_scale._precision.casts import saturating_cast
from jmp_scale._precision.formats import FORMATS, NumberFormat, number_format

T = TypeVar("T")

_CHUNK = 2**18  # Values looked at in one go, which bounds the memory used.
_NARROWER = [f for f in FORMATS.values() if f.name != "float64"]
_MASKED = -1e37  # A lower value is taken for an attention mask.


def overflow_threshold(f: NumberFormat) -> float:
    """The smallest magnitude that rounds to something beyond the format's largest value."""
    tie = f.max + 2.0 ** math.floor(math.log2(f.max)) * f.eps / 2
    # A tie rounds to even, and e4m3fn is the one format whose largest value is even.
    return math.nextafter(tie, math.inf) if f.name == "float8_e4m3fn" else tie


@dataclasses.dataclass(frozen=True)
class Range:
    """One row of an `Audit`: a summary of some values. A complex value counts as two.

    Attributes:
      name: A leaf's path, a layer's scope, or `file:line` for code outside any scope.
      kind: `"value"` for a leaf. For a layer, `"activation"`, `"gradient"`, `"matmul input"` or
        `"matmul gradient"`.
      count: How many values there are, which is 0 for an empty leaf.
      nonfinite: How many are NaN or infinite. The fields below leave those out.
      min: The lowest value, or None if there is none.
      max: The highest value, or None if there is none.
      norm: The Euclidean norm.
      histogram: For each exponent `e`, the number of magnitudes from `2**e` up to `2**(e + 1)`.
      shares: For each format, the shares of the non-zero values that would `"overflow"`, become
        `"subnormal"`, or `"vanish"` by rounding to zero.
      depth: The layer's index in each enclosing scan over layers, outermost first.
    """

    name: str
    kind: str
    count: int
    nonfinite: int
    min: float | None
    max: float | None
    norm: float
    histogram: dict[int, int]
    shares: dict[str, dict[str, float]]
    depth: tuple[int, ...] = ()

    @property
    def largest(self) -> float:
        """The largest finite magnitude."""
        return max(abs(self.min or 0.0), abs(self.max or 0.0))


class RangeCounter:
    """Builds a `Range` from any number of arrays, keeping none of them."""

    def __init__(self) -> None:
        self._count = self._nonfinite = 0
        self._min, self._max, self._norm = math.inf, -math.inf, 0.0
        self._exponents: collections.Counter[int] = collections.Counter()
        self._outcomes: collections.Counter[tuple[str, str]] = collections.Counter()

    def add(self, array: ArrayLike, ignore_masks: bool = False) -> None:
        flat = np.asarray(array).reshape(-1)
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK]
            chunk = np.concatenate([chunk.real, chunk.imag]) if np.iscomplexobj(chunk) else chunk
            with np.errstate(invalid="ignore"):
                chunk = chunk.astype(np.float64)
            self._add(chunk[~(chunk < _MASKED)] if ignore_masks else chunk)

    def _add(self, values: np.ndarray) -> None:
        finite = values[np.isfinite(values)]
        self._count += values.size
        self._nonfinite += values.size - finite.size
        self._min, self._max = finite.min(initial=self._min), finite.max(initial=self._max)
        sizes = np.abs(finite[finite != 0])
        if not sizes.size:
            return
        largest = sizes.max()
        self._norm = math.hypot(self._norm, largest * math.sqrt(np.square(sizes / largest).sum()))
        exponents = np.frexp(sizes)[1] - 1
        lowest = int(exponents.min())
        counts = enumerate(np.bincount(exponents - lowest).tolist(), lowest)
        self._exponents.update({e: n for e, n in counts if n})
        for f in _NARROWER:
            vanish = np.count_nonzero(sizes <= f.min_subnormal / 2)
            self._outcomes[f.name, "overflow"] += int(
                np.count_nonzero(sizes >= overflow_threshold(f))
            )
            self._outcomes[f.name, "subnormal"] += int(
                np.count_nonzero(sizes < f.min_normal) - vanish
            )
            self._outcomes[f.name, "vanish"] += int(vanish)

    def result(self, name: str, kind: str, depth: tuple[int, ...] = ()) -> Range:
        nonzero, has_values = max(self._exponents.total(), 1), self._min <= self._max
        outcomes = ("overflow", "subnormal", "vanish")
        return Range(
            name=name,
            kind=kind,
            count=self._count,
            nonfinite=self._nonfinite,
            min=float(self._min) if has_values else None,
            max=float(self._max) if has_values else None,
            norm=self._norm,
            histogram=dict(sorted(self._exponents.items())),
            shares={
                f.name: {k: self._outcomes[f.name, k] / nonzero for k in outcomes}
                for f in _NARROWER
            },
            depth=depth,
        )


def round_trip(tree: T, dtype: DTypeLike, *, saturate: bool = False) -> T:
    """Rounds the floating-point arrays of a pytree to a format, and casts them back.

    Use it to see what a cast would do to some values. XLA may drop a cast that is undone at once,
    but this one also rounds under `jax.jit`.

    Args:
      tree: Any pytree. Complex values are rounded by component.
      dtype: The format, as a dtype or its name.
      saturate: Whether finite values beyond the format's range become its largest value. If not,
        they become infinite, or NaN in `float8_e4m3fn`, which has no infinity.

    Returns:
      A pytree with the same structure and dtypes.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> x = jnp.array([2049.0, 1e5, 1e-8])
      >>> jms.round_trip(x, "float16").tolist()
      [2048.0, inf, 0.0]
      >>> jms.round_trip(x, "float16", saturate=True).tolist()
      [2048.0, 65504.0, 0.0]
    """
    target = number_format(dtype).dtype

    def rounded(x: Any) -> Any:
        if type(x) is float:
            return float(rounded(np.float64(x)))
        if is_inexact(x) and np.iscomplexobj(x):
            x = jax.numpy.asarray(x)
            return jax.lax.complex(rounded(x.real), rounded(x.imag))
        if not is_floating(x):
            return x
        with np.errstate(over="ignore"):
            narrow = saturating_cast(x, target) if saturate else x.astype(target)
        if isinstance(x, jax.Array):  # Without the barrier XLA may drop the pair of casts.
            narrow = jax.lax.optimization_barrier(narrow)
        return narrow.astype(x.dtype)

    return jax.tree.map(rounded, tree)
