"""How a row is loaded: centred and scaled in float64, then compared in float32. See kernels/forest/rows.cuh."""

import numpy as np
from numba.extending import register_jitable

from gpuanom.core.compiling import loop
from gpuanom.core.fences import deviations, fences
from gpuanom.core.sorted_columns import by_blocks
from gpuanom.device import pooled

# A scaled value is 0 or lies between these, so no dot product overflows and none depends on denormals.
SMALLEST, LARGEST = 2.0**-50, 2.0**50
_SMALLEST_BITS, _LARGEST_BITS, _INFINITY_BITS = np.array([SMALLEST, LARGEST, np.inf], np.float32).view(np.uint32)
CENTER_SAMPLE_ROWS = 4096

# The entries of a column's row in the scaling table.
CENTER, SCALE, GUARD_SCALE, GUARD_CAP = range(4)


def scaling_table(centers: np.ndarray, spreads: np.ndarray, column_fences: np.ndarray | None = None) -> np.ndarray:
    """The table has one row per column. Without fences, the tail guard is off."""
    table = np.zeros((len(centers), 4))
    table[:, CENTER] = centers
    table[:, SCALE] = np.ldexp(1.0, np.clip(-np.frexp(spreads)[1], -1022, 1022))
    if column_fences is not None:
        table[:, GUARD_SCALE] = 1 / np.maximum(column_fences, 1e-300)
        table[:, GUARD_CAP] = np.where(column_fences > 0, 2.0**100, 2.0)  # any change to a constant counts as 2
    return table


def single_precision_table(table: np.ndarray) -> np.ndarray:
    """Four floats per column, with which a GPU scales a float32 cell to the same bits without using float64.

    They are the center's high and low parts, the scale, and the distance from the high part at which float64 must
    take over, for the tail guard or to avoid overflow. That distance is 0 for a column that float32 cannot serve.
    """
    centers, scales = table[:, CENTER], table[:, SCALE]
    with np.errstate(all="ignore"):
        high = centers.astype(np.float32)
        low = (centers - high).astype(np.float32)
        sizes = np.abs([high, low, scales])
        # Sums of such numbers neither overflow nor become denormal.
        is_usable = ((sizes == 0) | ((sizes >= 2.0**-103) & (sizes <= 2.0**100))).all(axis=0) & (centers - high == low)
        limits = np.minimum((1 / table[:, GUARD_SCALE] - np.abs(low)) * (1 - 2.0**-20), 2.0**100)
        limits = np.maximum(limits, np.where(low == 0, 2.0**-126, 0))  # a constant column's own value needs no guard
    return np.where(is_usable[:, None], np.column_stack([high, low, scales, limits]), 0).astype(np.float32)


def fit_scaling(center_sample: np.ndarray, tree_sample: np.ndarray, fence_sample: np.ndarray | None) -> np.ndarray:
    ordered = np.ascontiguousarray(center_sample.T)
    ordered.sort(axis=1)
    with np.errstate(invalid="ignore"):
        centers, spreads = _medians_and_spreads(ordered)
    for index in np.flatnonzero(~np.isfinite(ordered[:, [0, -1]]).all(axis=1)):
        column = ordered[index] if np.isfinite(ordered[index]).any() else np.sort(tree_sample[:, index])
        column = column[np.isfinite(column)]
        centers[index], spreads[index] = _medians_and_spreads(column) if len(column) else (0, 0)
    # Where a column is mostly one value, the scale must come from the exceptions that the trees will see.
    for index in np.flatnonzero(spreads == 0):
        if len(exceptions := tree_sample[tree_sample[:, index] != float(centers[index]), index]):
            (spreads[index],) = deviations(exceptions[None], centers[[index]]).medians
    if fence_sample is None:
        return scaling_table(centers, spreads)
    by_column = np.ascontiguousarray(fence_sample.T)
    (found,) = by_blocks(lambda own: (fences(by_column[own], centers[own]),), fence_sample.shape)
    return scaling_table(centers, spreads, found)


def _medians_and_spreads(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median and half the interquartile range along the last axis, which is sorted."""
    count = ordered.shape[-1]
    ranks = [count // 4, (count - 1) // 2, count // 2, count - 1 - count // 4]
    lower_quartile, below_middle, above_middle, upper_quartile = ordered[..., ranks].T.astype(np.float64) / 2
    return below_middle + above_middle, upper_quartile - lower_quartile


@register_jitable
def scaled(deviation: float, scale: float) -> np.float32:
    """A deviation from the center as the trees see it. A missing value becomes 0, which is the median."""
    # On the bits, because LLVM would move comparisons of floats into float64, where half as many fit in a vector.
    bits = np.float32(deviation * scale).view(np.uint32)
    size = np.uint32(bits & 0x7FFFFFFF)
    clipped = np.uint32(min(size, _LARGEST_BITS) | (bits ^ size))
    return np.uint32(clipped if _SMALLEST_BITS <= size <= _INFINITY_BITS else 0).view(np.float32)


@register_jitable
def excess(deviation: float, guard_scale: float, guard_cap: float) -> np.float32:
    """The deviation in units of the fence. NaN stays NaN, which loses every comparison."""
    ratio = abs(deviation) * guard_scale
    return np.float32(guard_cap if (ratio > guard_cap) & (abs(deviation) < np.inf) else ratio)


def scale_rows(X: np.ndarray, table: np.ndarray) -> np.ndarray:
    out = pooled(X.shape, np.float32)
    _scale_rows(X, table[:, CENTER].copy(), table[:, SCALE].copy(), out)
    return out


@loop
def _scale_rows(X: np.ndarray, centers: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(X)):
        for column in range(X.shape[1]):
            out[row, column] = scaled(X[row, column] - centers[column], scales[column])
