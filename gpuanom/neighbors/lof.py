"""The local outlier factor."""

from typing import Any, ClassVar

import numpy as np

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.inputs import Rows
from gpuanom.neighbors.base import METRIC, NEIGHBOR_COUNT, NeighborDetector, stretched
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.nearest import Neighbors, nearest
from gpuanom.neighbors.search.neighborhoods import mean_over


class LocalOutlierFactor(NeighborDetector):
    """How much less dense a row's surroundings are than those of its neighbours (Breunig et al., 2000).

    Without repeated rows this is scikit-learn's estimator. With them, a neighbourhood is the `n_neighbors` nearest
    distinct rows, each weighted by its repeats, so that no density is infinite.

    Parameters
    ----------
    n_neighbors : int, default=20
    metric : {"euclidean", "manhattan", "cosine"}, default="euclidean"
    algorithm : {"auto", "tree", "brute", "cuml"}, default="auto"
        How neighbours are found. All are exact.
    contamination : "auto" or float in (0, 0.5], default="auto"
        The share of the fitted rows that are outliers. "auto" flags a factor above 1.5.
    novelty : bool, default=False
        False labels the fitted rows, through `fit_predict`; True scores new rows.
    device : {"auto", "cpu", "cuda"}, default="auto"
    n_jobs : int or None, default=None
        CPU threads. None means all cores.

    Attributes
    ----------
    training_scores_ : ndarray of shape (n_samples,)
        The factor of each fitted row: near 1 for a typical row, and higher for an outlier.
    negative_outlier_factor_ : ndarray of shape (n_samples,)
        Its opposite, as in scikit-learn.
    n_neighbors_ : int
        `n_neighbors`, or the number of other distinct rows if that is less.
    n_samples_fit_ : int
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **NeighborDetector._parameter_constraints,
        "n_neighbors": [NEIGHBOR_COUNT],
        "metric": [METRIC],
    }

    n_neighbors: int

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        metric: str = "euclidean",
        algorithm: str = "auto",
        contamination: str | float = "auto",
        novelty: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self._set_parameters(locals())

    @property
    def negative_outlier_factor_(self) -> np.ndarray:
        return -self.training_scores_

    @property
    def n_samples_fit_(self) -> int:
        return self._index.row_count

    def _neighbors_asked(self) -> int:
        return int(self.n_neighbors)

    def _fit_points(self, rows: Rows, positions: Array, device: Device) -> Array:
        xp, index = device.xp, self._index
        self.n_neighbors_ = self._fitting_neighbors("n_neighbors", len(index) - 1, "distinct rows")
        found = Neighbors(*rows.spread(_own_neighbors, (index, self.n_neighbors_, self.algorithm), len(index), device))
        if self.n_neighbors_:
            # Distinct rows can still be too close for their distance to be squared.
            k_distances = xp.maximum(found.distances[:, -1].astype("f8"), np.finfo(index.space.dtype).tiny ** 0.5)
        else:
            # All rows are equal, and any other row is as strange as their precision can tell.
            k_distances = xp.full(1, index.space.largest_coordinate * float(np.finfo(index.space.dtype).eps))
        skips, repeats = xp.arange(len(index), dtype="i4"), index.tree(device).repeats
        reaches = mean_over(found, skips, repeats, k_distances, True, device)
        densities = 1 / reaches
        self._k_distances, self._densities = device.get(k_distances), device.get(densities)
        return reaches * mean_over(found, skips, repeats, densities, False, device)

    def _score_queries(self, queries: Queries, device: Device) -> Array:
        found, repeats = self._nearest(queries, max(1, self.n_neighbors_), device), self._index.tree(device).repeats
        reaches = mean_over(found, queries.skips, repeats, self._on(device, "_k_distances"), True, device)
        densities = mean_over(found, queries.skips, repeats, self._on(device, "_densities"), False, device)
        return stretched(reaches * densities, queries, 0, device)

    def _auto_threshold(self) -> float:
        return 1.5

    def _state(self) -> State:
        state = super()._state()
        state.arrays |= {"k_distances": self._k_distances, "densities": self._densities}
        state.values["n_neighbors"] = self.n_neighbors_
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._k_distances = state.array("k_distances", "f8", (len(self._index),))
        self._densities = state.array("densities", "f8", (len(self._index),))
        self.n_neighbors_ = state.values["n_neighbors"]
        state.require(isinstance(self.n_neighbors_, int) and 0 <= self.n_neighbors_ < len(self._index), "k")


def _own_neighbors(payload: tuple[Index, int, str], start: int, stop: int, device: Device) -> tuple[Array, ...]:
    index, k, algorithm = payload
    return tuple(nearest(index, index.own_queries(start, stop, device), k, algorithm, device))
