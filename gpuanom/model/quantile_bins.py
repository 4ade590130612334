"""Bins at a column's quantiles, on which later rows are compared with the fitted ones.

Equal-width bins would put nearly all of a heavy-tailed column into the first. These bins hold equal shares instead,
and each quantile has a bin to itself, so that a value which many rows share is told apart from its neighbours.

A column's cuts come in pairs, one on each side of a quantile, and are padded with infinity. A value's bin is the
number of cuts below it. So the odd bins hold the quantiles, and the even bins what lies between them.
"""

import numpy as np

from gpuanom.core.compiling import loop
from gpuanom.core.fences import FLOAT32_ROUNDING
from gpuanom.core.sorted_columns import SortedColumns

CUTS = 64  # Every column has some padding, so its values fall in bins 0 to CUTS - 1.
MISSING_BIN = CUTS

_QUANTILES = CUTS // 2 - 1


@np.errstate(over="ignore")
def quantile_cuts(ordered: SortedColumns, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Each column's cuts. The first pair surrounds its entry in `lows`, and the last its entry in `highs`."""
    counts, lows, highs = ordered.counts[:, None], lows[:, None], highs[:, None]
    inner = ordered.at(np.arange(1, _QUANTILES - 1) * counts // (_QUANTILES - 1))
    values = np.hstack([lows, inner.clip(lows, highs), highs])
    starts, stops = ordered.search(values), ordered.search(values, "right")
    before = np.where(starts > 0, ordered.at(starts - 1), -np.inf)
    after = np.where(stops < counts, ordered.at(stops), np.inf)
    rounding = FLOAT32_ROUNDING * np.abs(values)  # A later file may store the same values as float32.
    margins = np.minimum(rounding, np.minimum(values / 4 - before / 4, after / 4 - values / 4))
    is_new = np.diff(stops, axis=1, prepend=0) > 0
    cuts = np.full((len(values), CUTS // 2, 2), np.inf)
    pairs = np.stack([np.nextafter(values - margins, -np.inf), values + margins], axis=2)
    cuts[is_new.nonzero()[0], is_new.cumsum(axis=1)[is_new] - 1] = pairs[is_new]
    return cuts.reshape(len(values), CUTS)


def count_in_bins(X: np.ndarray, rows: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over these rows of `X`: counts of shape (columns, CUTS + 1), and each column's least and greatest value."""
    counts, extremes = np.zeros((len(cuts), CUTS + 1), np.int64), np.empty((len(cuts), 2))
    _count_in_bins(X, rows, cuts, np.empty(len(rows)), counts, extremes)
    return counts, extremes


@loop
def _count_in_bins(
    X: np.ndarray, rows: np.ndarray, cuts: np.ndarray, values: np.ndarray, counts: np.ndarray, extremes: np.ndarray
) -> None:
    for column in range(len(cuts)):
        own = cuts[column]
        for index, row in enumerate(rows):  # a loop of its own, so that the cache misses overlap
            values[index] = X[row, column]
        least, greatest = np.inf, -np.inf
        for value in values:
            if value != value:
                counts[column, MISSING_BIN] += 1
                continue
            place = np.uint64(0)
            for step in (32, 16, 8, 4, 2, 1):
                place += np.uint64(step) * np.uint64(own[place + np.uint64(step - 1)] < value)
            counts[column, place] += 1
            least, greatest = min(least, value), max(greatest, value)
        extremes[column, 0], extremes[column, 1] = least, greatest
