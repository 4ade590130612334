"""Each group's centre and spread, with small groups borrowing from their parents."""

import numpy as np
from numba import njit

from gpuanom.core.threads import parallel_ranges

# The spread that is typical of a group's siblings weighs as much as this many of its own rows.
_PRIOR_ROWS = 8
_FEWEST_TELLING_ROWS = 5
_MEDIAN_VARIANCE = 1.57  # of a sample's median, in units of the variance of its mean


def own_statistics(values: np.ndarray, is_filled: np.ndarray) -> np.ndarray:
    """For `values` of shape (groups, rows, columns): the medians, spreads and counts, each (groups, columns)."""
    out = np.zeros((3, len(values), values.shape[2]))
    parallel_ranges(lambda start, stop: _describe(start, stop, values, is_filled, out), len(values), 1024)
    return out


@np.errstate(over="ignore", under="ignore")
def borrowing(own: np.ndarray, parent_centers: np.ndarray, parent_spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centres and spreads of a column in the groups of one depth, from their own figures and their parents'."""
    medians, spreads, counts = own
    relative = spreads / parent_spreads
    telling = counts >= (_FEWEST_TELLING_ROWS if (counts >= _FEWEST_TELLING_ROWS).any() else 2)
    varying = relative[telling & (spreads > 0)]
    # A group's typical spread is far below its parent's when groups differ in level, so the ratio is what carries over.
    typical = float(np.median(varying)) if len(varying) else 1.0
    evidence = np.maximum(counts - 1, 0)
    floored = np.maximum(relative, typical * np.exp(-np.minimum(counts, 200) / 4))
    blended = np.exp((evidence * np.log(floored) + _PRIOR_ROWS * np.log(typical)) / (evidence + _PRIOR_ROWS))
    # A constant group has no spread of its own to judge a change by, and a wide group must not be narrowed.
    relative = np.where(spreads > 0, np.maximum(relative, blended), typical)

    # The median moves towards the parent's centre as far as its own uncertainty outweighs the differences among groups.
    offsets = np.where(counts > 0, (medians - parent_centers) / parent_spreads, 0)
    is_fixed = telling.any() and not len(varying)  # the key decides the column, as a route does its distance
    uncertainty = 0.0 if is_fixed else _MEDIAN_VARIANCE * np.minimum(relative, 1e100) ** 2 / np.maximum(counts, 1)
    between = np.maximum(1 - min(typical, 1) ** 2, np.where(counts >= 3, np.minimum(np.abs(offsets), 1e100) ** 2, 0))
    borrowed = np.where(counts > 0, uncertainty / np.maximum(between + uncertainty, 1e-300), 1)
    centers = np.where(borrowed == 1, parent_centers, medians - borrowed * offsets * parent_spreads)
    # A new row is also off by the error in its group's centre.
    relative = np.where(
        counts > 0, relative * np.sqrt(1 + _MEDIAN_VARIANCE * (1 - borrowed) / np.maximum(counts, 1)), 1
    )
    return centers, np.clip(relative * parent_spreads, 1e-300, 1e300)


@njit(nogil=True, cache=True, error_model="numpy")
def _describe(start: int, stop: int, values: np.ndarray, is_filled: np.ndarray, out: np.ndarray) -> None:
    scratch = np.empty(values.shape[1])
    for group in range(start, stop):
        for column in range(values.shape[2]):
            count = 0
            for slot in range(values.shape[1]):
                scratch[count] = values[group, slot, column]
                count += is_filled[group, slot] and np.isfinite(scratch[count])
            if not count:
                continue
            own = scratch[:count]
            own.sort()
            median = own[(count - 1) // 2] / 2 + own[count // 2] / 2
            # Distances grow outwards from the middle, so the largest tenth can be dropped from the two ends.
            low, high = 0, count - 1
            for _ in range(count - 1 - int(0.9 * (count - 1))):
                low, high = (low + 1, high) if median - own[low] > own[high] - median else (low, high - 1)
            reach, squares, kept = max(median - own[low], own[high] - median), 0.0, 0
            for value in own:
                if abs(value - median) <= 2.5 * reach:  # an anomaly beyond this must not inflate the spread
                    squares, kept = squares + ((value - median) / reach) ** 2, kept + 1
            out[0, group, column], out[2, group, column] = median, count
            out[1, group, column] = reach * np.sqrt(squares / (kept - 1)) if 0 < reach < np.inf else 0.0
