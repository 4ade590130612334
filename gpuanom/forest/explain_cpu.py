"""Each column's part in shortening a row's paths, on the CPU. kernels/forest/explain.cu does the same on a GPU."""

import numpy as np
from numba.extending import register_jitable

from gpuanom.core.compiling import loop
from gpuanom.forest.lanes import LANES
from gpuanom.forest.scaling import CENTER, GUARD_CAP, GUARD_SCALE, excess
from gpuanom.forest.tiles import guarded
from gpuanom.forest.walk import goes_right


@loop
def add_savings(
    tiles: np.ndarray,
    roots: np.ndarray,
    records: np.ndarray,
    columns: np.ndarray | None,
    weights: np.ndarray | None,
    savings: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add what each split on a row's paths saves to that row of `out`, in the columns that the split cuts."""
    for index in range(len(tiles)):
        tile, first = tiles[index], index * LANES
        for root in roots:
            for row in range(min(LANES, len(out) - first)):
                link = root
                while link >= 0:
                    side = np.int64(goes_right(tile, row, records, link, columns, weights))
                    if weights is None:
                        out[first + row, records[4 * link + 1]] += savings[link, side]
                    else:
                        terms = columns[link], weights[link]  # type: ignore[index]
                        _divide_saving(savings[link, side], tile, row, *terms, 2.0 * side - 1, out[first + row])
                    link = records[4 * link + 2 + side]


@register_jitable
def _divide_saving(
    saving: float, tile: np.ndarray, row: int, columns: np.ndarray, weights: np.ndarray, sign: float, out: np.ndarray
) -> None:
    """Divide an oblique split's saving among the columns, by how far each pushed the row to its side."""
    pushed = 0.0
    for term in range(len(weights)):
        pushed += max(0.0, sign * weights[term] * tile[columns[term], row])
    for term in range(len(weights)):
        column = columns[term]
        push = max(0.0, sign * weights[term] * tile[column, row])
        out[column] += saving * (push / pushed if pushed else 1 / len(weights))


@loop
def add_guard(X: np.ndarray, scaling: np.ndarray, excesses: np.ndarray, out: np.ndarray) -> None:
    """Give what the tail guard adds to a row to the first column that has the row's largest excess."""
    for row in range(len(X)):
        if excesses[row] > 1:
            saved = 0.0
            for part in out[row]:
                saved += part
            for column in range(len(scaling)):
                deviation = X[row, column] - scaling[column, CENTER]
                if excess(deviation, scaling[column, GUARD_SCALE], scaling[column, GUARD_CAP]) == excesses[row]:
                    out[row, column] += (1 - saved) - guarded(1 - saved, excesses[row])
                    break
