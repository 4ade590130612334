"""Kernel density estimation."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.detector.base import Detector
from gpuanom.device import Device, to_host
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, is_dask
from gpuanom.neighbors.base import NEIGHBOR_COUNT, NeighborDetector, require_two_rows
from gpuanom.neighbors.density.bandwidth import choose_bandwidth
from gpuanom.neighbors.density.density import Density, own_log_density
from gpuanom.neighbors.density.kernel_shapes import KERNELS, is_compact
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.space import sum_columns

# Sums in float32 keep their accuracy for weights down to this share of the largest.
_FLOAT32_WEIGHT_RANGE = 1e-15
# More than a new row at the very edge of a kernel can score above the fitted rows, in float64.
_UNREACHED_MARGIN = 40


class KernelDensity(NeighborDetector):
    """A kernel density estimate. `score_samples` is the log density, and the anomaly score is its opposite.

    `score_samples`, `anomaly_score` and `decision_function` work whatever `novelty` is. They count every fitted
    row, as scikit-learn's `score_samples` does; `training_scores_` and `fit_predict` leave each row out.

    Parameters
    ----------
    bandwidth : float or {"scott", "silverman", "cv"}, default="scott"
        The rules scale with the data's spread and the kernel's width. "cv" maximises the leave-one-out likelihood
        of a sample of the rows, without its most isolated 5%.
    kernel : {"gaussian", "exponential", "tophat", "epanechnikov", "linear", "cosine"}, default="gaussian"
    rtol : float in [0, 1), default=5e-6
        The rows that a sum skips add at most this share to the density. 0 skips none.
    n_neighbors : int or None, default=None
        Sum over only this many nearest distinct rows: a lower bound that is tight in the tails.
    algorithm : {"auto", "tree", "brute", "cuml"}, default="auto"
        How those neighbours are found. All are exact.
    contamination : "auto" or float in (0, 0.5], default="auto"
        The share of the fitted rows that are outliers. "auto" flags scores above Tukey's upper fence of theirs.
    novelty : bool, default=False
        False labels the fitted rows, through `fit_predict`; True labels new rows, through `predict`.
    device : {"auto", "cpu", "cuda"}, default="auto"
    n_jobs : int or None, default=None
        CPU threads. None means all cores.

    Attributes
    ----------
    training_scores_ : ndarray of shape (n_samples,)
        Minus the log density at each fitted row, estimated from the other rows. Infinite where a compact kernel
        reaches none.
    bandwidth_ : float
    """

    metric = "euclidean"

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **NeighborDetector._parameter_constraints,
        "bandwidth": [Interval(Real, 0, None, closed="neither"), StrOptions({"scott", "silverman", "cv"})],
        "kernel": [StrOptions(set(KERNELS))],
        "rtol": [Interval(Real, 0, 1, closed="left")],
        "n_neighbors": [None, NEIGHBOR_COUNT],
    }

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
    ) -> None:
        self._set_parameters(locals())

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Fit on the rows of `X`. Weights that are all whole numbers count repeats of their rows. `y` is ignored."""
        return self._fit_weighted(X, sample_weight)

    def anomaly_score(self, X: Any) -> Any:
        """Minus the log density at each row."""
        return Detector.anomaly_score(self, X)

    def score_samples(self, X: Any) -> Any:
        """The log density at each row."""
        return Detector.score_samples(self, X)

    def decision_function(self, X: Any) -> Any:
        """`score_samples - offset_`: negative for outliers."""
        return Detector.decision_function(self, X)

    def score(self, X: Any, y: None = None) -> float:
        """The log likelihood of the rows of `X`. `y` is ignored."""
        total = self._apply(X, "score_samples", wrap=False).sum()
        return float(total.compute() if is_dask(total) else total)

    def _neighbors_asked(self) -> int:
        return int(self.n_neighbors or 1)

    def _fit(self, rows: Rows, device: Device, weights: np.ndarray | None) -> None:
        require_two_rows(len(rows))
        X = rows.read(0, len(rows), device)
        # At the edge of a compact kernel, float32 would lose a row or most of its value.
        precise = is_compact(self.kernel)
        if weights is None:
            self._index, positions = Index.build(X, self.metric, device, precise)
            self._weights: np.ndarray | None = None
            self._keep_scores(self._fit_points(rows, positions, device), positions, device)
            return
        counted = bool((weights == np.rint(weights)).all() and weights.max() < 2**53)
        weights = weights if counted else weights / weights.max()
        kept = weights > 0
        precise |= weights[kept].min() < _FLOAT32_WEIGHT_RANGE * weights.max()
        self._index, positions = Index.build(X[device.put(kept)], self.metric, device, precise)
        self._weights = np.bincount(to_host(positions), weights[kept])
        self._point_scores = device.get(self._fit_points(rows, positions, device, counted))
        self.training_scores_ = np.empty(len(rows))
        self.training_scores_[kept] = self._point_scores[to_host(positions)]
        self.training_scores_[~kept] = to_host(self._score(X[device.put(~kept)], device))

    def _fit_points(self, rows: Rows, positions: Array, device: Device, counted: bool = True) -> Array:
        """`counted`: a row is one unit of its point's weight. Otherwise it is an equal part of it."""
        xp, index = device.xp, self._index
        density = Density(index, self._weights, self.kernel, self.rtol, self.n_neighbors, self.algorithm)
        weights = density.point_weights(device)
        own = xp.ones(len(index)) if counted else weights / index.tree(device).repeats
        total = float(index.row_count if self._weights is None else self._weights.sum())
        others = total - own
        if not others.all():
            raise InputError("sample_weight gives one row all of the weight, which leaves it no neighbours.")
        if isinstance(self.bandwidth, str):
            size = total if counted else total**2 / float((weights * own).sum())
            self.bandwidth_ = choose_bandwidth(self.bandwidth, density, self._point_weights(), size, device)
        else:
            self.bandwidth_ = float(self.bandwidth)
        self._fitted_kernel = self.kernel
        density = replace(density, bandwidth=self.bandwidth_)
        (elsewhere,) = rows.spread(own_log_density, density, len(index), device)
        with np.errstate(divide="ignore"):
            from_repeats = xp.log((weights - own) / total) + density.log_peak
        return xp.log(others / total) - xp.logaddexp(elsewhere, from_repeats)

    def _score_queries(self, queries: Queries, device: Device) -> Array:
        settings = self._fitted_kernel, self.rtol, self.n_neighbors, self.algorithm, self.bandwidth_
        return -Density(self._index, self._weights, *settings).log_density(queries, device)

    def _point_weights(self) -> np.ndarray | None:
        return super()._point_weights() if self._weights is None else self._weights

    def _contamination_threshold(self, scores: Any, weights: np.ndarray | None) -> float:
        """Always finite, so that a row of zero density is always flagged."""
        return min(super()._contamination_threshold(scores, weights), self._worst_finite_score())

    def _worst_finite_score(self) -> float:
        """The largest training score. If that is infinite, a finite score that no reached row exceeds."""
        scores = self.training_scores_
        return float(min(scores.max(), scores.max(where=np.isfinite(scores), initial=self._auto_threshold())))

    def rank_matrix(self, X: Array, device: Device) -> Array:
        """A row that a compact kernel does not reach comes after every row that it does, by its distance."""
        xp, scores = device.xp, super().rank_matrix(X, device)
        if len(unreached := xp.flatnonzero(xp.isinf(scores))):
            gaps = self._explain(X[unreached], device, leave_out_match=True) / self.bandwidth_
            worst = self._cached(device, "worst", self._worst_finite_score)
            scores[unreached] = worst + _UNREACHED_MARGIN + xp.log1p(xp.sqrt(sum_columns(gaps * gaps)))
        return scores

    def core_seconds(self, n_rows: int, n_columns: int) -> float:
        return super().core_seconds(n_rows, n_columns) * (10 if self.n_neighbors is None else 1)

    def _state(self) -> State:
        state = super()._state()
        state.arrays["bandwidth"] = np.array([self.bandwidth_])
        state.values["kernel"] = self._fitted_kernel
        if self._weights is not None:
            state.arrays["weights"] = self._weights
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        state.require(self._index.space.metric == self.metric, "metric")
        self.bandwidth_, self._fitted_kernel = float(state.array("bandwidth", "f8", (1,))[0]), state.values["kernel"]
        state.require(0 < self.bandwidth_ < math.inf and self._fitted_kernel in KERNELS, "kernel or bandwidth")
        self._weights = state.array("weights", "f8", (len(self._index),)) if "weights" in state.arrays else None
        state.require(self._weights is None or 0 < self._weights.min() <= self._weights.sum() < math.inf, "weights")
