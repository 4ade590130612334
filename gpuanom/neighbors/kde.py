"""Kernel density estimation."""

import math
from types import ModuleType
from typing import ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array, Data, Result
from gpuanom.detector.base import Detector
from gpuanom.detector.parameters import BOOLEAN, NONE, Constraints, number, one_of, whole_number
from gpuanom.device import Device, to_host
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, is_dask
from gpuanom.neighbors.base import (
    METRIC_PARAMS,
    NEIGHBOR_COUNT,
    NORM_METRIC,
    NeighborDetector,
    check_neighbor_pairs,
    require_two_rows,
)
from gpuanom.neighbors.density.bandwidth import choose_bandwidth
from gpuanom.neighbors.density.density import Density, own_log_density
from gpuanom.neighbors.density.kernel_shapes import KERNELS, is_compact, random_offsets
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.space import sum_columns, times_power_of_two

# Sums in float32 keep their accuracy for weights down to this share of the largest.
_FLOAT32_WEIGHT_RANGE = 1e-15
# Over more columns than this, the square of a Manhattan distance could overflow float32.
_FLOAT32_MANHATTAN_COLUMNS = 128
# In float64, even a new row at the very edge of a kernel scores less than this much above the fitted rows.
_UNREACHED_MARGIN = 40


class KernelDensity(NeighborDetector):
    """A kernel density estimate. `score_samples` is the log density, and the anomaly score is its opposite.

    `score_samples`, `anomaly_score` and `decision_function` work whatever `novelty` is. They count every fitted
    row, as scikit-learn's `score_samples` does; `training_scores_` and `fit_predict` leave each row out.

    Parameters
    ----------
    bandwidth : float or {"scott", "silverman", "cv"}, default="scott"
        The kernel's width. The rules scale with the data's spread. "cv" maximises the leave-one-out likelihood
        of a sample of the rows, without its most isolated 5%.
    kernel : {"gaussian", "exponential", "tophat", "epanechnikov", "linear", "cosine"}, default="gaussian"
        The kernel's shape.
    rtol : float in [0, 1), default=5e-6
        The rows that a sum skips add at most this share to the density. With 0, none is skipped.
    n_neighbors : int, optional
        Sum over only this many nearest distinct rows, at most 100,000. That is a lower bound, and tight in the tails.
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
    metric : {"euclidean", "manhattan", "chebyshev", "minkowski"}, default="euclidean"
        The distance between rows. As in scikit-learn, every kernel is normalised for Euclidean distance, so under
        another metric the log density is off by a constant.
    atol : float, default=0
        Accepted for compatibility with scikit-learn, and ignored: only `rtol` lets a sum skip rows.
    breadth_first : bool, default=True
        Accepted for compatibility with scikit-learn, and ignored.
    leaf_size : int, default=40
        Accepted for compatibility with scikit-learn, and ignored.
    metric_params : dict, optional
        `{"p": ...}` gives the power of the "minkowski" metric: 1, 2 (the default) or infinity.

    Attributes
    ----------
    training_scores_ : ndarray of shape (n_samples,)
        Minus the log density at each fitted row, estimated from the other rows. It is infinite where a compact
        kernel reaches none of them.
    bandwidth_ : float
        The bandwidth that was used.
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
    >>> from gpuanom import KernelDensity
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> KernelDensity(novelty=True).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    _constraints: ClassVar[Constraints] = NeighborDetector._constraints | {
        "bandwidth": [number("a finite number above 0", lambda width: width > 0), one_of("scott", "silverman", "cv")],
        "kernel": [one_of(*KERNELS)],
        "rtol": [number("at least 0 and below 1", lambda share: 0 <= share < 1)],
        "n_neighbors": [NONE, NEIGHBOR_COUNT],
        "metric": [NORM_METRIC],
        "atol": [number("at least 0", lambda tolerance: tolerance >= 0)],
        "breadth_first": [BOOLEAN],
        "leaf_size": [whole_number(1)],
        "metric_params": [NONE, METRIC_PARAMS],
    }

    _scoring_parameters = "kernel", "rtol", "n_neighbors"

    bandwidth: float | str
    kernel: str
    rtol: float
    n_neighbors: int | None

    def __init__(
        self,
        *,
        bandwidth: float | str = "scott",
        kernel: str = "gaussian",
        rtol: float = 5e-6,
        n_neighbors: int | None = None,
        algorithm: str = "auto",
        contamination: str | float = "auto",
        novelty: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
        metric: str = "euclidean",
        atol: float = 0,
        breadth_first: bool = True,
        leaf_size: int = 40,
        metric_params: dict[str, float] | None = None,
    ) -> None:
        self._set_parameters(locals())

    def fit(self, X: Data, y: None = None, sample_weight: Data | None = None) -> Self:
        """Fit the density to the rows of `X`. If the fit fails, an earlier one is left whole.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to learn from.
        y : None
            Ignored, as in scikit-learn.
        sample_weight : array of shape (n_samples,), optional
            The weight of each row. If all weights are whole numbers, they count repeats of their rows, and a row
            with many repeats is no outlier. Divide other weights, such as a survey's, by their sum.

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> from gpuanom import KernelDensity
        >>> KernelDensity(bandwidth=1).fit([[0], [1], [9]]).training_scores_.round(1)
        array([ 2.1,  2.1, 33.6])
        """
        return self._fit_weighted(X, sample_weight)

    anomaly_score = Detector.anomaly_score
    score_samples = Detector.score_samples
    decision_function = Detector.decision_function

    def score(self, X: Data, y: None = None) -> float:
        """Compute the log likelihood of the rows of `X`.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to score.
        y : None
            Ignored, as in scikit-learn.

        Returns
        -------
        float
            The sum of the log densities.

        Examples
        --------
        >>> from gpuanom import KernelDensity
        >>> round(KernelDensity(bandwidth=1).fit([[0], [0]]).score([[0], [1]]), 3)
        -2.338
        """
        total = self.score_samples(X).sum()
        return float(total.compute() if is_dask(total) else total)

    def sample(self, n_samples: int = 1, random_state: int | np.random.RandomState | None = None) -> np.ndarray:
        """Draw random rows from the fitted density. As in scikit-learn, the kernel must be "gaussian" or "tophat".

        Parameters
        ----------
        n_samples : int, default=1
            The number of rows to draw.
        random_state : int or RandomState, optional
            The seed.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The rows.

        Examples
        --------
        >>> from gpuanom import KernelDensity
        >>> KernelDensity().fit([[0, 0], [1, 3], [2, 1]]).sample(5, random_state=0).shape
        (5, 2)
        """
        self._require_fitted()
        if (kernel := self._as_fitted["kernel"]) not in ("gaussian", "tophat"):
            raise NotImplementedError(f"sample needs the `kernel` 'gaussian' or 'tophat', not {kernel!r}.")
        if not whole_number(0).contains(n_samples):
            raise InputError(f"`n_samples` must be {whole_number(0).description}, not {n_samples!r}.")
        random, index = check_random_state(random_state), self._index
        weights = index.repeats if self._weights is None else self._weights
        centers = index.points[random.choice(len(index), n_samples, p=weights / weights.sum())].astype(np.float64)
        offsets = random_offsets(kernel, index.space.norm, centers.shape, random)
        return times_power_of_two(centers, -index.space.exponent, np) + self.bandwidth_ * offsets

    def _neighbors_asked(self) -> int:
        return int(self.n_neighbors or 1)

    def _fit(self, rows: Rows, device: Device, weights: np.ndarray | None) -> None:
        require_two_rows(len(rows))
        X = rows.read(0, len(rows), device)
        # At the edge of a compact kernel, float32 would lose a row or most of its value.
        precise, metric = is_compact(self.kernel), self._search_metric
        precise |= metric == "manhattan" and X.shape[1] > _FLOAT32_MANHATTAN_COLUMNS
        if weights is None:
            self._index, positions = Index.build(X, metric, device, precise)
            self._weights: np.ndarray | None = None
            self._keep_scores(self._fit_points(rows, positions, device), positions, device)
            return
        counted = bool((weights == np.rint(weights)).all() and weights.max() < 2**53)
        weights = weights if counted else weights / weights.max()
        kept = weights > 0
        precise |= weights[kept].min() < _FLOAT32_WEIGHT_RANGE * weights.max()
        self._index, positions = Index.build(X[device.put(kept)], metric, device, precise)
        points = to_host(positions)
        self._weights = np.bincount(points, weights[kept])
        if self._weights.sum() <= (1 if counted else weights.max()):
            raise InputError("`sample_weight` gives one row all of the weight, which leaves it no neighbours.")
        own = 1.0 if counted else self._weights / self._index.repeats
        size = self._weights.sum() if counted else self._weights.sum() ** 2 / (weights * weights).sum()
        elsewhere = device.get(self._fit_density(rows, size, device))
        self._point_scores = self._left_out_scores(elsewhere, self._weights, own, np)
        self.training_scores_ = np.empty(len(rows))
        own = 1.0 if counted else weights[kept]
        self.training_scores_[kept] = self._left_out_scores(elsewhere[points], self._weights[points], own, np)
        self.training_scores_[~kept] = to_host(self._score(X[device.put(~kept)], device))

    def _fit_points(self, rows: Rows, positions: Array, device: Device) -> Array:
        elsewhere = self._fit_density(rows, self._index.row_count, device)
        return self._left_out_scores(elsewhere, self._density().point_weights(device), 1.0, device.xp)

    def _fit_density(self, rows: Rows, sample_size: float, device: Device) -> Array:
        """Choose the bandwidth, and return the log density that each point gets from the other points."""
        check_neighbor_pairs("n_neighbors", len(self._index), min(self._neighbors_asked(), len(self._index)))
        if isinstance(self.bandwidth, str):
            weights = self._point_weights()
            self.bandwidth_ = choose_bandwidth(self.bandwidth, self._density(), weights, float(sample_size), device)
        else:
            self.bandwidth_ = float(self.bandwidth)
        return rows.spread(own_log_density, self._density(self.bandwidth_), len(self._index), device)[0]

    def _left_out_scores(self, elsewhere: Array, point_weights: Array, own: Array | float, xp: ModuleType) -> Array:
        """The scores of rows that leave their `own` weight out of their point's."""
        total = float(self._index.row_count if self._weights is None else self._weights.sum())
        with np.errstate(divide="ignore"):
            from_repeats = xp.log((point_weights - own) / total) + self._density(self.bandwidth_).log_peak
        return np.log((total - own) / total) - xp.logaddexp(elsewhere, from_repeats)

    def _density(self, bandwidth: float = 1.0) -> Density:
        algorithm = self._search_algorithm
        return Density(self._index, self._weights, **self._as_fitted, algorithm=algorithm, bandwidth=bandwidth)

    def _score_queries(self, queries: Queries, device: Device) -> Array:
        return -self._density(self.bandwidth_).log_density(queries, device)

    def _point_weights(self) -> np.ndarray | None:
        return super()._point_weights() if self._weights is None else self._weights

    def _contamination_threshold(self, scores: Result, weights: np.ndarray | None) -> float:
        """Always finite, so that a row of zero density is always flagged."""
        worst = self._worst_finite_score(self.training_scores_[slice(None) if weights is None else weights > 0])
        return min(super()._contamination_threshold(scores, weights), worst)

    def _worst_finite_score(self, scores: np.ndarray) -> float:
        """The largest of these training scores. If that is infinite, a finite score that no reached row exceeds."""
        return float(min(scores.max(), scores.max(where=np.isfinite(scores), initial=self._auto_threshold())))

    def rank_matrix(self, X: Array, device: Device) -> Array:
        """Finite scores: rows that a compact kernel does not reach rank above all others, by their distance."""
        xp, scores = device.xp, super().rank_matrix(X, device)
        if len(unreached := xp.flatnonzero(xp.isinf(scores))):
            gaps = self._gaps(X[unreached], device, leave_out_match=True, counts_repeats=False) / self.bandwidth_
            worst = self._cached(device, "worst", lambda: self._worst_finite_score(self._point_scores))
            scores[unreached] = worst + _UNREACHED_MARGIN + xp.log1p(xp.sqrt(sum_columns(gaps * gaps)))
        return scores

    def core_seconds(self, n_rows: int, n_columns: int) -> float:
        return super().core_seconds(n_rows, n_columns) * (10 if self.n_neighbors is None else 1)

    def _state(self) -> State:
        state = super()._state()
        state.arrays["bandwidth"] = np.array([self.bandwidth_])
        if self._weights is not None:
            state.arrays["weights"] = self._weights
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        state.require(self._index.space.metric != "cosine", "metric")
        self.bandwidth_ = float(state.array("bandwidth", "f8", (1,))[0])
        state.require(0 < self.bandwidth_ < math.inf, "bandwidth")
        self._weights = state.array("weights", "f8", (len(self._index),)) if "weights" in state.arrays else None
        state.require(self._weights is None or 0 < self._weights.min() <= self._weights.sum() < math.inf, "weights")
