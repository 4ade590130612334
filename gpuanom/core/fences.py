"""Fences: how far from its median a column's values can lie before they count as gross errors."""

import sys

import numpy as np

FENCE_SAMPLE_ROWS = 65_536

# With fewer distances than these, a jump between two of them, or the size of the largest, is no evidence of an error.
_FEWEST_BELOW_A_JUMP = 5
_FEWEST_FOR_PERCENTILES = 20


def sorted_finite(column: np.ndarray) -> np.ndarray:
    ordered = np.sort(column)
    return ordered[np.searchsorted(ordered, -np.inf, "right") : np.searchsorted(ordered, np.inf)]


def median(ordered: np.ndarray) -> float:
    """The median of sorted values, or 0 if there are none."""
    count = len(ordered)
    return float(ordered[(count - 1) // 2]) / 2 + float(ordered[count // 2]) / 2 if count else 0.0


def deviations(column: np.ndarray, center: float) -> np.ndarray:
    """The sorted, non-zero distances of the finite values from `center`. One that overflows is the largest float."""
    with np.errstate(over="ignore"):
        distances = np.sort(np.abs(column[np.isfinite(column)].astype(np.float64) - center))
    return np.minimum(distances[np.searchsorted(distances, 0, "right") :], sys.float_info.max)


def fence(column: np.ndarray, center: float) -> float:
    """The distance from `center` past which a value is a gross error. It is finite, and 0 for a constant column.

    The fence is extrapolated from the 90th and 99th percentiles of the non-zero distances, so a few bad values in the
    sample do not move it, and a heavy tail gets more room than a light one. It is at most twice the distance below a
    fivefold jump in the top 5%, so that a sentinel that fills the 99th percentile does not move it either.
    """
    distances = deviations(column, center)
    if not len(distances):
        return 0.0
    last = len(distances) - 1
    # Ranks are rounded down, so that the largest distance does not set its own fence.
    ranks = [int(0.9 * last), int(0.99 * last)] if len(distances) >= _FEWEST_FOR_PERCENTILES else [last, last]
    q90, q99 = distances[ranks]
    top = distances[max(int(0.95 * last), _FEWEST_BELOW_A_JUMP - 1) :]
    below_jump = top[:-1][top[1:] / 5 > top[:-1]].min(initial=np.inf)
    with np.errstate(over="ignore"):
        return float(min(q99 * max(3, (q99 / q90) ** 2.5), 2 * below_jump, sys.float_info.max))
