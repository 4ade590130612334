"""Fences: how far from its median a column's values can lie before they count as gross errors."""

import sys

import numpy as np

FENCE_SAMPLE_ROWS = 65_536

_FEWEST_BELOW_A_JUMP = 5  # Above fewer distances than this, only a much larger jump is evidence of an error.
_FEWEST_FOR_PERCENTILES = 20
_MOST_SENTINELS = 3
FLOAT32_ROUNDING = 2.0**-22  # as a share of a value
_LIGHT_TAIL = 20  # A fence within this many median distances is near enough for both sides.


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


def fence(column: np.ndarray, center: float, noise: float = 0.0) -> float:
    """The distance from `center` past which a value is a gross error. It is finite, and 0 for a constant column.

    The fence is extrapolated from the 90th and 99th percentiles of the non-zero distances, so a few bad values in the
    sample do not move it, and a heavy tail gets more room than a light one. It is at most twice the distance below a
    fivefold jump in the top 5%, so that a sentinel that fills the 99th percentile does not move it either. Where most
    values equal `center`, a sentinel in few of the rows is many of the distances, so a larger jump to a few repeated
    values counts lower down, unless it starts from a distance that is mere `noise` or rounding.
    """
    return _fence(column, deviations(column, center), noise + FLOAT32_ROUNDING * abs(center))


def _fence(column: np.ndarray, distances: np.ndarray, noise: float) -> float:
    if not len(distances):
        return 0.0
    last, n_rows = len(distances) - 1, int(np.count_nonzero(np.isfinite(column)))
    # Ranks are rounded down, so that the largest distance does not set its own fence.
    ranks = [int(0.9 * last), int(0.99 * last)] if len(distances) >= _FEWEST_FOR_PERCENTILES else [last, last]
    q90, q99 = distances[ranks]
    first = max(last // 2, last - n_rows // 100, int(np.searchsorted(distances, noise)), _FEWEST_BELOW_A_JUMP - 1)
    # By chance, a jump of f above k distances happens about once in f**k.
    factor = 5 ** (_FEWEST_BELOW_A_JUMP / min(max(last, 1), _FEWEST_BELOW_A_JUMP))
    below_jump = min(
        _below_jump(distances[max(int(0.95 * last), min(_FEWEST_BELOW_A_JUMP, last) - 1) :], factor),
        _below_jump(np.unique(distances[first:])[-_MOST_SENTINELS - 1 :], 20),
    )
    with np.errstate(over="ignore"):
        return float(min(q99 * max(3, (q99 / q90) ** 2.5), 2 * below_jump, sys.float_info.max))


def _below_jump(top: np.ndarray, factor: float) -> float:
    """The first of these sorted distances whose successor is over `factor` times as large, or infinity."""
    return top[:-1][top[1:] / factor > top[:-1]].min(initial=np.inf)


def side_fences(column: np.ndarray, center: float, noise: float = 0.0) -> tuple[float, float]:
    """The fences below and above `center`. In a skewed column, the long tail must not set the short side's fence.

    A side's own fence is found with the other side's values pulled in to a typical distance. It is doubled, since it
    rests on fewer values, and so a column that is nearly symmetric keeps one fence. So does a side with many different
    values past its own fence, such as refunds among sales.
    """
    distances, noise = deviations(column, center), noise + FLOAT32_ROUNDING * abs(center)
    common, typical = _fence(column, distances, noise), max(median(distances), noise)
    if common / _LIGHT_TAIL <= typical:
        return common, common
    with np.errstate(over="ignore"):
        offsets = column[np.isfinite(column)].astype(np.float64) - center

    def on_side(outward: np.ndarray) -> float:
        own = 2 * fence(np.maximum(outward, -typical), 0, noise)
        return own if 0 < own < common and len(np.unique(outward[outward > own])) < _FEWEST_FOR_PERCENTILES else common

    return on_side(-offsets), on_side(offsets)
