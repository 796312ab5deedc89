"""Statistics of a noisy curve that a few wild points do not move."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special, stats

_MAX_POINTS = 200  # Theil-Sen is quadratic, so longer curves are first reduced to block medians.


def _spreads(rows: np.ndarray) -> np.ndarray:
    # SciPy's own takes longer to check its arguments than all the rest of an analysis does.
    deviations = np.abs(rows - np.median(rows, -1, keepdims=True))
    return np.median(deviations, -1) / special.ndtri(0.75)


def spread(x: np.ndarray) -> float:
    """The standard deviation, estimated from the median absolute deviation."""
    return float(_spreads(x)) if len(x) else 0.0


def noises(rows: np.ndarray) -> np.ndarray:
    """The point-to-point noise of each row. Second differences take the trend out."""
    second_differences = np.diff(rows, 2)
    typical = _spreads(second_differences)
    # Rounded losses repeat so often that the median deviation can be zero.
    coarse = np.abs(second_differences).mean(-1) * ((second_differences != 0).sum(-1) > 4)
    return np.where(typical > 0, typical, coarse) / math.sqrt(6)


def noise(y: np.ndarray) -> float:
    return float(noises(y)) if len(y) > 2 else 0.0


def blocks(y: np.ndarray, size: int) -> np.ndarray:
    """Medians of runs of `size` points, lined up with the end."""
    return np.median(y[len(y) % size :].reshape(-1, size), axis=1)


def smooth(y: np.ndarray, size: int) -> np.ndarray:
    """A running median, which leaves a monotonic curve as it is."""
    return ndimage.median_filter(y, size | 1, mode="nearest")


class Slope(NamedTuple):
    """The change for each point, and its standard error."""

    value: float
    error: float


def slope(y: np.ndarray) -> Slope:
    size = math.ceil(len(y) / _MAX_POINTS)
    y = blocks(y, size)
    x = np.arange(len(y))
    first, second = np.triu_indices(len(y), 1)
    value = float(np.median((y[second] - y[first]) / (second - first)))
    residuals = y - value * x
    sigma = spread(residuals) or noise(y)
    residuals = np.clip(residuals - np.median(residuals), -3 * sigma, 3 * sigma)
    # Smoothed logs have correlated noise, and so fewer independent points than they seem to.
    power = float(residuals @ residuals)
    measured = residuals[1:] @ residuals[:-1] / power if power else 0.0
    # Taking a line out of a short window biases that measure downwards.
    correlation = np.clip(measured + (2 + 4 * measured) / len(y), 0, 0.9)
    sigma = max(sigma, float(residuals.std())) * math.sqrt((1 + correlation) / (1 - correlation))
    return Slope(value / size, sigma * math.sqrt(12 / len(y) ** 3) / size)


def direction(y: np.ndarray, chance: float = 0.02) -> int:
    """1 or -1 if a short curve plainly rises or falls, by Kendall's test, and otherwise 0."""
    if len(y) < 5 or np.ptp(y) == 0:
        return 0
    test = stats.kendalltau(np.arange(len(y)), y)
    return int(np.sign(test.statistic)) if test.pvalue < chance else 0
