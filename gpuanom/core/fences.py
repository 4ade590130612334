"""Where a column's ordinary values end."""

import numpy as np

FENCE_SAMPLE_ROWS = 65_536


def sorted_finite(column: np.ndarray) -> np.ndarray:
    ordered = np.sort(column)
    return ordered[np.searchsorted(ordered, -np.inf, "right") : np.searchsorted(ordered, np.inf)]


def median(ordered: np.ndarray) -> float:
    """Of sorted values; 0 if there are none."""
    count = len(ordered)
    return float(ordered[(count - 1) // 2]) / 2 + float(ordered[count // 2]) / 2 if count else 0.0


def deviations(column: np.ndarray, center: float) -> np.ndarray:
    """The finite, non-zero distances from `center`, sorted."""
    with np.errstate(over="ignore", invalid="ignore"):
        distances = sorted_finite(np.abs(column.astype(np.float64) - center))
    return distances[np.searchsorted(distances, 0, "right") :]


def fence(column: np.ndarray, center: float) -> float:
    """The largest ordinary distance from `center`; 0 for a constant column.

    It stops below the first fivefold jump in the top 5%, so that a sentinel in the sample does not widen it,
    and at 30 times the 99th percentile, so that the luck of a heavy tail does not either.
    """
    distances = deviations(column, center)
    if not len(distances):
        return 0.0
    top = distances[int(0.95 * (len(distances) - 1)) :]
    jumps = np.flatnonzero(top[1:] / 5 > top[:-1])
    edge = top[jumps[0]] if len(jumps) else top[-1]
    return min(float(edge), 30 * float(distances[int(np.ceil(0.99 * (len(distances) - 1)))]))
