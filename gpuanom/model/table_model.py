"""The table model: the columns, a pipeline of stages, and a threshold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from os import PathLike
from typing import Any, Self

import narwhals as nw
import numpy as np
import pyarrow as pa

from gpuanom.core import model_file
from gpuanom.core.model_file import State
from gpuanom.core.names import match_name
from gpuanom.core.quantiles import flagging_threshold
from gpuanom.core.threads import thread_count
from gpuanom.core.typing import Array
from gpuanom.detector.base import Detector
from gpuanom.detector.batches import map_batches
from gpuanom.detector.estimator import PublicClass
from gpuanom.device import CPU, Device, choose_device
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, is_dask
from gpuanom.inputs.frames import as_frame, like_frame
from gpuanom.model.batch import Batch, EncodedRows
from gpuanom.model.columns import Columns
from gpuanom.model.fields import Field, columns_of
from gpuanom.model.fitted_types import FittedTypes
from gpuanom.model.frames import map_frame, map_gpu_frame, with_fitted_columns, without_unused_columns
from gpuanom.model.group_sample import GroupSample
from gpuanom.model.migrations import migrated
from gpuanom.model.options import FitOptions
from gpuanom.model.profile import Profile
from gpuanom.model.reasons import Feature, Reason, leading_reasons, number_features
from gpuanom.model.records import Record, ScoredRow, alike, as_records, plain_matrix, record_chunk
from gpuanom.model.spellings import Spellings, spellings_in
from gpuanom.model.stages import STAGES
from gpuanom.model.stages.base import Fitting, Stage
from gpuanom.model.stages.detection import Detection, Member
from gpuanom.model.stages.groups import GroupBaseline
from gpuanom.model.stages.missing import MissingValues

_EXPLAINED_CELLS = 1 << 21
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
    detectors : list of Detector
        The detectors inside the model. Their own scores and thresholds are not the model's.
    detector : Detector or None
        The first of them, or None if the model has only categories.
    threshold : float
        A row whose anomaly score is above this is flagged.
    expected_share : float
        The share of the fitting sample that is above the threshold.

    Examples
    --------
    >>> import gpuanom, numpy as np, pandas as pd
    >>> pd.DataFrame({"load": np.random.default_rng(0).normal(size=500)}).to_parquet("pumps.parquet")
    >>> model = gpuanom.fit("pumps.parquet")
    >>> model.predict(pd.DataFrame({"load": [0.0, 900.0]})).tolist()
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
    sample_scores: np.ndarray  # so that the threshold can be moved without a new fit
    device: str

    @classmethod
    def fit(
        cls,
        sample: Sequence[pa.RecordBatch],
        columns: Columns,
        roles: dict[str, str],
        groups: GroupSample | None,
        options: FitOptions,
        device: str,
        spreading: Callable[[np.ndarray], Rows],
    ) -> Self:
        """Fit each stage in turn on the sample, and then place the threshold. Users call `gpuanom.fit`."""
        rows = columns.encode(sample, CPU)
        profile, count, kept = Profile.of(rows.numbers), len(rows), np.flatnonzero(rows.missing < len(columns.features))
        if not len(kept):
            raise InputError(f"There is no value to fit on in {', '.join(columns.features[:20])}.")
        rows = rows if len(kept) == count else rows.subset(kept)
        batch, magnitudes = rows.read(0, len(rows), CPU), np.abs(profile.median)
        fitting = Fitting(options, columns, profile, device, spreading, sample, kept, rows, groups, magnitudes)
        stages = tuple(filter(None, (stage.fit(batch, fitting) for stage in STAGES)))
        scores, share = np.sort(batch.score), options.contamination
        if isinstance(share, str):
            share = FitOptions.contamination if fitting.auto_share is None else fitting.auto_share
        placed: dict[str, Any] = _threshold_settings(scores, float(share)) | {"contamination": options.contamination}
        return cls(columns, roles, profile, stages, count, **placed, sample_scores=scores, device=device)

    @property
    def features(self) -> list[str]:
        return self.columns.features

    @property
    def input_fields(self) -> list[Field]:
        return [*self.columns.numbers, *self._other_fields]

    @cached_property
    def inputs(self) -> list[str]:
        """The table's columns that the model reads."""
        return columns_of(self.input_fields)

    @property
    def detectors(self) -> list[Detector]:
        return [member.detector for member in self._members]

    @property
    def detector(self) -> Detector | None:
        return next(iter(self.detectors), None)

    @property
    def groups(self) -> GroupBaseline | None:
        """The stage that holds each group's baseline, if the model was fitted with `by`."""
        return next((stage for stage in self.stages if isinstance(stage, GroupBaseline)), None)

    @property
    def principal_components(self) -> int | None:
        components = (member.scaling.components for member in self._members if member.scaling)
        return next((own.shape[1] for own in components if own is not None), None)

    def with_contamination(self, contamination: float) -> Self:
        """Move the threshold, without fitting again.

        Parameters
        ----------
        contamination : float
            The share of the fitting sample to flag, from 0 to 0.5. With 0, only rows stranger than all of it are.

        Returns
        -------
        TableModel
            A model with the same scores and the new threshold.

        Examples
        --------
        >>> model = gpuanom.fit("pumps.parquet")
        >>> model.with_contamination(0.1).expected_share
        0.1
        """
        if isinstance(FitOptions(contamination=contamination).contamination, str):
            raise InputError("`contamination` must be a number to change a fitted model's threshold.")
        if not len(self.sample_scores):
            raise InputError(
                "This model is from gpuanom 0.1, which kept too little to change `contamination`. Fit again."
            )
        return replace(self, **_threshold_settings(self.sample_scores, contamination))

    def anomaly_score(self, frame: Any) -> Any:
        """Score each row. About one fitted row in ``10**s`` scores ``s`` or more.

        Parameters
        ----------
        frame : pandas, Polars, Arrow, cuDF or Dask frame
            It must hold the model's columns, in any order and case. Other columns are ignored.

        Returns
        -------
        series
            Of the frame's own library, and lazy on Dask. A row with every feature missing scores NaN.

        Examples
        --------
        >>> model = gpuanom.fit("pumps.parquet")
        >>> model.anomaly_score(pd.DataFrame({"load": [0.0, 900.0]})).gt(3).tolist()
        [False, True]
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

        Examples
        --------
        >>> model = gpuanom.fit("pumps.parquet")
        >>> model.predict(pd.DataFrame({"load": [0.0, 900.0]})).tolist()
        [1, -1]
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

        Examples
        --------
        >>> model = gpuanom.fit("pumps.parquet")
        >>> model.explain(pd.DataFrame({"load": [900.0]})).columns.tolist()
        ['load']
        """
        return self._apply(frame, "explain")

    def score_rows(self, rows: Sequence[Record]) -> list[ScoredRow]:
        """Score a few rows quickly, as a web service would. Any number of threads may call this at once.

        Parameters
        ----------
        rows : list of dict
            Each holds the model's columns as JSON-like values: None for a missing value, a dict for a struct, ISO text
            or a datetime for a time, and seconds or a timedelta for a duration.

        Returns
        -------
        list of dict
            For each row, its `anomaly_score` (None if every feature is missing), `is_anomaly`, and `reasons`, which
            is a list of texts that is empty unless the row is flagged. All equal a job's.

        Examples
        --------
        >>> model = gpuanom.fit("pumps.parquet")
        >>> model.score_rows([{"load": None}, {"load": 900}])[1]["reasons"]  # doctest: +ELLIPSIS
        ['load = 900 (usually ...)']
        """
        records, scored = as_records(rows), dict[int, ScoredRow]()
        for indices in alike(records, self.inputs):
            scored.update(zip(indices, self._score_records([records[index] for index in indices]), strict=True))
        return [scored[index] for index in range(len(records))]

    def save(self, path: str | PathLike[str], storage_options: dict[str, Any] | None = None) -> None:
        """Write the model to a file that `gpuanom.load` and `gpuanom.score` read.

        Parameters
        ----------
        path : path or URL
            It may hold an earlier model, but no other kind of file.
        storage_options : dict, optional
            Passed to fsspec, to reach a URL.

        Examples
        --------
        >>> model = gpuanom.fit("pumps.parquet")
        >>> model.save("pumps.safetensors")
        >>> gpuanom.load("pumps.safetensors").features
        ['load']
        """
        model_file.write(self.to_state(), path, storage_options)

    def encode(self, chunks: Sequence[pa.RecordBatch], device: Device, numbers: Array | None = None) -> EncodedRows:
        """The host's part of scoring: from Arrow columns that are named `inputs` to arrays. See `Columns.encode`."""
        for spellings, chunk in product(self._spellings, chunks):
            spellings.require_kept(chunk)
        chunks = list(map(self.fitted_types.applied, chunks))
        rows = self.columns.encode(chunks, device, numbers)
        rows.lookups = {stage.name: own for stage in self.stages if (own := stage.look_up(chunks, rows)) is not None}
        return rows

    def score_batch(self, rows: EncodedRows, device: Device) -> Array:
        """The one path to a score, for jobs, frames, Dask and `evaluate` alike."""

        def through_stages(batch: Batch) -> Array:
            for stage in self.stages:
                stage.apply(batch)
            return batch.score

        scores = map_batches(through_stages, rows, device, self._batch_rows(rows, device))
        if rows.has_missing:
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

    def reasons(
        self, chunk: pa.RecordBatch, names: Sequence[str] = (), features: Sequence[Feature] = ()
    ) -> list[list[Reason]]:
        """Why each row stands out. A job passes its table's own `names` for the features, and its number `features`."""
        names, found = names or self.features, []
        features = features or number_features(self.columns, self.profile, chunk.schema, names)
        # This may run on a job's client, which need not have the GPU that the workers have.
        device = self.device_for(len(chunk), "cpu" if self.device == "cpu" else "auto")
        step = max(1, _EXPLAINED_CELLS // len(names))
        for part in (chunk.slice(start, step) for start in range(0, len(chunk), step)):
            rows = self.encode([part], CPU)
            leading = leading_reasons(self.explain_batch(rows, device), part, rows, self.columns, features, names)
            for stage in self.stages:
                for row, reasons in enumerate(leading):
                    for reason in reasons:
                        stage.describe(reason, rows, row, self._kept_share)
            found += leading
        return found

    def fitted_missing_share(self, feature: int) -> float:
        """The share of the fitting sample that lacks a feature. A model with a category always knows it."""
        (stage,) = (stage for stage in self.stages if isinstance(stage, MissingValues))
        return stage.share(feature, self._kept_share)

    def core_seconds(self, n_rows: int) -> float:
        """Roughly how long one CPU core takes to score this many rows."""
        return sum(detector.core_seconds(n_rows, detector.n_features_in_) for detector in self.detectors)

    def device_for(self, n_rows: int, requested: str | None = None) -> Device:
        """Where to score this many rows from host memory."""
        return choose_device(requested or self.device, self.core_seconds(n_rows))

    def to_state(self) -> State:
        """The content of the model file."""
        state = State.joined(
            {"columns": self.columns, "profile": self.profile, **{stage.name: stage for stage in self.stages}}
        )
        state.values["table"] = {name: getattr(self, name) for name in _SETTINGS}
        state.values["table"] |= {"roles": list(self.roles.items())}  # a list keeps order
        state.arrays |= {"score_range": self.score_range, "sample_scores": self.sample_scores}
        return state

    @classmethod
    def from_state(cls, state: State, device: str) -> Self:
        """Take back `to_state()` of any format version, checking every array."""
        state = migrated(state)
        table = state.values["table"]
        columns = Columns.from_state(state.part("columns"))
        profile = Profile.from_state(state.part("profile"), len(columns.numbers))
        stages = tuple(stage.from_state(state.part(stage.name), columns) for stage in STAGES if state.has(stage.name))
        settings: dict[str, Any] = {name: table[name] for name in _SETTINGS} | {
            "score_range": state.array("score_range", "f8", (2,))
        }
        settings["sample_scores"] = state.array("sample_scores", "f8", (None,))
        return cls(columns, dict(table["roles"]), profile, stages, **settings, device=device)

    def __repr__(self) -> str:
        return f"TableModel({self.detectors!r}, {len(self.features)} features, threshold={self.threshold:.6g})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model file's content, so it opens in later releases too."""
        return object.__new__, (PublicClass("TableModel"),), (model_file.encode(self.to_state()), self.device)

    def __copy__(self) -> Self:
        return self  # it never changes

    def __setstate__(self, state: tuple[bytes, str]) -> None:
        data, device = state
        self.__dict__.update(vars(self.from_state(model_file.decode(data, "The pickled model"), device)))

    @cached_property
    def _kept_share(self) -> float:
        return len(self.sample_scores) / self.sample_rows

    @cached_property
    def _members(self) -> list[Member]:
        return [member for stage in self.stages if isinstance(stage, Detection) for member in stage.members]

    @property
    def _other_fields(self) -> list[Field]:
        return [*self.columns.categories, *(field for stage in self.stages for field in stage.fields)]

    @cached_property
    def _other_inputs(self) -> list[str]:
        """The columns that are read for anything but a number feature."""
        return columns_of(self._other_fields)

    @cached_property
    def _spellings(self) -> list[Spellings]:
        return spellings_in(self.columns.schema)

    @cached_property
    def fitted_types(self) -> FittedTypes:
        return self.columns.fitted_types(self.groups.keys if self.groups else ())

    def _score_records(self, rows: list[Record]) -> list[ScoredRow]:
        numbers, schema = plain_matrix(rows, self.columns), self.columns.schema
        names = self.inputs if numbers is None else self._other_inputs
        encoded = self.encode([record_chunk(rows, names, schema)] if names else [], CPU, numbers)
        scores = self.score_batch(encoded, self.device_for(len(rows))).tolist()
        flagged = [index for index, score in enumerate(scores) if score > self.threshold]
        found = self.reasons(record_chunk([rows[index] for index in flagged], self.inputs, schema)) if flagged else []
        reasons = {index: list(map(str, own)) for index, own in zip(flagged, found, strict=True)}
        return [
            {
                "anomaly_score": None if math.isnan(score) else score,
                "is_anomaly": index in reasons,
                "reasons": reasons.get(index, []),
            }
            for index, score in enumerate(scores)
        ]

    def _apply(self, data: Any, method: str) -> Any:
        if is_dask(data) and data.ndim == 2 and hasattr(data, "columns"):
            from gpuanom.inputs.dask.collections import apply_lazily

            return apply_lazily(self, without_unused_columns(data, self.inputs), method, self.features)
        if (frame := as_frame(data)) is None:
            raise InputError(f"A table model finds its columns by name, and needs a frame, not {type(data).__name__}.")
        if frame.implementation.is_pandas():
            frame = with_fitted_columns(frame, self.inputs)
        labels = dict.fromkeys(label for label in frame.columns if isinstance(label, str))
        names = [match_name(name, labels, "The model") for name in self.inputs]
        frame, compute = frame.select(nw.col(*names)), self.explain_batch if method == "explain" else self.score_batch
        if frame.implementation.is_cudf():
            result = map_gpu_frame(
                frame, self.inputs, self.columns, self._other_inputs, self.encode, compute, self.device
            )
        else:
            result = map_frame(frame, self.inputs, self.encode, compute, self.device_for(len(frame)))
        return like_frame(
            frame, 1 - 2 * (result > self.threshold) if method == "predict" else result, method, self.features
        )

    def _batch_rows(self, rows: EncodedRows, device: Device) -> int:
        """A GPU takes a batch whole; the CPU shares it among the threads that this call may use."""
        return max(1, -(-len(rows) // (thread_count() if device is CPU else 1)))


def _threshold_settings(scores: np.ndarray, contamination: float) -> dict[str, Any]:
    threshold = flagging_threshold(scores, contamination)
    return {
        "contamination": contamination,
        "threshold": threshold,
        "expected_share": float((scores > threshold).mean()),
        "score_range": np.array([0, math.ceil(max(threshold, math.log10(len(scores)))) + 1.0]),
    }
