"""The distance to the nearest rows."""

from typing import Any, ClassVar

from sklearn.utils._param_validation import StrOptions

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.inputs import Rows
from gpuanom.neighbors.base import METRIC, NEIGHBOR_COUNT, NeighborDetector, stretched
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.nearest import nearest
from gpuanom.neighbors.search.neighborhoods import row_distances


class NeighborDistance(NeighborDetector):
    """The mean or the largest distance to the k nearest fitted rows. A repeated row counts each time.

    Parameters
    ----------
    n_neighbors : int, default=20
    method : {"mean", "largest"}, default="mean"
    metric : {"euclidean", "manhattan", "cosine"}, default="euclidean"
    algorithm : {"auto", "tree", "brute", "cuml"}, default="auto"
        How neighbours are found. All are exact.
    contamination : "auto" or float in (0, 0.5], default="auto"
        The share of the fitted rows that are outliers. "auto" flags scores above Tukey's upper fence of theirs.
    novelty : bool, default=False
        False labels the fitted rows, through `fit_predict`; True scores new rows.
    device : {"auto", "cpu", "cuda"}, default="auto"
    n_jobs : int or None, default=None
        CPU threads. None means all cores.

    Attributes
    ----------
    training_scores_ : ndarray of shape (n_samples,)
        Each fitted row's distance, with the row itself left out.
    n_neighbors_ : int
        `n_neighbors`, or the number of other rows if that is less.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **NeighborDetector._parameter_constraints,
        "n_neighbors": [NEIGHBOR_COUNT],
        "method": [StrOptions({"mean", "largest"})],
        "metric": [METRIC],
    }

    n_neighbors: int
    method: str

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        method: str = "mean",
        metric: str = "euclidean",
        algorithm: str = "auto",
        contamination: str | float = "auto",
        novelty: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self._set_parameters(locals())

    def _neighbors_asked(self) -> int:
        return int(self.n_neighbors)

    def _fit_points(self, rows: Rows, positions: Array, device: Device) -> Array:
        self.n_neighbors_ = self._fitting_neighbors("n_neighbors", len(rows) - 1)
        payload = self._index, self.n_neighbors_, self.method, self.algorithm
        return rows.spread(_own_distances, payload, len(self._index), device)[0]

    def _score_queries(self, queries: Queries, device: Device) -> Array:
        k = min(self.n_neighbors_, len(self._index))
        return _distances(self._index, self.n_neighbors_, self.method, self.algorithm, queries, k, device)

    def _state(self) -> State:
        state = super()._state()
        state.values["n_neighbors"] = self.n_neighbors_
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self.n_neighbors_ = state.values["n_neighbors"]
        state.require(isinstance(self.n_neighbors_, int) and 0 < self.n_neighbors_ < self._index.row_count, "k")


def _own_distances(payload: tuple[Index, int, str, str], start: int, stop: int, device: Device) -> tuple[Array]:
    index, wanted = payload[:2]
    return (_distances(*payload, index.own_queries(start, stop, device), min(wanted, len(index) - 1), device),)


def _distances(
    index: Index, wanted: int, method: str, algorithm: str, queries: Queries, k: int, device: Device
) -> Array:
    """The `wanted` nearest rows are among the `k` nearest distinct ones."""
    found = nearest(index, queries, k, algorithm, device)
    means, largest = row_distances(found, queries.skips, index.tree(device).repeats, wanted, device)
    distances = means if method == "mean" else largest.astype("f8")
    return stretched(distances, queries, -index.space.distance_exponent, device)
