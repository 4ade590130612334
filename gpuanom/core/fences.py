"""Fences: how far from its median a column's values can lie before they count as gross errors.

`columns` always has the shape (columns, rows).
"""

import sys

import numpy as np

from gpuanom.core.sorted_columns import SortedColumns

FENCE_SAMPLE_ROWS = 65_536

# The jump that is evidence of an error above 1, 2, 3, 4, and 5 or more distances. Chance makes each about as often.
_JUMPS = np.array([5 ** (5 / below) for below in range(1, 6)])
_FEWEST_FOR_PERCENTILES = 20
_MOST_SENTINELS = 3
FLOAT32_ROUNDING = 2.0**-22  # as a share of a value
_LIGHT_TAIL = 20  # A fence within this many median distances is near enough for both sides.


def deviations(columns: np.ndarray, centers: np.ndarray) -> SortedColumns:
    """The non-zero distances of the finite values from their centers."""
    distances = np.abs(_offsets(columns, centers))
    distances[distances == 0] = np.nan
    return SortedColumns(distances)


@np.errstate(over="ignore")
def _offsets(columns: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """An infinite value gives NaN, and a difference that overflows gives the largest float."""
    offsets = np.subtract(columns, centers[:, None], order="C")
    np.copyto(offsets, np.nan, where=np.isinf(columns))
    return offsets.clip(-sys.float_info.max, sys.float_info.max, offsets)


def fences(columns: np.ndarray, centers: np.ndarray, noise: np.ndarray | float = 0.0) -> np.ndarray:
    """The distance from each center past which a value is a gross error. It is finite, and 0 for a constant column.

    The fence is extrapolated from the 90th and 99th percentiles of the non-zero distances, so a few bad values in the
    sample do not move it, and a heavy tail gets more room than a light one. It is at most twice the distance below a
    fivefold jump in the top 5%, so that a sentinel that fills the 99th percentile does not move it either. Where most
    values equal the center, a sentinel in few of the rows is many of the distances, so a larger jump to a few repeated
    values counts lower down, unless it starts from a distance that is mere `noise` or rounding.
    """
    return _fences(columns, deviations(columns, centers), noise + FLOAT32_ROUNDING * np.abs(centers))


@np.errstate(over="ignore", invalid="ignore")
def _fences(columns: np.ndarray, distances: SortedColumns, noise: np.ndarray) -> np.ndarray:
    last, n_rows = distances.counts - 1, np.isfinite(columns).sum(axis=1, dtype=np.uint32)
    # Ranks are rounded down, so that the largest distance does not set its own fence.
    rank90, rank95, rank99 = (np.array([[0.9], [0.95], [0.99]]) * last).astype(np.int64)
    has_percentiles = distances.counts >= _FEWEST_FOR_PERCENTILES
    q90, q99 = (distances.at(np.where(has_percentiles, rank, last)) for rank in (rank90, rank99))
    # In a large table, a handful of distances are the honest exceptions of a sparse column.
    fewest = np.clip(last, 1 if columns.shape[1] < _FEWEST_FOR_PERCENTILES else len(_JUMPS), len(_JUMPS))
    below_errors = _below_jump(distances, np.maximum(rank95, fewest - 1), _JUMPS[fewest - 1])
    first = last
    for _ in range(_MOST_SENTINELS):
        first = distances.search(distances.at(first)) - 1
    first = np.max([first, last // 2, last - n_rows // 100, distances.search(noise)], axis=0)
    below_sentinels = _below_jump(distances, np.maximum(first, len(_JUMPS) - 1), np.array([20]))
    growth = np.square(q99 / q90) * np.sqrt(q99 / q90)  # NumPy's power differs in the last bit between processors.
    found = np.minimum(q99 * np.maximum(3, growth), 2 * np.minimum(below_errors, below_sentinels))
    return np.where(distances.counts, np.minimum(found, sys.float_info.max), 0)


def _below_jump(distances: SortedColumns, first: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """From rank `first` on, the least distance whose successor is over `factors` times as large, or infinity."""
    top = distances.at(first[:, None] + np.arange((distances.counts - first).max(initial=0)))
    return top[:, :-1].min(axis=1, where=top[:, 1:] / factors[:, None] > top[:, :-1], initial=np.inf)


@np.errstate(over="ignore")
def side_fences(columns: np.ndarray, centers: np.ndarray, noise: float = 0.0) -> np.ndarray:
    """The fences below and above each center. In a skewed column, the long tail must not set the short side's fence.

    A side's own fence is found with the other side's values pulled in to a typical distance. It is doubled, since it
    rests on fewer values, and so a column that is nearly symmetric keeps one fence. So does a side with many different
    values past its own fence, such as refunds among sales.
    """
    distances, noises = deviations(columns, centers), noise + FLOAT32_ROUNDING * np.abs(centers)
    common, typical = _fences(columns, distances, noises), np.maximum(distances.medians, noises)
    sides, heavy = np.column_stack([common, common]), np.flatnonzero(common / _LIGHT_TAIL > typical)
    for side, sign in enumerate((-1, 1) if len(heavy) else ()):
        outward = np.maximum(sign * _offsets(columns[heavy], centers[heavy]), -typical[heavy, None])
        own_fences = 2 * fences(outward, np.zeros(len(heavy)), noises[heavy])
        for column, own, values in zip(heavy, own_fences, outward, strict=True):
            if 0 < own < common[column] and len(np.unique(values[values > own])) < _FEWEST_FOR_PERCENTILES:
                sides[column, side] = own
    return sides
