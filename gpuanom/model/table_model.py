"""The table model: the columns, a pipeline of stages, and a threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import narwhals as nw
import numpy as np
import pyarrow as pa

from gpuanom.core import model_file
from gpuanom.core.model_file import State
from gpuanom.core.names import match_name
from gpuanom.core.quantiles import flagging_threshold, weighted_quantile
from gpuanom.core.threads import thread_count
from gpuanom.core.typing import Array
from gpuanom.detector.base import Detector
from gpuanom.detector.batches import map_batches
from gpuanom.device import CPU, Device, choose_device
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, is_dask
from gpuanom.inputs.frames import as_frame, like_frame
from gpuanom.model.batch import Batch, EncodedRows
from gpuanom.model.columns import Columns
from gpuanom.model.frames import map_frame, map_gpu_frame
from gpuanom.model.options import FitOptions
from gpuanom.model.profile import Profile
from gpuanom.model.stages import STAGES
from gpuanom.model.stages.base import Fitting, Stage
from gpuanom.model.stages.detection import Detection

_SETTINGS = "sample_rows", "contamination", "threshold", "expected_share"


@dataclass(frozen=True, eq=False, repr=False)
class TableModel:
    """A fitted model of a table, as `gpuanom.fit` returns it. A row's score depends only on the row and the model.

    Attributes
    ----------
    features : list of str
        The scored columns. Frames and files may hold them in any order and case.
    roles : dict
        For each column of the fitted table, how it is scored or the reason why it is not.
    detector : Detector
        The detector inside the model. Its own scores and threshold are not the model's.
    threshold : float
        A row whose anomaly score is above this is flagged.
    expected_share : float
        The share of the fitting sample that is above the threshold.

    Examples
    --------
    >>> import gpuanom, pandas as pd
    >>> pd.DataFrame({"load": [value / 10 % 7 for value in range(500)]}).to_parquet("pumps.parquet")
    >>> model = gpuanom.fit("pumps.parquet")
    >>> model.predict(pd.DataFrame({"load": [3.5, 900.0]})).tolist()
    [1, -1]
    """

    columns: Columns
    roles: dict[str, str]
    profile: Profile
    stages: tuple[Stage, ...]
    sample_rows: int
    contamination: float | str
    threshold: float
    expected_share: float
    score_range: np.ndarray  # the bounds of a histogram of scores
    device: str

    @classmethod
    def fit(
        cls,
        sample: Sequence[pa.RecordBatch],
        columns: Columns,
        roles: dict[str, str],
        options: FitOptions,
        device: str,
        spreading: Callable[[np.ndarray], Rows],
    ) -> Self:
        """Fit each stage in turn on the sample, and then place the threshold. Users call `gpuanom.fit`."""
        rows = columns.encode(sample, CPU)
        profile, count = Profile.of(rows.numbers), len(rows)
        if (is_blank := rows.missing == len(columns.features)).any():
            rows = rows.subset(~is_blank)
        batch, fitting = rows.read(0, len(rows), CPU), Fitting(options, columns, profile, device, spreading)
        stages = tuple(filter(None, (stage.fit(batch, fitting) for stage in STAGES)))
        scores, contamination = batch.score, options.contamination
        if isinstance(contamination, str):
            threshold = -_detectors(stages)[0].offset_
        else:
            threshold = flagging_threshold(scores, contamination)
        outcome = threshold, float((scores > threshold).mean()), _score_range(scores, threshold)
        return cls(columns, roles, profile, stages, count, contamination, *outcome, device)

    @property
    def features(self) -> list[str]:
        return self.columns.features

    @property
    def detector(self) -> Detector:
        return _detectors(self.stages)[0]

    @property
    def principal_components(self) -> int | None:
        scalings = (stage.scaling for stage in self.stages if isinstance(stage, Detection) and stage.scaling)
        return next((own.components.shape[1] for own in scalings if own.components is not None), None)

    def anomaly_score(self, frame: Any) -> Any:
        """Score each row; higher is stranger.

        Parameters
        ----------
        frame : pandas, Polars, Arrow, cuDF or Dask frame
            It must hold the model's columns, in any order and case. Other columns are ignored.

        Returns
        -------
        series
            Of the frame's own library, and lazy on Dask. A row with every feature missing scores NaN.
        """
        return self._apply(frame, "anomaly_score")

    def predict(self, frame: Any) -> Any:
        """Say which rows are flagged.

        Parameters
        ----------
        frame : frame
            As for `anomaly_score`.

        Returns
        -------
        series
            -1 for a row above the threshold, and 1 for any other.
        """
        return self._apply(frame, "predict")

    def explain(self, frame: Any) -> Any:
        """Share each row's strangeness among its features.

        Parameters
        ----------
        frame : frame
            As for `anomaly_score`.

        Returns
        -------
        frame
            One column per feature; a higher value contributes more.
        """
        return self._apply(frame, "explain")

    def save(self, path: str | PathLike[str], storage_options: dict[str, Any] | None = None) -> None:
        """Write the model to a file that `gpuanom.load` and `gpuanom.score` read.

        Parameters
        ----------
        path : path or URL
            It may hold an earlier model, but no other kind of file.
        storage_options : dict, optional
            Passed to fsspec, to reach a URL.
        """
        model_file.write(self.to_state(), path, storage_options)

    def encode(self, chunks: Sequence[pa.RecordBatch], device: Device) -> EncodedRows:
        """The host's part of scoring: from Arrow columns named `columns.inputs` to arrays."""
        return self.columns.encode(chunks, device)

    def score_batch(self, rows: EncodedRows, device: Device) -> Array:
        """The one path to a score, for jobs, frames, Dask and `evaluate` alike."""

        def through_stages(batch: Batch) -> Array:
            for stage in self.stages:
                stage.apply(batch)
            return batch.score

        scores = map_batches(through_stages, rows, device, self._batch_rows(rows, device))
        scores[rows.missing == len(self.features)] = np.nan
        return scores

    def explain_batch(self, rows: EncodedRows, device: Device) -> Array:
        """Each feature's contribution to each row's score."""

        def through_stages(batch: Batch) -> Array:
            batch.contributions = device.xp.zeros((len(batch), len(self.features)))
            for stage in self.stages:
                stage.explain(batch)
            return batch.contributions

        return map_batches(through_stages, rows, device, self._batch_rows(rows, device), len(self.features))

    def core_seconds(self, n_rows: int) -> float:
        """Roughly how long one CPU core takes to score this many rows."""
        return sum(detector.core_seconds(n_rows, detector.n_features_in_) for detector in _detectors(self.stages))

    def device_for(self, n_rows: int, requested: str | None = None) -> Device:
        """Where to score this many rows from host memory."""
        return choose_device(requested or self.device, self.core_seconds(n_rows))

    def to_state(self) -> State:
        """The content of the model file."""
        state = State.joined({"profile": self.profile, **{stage.name: stage for stage in self.stages}})
        state.values["table"] = {name: getattr(self, name) for name in _SETTINGS}
        state.values["table"] |= {"features": self.features, "roles": list(self.roles.items())}  # a list keeps order
        state.arrays["score_range"] = self.score_range
        return state

    @classmethod
    def from_state(cls, state: State, device: str) -> Self:
        """Take back `to_state()`, checking every array."""
        table = state.values["table"]
        columns = Columns([str(name) for name in table["features"]])
        profile = Profile.from_state(state.part("profile"), len(columns.features))
        stages = tuple(stage.from_state(state.part(stage.name), columns) for stage in STAGES if state.has(stage.name))
        settings: dict[str, Any] = {name: table[name] for name in _SETTINGS} | {
            "score_range": state.array("score_range", "f8", (2,))
        }
        return cls(columns, dict(table["roles"]), profile, stages, **settings, device=device)

    def __repr__(self) -> str:
        return f"TableModel({self.detector!r}, {len(self.features)} features, threshold={self.threshold:.6g})"

    def _apply(self, data: Any, method: str) -> Any:
        if (frame := data if is_dask(data) else as_frame(data)) is None:
            raise InputError(f"A table model finds its columns by name, and needs a frame, not {type(data).__name__}.")
        labels = [label for label in getattr(frame, "columns", ()) if isinstance(label, str)]
        names = [match_name(name, labels, "The model") for name in self.columns.inputs]
        if is_dask(data):
            from gpuanom.inputs.dask.collections import apply_lazily

            return apply_lazily(self, data[names], method)
        frame, compute = frame.select(nw.col(*names)), self.explain_batch if method == "explain" else self.score_batch
        if frame.implementation.is_cudf():
            result = map_gpu_frame(frame, compute, self.device)
        else:
            result = map_frame(frame, self.columns.inputs, self.encode, compute, self.device_for(len(frame)))
        return like_frame(frame, 1 - 2 * (result > self.threshold) if method == "predict" else result, method)

    def _batch_rows(self, rows: EncodedRows, device: Device) -> int:
        """A GPU takes a batch whole; the CPU shares it among the threads that this call may use."""
        return max(1, -(-len(rows) // (thread_count() if device is CPU else 1)))


def _detectors(stages: Sequence[Stage]) -> list[Detector]:
    return [stage.detector for stage in stages if isinstance(stage, Detection)]


def _score_range(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Bounds that show the bulk of the scores and the threshold, whatever the most extreme scores are."""
    scores, threshold = np.minimum(scores, 1e300), min(threshold, 1e300)
    low, high = scores.min(), max(weighted_quantile(scores, 0.99), threshold)
    return np.array([low, high + (0.6 * (high - low) or 1.0)])
