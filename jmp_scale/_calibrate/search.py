"""Choosing the cheapest mix of formats whose error stays under a limit."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jmp_scale._calibrate.matmuls import POLICY, Gemm, Mix, Tunable
from jmp_scale._calibrate.measure import HUGE, SquaredErrors
from jmp_scale._precision.recipes import bits_of

# The time of one FLOP, by the format's bits. True float32 cannot use a GPU's matrix units.
_COST_PER_FLOP = {4: 0.5, 8: 1.0, 16: 2.0, 32: 16.0}
_POLICY_DISCOUNT = 0.99  # Of two formats that cost the same, the policy's is preferred.
_CLOSE = 0.93  # An error that is this near to the limit ends the search.
_GUESSES = 4  # After this many guesses from the prediction, the search bisects.


class _Step(NamedTuple):
    """Widening one GEMM to a level."""

    gemm: Gemm
    level: int
    gain: float  # How much that lowers the squared error.
    gain_per_cost: float


class MixSearch:
    """The mixes from the policy's to the widest, each one step wider than the one before.

    The steps that remove the most error for their cost come first.
    """

    def __init__(
        self, matmuls: Sequence[Tunable], squares: SquaredErrors, error: Callable[[Mix], float]
    ) -> None:
        self._matmuls, self._squares, self._error = matmuls, squares, error
        self._gemms = sorted({gemm for gemm, _ in squares})
        steps = itertools.chain.from_iterable(map(self._steps, self._gemms))
        ordered = sorted(steps, key=lambda step: -step.gain_per_cost)
        self._path = [(step.gemm, step.level) for step in ordered]
        # The squared error that is predicted after each number of steps.
        floor = sum(squares.get(entry, 0.0) for entry in self.widest.items())
        gains = (max(step.gain, 0.0) for step in reversed(ordered))
        self._predicted = list(itertools.accumulate(gains, initial=floor))[::-1]

    def _cost(self, gemm: Gemm, level: int) -> float:
        matmul = self._matmuls[gemm.matmul]
        per_flop = _COST_PER_FLOP[bits_of(matmul.format(gemm.pass_index, level))]
        return max(matmul.flops, 1) * (per_flop * (_POLICY_DISCOUNT if level == POLICY else 1))

    def _gain(self, gemm: Gemm, narrow: int, wide: int) -> float:
        return self._squares[gemm, narrow] - self._squares.get((gemm, wide), 0.0)

    def _steps(self, gemm: Gemm) -> Iterator[_Step]:
        """A GEMM's steps. A level is skipped if a wider one gains more for its cost."""
        now, *wider = self._matmuls[gemm.matmul].levels
        while wider:
            extra_cost = {x: self._cost(gemm, x) - self._cost(gemm, now) for x in wider}
            gain_per_cost = {x: self._gain(gemm, now, x) / extra_cost[x] for x in wider}
            best = max(wider, key=gain_per_cost.__getitem__)
            yield _Step(gemm, best, self._gain(gemm, now, best), gain_per_cost[best])
            now, wider = best, [level for level in wider if level > best]

    def _after(self, count: int) -> dict[Gemm, int]:
        return {**dict.fromkeys(self._gemms, POLICY), **dict(self._path[:count])}

    @property
    def narrowest(self) -> Mix:
        return self._after(0)

    @property
    def widest(self) -> Mix:
        return self._after(len(self._path))

    def max_runs(self, retries: int) -> int:
        """The most mixes that `cheapest` will run."""
        return len(self._path).bit_length() + _GUESSES + 1 + retries

    def _first_fit(self, limit: float) -> tuple[int, float]:
        """A number of steps that only just meets the limit, or else all of them, and its error."""
        low, high, error, ratio = -1, len(self._path), None, 1.0
        for attempt in itertools.count():
            if high - low == 1 or (error is not None and error >= _CLOSE * limit):
                break
            # The prediction, corrected by the last run, usually finds it in a run or two.
            guess = sum(ratio * square > limit**2 for square in self._predicted)
            count = min(max(guess, low + 1), high - 1) if attempt < _GUESSES else (low + high) // 2
            found = self._error(self._after(count))
            if found <= limit:
                high, error = count, found
            else:
                low = count
            ratio = (found / _CLOSE**0.5) ** 2 / max(self._predicted[count], 1 / HUGE)
        return high, self._error(self.widest) if error is None else error

    def cheapest(self, limit: float, retries: int) -> Mix:
        """Takes steps until the limit is met, then tries to undo the costliest of them."""
        count, error = self._first_fit(limit)
        mix = self._after(count)
        for gemm in sorted(mix, key=lambda gemm: -self._cost(gemm, mix[gemm])):
            for level in self._matmuls[gemm.matmul].levels:
                if level >= mix[gemm] or not retries:
                    break
                if error**2 + self._gain(gemm, level, mix[gemm]) <= limit**2:
                    retries -= 1
                    found = self._error({**mix, gemm: level})
                    if found <= limit:
                        mix[gemm], error = level, found
        return mix
