"""Each group's centre and spread, with small groups borrowing from their parents."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from gpuanom.core.threads import parallel_ranges

# The spread that is typical of a group's siblings weighs as much as this many of its own rows.
_PRIOR_ROWS = 8
_FEWEST_TELLING_ROWS = 5
_MEDIAN_VARIANCE = 1.57  # of a sample's median, in units of the variance of its mean
# In a larger group, one row has too little effect on the figures to be worth leaving out.
SMALL_GROUP_ROWS = 64
# A spread is inflated by errors if it is this many times that of the group's inner half.
_INFLATION = 30
# The figures that describe a group's own values.
_MEDIAN, _SPREAD, _INNER_SPREAD, COUNT = range(4)


def own_statistics(
    values: np.ndarray, is_filled: np.ndarray, groups: np.ndarray, without: np.ndarray | None = None
) -> np.ndarray:
    """From `values` of shape (groups, slots, columns), the four figures of these groups: (4, len(groups), columns).

    `without` holds a row for each entry of `groups`, which is left out of that group. The count is then -1 where
    the group's slots do not hold the value.
    """
    out, rows = np.zeros((4, len(groups), values.shape[2])), np.empty((0, 0)) if without is None else without
    parallel_ranges(lambda start, stop: _describe(start, stop, values, is_filled, groups, rows, out), len(groups), 1024)
    return out


@dataclass(frozen=True)
class Siblings:
    """What the groups of one depth have in common in one column."""

    # A group's spread is far below its parent's when groups differ in level, so the ratio is what carries over.
    typical: float
    is_fixed: bool  # the key decides the column, as a route does its distance
    has_far_values: bool  # as a matter of course, like machines that are mostly idle

    @classmethod
    @np.errstate(over="ignore", under="ignore")
    def of(cls, own: np.ndarray, parent_spreads: np.ndarray) -> Self:
        spreads, counts = own[_SPREAD], own[COUNT]
        telling = counts >= (_FEWEST_TELLING_ROWS if (counts >= _FEWEST_TELLING_ROWS).any() else 2)
        varying = _ratio(spreads, parent_spreads)[telling & (spreads > 0)]
        typical, count = float(np.median(varying)) if len(varying) else 1.0, np.count_nonzero(telling)
        return cls(typical, bool(len(varying) < count / 10), bool(_has_far_values(own).sum() > count / 4))

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def is_split_pair(self, own: np.ndarray, parent_centers: np.ndarray, parent_spreads: np.ndarray) -> np.ndarray:
        """Which groups have one value that is ordinary in the parent and one far from it, which is probably wrong."""
        nearer = np.abs(own[_MEDIAN] - parent_centers) - 0.71 * own[_SPREAD]  # Each lies that far from the median.
        is_wide = own[_SPREAD] / parent_spreads > max(10 * self.typical, 2)
        return (own[COUNT] == 2) & is_wide & (nearer / parent_spreads < 3)

    @np.errstate(over="ignore", under="ignore")
    def lend(
        self, own: np.ndarray, parent_centers: np.ndarray, parent_spreads: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The groups' centres and spreads, from their own figures and their parents'."""
        (medians, spreads, inner_spreads, counts), typical = own, self.typical
        if not self.has_far_values:
            spreads = np.where(_has_far_values(own) & (spreads / parent_spreads > 10 * typical), inner_spreads, spreads)
        counts = np.where(self.is_split_pair(own, parent_centers, parent_spreads), 0, counts)
        relative, evidence = _ratio(spreads, parent_spreads), np.maximum(counts - 1, 0)
        floored = np.maximum(relative, typical * np.exp(-np.minimum(counts, 200) / 4))
        blended = np.exp((evidence * np.log(floored) + _PRIOR_ROWS * np.log(typical)) / (evidence + _PRIOR_ROWS))
        # A constant group has no spread of its own to judge a change by, and a wide group must not be narrowed.
        # A handful of rows can look somewhat wide by chance, though.
        is_wide = relative > np.where(counts >= _FEWEST_TELLING_ROWS, blended, 5 * typical)
        relative = np.where(spreads > 0, np.where(is_wide, relative, blended), typical)

        # The median moves towards the parent's centre as far as its uncertainty outweighs the differences among groups.
        offsets = np.where(counts > 0, np.clip((medians - parent_centers) / parent_spreads, -1e100, 1e100), 0)
        is_exact = (spreads == 0) & (self.is_fixed | (counts >= _FEWEST_TELLING_ROWS))
        uncertainty = ~is_exact * _MEDIAN_VARIANCE * relative**2 / np.maximum(counts, 1)
        own_distance = np.where(counts >= 3, offsets**2, 0)
        between = np.maximum(1 - min(typical, 1) ** 2, own_distance)
        borrowed = np.where(counts > 0, uncertainty / np.maximum(between + uncertainty, 1e-300), 1)
        centers = np.where(borrowed == 1, parent_centers, medians - borrowed * offsets * parent_spreads)
        # A new row is also off by the error in its group's centre.
        widening = np.sqrt(1 + _MEDIAN_VARIANCE * (1 - borrowed) / np.maximum(counts, 1))
        return centers, np.clip(np.where(counts > 0, relative * widening, 1) * parent_spreads, 1e-300, 1e300)


def _ratio(spreads: np.ndarray, parent_spreads: np.ndarray) -> np.ndarray:
    """Bounded, so that its square and its logarithm exist."""
    return np.clip(spreads / parent_spreads, 1e-100, 1e100)


def _has_far_values(own: np.ndarray) -> np.ndarray:
    inner_spreads = own[_INNER_SPREAD]
    return (own[COUNT] >= _FEWEST_TELLING_ROWS) & (inner_spreads > 0) & (own[_SPREAD] / _INFLATION > inner_spreads)


@njit(nogil=True, cache=True, error_model="numpy")
def _describe(
    start: int, stop: int, values: np.ndarray, is_filled: np.ndarray, groups: np.ndarray, without: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    slots, columns = values.shape[1:]
    ordered, counts, others = np.empty((columns, slots)), np.zeros(columns, np.int64), np.empty(slots)
    for entry in range(start, stop):
        group = groups[entry]
        for column in range(columns):
            own = ordered[column]
            if entry == start or group != groups[entry - 1]:
                count = 0
                for slot in range(slots):
                    own[count] = values[group, slot, column]
                    count += is_filled[group, slot] and np.isfinite(own[count])
                own[:count].sort()
                counts[column] = count
            count = counts[column]
            if len(without):
                kept, is_found = 0, False
                for at in range(count):
                    is_it = own[at] == without[entry, column] and not is_found
                    others[kept], kept, is_found = own[at], kept + (not is_it), is_found or is_it
                own, count = others, kept if is_found else -1
            out[COUNT, entry, column] = count
            if count > 0:
                median, spread, inner_spread = _figures(own[:count])
                out[_MEDIAN, entry, column], out[_SPREAD, entry, column] = median, spread
                out[_INNER_SPREAD, entry, column] = inner_spread


@njit(error_model="numpy")
def _figures(own: np.ndarray) -> tuple[float, float, float]:
    """Of sorted values: the median, the spread, and the spread that the inner half alone suggests."""
    last = len(own) - 1
    median = own[last // 2] / 2 + own[(last + 1) // 2] / 2
    inner_spread, off_center = 1.48 * _distance(own, median, (last + 1) // 2), 0
    for value in own:
        off_center += value != median
    reach = _distance(own, median, int(0.9 * last))
    if reach == 0 and off_center >= _FEWEST_TELLING_ROWS:
        # The column mostly holds one value, such as no tip. The others set the scale, unless they are one sentinel.
        middle = _distance(own, median, last - off_center // 2)
        reach = middle if _distance(own, median, last - off_center + 1) < middle else 0.0
    squares, kept = 0.0, 0
    for value in own:
        if abs(value - median) <= 2.5 * reach:  # an anomaly beyond this must not inflate the spread
            squares, kept = squares + ((value - median) / reach) ** 2, kept + 1
    return median, reach * np.sqrt(squares / (kept - 1)) if 0 < reach < np.inf else 0.0, inner_spread


@njit
def _distance(own: np.ndarray, median: float, rank: int) -> float:
    """The distance from the median that has this rank. The larger ones are dropped from the two ends."""
    low, high = 0, len(own) - 1
    for _ in range(high - rank):
        low, high = (low + 1, high) if median - own[low] > own[high] - median else (low, high - 1)
    return max(abs(median - own[low]), abs(own[high] - median))
