"""The stage in which a detector scores the number features."""

from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.detector.base import Detector
from gpuanom.detector.batches import map_batches
from gpuanom.device import CPU, Device
from gpuanom.errors import InputError
from gpuanom.inputs import MatrixRows, Rows
from gpuanom.model.batch import Batch
from gpuanom.model.catalog import restore_detector
from gpuanom.model.columns import Columns
from gpuanom.model.stages.base import Fitting, Stage
from gpuanom.model.stages.scaling import Scaling


@dataclass(frozen=True)
class Detection(Stage):
    name = "detection"

    detector: Detector
    scaling: Scaling | None

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self:
        detector, X, scaling = fitting.options.new_detector(fitting.device), sample.values, None
        rows: Rows = MatrixRows(X)
        names = fitting.columns.features
        if detector.compares_distances:
            if len(X := X[~np.isinf(X).any(axis=1)]) < 2:
                raise InputError(
                    f"{fitting.options.detector} needs two rows without infinities to compare, and the sample has "
                    f"{len(X)}. Check `where` and `reference_rows`."
                )
            scaling = Scaling.fit(X, fitting.profile, fitting.options.pca)
            rows, names = fitting.spreading(scaling.transform(X, CPU)), scaling.output_names(names)
        # With these names the detector refuses a frame of raw values, in which it would find every row strange.
        rows.names = names
        stage, rows = cls(detector.fit(rows), scaling), MatrixRows(sample.values)
        device = detector.device_for(rows)
        sample.score = map_batches(lambda X: stage._scores(X, device), rows, device, detector.batch_rows(rows, device))
        return stage

    def apply(self, batch: Batch) -> None:
        batch.score = self._scores(batch.values, batch.device)

    def explain(self, batch: Batch) -> None:
        detector, X, device = self.detector, batch.values, batch.device
        if device is CPU and getattr(detector, "algorithm", None) == "cuml":
            # A job's client may lack the GPU that its workers have, and every search finds the same neighbours.
            detector = copy(detector).set_params(algorithm="auto")
        parts = detector.explain_matrix(self.scaling.transform(X, device) if self.scaling else X, device)
        batch.contributions += self.scaling.by_feature(parts, X, device) if self.scaling else parts

    def to_state(self) -> State:
        return State.joined({"detector": self.detector, "scaling": self.scaling})

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        detector, names = restore_detector(state.part("detector")), columns.features
        scaling = Scaling.from_state(state.part("scaling"), len(names)) if state.has("scaling") else None
        state.require(detector.n_features_in_ == len(scaling.output_names(names) if scaling else names), "width")
        return cls(detector, scaling)

    def _scores(self, X: Array, device: Device) -> Array:
        if self.scaling is None:
            return self.detector.rank_matrix(X, device)
        scores = self.detector.rank_matrix(self.scaling.transform(X, device), device)
        return device.xp.where(device.xp.isinf(X).any(axis=1), np.inf, scores)
