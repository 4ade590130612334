"""The local outlier factor."""

from typing import ClassVar

import numpy as np
from scipy.sparse import csr_matrix

from gpuanom.core.model_file import State
from gpuanom.core.threads import thread_limit
from gpuanom.core.typing import Array, Data
from gpuanom.detector.parameters import NONE, Constraints, whole_number
from gpuanom.device import Device, choose_device
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, as_rows
from gpuanom.neighbors.base import (
    METRIC,
    METRIC_PARAMS,
    NEIGHBOR_COUNT,
    POWER,
    NeighborDetector,
    check_neighbor_pairs,
    stretched,
)
from gpuanom.neighbors.nearest_rows import RowFinder
from gpuanom.neighbors.repeats import has_few_common_rows, needed_neighbors, neighborhood_radii
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.nearest import Neighbors, nearest
from gpuanom.neighbors.search.neighborhoods import mean_over


class LocalOutlierFactor(NeighborDetector):
    """How much less dense a row's surroundings are than those of its neighbours (Breunig et al., 2000).

    Without repeated rows this is scikit-learn's estimator. With them, a neighbourhood is the `n_neighbors` nearest
    distinct rows, each weighted by its repeats, so that no density is infinite. If a few distinct rows make up most
    of the table, a neighbourhood ends as soon as it holds `n_neighbors` rows.

    Parameters
    ----------
    n_neighbors : int, default=20
        The number of neighbours, at most 100,000.
    metric : {"minkowski", "euclidean", "manhattan", "chebyshev", "cosine"}, default="minkowski"
        The distance between rows. scikit-learn's other names for these are accepted too.
    algorithm : {"auto", "tree", "brute", "cuml", "kd_tree", "ball_tree"}, default="auto"
        How neighbours are found. All find the same ones, and the last two mean "tree".
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to flag, from 0 to 0.5. With 0, only rows stranger than all of them are flagged.
        "auto" flags a factor above 1.5.
    novelty : bool, default=False
        False offers `fit_predict`, which labels the fitted rows. True offers `predict` and scores for new rows.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to fit and score.
    n_jobs : int, optional
        The number of CPU threads. The default is all cores.
    p : {1, 2, inf}, default=2
        The power of the "minkowski" metric: 1 is Manhattan, 2 is Euclidean and infinity is Chebyshev.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and ignored.
    metric_params : dict, optional
        As in scikit-learn, `{"p": ...}` here overrides `p`.

    Attributes
    ----------
    training_scores_ : ndarray of shape (n_samples,)
        The factor of each fitted row: near 1 for a typical row, and higher for an outlier.
    negative_outlier_factor_ : ndarray of shape (n_samples,)
        The opposite of `training_scores_`, as in scikit-learn.
    n_neighbors_ : int
        `n_neighbors`, or the number of other rows if that is less.
    effective_metric_ : {"euclidean", "manhattan", "chebyshev", "cosine"}
        The distance that `metric` and `p` select.
    n_samples_fit_ : int
        The number of fitted rows.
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
    >>> from gpuanom import LocalOutlierFactor
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> LocalOutlierFactor(novelty=True).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    _constraints: ClassVar[Constraints] = NeighborDetector._constraints | {
        "n_neighbors": [NEIGHBOR_COUNT],
        "metric": [METRIC],
        "p": [NONE, POWER],
        "leaf_size": [whole_number(1)],
        "metric_params": [NONE, METRIC_PARAMS],
    }

    _row_points: np.ndarray | None  # each fitted row's position in the index
    n_neighbors: int

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        metric: str = "minkowski",
        algorithm: str = "auto",
        contamination: str | float = "auto",
        novelty: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
        p: float | None = 2,
        leaf_size: int = 30,
        metric_params: dict[str, float] | None = None,
    ) -> None:
        self._set_parameters(locals())

    @property
    def negative_outlier_factor_(self) -> np.ndarray:
        return -self.training_scores_

    @property
    def n_samples_fit_(self) -> int:
        return self._index.row_count

    @property
    def effective_metric_(self) -> str:
        return self._index.space.metric

    def kneighbors(
        self, X: Data | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Array, Array] | Array:
        """Find the nearest fitted rows of each row, as scikit-learn does. A repeated row counts each time.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_queries, n_features), optional
            The rows to search for. The default is the fitted rows, each left out of its own neighbours.
        n_neighbors : int, optional
            The number of neighbours. The default is `n_neighbors_`.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : array of shape (n_queries, n_neighbors)
            In ascending order. Only with `return_distance`.
        rows : array of shape (n_queries, n_neighbors)
            The neighbours' row numbers in the fitted table. Both arrays are NumPy's, or CuPy's if `X` is on a GPU.

        Examples
        --------
        >>> from gpuanom import LocalOutlierFactor
        >>> LocalOutlierFactor(n_neighbors=2).fit([[0], [1], [9]]).kneighbors([[7]])
        (array([[2., 6.]]), array([[2, 1]]))
        """
        self._require_fitted()
        if self._row_points is None:
            raise InputError("This model was saved before gpuanom had kneighbors, and lacks row numbers. Fit it again.")
        k = self.n_neighbors_ if n_neighbors is None else n_neighbors
        allowed = whole_number(1, self.n_samples_fit_ - (X is None))
        if not allowed.contains(k):
            raise InputError(f"`n_neighbors` must be {allowed.description}, given the fitted rows, not {k!r}.")
        rows = as_rows(self._index.points if X is None else X)
        check_neighbor_pairs("n_neighbors", self.n_samples_fit_ if X is None else len(rows), int(k))
        with thread_limit(self.n_jobs), rows.on_own_device():
            device = self.device_for(rows)
            finder = RowFinder(self._index, self._row_points, self._search_algorithm, device)
            if X is None:
                found = finder.of_fitted_rows(int(k))
            else:
                self.check_columns(rows.shape[1], rows.names)
                found, step = (np.empty((len(rows), k)), np.empty((len(rows), k), int)), self.batch_rows(rows, device)
                for start in range(0, len(rows), step):
                    stop = min(start + step, len(rows))
                    found[0][start:stop], found[1][start:stop] = finder.of_new_rows(
                        rows.read(start, stop, device), int(k)
                    )
            distances, numbers = map(choose_device("cuda").put, found) if rows.on_gpu else found
        return (distances, numbers) if return_distance else numbers

    def kneighbors_graph(
        self, X: Data | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> csr_matrix:
        """Return the result of `kneighbors` as a sparse matrix, as scikit-learn does.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_queries, n_features), optional
            The rows to search for. The default is the fitted rows, each left out of its own neighbours.
        n_neighbors : int, optional
            The number of neighbours. The default is `n_neighbors_`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether a neighbour's entry is 1 or its distance.

        Returns
        -------
        scipy.sparse.csr_matrix of shape (n_queries, n_samples_fit_)
            One row per query and one column per fitted row. It is on the host even if `X` is on a GPU.

        Examples
        --------
        >>> from gpuanom import LocalOutlierFactor
        >>> LocalOutlierFactor(n_neighbors=2).fit([[0], [1], [9]]).kneighbors_graph([[7]], mode="distance").toarray()
        array([[0., 6., 2.]])
        """
        if mode not in ("connectivity", "distance"):
            raise InputError(f"`mode` must be 'connectivity' or 'distance', not {mode!r}.")
        found = self.kneighbors(X, n_neighbors)
        distances, rows = found if isinstance(found[0], np.ndarray) else map(choose_device("cuda").get, found)
        entries = distances.ravel() if mode == "distance" else np.ones(rows.size)
        starts = np.arange(len(rows) + 1) * rows.shape[1]
        return csr_matrix((entries, rows.ravel(), starts), shape=(len(rows), self.n_samples_fit_))

    def _neighbors_asked(self) -> int:
        return int(self.n_neighbors)

    def _fit_points(self, rows: Rows, positions: Array, device: Device) -> Array:
        xp, index = device.xp, self._index
        self.n_neighbors_ = self._fitting_neighbors("n_neighbors")
        self._row_points = device.get(positions)
        self._few_common_rows = len(index) > 1 and has_few_common_rows(index, self.n_neighbors_)
        payload = index, min(self.n_neighbors_, len(index) - 1), self._search_algorithm
        found = Neighbors(*rows.spread(_own_neighbors, payload, len(index), device))
        skips = xp.arange(len(index), dtype="i4")
        needed = self._needed(found, skips, device)
        if len(index) == 1:
            # All rows are equal, so any other row is as strange as their precision can tell.
            radii = xp.full(1, index.space.largest_coordinate * float(np.finfo(index.space.dtype).eps))
        elif needed is None:
            radii = found.distances[:, -1].astype("f8")
        else:
            radii = neighborhood_radii(found.distances, needed, skips, index, device)
        # Distinct rows can still be too close for their distance to be squared.
        k_distances = xp.maximum(radii, float(np.finfo(index.space.dtype).tiny ** 0.5))
        reaches = self._mean(found, needed, skips, k_distances, True, device)
        densities = 1 / reaches
        self._k_distances, self._densities = device.get(k_distances), device.get(densities)
        return reaches * self._mean(found, needed, skips, densities, False, device)

    def _score_queries(self, queries: Queries, device: Device) -> Array:
        found = self._nearest(queries, max(1, min(self.n_neighbors_, len(self._index))), device)
        neighborhoods = found, self._needed(found, queries.skips, device), queries.skips
        reaches = self._mean(*neighborhoods, self._on(device, "_k_distances"), True, device)
        densities = self._mean(*neighborhoods, self._on(device, "_densities"), False, device)
        return stretched(reaches * densities, queries, 0, device)

    def _needed(self, found: Neighbors, skips: Array, device: Device) -> Array | None:
        """A mask of the found points that belong to each neighbourhood, or None if all do."""
        return needed_neighbors(found, skips, self._index, self.n_neighbors_, device) if self._few_common_rows else None

    def _mean(
        self, found: Neighbors, needed: Array | None, skips: Array, values: Array, reach: bool, device: Device
    ) -> Array:
        """`mean_over` the needed neighbours."""
        xp, repeats = device.xp, self._index.tree(device).repeats
        if needed is not None:
            # The other neighbours are replaced by an extra point that has no weight.
            found = Neighbors(found.distances, xp.where(needed, found.positions, np.int32(len(repeats))))
            repeats, values = (xp.concatenate([array, xp.zeros(1, array.dtype)]) for array in (repeats, values))
        return mean_over(found, skips, repeats, values, reach, device)

    def _auto_threshold(self) -> float:
        return 1.5

    def _state(self) -> State:
        state = super()._state()
        state.arrays |= {"k_distances": self._k_distances, "densities": self._densities}
        if self._row_points is not None:
            state.arrays["row_points"] = self._row_points
        state.values |= {"n_neighbors": self.n_neighbors_, "few_common_rows": self._few_common_rows}
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._k_distances = state.array("k_distances", "f8", (len(self._index),))
        self._densities = state.array("densities", "f8", (len(self._index),))
        self.n_neighbors_ = state.values["n_neighbors"]
        state.require(isinstance(self.n_neighbors_, int) and 0 <= self.n_neighbors_ < self._index.row_count, "k")
        self._few_common_rows = bool(state.values.get("few_common_rows"))
        self._row_points = None
        if "row_points" in state.arrays:
            self._row_points = state.array("row_points", "i4", (self._index.row_count,))
            state.require(0 <= self._row_points.min() <= self._row_points.max() < len(self._index), "row_points")
            state.require(np.array_equal(np.bincount(self._row_points), self._index.repeats), "row_points")


def _own_neighbors(payload: tuple[Index, int, str], start: int, stop: int, device: Device) -> tuple[Array, ...]:
    index, k, algorithm = payload
    return tuple(nearest(index, index.own_queries(start, stop, device), k, algorithm, device))
