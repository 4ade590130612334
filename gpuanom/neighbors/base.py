"""What the neighbour detectors share: the index, outlier and novelty use, exact matches, and explanations."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array, Data, Result
from gpuanom.detector.base import Detector, like_input
from gpuanom.detector.parameters import BOOLEAN, Allowed, Constraints, check_product, one_of, whole_number
from gpuanom.device import CPU, Device, Gpu, choose_device
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, as_rows
from gpuanom.neighbors.repeats import has_few_common_rows
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.nearest import ALGORITHMS, Neighbors, nearest
from gpuanom.neighbors.search.space import METRICS, times_power_of_two

# scikit-learn's other names for the same things.
_METRIC_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan", "infinity": "chebyshev"}
_MINKOWSKI_METRICS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_ALGORITHM_ALIASES = {"kd_tree": "tree", "ball_tree": "tree"}

NEIGHBOR_COUNT = whole_number(1, 100_000)
METRIC = one_of("minkowski", *METRICS, *_METRIC_ALIASES)
NORM_METRIC = one_of("minkowski", *_MINKOWSKI_METRICS.values(), *_METRIC_ALIASES)
POWER = Allowed("1, 2 or infinity", lambda power: isinstance(power, Real) and power in _MINKOWSKI_METRICS)
METRIC_PARAMS = Allowed(
    f"a dict that holds only a 'p' of {POWER.description}",
    lambda given: isinstance(given, dict) and given.keys() <= {"p"} and POWER.contains(given.get("p", 2)),
)

_MOST_NEIGHBOR_PAIRS = 5_000_000_000  # a fit holds all of them, at 8 or 12 bytes each
_EXPLAINING_NEIGHBORS = 20
_FENCE_SAMPLE = 4096
_TIE_MARGIN = 1e-5


def _for_novelties[Method: Callable[..., Result]](method: Method) -> Method:
    """Offer `method` only when `novelty` is set."""

    def check(detector: "NeighborDetector") -> bool:
        if not detector.novelty:
            raise AttributeError(
                f"{method.__name__} is not available when novelty=False, because a fitted row would be its own "
                "neighbour. Use fit_predict or training_scores_ for the fitted rows, or novelty=True for new ones."
            )
        return True

    return available_if(check)(method)


def _for_outliers(detector: "NeighborDetector") -> bool:
    if detector.novelty:
        raise AttributeError("fit_predict is not available when novelty=True, because it labels the fitted rows.")
    return True


class NeighborDetector(Detector):
    """A detector whose model is the fitted rows themselves.

    Attributes
    ----------
    training_scores_ : ndarray
        The anomaly score of each fitted row, with the row itself left out of its neighbourhood.
    """

    algorithm: str
    novelty: bool
    metric: str
    training_scores_: np.ndarray

    _constraints: ClassVar[Constraints] = Detector._constraints | {
        "algorithm": [one_of(*ALGORITHMS, *_ALGORITHM_ALIASES)],
        "novelty": [BOOLEAN],
    }

    compares_distances = True
    _index: Index
    _point_scores: np.ndarray  # the training score of each of the index's points

    @abstractmethod
    def _fit_points(self, rows: Rows, positions: Array, device: Device) -> Array:
        """Set the rest of the fitted state, and return the score of each of the index's points."""

    @abstractmethod
    def _score_queries(self, queries: Queries, device: Device) -> Array:
        """The scores of new points."""

    @abstractmethod
    def _neighbors_asked(self) -> int:
        """How many neighbours the parameters ask for."""

    @available_if(_for_outliers)
    def fit_predict(self, X: Data, y: None = None, **fit_options: Data) -> Result:
        """Fit the detector, and label the fitted rows. This needs `novelty=False`.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to fit and label. Each is left out of its own neighbourhood.
        y : None
            Ignored, as in scikit-learn.
        **fit_options
            Passed on to `fit`, such as the `sample_weight` of `KernelDensity`.

        Returns
        -------
        array of shape (n_samples,)
            -1 for an outlier and 1 for any other row. A NumPy array, unless `X` is a tensor or is on a GPU.

        Examples
        --------
        >>> from gpuanom import LocalOutlierFactor
        >>> LocalOutlierFactor(n_neighbors=2).fit_predict([[0], [1], [2], [30]])
        array([ 1,  1,  1, -1])
        """
        rows = as_rows(X)
        self.fit(rows, y, **fit_options)
        labels = np.where(-self.training_scores_ < self.offset_, -1, 1)
        with rows.on_own_device():
            return like_input(rows, choose_device("cuda").put(labels) if rows.on_gpu else labels, "predict", False)

    anomaly_score = _for_novelties(Detector.anomaly_score)
    score_samples = _for_novelties(Detector.score_samples)
    decision_function = _for_novelties(Detector.decision_function)
    predict = _for_novelties(Detector.predict)

    def saved_parameters(self) -> dict[str, Any]:
        """The parameters that a model file holds. JSON has no infinity, so that power is saved as its metric's name."""
        parameters = super().saved_parameters()
        if math.inf in (parameters.get("p"), *(parameters.get("metric_params") or {}).values()):
            plain = {"metric": self._search_metric, "p": 2, "metric_params": None}
            parameters |= {name: value for name, value in plain.items() if name in parameters}
        return parameters

    @property
    def _search_metric(self) -> str:
        if self.metric != "minkowski":
            return _METRIC_ALIASES.get(self.metric, self.metric)
        # As in scikit-learn, `metric_params` overrides `p`. Not every detector has both.
        given = {"p": getattr(self, "p", None) or 2} | (getattr(self, "metric_params", None) or {})
        return _MINKOWSKI_METRICS[given["p"]]

    @property
    def _search_algorithm(self) -> str:
        return _ALGORITHM_ALIASES.get(self.algorithm, self.algorithm)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(self, rows: Rows, device: Device, weights: np.ndarray | None) -> None:
        require_two_rows(len(rows))
        self._index, positions = Index.build(rows.read(0, len(rows), device), self._search_metric, device)
        self._keep_scores(self._fit_points(rows, positions, device), positions, device)

    def _keep_scores(self, scores: Array, positions: Array, device: Device) -> None:
        self._point_scores, self.training_scores_ = device.get(scores), device.get(scores[positions])

    def _fitting_neighbors(self, name: str) -> int:
        """The number of neighbours that the parameter `name` asks for or, with a warning, all that there are."""
        asked, available = self._neighbors_asked(), self._index.row_count - 1
        if asked > available:
            warnings.warn(f"{name}={asked} is more than the {available} other rows; using all of them.", stacklevel=6)
        check_neighbor_pairs(name, len(self._index), min(asked, len(self._index)))
        return min(asked, available)

    def _training_scores(self, X: Data | Rows, rows: Rows) -> np.ndarray:
        return self.training_scores_

    def _score(self, X: Array, device: Device, leave_out_match: bool = False) -> Array:
        """With `leave_out_match`, a row that equals a fitted row gets that row's training score."""
        xp, index = device.xp, self._index
        if not len(X):
            return xp.empty(0)
        points, stretch = index.space.embed(X, device)
        if not leave_out_match:
            return self._score_points(points, stretch, device)
        matches = index.matches(points, device)
        scores, new = self._on(device, "_point_scores")[xp.maximum(matches, 0)], xp.flatnonzero(matches < 0)
        if len(new):
            scores[new] = self._score_points(points[new], None if stretch is None else stretch[new], device)
        return scores

    def _score_points(self, points: Array, stretch: Array | None, device: Device) -> Array:
        queries, order = self._index.queries(points, stretch, device.xp.full(len(points), -1, "i4"), device)
        scores = device.xp.empty(len(points))
        scores[order] = self._score_queries(queries, device)
        return scores

    def _explain(self, X: Array, device: Device) -> Array:
        return self._gaps(X, device, leave_out_match=not self.novelty)

    def _gaps(self, X: Array, device: Device, leave_out_match: bool, counts_repeats: bool = True) -> Array:
        """The root mean square of each value's differences from those of the row's nearest distinct rows."""
        xp, index = device.xp, self._index
        if not len(X):
            return xp.empty(X.shape)
        points, stretch = index.space.embed(X, device)
        skips = index.matches(points, device) if leave_out_match and len(index) > 1 else xp.full(len(X), -1, "i4")
        queries, order = index.queries(points, stretch, skips, device)
        k = max(1, min(_EXPLAINING_NEIGHBORS, len(index) - leave_out_match))
        found, squares = self._nearest(queries, k, device), xp.zeros(points.shape)
        # Among a few common rows, the farther ones differ in ordinary ways, so repeats count. Those of an equal row
        # never do, or a block of equal outliers would have nothing to differ from.
        counts_repeats &= self._cached(CPU, "few rows", lambda: has_few_common_rows(index, _EXPLAINING_NEIGHBORS))
        repeats = xp.where((found.distances > 0) & counts_repeats, index.tree(device).repeats[found.positions], 1)
        counts = xp.clip(_EXPLAINING_NEIGHBORS - (xp.cumsum(repeats, axis=1, dtype="f8") - repeats), 0, repeats)
        for positions, count in zip(found.positions.T, counts.T, strict=True):
            gaps = (index.tree(device).points.take(positions, axis=0) - queries.points).astype("f8", copy=False)
            gaps *= gaps * count[:, None]
            squares += gaps
        gaps = xp.empty(X.shape)
        gaps[order] = xp.sqrt(squares[:, : X.shape[1]] / counts.sum(axis=1)[:, None])
        return times_power_of_two(gaps, (0 if stretch is None else stretch[:, None]) - index.space.exponent, xp)

    def rank_matrix(self, X: Array, device: Device) -> Array:
        """Finite scores of a matrix on `device`. A row that equals a fitted row gets that row's training score."""
        return self._score(X, device, leave_out_match=True)

    def explain_matrix(self, X: Array, device: Device) -> Array:
        """Each column's contribution to the scores of `rank_matrix`."""
        return self._gaps(X, device, leave_out_match=True)

    def _nearest(self, queries: Queries, k: int, device: Device) -> Neighbors:
        return nearest(self._index, queries, k, self._search_algorithm, device)

    def _on(self, device: Device, name: str) -> Array:
        """The fitted array `name` on `device`."""
        return self._cached(device, name, lambda: device.put(getattr(self, name)))

    def _auto_threshold(self) -> float:
        return self._upper_fence(lambda scores: scores)

    def _upper_fence(self, transform: Callable[[np.ndarray], np.ndarray]) -> float:
        """Tukey's upper fence of the finite values of `transform` over the fitted rows' scores."""
        picked, weights = self._index.sample(_FENCE_SAMPLE, self._point_weights())
        scores = transform(self._point_scores[picked])
        finite = np.isfinite(scores)
        if not finite.any():
            return float(np.finfo("f8").max)
        low, high = np.quantile(scores[finite], [0.25, 0.75], weights=weights[finite], method="inverted_cdf")
        # Where the quartiles tie, as on a regular grid, rounding alone must not put a row past the fence.
        margin = max(1.5 * (float(high) - float(low)), _TIE_MARGIN * abs(float(high)))
        return min(float(high) + margin, float(np.finfo("f8").max))

    def _point_weights(self) -> np.ndarray | None:
        """The weight of each point, unless all are equal."""
        return None if self._index.row_count == len(self._index) else self._index.repeats

    def core_seconds(self, n_rows: int, n_columns: int) -> float:
        if self.algorithm == "cuml":
            return math.inf
        fitted = len(self._index) if "_index" in vars(self) else n_rows
        measured = min(fitted, 200 * 1.5 ** min(n_columns, 64))
        seconds = n_rows * (5e-8 * self._neighbors_asked() + 5e-11 * measured * n_columns)
        # A search takes dozens of kernel launches where a forest takes one, and a GPU saves none of that time.
        return max(0.0, seconds - 4e-3)

    def batch_rows(self, rows: Rows, device: Device) -> int:
        """Batches are large, because queries that are sorted together share more of their walks through the tree."""
        row_bytes = 12 * max(self._neighbors_asked(), _EXPLAINING_NEIGHBORS) + 48 * rows.shape[1] + 64
        return max(256, (1 << 32 if isinstance(device, Gpu) else 1 << 26) // row_bytes)

    def _state(self) -> State:
        state = self._index.state()
        state.arrays |= {"point_scores": self._point_scores, "training_scores": self.training_scores_}
        return state

    def _restore(self, state: State) -> None:
        self._index = Index.restore(state, self.n_features_in_)
        self._point_scores = state.array("point_scores", "f8", (len(self._index),))
        self.training_scores_ = state.array("training_scores", "f8", (None,))


def check_neighbor_pairs(name: str, row_count: int, k: int) -> None:
    check_product(_MOST_NEIGHBOR_PAIRS, f"Lower `{name}`, or use a sample of the rows.", rows=row_count, neighbours=k)


def require_two_rows(count: int) -> None:
    if count < 2:
        raise InputError("X has 1 sample; a row needs at least one other to be its neighbour.")


def stretched(values: Array, queries: Queries, exponent: int, device: Device) -> Array:
    """Undo the shrinking of far queries in values proportional to distance, and multiply by `2**exponent`.

    A result that would overflow is the largest float.
    """
    xp = device.xp
    values = times_power_of_two(values, exponent if queries.stretch is None else queries.stretch + exponent, xp)
    return xp.minimum(values, np.finfo("f8").max, out=values)
