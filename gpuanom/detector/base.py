"""The base class of every detector: fitting, thresholds, and scoring any container on any device."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin

from gpuanom.core.model_file import State
from gpuanom.core.quantiles import flagging_threshold
from gpuanom.core.threads import thread_limit
from gpuanom.core.typing import Array, Data, Result
from gpuanom.detector.batches import map_batches
from gpuanom.detector.checks import checked_weights
from gpuanom.detector.estimator import Estimator
from gpuanom.detector.parameters import NONE, Constraints, number, one_of, whole_number
from gpuanom.device import DEVICES, Device, Gpu, choose_device, to_host
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, as_rows, is_dask
from gpuanom.inputs.frames import FrameRows


class Detector(OutlierMixin, Estimator):
    """scikit-learn's outlier API, built on a few methods that see nothing but matrices on a device.

    Attributes
    ----------
    offset_ : float
        `decision_function` is `score_samples - offset_`, and is negative for outliers.
    device_ : str
        Where the fit ran: "cpu" or "cuda".
    n_features_in_ : int
        The number of fitted columns.
    feature_names_in_ : ndarray of str
        The names of the fitted columns, if they had names.
    """

    contamination: str | float
    device: str
    n_jobs: int | None

    _placed: tuple[str | float, float] | None = None  # the `contamination` of the last fit, and its `offset_`

    compares_distances: ClassVar[bool] = False  # if true, the columns must be finite and on one scale

    _constraints: ClassVar[Constraints] = {
        "contamination": [one_of("auto"), number("a share from 0 to 0.5", lambda share: 0 <= share <= 0.5)],
        "device": [one_of(*DEVICES)],
        "n_jobs": [NONE, whole_number(1, 65_536), whole_number(-65_536, -1)],
    }

    @abstractmethod
    def _fit(self, rows: Rows, device: Device, weights: np.ndarray | None) -> None:
        """Set the fitted state, as NumPy arrays."""

    @abstractmethod
    def _score(self, X: Array, device: Device) -> Array:
        """float64 anomaly scores of a contiguous float32 or float64 matrix on `device`. Called on many threads."""

    @abstractmethod
    def _explain(self, X: Array, device: Device) -> Array:
        """float64 contributions, in the shape of `X`."""

    @abstractmethod
    def _auto_threshold(self) -> float:
        """The anomaly score above which a row is an outlier under `contamination="auto"`."""

    @abstractmethod
    def core_seconds(self, n_rows: int, n_columns: int) -> float:
        """Roughly how long one CPU core would take to score this many rows. It may be called before the fit."""

    def fit(self, X: Data, y: None = None) -> Self:
        """Fit the detector on the rows of `X`. If the fit fails, an earlier one is left whole.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to learn from.
        y : None
            Ignored, as in scikit-learn.

        Returns
        -------
        self
            The fitted detector.

        Examples
        --------
        >>> from gpuanom import NeighborDistance
        >>> NeighborDistance(n_neighbors=1).fit([[0], [1], [9]]).training_scores_
        array([1., 1., 8.])
        """
        return self._fit_weighted(X, None)

    def anomaly_score(self, X: Data) -> Result:
        """Score each row: the higher, the more anomalous.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to score, with the columns that were fitted.

        Returns
        -------
        array or series of shape (n_samples,)
            float64 scores in the kind of container that `X` is. A frame gives a series with its index.

        Examples
        --------
        >>> from gpuanom import IsolationForest
        >>> forest = IsolationForest(random_state=0).fit([[0, 0], [0, 1], [0, 2]] * 20 + [[0, 30]])
        >>> forest.anomaly_score([[0, 1], [0, 30]]).argmax().item()
        1
        """
        return self._apply(X, "anomaly_score")

    def score_samples(self, X: Data) -> Result:
        """Score each row as scikit-learn does: the opposite of `anomaly_score`.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to score, with the columns that were fitted.

        Returns
        -------
        array of shape (n_samples,)
            The lower, the more anomalous. A NumPy array, unless `X` is a tensor, is on a GPU or is a Dask collection.

        Examples
        --------
        >>> from gpuanom import IsolationForest
        >>> forest = IsolationForest(random_state=0).fit([[0, 0], [0, 1], [0, 2]] * 20 + [[0, 30]])
        >>> forest.score_samples([[0, 1], [0, 30]]).argmin().item()
        1
        """
        return self._apply(X, "score_samples", series=False)

    def decision_function(self, X: Data) -> Result:
        """Compute `score_samples(X) - offset_`.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to score, with the columns that were fitted.

        Returns
        -------
        array of shape (n_samples,)
            Negative for outliers. A NumPy array, unless `X` is a tensor, is on a GPU or is a Dask collection.

        Examples
        --------
        >>> from gpuanom import IsolationForest
        >>> forest = IsolationForest(random_state=0).fit([[0, 0], [0, 1], [0, 2]] * 20 + [[0, 30]])
        >>> forest.decision_function([[0, 1], [0, 30]]) < 0
        array([False,  True])
        """
        return self._apply(X, "decision_function", series=False)

    def predict(self, X: Data) -> Result:
        """Label each row as an outlier or not.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to score, with the columns that were fitted.

        Returns
        -------
        array of shape (n_samples,)
            -1 for an outlier and 1 for any other row.
            A NumPy array, unless `X` is a tensor, is on a GPU or is a Dask collection.

        Examples
        --------
        >>> from gpuanom import IsolationForest
        >>> forest = IsolationForest(random_state=0).fit([[0, 0], [0, 1], [0, 2]] * 20 + [[0, 30]])
        >>> forest.predict([[0, 1], [0, 30]])
        array([ 1, -1])
        """
        return self._apply(X, "predict", series=False)

    def explain(self, X: Data) -> Result:
        """Measure how much each column contributes to each row's anomaly score.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to score, with the columns that were fitted.

        Returns
        -------
        array or frame of shape (n_samples, n_features)
            The higher, the larger the contribution. It is in the kind of container that `X` is.

        Examples
        --------
        >>> from gpuanom import IsolationForest
        >>> forest = IsolationForest(random_state=0).fit([[0, 0], [0, 1], [0, 2]] * 20 + [[0, 30]])
        >>> forest.explain([[0, 30]]).argmax(axis=1)
        array([1])
        """
        return self._apply(X, "explain")

    def saved_parameters(self) -> dict[str, Any]:
        """The parameters that a model file holds, with the `contamination` that its threshold was placed for."""
        return super().saved_parameters() | {"contamination": self._threshold_contamination()}

    @classmethod
    def from_state(cls, state: State, device: str) -> Self:
        """The fitted detector that `to_state` describes, set to run on `device`."""
        detector = super().from_state(state, device)
        detector._placed = detector.contamination, detector.offset_  # noqa: SLF001
        return detector

    def rank_matrix(self, X: Array, device: Device) -> Array:
        """Finite scores of a matrix that is already on `device`, comparable between fitted rows and new ones."""
        return self._score(X, device)

    def explain_matrix(self, X: Array, device: Device) -> Array:
        """Each column's contribution to the scores of `rank_matrix`."""
        return self._explain(X, device)

    def batch_rows(self, rows: Rows, device: Device) -> int:
        """The number of rows per batch: few enough for a CPU's cache, or enough to hide a GPU's launch time."""
        budget = 1 << 21 if not isinstance(device, Gpu) else 1 << 33 if rows.on_gpu else 1 << 24
        return max(128, budget // (rows.shape[1] * rows.dtype.itemsize + 8) // 128 * 128)

    def device_for(self, rows: Rows) -> Device:
        """The device that scores these rows."""
        if rows.on_gpu and self.device == "auto":
            return choose_device("cuda")
        return choose_device(self.device, self.core_seconds(*rows.shape))

    def _fitting_device(self, rows: Rows) -> Device:
        return self.device_for(rows)

    def _fit_weighted(self, X: Data | Rows, sample_weight: Data | None) -> Self:
        self.validate_parameters()
        rows = as_rows(X)
        if not len(rows):
            raise InputError(f"X has 0 sample(s) (shape={rows.shape}); fitting needs at least one row.")
        weights = None if sample_weight is None else checked_weights(sample_weight, len(rows))
        if getattr(self, "warm_start", False) and self.__sklearn_is_fitted__():
            self.check_columns(rows.shape[1], rows.names)
        with self._new_fit(rows.shape[1], rows.names), thread_limit(self.n_jobs), rows.on_own_device():
            device = self._fitting_device(rows)
            self.device_ = device.name
            self._fit(rows, device, weights)
            self.offset_ = -self._auto_threshold()
            if self.contamination != "auto":
                self.offset_ = -self._contamination_threshold(self._training_scores(X, rows), weights)
        self._placed = self.contamination, self.offset_
        return self

    def _threshold_contamination(self) -> str | float:
        """The `contamination` that `offset_` was placed for. After `set_params`, the parameter may differ from it."""
        if self._placed and self._placed[1] == self.offset_:  # unless the user has set `offset_` since
            return self._placed[0]
        return self.contamination

    def _training_scores(self, X: Data | Rows, rows: Rows) -> Result:
        """The anomaly scores of the rows just fitted: an array, or a Dask collection if `X` is one."""
        if is_dask(X):
            return self._apply(X, "anomaly_score")
        return self._compute(rows, "anomaly_score", self.device_for(rows))

    def _contamination_threshold(self, scores: Result, weights: np.ndarray | None) -> float:
        """The anomaly score above which the share `contamination` of the training scores lie."""
        if not is_dask(scores):
            return flagging_threshold(to_host(scores), float(self.contamination), weights)
        if weights is not None:
            raise InputError("`sample_weight` cannot be combined with a `contamination` on a Dask collection.")
        from gpuanom.inputs.dask.quantile import exact_threshold

        return exact_threshold(scores, float(self.contamination))

    def _apply(self, X: Data | Rows, method: str, series: bool = True) -> Result:
        """Run the public method named `method` on any container. Without `series`, a host frame gives an array."""
        self._require_fitted()
        if method in ("predict", "decision_function") and self._threshold_contamination() != self.contamination:
            raise InputError(
                f"`contamination` is now {self.contamination!r}, but the threshold was placed for "
                f"{self._threshold_contamination()!r}. Call fit again, or set offset_ yourself."
            )
        if is_dask(X):
            return self._apply_lazily(X, method)
        rows = as_rows(X)
        self.check_columns(rows.shape[1], rows.names)
        with thread_limit(self.n_jobs), rows.on_own_device():
            result = self._compute(rows, method, self.device_for(rows))
        return like_input(rows, result, method, series)

    def _apply_lazily(self, X: Data | Rows, method: str) -> Result:
        from gpuanom.inputs.dask.collections import apply_lazily

        if method in ("anomaly_score", "explain"):
            return apply_lazily(self, X, method)
        # Only `anomaly_score` keeps a block's index, so the other results are derived from it.
        result = self._from_scores(apply_lazily(self, X, "anomaly_score"), method)
        result = result.astype(np.int64) if method == "predict" else result
        return result.rename(method) if hasattr(result, "rename") else result

    def _compute(self, rows: Rows, method: str, device: Device) -> Array:
        """Run `method` on rows whose columns are known to be the fitted ones."""
        batch_rows = self.batch_rows(rows, device)
        if method == "explain":
            return map_batches(lambda X: self._explain(X, device), rows, device, batch_rows, rows.shape[1])
        result = map_batches(lambda X: self._from_scores(self._score(X, device), method), rows, device, batch_rows)
        return result.astype(np.int64) if method == "predict" else result

    def _from_scores(self, scores: Array, method: str) -> Array:
        """Turn anomaly scores into the result of `method`, in place unless they are a Dask collection."""
        if method == "anomaly_score":
            return scores
        scores *= -1
        if method == "predict":
            return 1.0 - 2.0 * (scores < self.offset_)
        if method == "decision_function":
            scores -= self.offset_
        return scores


def like_input(rows: Rows, result: Array, name: str, series: bool) -> Result:
    """`result` in the input's kind of container.

    scikit-learn's methods pass `series=False`. Code written for them indexes results by position, and would silently
    pick other rows from a series that has a shuffled index.
    """
    return result if isinstance(rows, FrameRows) and not series else rows.wrap(result, name)
