"""A detector's parameters and fitted state: how they are checked, replaced, saved and pickled."""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from gpuanom.core import model_file
from gpuanom.core.model_file import State
from gpuanom.detector.checks import check_same_columns
from gpuanom.detector.parameters import Constraints, check_parameters
from gpuanom.device.cache import DeviceCache

_PICKLED_MODEL = "gpuanom model file"  # no attribute can have this name


class Estimator(BaseEstimator, ABC):
    """The part of a detector that holds its parameters and its fit, and that knows nothing of scoring."""

    offset_: float
    device_: str

    _constraints: ClassVar[Constraints]
    # Scoring reads these parameters from `_as_fitted`, since the threshold holds only for their values in the fit.
    _scoring_parameters: ClassVar[tuple[str, ...]] = ()
    _as_fitted: dict[str, Any]
    _cached: DeviceCache  # whatever is derived from the fit, for each device
    _fitted_attributes: frozenset[str] = frozenset()  # those that a model file restores

    @abstractmethod
    def _state(self) -> State:
        """The fitted state, for a model file."""

    @abstractmethod
    def _restore(self, state: State) -> None:
        """Take back `_state()`. It must refuse, through `state.require`, whatever a kernel could not safely use."""

    def save(self, path: str | PathLike[str], storage_options: dict[str, Any] | None = None) -> None:
        """Write the fitted detector to a model file that `gpuanom.load` reads.

        A subclass is saved as the gpuanom class that it derives from.

        Parameters
        ----------
        path : str or path-like
            A file or URL. An existing model file is replaced, and any other existing file is refused.
        storage_options : dict, optional
            fsspec's options for a URL.

        Examples
        --------
        >>> import tempfile
        >>> import gpuanom
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gpuanom.IsolationForest(n_estimators=10).fit([[0], [1], [9]]).save(f"{folder}/model.safetensors")
        ...     gpuanom.load(f"{folder}/model.safetensors")
        IsolationForest(n_estimators=10)
        """
        model_file.write(self.to_state(), path, storage_options)

    def validate_parameters(self) -> None:
        """Raise an `InputError` that names the first parameter with an unusable value."""
        check_parameters(self, self._constraints)

    def check_columns(self, count: int, names: list[str] | None) -> None:
        """Raise an `InputError` unless `count` columns with these `names` are the ones that were fitted."""
        fitted_names = list(getattr(self, "feature_names_in_", ()))
        check_same_columns(type(self).__name__, self.n_features_in_, fitted_names, count, names)

    def saved_parameters(self) -> dict[str, Any]:
        """The parameters that a model file holds. The device and the thread count are left to whoever loads it."""
        names = sorted(inspect.signature(self._own_class()).parameters.keys() - {"device", "n_jobs"})
        parameters = {name: getattr(self, name) for name in names}
        if not isinstance(parameters.get("random_state", 0), Integral):
            parameters["random_state"] = None
        return parameters

    def to_state(self) -> State:
        """The content of this fitted detector's model file."""
        state = self._fitted_state()
        state.values["parameters"] = self.saved_parameters()
        return state

    @classmethod
    def from_state(cls, state: State, device: str) -> Self:
        """The fitted detector that `to_state` describes, set to run on `device`."""
        detector = cls(**state.values["parameters"], device=device)
        detector.validate_parameters()
        detector._load(state)
        return detector

    @classmethod
    def _own_class(cls) -> type:
        """This class or, for a user's subclass, the gpuanom class that it derives from."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("gpuanom."))

    def _set_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call 'fit' first.")

    @contextmanager
    def _new_fit(self, column_count: int, names: list[str] | None) -> Iterator[None]:
        """The block sets the fitted attributes. If it fails, the earlier fit is left whole."""
        before = dict(self.__dict__)
        try:
            self.n_features_in_, self._cached = column_count, DeviceCache()
            self._as_fitted = {name: getattr(self, name) for name in self._scoring_parameters}
            self.__dict__.pop("feature_names_in_", None)
            if names is not None:
                self.feature_names_in_ = np.array(names, object)
            yield
            self._fitted_attributes |= self.__dict__.keys() - before.keys()
        except BaseException:
            self.__dict__ = before
            raise

    def _fitted_state(self) -> State:
        self._require_fitted()
        state = self._state()
        names = getattr(self, "feature_names_in_", None)
        state.values |= self._as_fitted | {
            "detector": self._own_class().__name__,
            "n_features": self.n_features_in_,
            "feature_names": None if names is None else list(names),
        }
        state.arrays["offset"] = np.array([self.offset_])
        return state

    def _load(self, state: State) -> None:
        count, names = state.values["n_features"], state.values["feature_names"]
        state.require(isinstance(count, int) and count > 0 and (names is None or len(names) == count), "column count")
        with self._new_fit(count, names):
            self._as_fitted = {name: state.values.get(name, value) for name, value in self._as_fitted.items()}
            for name, value in self._as_fitted.items():
                state.require(any(allowed.contains(value) for allowed in self._constraints[name]), name)
            self._restore(state)
            self.offset_, self.device_ = float(state.array("offset", "f8", (1,))[0]), "cpu"

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "offset_")

    def __copy__(self) -> Self:
        """A shallow copy shares the fitted arrays, so it skips the model file that a pickle goes through."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names no internal module, so that it still opens after the internals have moved."""
        kind = type(self)
        return (
            object.__new__,
            (PublicClass(kind.__name__) if kind is self._own_class() else kind,),
            self.__getstate__(),
        )

    def __getstate__(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            return dict(self.__dict__)
        restored = self._fitted_attributes - {"device_"} | {"_fitted_attributes"}
        attributes = {name: value for name, value in self.__dict__.items() if name not in restored}
        return attributes | {_PICKLED_MODEL: model_file.encode(self._fitted_state())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A parameter that is newer than the pickle gets its default.
        parameters = inspect.signature(self._own_class()).parameters
        self.__dict__.update({name: state.get(name, given.default) for name, given in parameters.items()})
        if _PICKLED_MODEL in state:
            self._load(model_file.decode(state[_PICKLED_MODEL], "The pickled detector"))
        self.__dict__.update({name: value for name, value in state.items() if name != _PICKLED_MODEL})


class PublicClass:
    """Unpickles as the class `gpuanom.<name>`, where pickle itself would name the module that defines it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"gpuanom:{self.name}",)
