"""Listing a query's nearest fitted rows by their row numbers, where the search finds only distinct points."""

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device, to_host
from gpuanom.neighbors.base import stretched
from gpuanom.neighbors.search.index import Index
from gpuanom.neighbors.search.nearest import nearest


class RowFinder:
    """Finds the `k` nearest fitted rows. `row_points` gives the position in `index` of each fitted row."""

    def __init__(self, index: Index, row_points: np.ndarray, algorithm: str, device: Device) -> None:
        self._index, self._row_points, self._algorithm, self._device = index, row_points, algorithm, device
        self._rows_by_point = np.argsort(row_points, kind="stable")
        self._starts = np.cumsum(index.repeats, dtype=np.int64) - index.repeats

    def of_new_rows(self, X: Array, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The distances and row numbers of each new row's neighbours, nearest first."""
        return self._of_points(*self._index.space.embed(X, self._device), k)

    def of_fitted_rows(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The same for each fitted row, which is not its own neighbour."""
        found = self._of_points(self._index.tree(self._device).points, None, k + 1)
        distances, rows = (array[self._row_points] for array in found)
        others = rows != np.arange(len(rows))[:, None]
        others[others.all(axis=1), -1] = False  # a row with many repeats may not be among those listed
        return distances[others].reshape(-1, k), rows[others].reshape(-1, k)

    def _of_points(self, points: Array, stretch: Array | None, k: int) -> tuple[np.ndarray, np.ndarray]:
        index, device = self._index, self._device
        queries, order = index.queries(points, stretch, device.xp.full(len(points), -1, "i4"), device)
        found = nearest(index, queries, min(k, len(index)), self._algorithm, device)
        gaps = to_host(stretched(found.distances.astype("f8").T, queries, -index.space.distance_exponent, device).T)
        positions = to_host(found.positions)
        # Each point fills as many of its query's k slots as it has repeats, until they are full.
        repeats = index.repeats[positions]
        firsts = np.cumsum(repeats, axis=1, dtype=np.int64) - repeats
        slots = np.repeat(np.arange(positions.size), np.clip(k - firsts, 0, repeats).ravel()).reshape(-1, k)
        distances, rows = np.empty(slots.shape), np.empty(slots.shape, np.int64)
        order = order if isinstance(order, slice) else to_host(order)
        distances[order] = gaps.ravel()[slots]
        rows[order] = self._rows_by_point[self._starts[positions.ravel()[slots]] + np.arange(k) - firsts.ravel()[slots]]
        return distances, rows
