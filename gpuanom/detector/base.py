"""The base of every detector: validation, devices, batching, thresholds, and containers in and out."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils._param_validation import Interval, StrOptions

from gpuanom.core import model_file
from gpuanom.core.model_file import State
from gpuanom.core.quantiles import flagging_threshold
from gpuanom.core.threads import thread_limit
from gpuanom.core.typing import Array
from gpuanom.detector.batches import map_batches
from gpuanom.device import DEVICES, Device, Gpu, choose_device, on_gpu, to_host
from gpuanom.device.cache import DeviceCache
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, as_rows, is_dask


class Detector(OutlierMixin, BaseEstimator, ABC):
    """scikit-learn's outlier API over a few hooks that see nothing but matrices on a device.

    Attributes
    ----------
    offset_ : float
        `decision_function` is `score_samples - offset_`, and is negative for outliers.
    device_ : str
        Where the fit ran: "cpu" or "cuda".
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.
    """

    contamination: str | float
    device: str
    n_jobs: int | None

    compares_distances: ClassVar[bool] = False  # and so needs finite columns on one scale
    _cached: DeviceCache  # of whatever is derived from the fit

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "contamination": [StrOptions({"auto"}), Interval(Real, 0, 0.5, closed="both")],
        "device": [StrOptions(set(DEVICES))],
        "n_jobs": [None, Interval(Integral, 1, None, closed="left"), Interval(Integral, None, -1, closed="right")],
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
        """Roughly how long one CPU core would take to score these rows. May be called before the fit."""

    @abstractmethod
    def _state(self) -> State:
        """The fitted state, for a model file."""

    @abstractmethod
    def _restore(self, state: State) -> None:
        """Take back `_state()`. Must refuse, through `state.require`, whatever a kernel could not safely use."""

    def _training_scores(self, X: Any, rows: Rows) -> Any:
        """Anomaly scores of the rows just fitted: an array, or a Dask collection if `X` is one."""
        return self._apply(X if is_dask(X) else rows, "anomaly_score", wrap=False)

    def _contamination_threshold(self, scores: Any, weights: np.ndarray | None) -> float:
        """The anomaly score above which the share `contamination` of the training scores lie."""
        if not is_dask(scores):
            return flagging_threshold(to_host(scores), float(self.contamination), weights)
        if weights is not None:
            raise InputError("`sample_weight` cannot be combined with a `contamination` on a Dask collection.")
        from gpuanom.inputs.dask.quantile import exact_threshold

        return exact_threshold(scores, float(self.contamination))

    def batch_rows(self, rows: Rows, device: Device) -> int:
        """Rows a batch: few enough for the cache on the CPU, enough to hide a launch on a GPU."""
        budget = 1 << 21 if not isinstance(device, Gpu) else 1 << 33 if rows.on_gpu else 1 << 24
        return max(128, budget // (rows.shape[1] * rows.dtype.itemsize + 8) // 128 * 128)

    def fit(self, X: Any, y: None = None) -> Self:
        """Fit on the rows of `X`. `y` is ignored."""
        return self._fit_weighted(X, None)

    def anomaly_score(self, X: Any) -> Any:
        """One score a row; higher is stranger."""
        return self._apply(X, "anomaly_score")

    def score_samples(self, X: Any) -> Any:
        """The opposite of `anomaly_score`, as in scikit-learn: lower is stranger."""
        return self._apply(X, "score_samples")

    def decision_function(self, X: Any) -> Any:
        """`score_samples - offset_`: negative for outliers."""
        return self._apply(X, "decision_function")

    def predict(self, X: Any) -> Any:
        """-1 for an outlier, 1 for any other row."""
        return self._apply(X, "predict")

    def explain(self, X: Any) -> Any:
        """Each feature's contribution to each row's strangeness, in the shape of `X`; higher is more."""
        return self._apply(X, "explain")

    def save(self, path: str | PathLike[str], storage_options: dict[str, Any] | None = None) -> None:
        """Write the fitted detector to a file or URL that `gpuanom.load` reads."""
        model_file.write(self.to_state(), path, storage_options)

    def validate_parameters(self) -> None:
        """Raise a `ValueError` that names the first parameter with an unusable value."""
        self._validate_params()

    def rank_matrix(self, X: Array, device: Device) -> Array:
        """Finite scores of a matrix that is already on `device`, comparable between fitted rows and new ones."""
        return self._score(X, device)

    def explain_matrix(self, X: Array, device: Device) -> Array:
        """Each column's contribution to `rank_matrix`."""
        return self._explain(X, device)

    def _set_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments as they are, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _fit_weighted(self, X: Any, sample_weight: Any) -> Self:
        self.validate_parameters()
        rows = as_rows(X)
        if not len(rows):
            raise InputError(f"X has 0 sample(s) (shape={rows.shape}); fitting needs at least one row.")
        weights = None if sample_weight is None else _checked_weights(sample_weight, len(rows))
        with self._unchanged_on_error(), thread_limit(self.n_jobs), rows.on_own_device():
            if getattr(self, "warm_start", False) and self.__sklearn_is_fitted__():
                self.check_columns(rows.shape[1], rows.names)
            self._set_columns(rows.shape[1], rows.names)
            self._cached = DeviceCache()
            device = self.device_for(rows)
            self.device_ = device.name
            self._fit(rows, device, weights)
            self.offset_ = -self._auto_threshold()
            if self.contamination != "auto":
                self.offset_ = -self._contamination_threshold(self._training_scores(X, rows), weights)
        return self

    @contextmanager
    def _unchanged_on_error(self) -> Iterator[None]:
        """A failed refit must not leave a mixture of two models."""
        before = dict(self.__dict__)
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _set_columns(self, count: int, names: list[str] | None) -> None:
        self.n_features_in_ = count
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, object)

    def check_columns(self, count: int, names: list[str] | None) -> None:
        fitted = list(getattr(self, "feature_names_in_", ()))
        if fitted and names is not None and names != fitted:
            raise InputError(_name_mismatch(fitted, names))
        if count != self.n_features_in_:
            raise InputError(
                f"X has {count} features, but {type(self).__name__} is expecting {self.n_features_in_} features "
                "as input."
            )
        if fitted and names is None:
            message = f"X does not have valid feature names, but {type(self).__name__} was fitted with feature names"
            warnings.warn(message, stacklevel=4)

    def device_for(self, rows: Rows) -> Device:
        if rows.on_gpu and self.device == "auto":
            return choose_device("cuda")
        return choose_device(self.device, self.core_seconds(*rows.shape))

    def _apply(self, X: Any, method: str, wrap: bool = True) -> Any:
        """The public method named `method`, on any container."""
        self._require_fitted()
        if is_dask(X):
            from gpuanom.inputs.dask.collections import apply_lazily

            return apply_lazily(self, X, method)
        rows = as_rows(X)
        self.check_columns(rows.shape[1], rows.names)
        with thread_limit(self.n_jobs), rows.on_own_device():
            result = self._compute(rows, method, self.device_for(rows))
        return rows.wrap(result, method) if wrap else result

    def _compute(self, rows: Rows, method: str, device: Device) -> Array:
        """`method` on rows whose columns are known to be right."""
        batch_rows = self.batch_rows(rows, device)
        if method == "explain":
            return map_batches(lambda X: self._explain(X, device), rows, device, batch_rows, rows.shape[1])
        result = map_batches(lambda X: self._from_scores(self._score(X, device), method), rows, device, batch_rows)
        return result.astype(np.int64) if method == "predict" else result

    def _from_scores(self, scores: Array, method: str) -> Array:
        """Turn anomaly scores, in place, into the result of `method`."""
        if method == "anomaly_score":
            return scores
        scores *= -1
        if method == "predict":
            return 1.0 - 2.0 * (scores < self.offset_)
        if method == "decision_function":
            scores -= self.offset_
        return scores

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call 'fit' first.")

    def saved_parameters(self) -> dict[str, Any]:
        """Where and on how many cores a model runs is the loader's business, not the file's."""
        parameters = {name: value for name, value in self.get_params().items() if name not in ("device", "n_jobs")}
        if not isinstance(parameters.get("random_state", 0), Integral):
            parameters["random_state"] = None
        return parameters

    def to_state(self) -> State:
        self._require_fitted()
        state = self._state()
        names = getattr(self, "feature_names_in_", None)
        state.values |= {
            "detector": type(self).__name__,
            "parameters": self.saved_parameters(),
            "n_features": self.n_features_in_,
            "feature_names": None if names is None else list(names),
        }
        state.arrays["offset"] = np.array([self.offset_])
        return state

    @classmethod
    def from_state(cls, state: State, device: str) -> Self:
        detector = cls(**state.values["parameters"], device=device)
        detector.validate_parameters()
        count, names = state.values["n_features"], state.values["feature_names"]
        state.require(isinstance(count, int) and count > 0 and (names is None or len(names) == count), "column count")
        detector._set_columns(count, names)
        detector._cached = DeviceCache()
        detector._restore(state)
        detector.offset_ = float(state.array("offset", "f8", (1,))[0])
        detector.device_ = "cpu"
        return detector

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "offset_")


def _checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    if hasattr(sample_weight, "cpu"):
        sample_weight = sample_weight.cpu()
    weights = np.asarray(to_host(sample_weight) if on_gpu(sample_weight) else sample_weight, np.float64)
    if weights.ndim == 0:
        weights = np.full(count, weights)
    if weights.shape != (count,):
        raise InputError(f"sample_weight has shape {weights.shape}, but X has {count} rows.")
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise InputError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise InputError("sample_weight is zero for all rows; at least one weight must be non-zero.")
    return weights


def _name_mismatch(fitted: list[str], given: list[str]) -> str:
    """Worded as scikit-learn words it, since callers match on that."""
    message = "The feature names should match those that were passed during fit.\n"
    unseen, absent = sorted(set(given) - set(fitted)), sorted(set(fitted) - set(given))
    for title, names in (("unseen at fit time", unseen), ("seen at fit time, yet now missing", absent)):
        if names:
            message += f"Feature names {title}:\n" + "".join(f"- {name}\n" for name in names[:5])
            message += "- ...\n" * (len(names) > 5)
    return message if unseen or absent else message + "Feature names must be in the same order as they were in fit.\n"
