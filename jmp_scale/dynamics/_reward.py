"""Judging reinforcement learning by its reward, since its loss says nothing of progress."""

import numpy as np

from jmp_scale.dynamics._advice import CATEGORIES, Finding
from jmp_scale.dynamics._run import Run, Series
from jmp_scale.dynamics._signs import share_since
from jmp_scale.dynamics._trend import Curve, Plateau, Status

_FEWEST, _MOST_POINTS = 5, 40


def curve_of(run: Run) -> Curve | None:
    """The negated reward, in means over stretches: one batch's is mostly noise, or even 0 or 1."""
    if len(run.values("reward")) < _FEWEST:
        return None
    steps, rewards = run.series["reward"].finite()
    size = max(len(rewards) // _MOST_POINTS, 1)
    kept = slice(len(rewards) % size, None)
    means = np.clip(rewards[kept], -1e100, 1e100).reshape(-1, size).mean(1)
    return Curve.of(Series(steps[kept][::size], -means))


def findings(run: Run, curve: Curve, status: Status, flat: Plateau | None) -> dict[str, Finding]:
    if status in ("converging", "unknown"):
        return {}
    first, best, last = -curve.start, -curve.best, -curve.end
    evidence = f"the reward went from {first:.4g} to {last:.4g}, and its best was {best:.4g}"
    lost = (best - last) / (max(abs(best), abs(last)) or 1.0)
    impact = share_since(run, flat.first_step) if flat else lost
    return {CATEGORIES.get(status, "reward"): Finding(evidence, impact)}
