"""The distance to the nearest rows."""

from typing import ClassVar

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.detector.parameters import NONE, Constraints, one_of
from gpuanom.device import Device
from gpuanom.inputs import Rows
from gpuanom.neighbors.base import METRIC, NEIGHBOR_COUNT, POWER, NeighborDetector, stretched
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.nearest import nearest
from gpuanom.neighbors.search.neighborhoods import row_distances


class NeighborDistance(NeighborDetector):
    """The mean or the largest distance to the k nearest fitted rows. A repeated row counts each time.

    Parameters
    ----------
    n_neighbors : int, default=20
        The number of neighbours, at most 100,000.
    method : {"mean", "largest"}, default="mean"
        Whether the score is the mean or the largest of the distances.
    metric : {"minkowski", "euclidean", "manhattan", "chebyshev", "cosine"}, default="minkowski"
        The distance between rows. scikit-learn's other names for these are accepted too.
    algorithm : {"auto", "tree", "brute", "cuml", "kd_tree", "ball_tree"}, default="auto"
        How neighbours are found. All find the same ones, and the last two mean "tree".
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to flag, from 0 to 0.5. With 0, only rows stranger than all of them are flagged.
        "auto" flags scores above Tukey's upper fence of the training scores.
    novelty : bool, default=False
        False offers `fit_predict`, which labels the fitted rows. True offers `predict` and scores for new rows.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to fit and score.
    n_jobs : int, optional
        The number of CPU threads. The default is all cores.
    p : {1, 2, inf}, default=2
        The power of the "minkowski" metric: 1 is Manhattan, 2 is Euclidean and infinity is Chebyshev.

    Attributes
    ----------
    training_scores_ : ndarray of shape (n_samples,)
        Each fitted row's distance, with the row itself left out.
    n_neighbors_ : int
        `n_neighbors`, or the number of other rows if that is less.
    offset_ : float
        The opposite of the anomaly score above which a row is flagged.
    device_ : str
        Where the fit ran: "cpu" or "cuda".
    n_features_in_ : int
        The number of fitted columns.
    feature_names_in_ : ndarray of str
        The names of the fitted columns, if they had names.

    Examples
    --------
    >>> import numpy as np
    >>> from gpuanom import NeighborDistance
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> NeighborDistance(novelty=True).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    _constraints: ClassVar[Constraints] = NeighborDetector._constraints | {
        "n_neighbors": [NEIGHBOR_COUNT],
        "method": [one_of("mean", "largest")],
        "metric": [METRIC],
        "p": [NONE, POWER],
    }

    _scoring_parameters = ("method",)

    n_neighbors: int
    method: str

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        method: str = "mean",
        metric: str = "minkowski",
        algorithm: str = "auto",
        contamination: str | float = "auto",
        novelty: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
        p: float | None = 2,
    ) -> None:
        self._set_parameters(locals())

    def _neighbors_asked(self) -> int:
        return int(self.n_neighbors)

    def _fit_points(self, rows: Rows, positions: Array, device: Device) -> Array:
        self.n_neighbors_ = self._fitting_neighbors("n_neighbors")
        payload = self._index, self.n_neighbors_, self.method, self._search_algorithm
        return rows.spread(_own_distances, payload, len(self._index), device)[0]

    def _score_queries(self, queries: Queries, device: Device) -> Array:
        k, method = min(self.n_neighbors_, len(self._index)), self._as_fitted["method"]
        return _distances(self._index, self.n_neighbors_, method, self._search_algorithm, queries, k, device)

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
    """Each query's distance to its `wanted` nearest rows, which are among its `k` nearest distinct ones."""
    found = nearest(index, queries, k, algorithm, device)
    means, largest = row_distances(found, queries.skips, index.tree(device).repeats, wanted, device)
    distances = means if method == "mean" else largest.astype("f8")
    return stretched(distances, queries, -index.space.distance_exponent, device)
