"""The first and last steps of scoring on the CPU: rows into tiles, and path lengths into scores.

A tile holds `LANES` scaled rows as `tile[column, row]`. kernels/forest/rows.cuh does the same arithmetic on a GPU.
"""

import math

import numpy as np
from numba.extending import register_jitable

from gpuanom.core.compiling import loop
from gpuanom.forest.lanes import LANES, fma, prefetch
from gpuanom.forest.scaling import CENTER, GUARD_CAP, GUARD_SCALE, SCALE, excess, scaled

COLUMNS_AT_ONCE = 8


@loop
def load_tiles(
    cells: np.ndarray,
    row_step: int,
    column_step: int,
    start: int,
    scaling: np.ndarray,
    values: np.ndarray,
    tiles: np.ndarray,
    excesses: np.ndarray,
) -> None:
    """Scale `len(excesses)` rows, from `start` on, into `tiles`, and note each row's largest excess.

    `cells` is the flat matrix, and `values` is room for `COLUMNS_AT_ONCE` columns of one tile.
    """
    for row in range(len(excesses)):
        excesses[row] = 1
    for tile in range(len(tiles)):
        count = min(LANES, len(excesses) - tile * LANES)
        for column in range(len(scaling)):
            first = (start + tile * LANES) * row_step + column * column_step
            # The next tile's cells are too scattered for the processor to foresee.
            ahead = (start + (tile + 1) * LANES) * row_step + column * max(column_step, LANES)
            for step in range(0, LANES, COLUMNS_AT_ONCE):
                prefetch(cells, ahead + step)
            own = values[column % COLUMNS_AT_ONCE * LANES :]
            if row_step == 1 or column >= len(scaling) // COLUMNS_AT_ONCE * COLUMNS_AT_ONCE:
                for row in range(count):
                    own[row] = cells[np.uint64(first + row * row_step)]
            elif column % COLUMNS_AT_ONCE == 0:  # A wide row would leave the cache before its next column is read.
                for row in range(count):
                    for step in range(COLUMNS_AT_ONCE):
                        values[np.uint64(step * LANES + row)] = cells[np.uint64(first + row * row_step + step)]
            center, scale = scaling[column, CENTER], scaling[column, SCALE]
            for row in range(count):
                tiles[tile, column, row] = scaled(own[row] - center, scale)
            for row in range(count, LANES):
                tiles[tile, column, np.uint64(row)] = 0  # stale bits could be denormals, which are slow
            guard_scale, guard_cap = scaling[column, GUARD_SCALE], scaling[column, GUARD_CAP]
            for row in range(count if guard_cap else 0):
                ratio, at = excess(own[row] - center, guard_scale, guard_cap), np.uint64(tile * LANES + row)
                excesses[at] = ratio if ratio > excesses[at] else excesses[at]


@register_jitable
def _log2(value: float) -> float:
    """This and `_half_to_power` are written out step by step, because maths libraries differ in the last bit."""
    mantissa, exponent = math.frexp(value)
    ratio = (2 * mantissa - 1) / (2 * mantissa + 1)
    series = 0.0
    for odd in range(25, 0, -2):
        series = fma(series, ratio * ratio, 1.0 / odd)
    return fma(series * ratio, 2 / math.log(2), exponent - 1.0)


@register_jitable
def _half_to_power(power: float) -> float:
    whole = np.floor(power + 0.5)
    x, series = (whole - power) * math.log(2), 1.0
    for order in range(12, 0, -1):
        series = fma(series * x, 1.0 / order, 1.0)
    return series * np.int64((1023 - np.int64(whole)) << 52).view(np.float64)


@register_jitable
def guarded(ratio: float, row_excess: np.float32) -> float:
    return ratio / (1 + _log2(np.float64(row_excess))) if row_excess < np.inf else 0.0


@loop
def finish(totals: np.ndarray, excesses: np.ndarray, divisor: float, scores: np.ndarray) -> None:
    """Turn each row's sum of path lengths into its score."""
    for row in range(len(scores)):
        scores[row] = totals[row] / divisor
    for row in range(len(scores)):
        if excesses[row] > 1:
            scores[row] = guarded(scores[row], excesses[row])
    for row in range(len(scores)):
        scores[row] = _half_to_power(scores[row])
