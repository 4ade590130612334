"""The one definition of a threshold's quantile, so that memory and Dask agree to the last bit."""

import math

import numpy as np


def neighbouring_ranks(count: int, fraction: float) -> tuple[int, int, float]:
    """The two ranks that a quantile lies between, and how far along it lies."""
    place = fraction * (count - 1)
    return math.floor(place), math.ceil(place), place - math.floor(place)


def interpolate(low: float, high: float, share: float) -> float:
    return float(low if low == high or math.isinf(high) else min(low + share * (high - low), high))


def virtual_row_count(weights: np.ndarray) -> int:
    """How many rows the weights stand for. Whole weights are counts of repeats."""
    return min(max(round(float(weights.sum())), int(np.count_nonzero(weights))), 2**52)


def weighted_quantile(values: np.ndarray, fraction: float, weights: np.ndarray | None = None) -> float:
    """NumPy's linear quantile of `values`, each repeated as often as its weight says."""
    count = len(values) if weights is None else virtual_row_count(weights)
    low, high, share = neighbouring_ranks(count, fraction)
    if weights is None:
        parted = np.partition(values, high)
        return interpolate(parted[: low + 1].max(), parted[high], share)
    order = np.argsort(values)
    ends = np.cumsum(weights[order])
    first, second = values[order[np.searchsorted(ends, (np.array([low, high]) + 0.5) * (ends[-1] / count))]]
    return interpolate(first, second, share)
