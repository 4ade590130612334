"""A table model: columns, a detector and a threshold."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Self

import narwhals as nw
import numpy as np

from gpuanom.core import model_file
from gpuanom.core.model_file import State
from gpuanom.core.names import match_name
from gpuanom.core.typing import Array
from gpuanom.detector.base import Detector
from gpuanom.detector.batches import map_batches
from gpuanom.device import Device
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, is_dask
from gpuanom.inputs.frames import as_frame, frame_rows
from gpuanom.model.profile import Profile

# In units of a column's spread. Squared distances then fit in a float32.
_FARTHEST = 1e15


@dataclass(eq=False, repr=False)
class TableModel:
    """What `gpuanom.fit` returns. A row's score depends on nothing but the row and this model.

    Attributes
    ----------
    features : list of str
        The scored columns. Frames and files may hold them in any order and case.
    roles : dict
        For each column of the fitted table, "scored" or the reason that it was not.
    detector : Detector
    threshold : float
        A row whose anomaly score is above it is flagged.
    expected_share : float
        The share of the fitting sample above the threshold.
    """

    features: list[str]
    roles: dict[str, str]
    detector: Detector
    profile: Profile
    sample_rows: int
    components: np.ndarray | None = None  # (features, N) under --pca
    expected_share: float = 0.0
    score_range: np.ndarray = field(default_factory=lambda: np.zeros(2))  # of the sample, for histograms

    @property
    def threshold(self) -> float:
        return -self.detector.offset_

    def anomaly_score(self, frame: Any) -> Any:
        """A series with one score a row; higher is stranger, and NaN if every feature is missing. Lazy on Dask."""
        return self._apply(frame, "anomaly_score")

    def predict(self, frame: Any) -> Any:
        """-1 for a flagged row, 1 for any other."""
        return self._apply(frame, "predict")

    def explain(self, frame: Any) -> Any:
        """A frame with each feature's contribution to each row's score."""
        return self._apply(frame, "explain")

    def save(self, path: str | PathLike[str], storage_options: dict[str, Any] | None = None) -> None:
        """Write the model to a file or URL that `gpuanom.load` and `--model` read."""
        model_file.write(self.to_state(), path, storage_options)

    def __repr__(self) -> str:
        return f"TableModel({self.detector!r}, {len(self.features)} features, threshold={self.threshold:.6g})"

    def _input_columns(self, labels: list[Any]) -> list[str]:
        names = [label for label in labels if isinstance(label, str)]
        return [match_name(name, names, "The model") for name in self.features]

    def _apply(self, data: Any, method: str) -> Any:
        if is_dask(data):
            from gpuanom.inputs.dask.collections import apply_lazily

            return apply_lazily(self, data[self._input_columns(list(getattr(data, "columns", ())))], method)
        frame = as_frame(data)
        if frame is None:
            raise InputError(
                f"A table model finds its columns by name, so it needs a frame, not {type(data).__name__}."
            )
        rows = frame_rows(frame.select(nw.col(*self._input_columns(frame.columns))), allow_moments=True)
        with rows.on_own_device():
            return rows.wrap(self._compute(rows, method, self.detector.device_for(rows)), method)

    def _compute(self, rows: Rows, method: str, device: Device) -> Array:
        def scores(X: Array) -> Array:
            return device.xp.where(device.xp.isnan(X).all(axis=1), np.nan, self._score(X, device))

        batch_rows = self.detector.batch_rows(rows, device)
        if method == "explain":
            return map_batches(lambda X: self._explain(X, device), rows, device, batch_rows, rows.shape[1])
        result = map_batches(scores, rows, device, batch_rows)
        return 1 - 2 * (result > self.threshold) if method == "predict" else result

    def _score(self, X: Array, device: Device) -> Array:
        detector: Any = self.detector
        if not detector.compares_distances:
            return detector._score(X, device)
        scores = detector.rank_matrix(self._points(self._standardized(X, device), device), device)
        return device.xp.where(device.xp.isinf(X).any(axis=1), np.inf, scores)

    def _explain(self, X: Array, device: Device) -> Array:
        detector: Any = self.detector
        if not detector.compares_distances:
            return detector._explain(X, device)
        Z = self._standardized(X, device)
        parts = detector._explain(self._points(Z, device), device, leave_out_match=True)
        if self.components is None:
            return parts
        # Each coordinate's part goes to the features by their squared terms in it.
        components = device.put(self.components)
        squares, left_over = Z**2 + 1e-30, (Z - Z @ components @ components.T) ** 2 + 1e-30
        along = squares * ((parts[:, :-1] / (squares @ components**2)) @ (components**2).T)
        return along + parts[:, -1:] * left_over / left_over.sum(axis=1, keepdims=True)

    def _standardized(self, X: Array, device: Device) -> Array:
        """Columns in units of their spread, with the median for a missing value."""
        xp, profile = device.xp, self.profile
        with np.errstate(over="ignore"):
            Z = (X - device.put(profile.median)) / device.put(np.where(profile.spread > 0, profile.spread, 1.0))
        return xp.where(xp.isnan(Z), 0.0, xp.clip(Z, -_FARTHEST, _FARTHEST))

    def _points(self, Z: Array, device: Device) -> Array:
        """What a neighbour detector sees: `Z`, or its principal components and its distance from their span."""
        if self.components is None:
            return Z.astype(np.float32)
        # No matrix products, whose rounding depends on the batch: a reference row must meet itself exactly.
        xp, components = device.xp, device.put(self.components)
        columns, out = xp.array(Z.T, order="C"), xp.zeros((components.shape[1] + 1, len(Z)))
        for weights, column in zip(components, columns, strict=True):
            out[:-1] += weights[:, None] * column
        for weights, along in zip(components.T, out, strict=False):
            columns -= weights[:, None] * along
        for column in columns:
            out[-1] += column * column
        out[-1] = xp.sqrt(out[-1])
        return out.T.astype(np.float32)

    def to_state(self) -> State:
        state = self.detector.to_state()
        roles = list(self.roles.items())  # a list keeps its order in the header
        state.values["table"] = {"features": self.features, "roles": roles, "sample_rows": self.sample_rows}
        state.values["table"]["expected_share"] = self.expected_share
        state.arrays |= self.profile.arrays() | {"table.score_range": self.score_range}
        if self.components is not None:
            state.arrays["table.components"] = self.components
        return state

    @classmethod
    def from_state(cls, state: State, detector: Detector) -> Self:
        table, width = state.values["table"], detector.n_features_in_
        features, components = [str(name) for name in table["features"]], None
        if "table.components" in state.arrays and detector.compares_distances:
            components = state.array("table.components", "f8", (len(features), width - 1))
        state.require(components is not None or len(features) == width, "feature count")
        profile, score_range = Profile.restore(state, len(features)), state.array("table.score_range", "f8", (2,))
        share, sample_rows = float(table["expected_share"]), int(table["sample_rows"])
        return cls(features, dict(table["roles"]), detector, profile, sample_rows, components, share, score_range)
