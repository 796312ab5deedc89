"""Finding how much error each pass of each matmul adds by itself.

Roundings are nearly independent, so the squares of their errors add up.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from jmp_scale._calibrate.matmuls import FULL, Gemm, Tunable
from jmp_scale._calibrate.probe import Probe
from jmp_scale._common.progress import Stages

SquaredErrors = dict[tuple[Gemm, int], float]  # By GEMM and level.

HUGE = 1e30  # Stands for infinity, which would make sums and differences NaN.
_SEEDS = 3


@dataclasses.dataclass(frozen=True)
class _Group:
    gemms: Sequence[Gemm]
    level: int
    squared_error: float


def _weights(probe: Probe, stages: Stages) -> Mapping[Gemm, float]:
    """Numbers in proportion to which the GEMMs of a group share its squared error."""
    stages.start("Estimating every matmul's error at once", _SEEDS)
    estimate = probe.estimator()
    if estimate is None:
        return dict.fromkeys(probe.gemms, 1.0)
    draws = [stages.advance(estimate(seed)) for seed in range(_SEEDS)]
    sums = {gemm: sum(draw[gemm] for draw in draws) for gemm in probe.gemms}
    return {gemm: x + 1 / HUGE if math.isfinite(x) else HUGE for gemm, x in sums.items()}


def measure(probe: Probe, matmuls: Sequence[Tunable], runs: int, stages: Stages) -> SquaredErrors:
    """Runs each GEMM alone if that takes at most `runs` runs, and otherwise runs them in groups.

    A group's error is divided among its members by the probe's estimate. The estimate cannot stand
    alone, because it misses effects that have no derivative, such as a ReLU that flips.
    """
    entries = [
        (gemm, level)
        for gemm in probe.gemms
        for level in matmuls[gemm.matmul].levels
        if level != FULL
    ]

    def run(gemms: Sequence[Gemm], level: int) -> _Group:
        error = stages.advance(probe.error(dict.fromkeys(gemms, level)))
        return _Group(gemms, level, min(error**2, HUGE))

    if len(entries) <= runs:
        stages.start("Measuring each matmul and pass", len(entries))
        return {(gemm, level): run([gemm], level).squared_error for gemm, level in entries}
    weights = _weights(probe, stages)
    stages.start("Measuring groups of matmuls", runs)
    squares = {}
    for group in _bisect(entries, matmuls, run, runs):
        total = sum(weights[gemm] for gemm in group.gemms)
        for gemm in group.gemms:
            squares[gemm, group.level] = group.squared_error * weights[gemm] / total
    return squares


def _bisect(
    entries: Sequence[tuple[Gemm, int]],
    matmuls: Sequence[Tunable],
    run: Callable[[Sequence[Gemm], int], _Group],
    runs: int,
) -> list[_Group]:
    """Starts with a group for each pass and format, and keeps halving the one with most error."""
    alike: dict[tuple[int, int, str], list[Gemm]] = {}
    for gemm, level in entries:
        name = matmuls[gemm.matmul].format(gemm.pass_index, level)
        alike.setdefault((level, gemm.pass_index, name), []).append(gemm)
    groups = [run(gemms, level) for (level, *_), gemms in alike.items()]
    for _ in range((runs - len(groups)) // 2):
        worst = max(groups, key=lambda group: (len(group.gemms) > 1, group.squared_error))
        middle = len(worst.gemms) // 2
        if not middle:
            break
        groups.remove(worst)
        groups += [run(part, worst.level) for part in (worst.gemms[:middle], worst.gemms[middle:])]
    return groups
