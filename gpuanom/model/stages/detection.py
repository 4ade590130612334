"""The stage in which detectors score the number features."""

import math
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from gpuanom.core.model_file import State
from gpuanom.core.sampling import Population, keys
from gpuanom.core.typing import Array
from gpuanom.detector.base import Detector
from gpuanom.detector.batches import map_batches
from gpuanom.device import CPU, Device
from gpuanom.errors import InputError
from gpuanom.inputs import MatrixRows, Rows
from gpuanom.model.batch import Batch
from gpuanom.model.catalog import restore_detector
from gpuanom.model.columns import Columns
from gpuanom.model.stages.base import Fitting, Stage, share_out
from gpuanom.model.stages.scaling import Scaling
from gpuanom.model.surprise import Surprise

_REFERENCE = 102  # a sequence of the seed that nothing else uses
_MOST_SAMPLED_COPIES = 20  # Rows that all repeat more often in a sample are more likely a catalogue's items.
_GRID_SHARE = 0.01  # Rows that cover this much of their values' combinations may repeat equally often by design.


@dataclass(frozen=True)
class Member:
    """One detector, with what comes before and after it."""

    detector: Detector
    scaling: Scaling | None
    surprise: Surprise | None = None  # None in a version 1 model, whose score is the detector's own

    @classmethod
    def fit(cls, name: str, sample: Batch, fitting: Fitting) -> Self:
        detector, scaling = fitting.options.new_detector(name, fitting.device), None
        rows: Rows = MatrixRows(sample.values)
        names = [field.name + " (within its group)" * bool(fitting.groups) for field in fitting.columns.numbers]
        if detector.compares_distances:
            reference = _reference_rows(name, sample, fitting)
            scaling = Scaling.fit(reference, fitting.extents, fitting.options.pca)
            is_sampled = len(reference) == fitting.options.reference_size
            rows = fitting.spreading(_without_copies(scaling.transform(reference, CPU), is_sampled))
            names = scaling.output_names(names)
        # With these names the detector refuses a frame of raw values, in which it would find every row strange.
        rows.names = names
        return cls(detector.fit(rows), scaling)

    def own_scores(self, X: Array, device: Device) -> Array:
        return self.detector.rank_matrix(self.scaling.transform(X, device) if self.scaling else X, device)

    def scores(self, X: Array, device: Device) -> Array:
        scores = self.own_scores(X, device)
        if self.surprise:
            return self.surprise(scores, device)
        return device.xp.where(device.xp.isinf(X).any(axis=1), np.inf, scores) if self.scaling else scores

    def contributions(self, X: Array, device: Device) -> tuple[Array, Array]:
        """Each row's score, and each feature's part in it."""
        detector = self.detector
        if device is CPU and getattr(detector, "algorithm", None) == "cuml":
            # A job's client may lack the GPU that its workers have, and every search finds the same neighbours.
            detector = copy(detector).set_params(algorithm="auto")
        parts = detector.explain_matrix(self.scaling.transform(X, device) if self.scaling else X, device)
        parts = self.scaling.by_feature(parts, X, device) if self.scaling else parts
        scores = replace(self, detector=detector).scores(X, device)
        return scores, share_out(scores, device.xp.maximum(parts, 0), device) if self.surprise else parts

    def to_state(self) -> State:
        return State.joined({"detector": self.detector, "scaling": self.scaling, "surprise": self.surprise})

    @classmethod
    def from_state(cls, state: State, names: list[str]) -> Self:
        detector = restore_detector(state.part("detector"))
        scaling = Scaling.from_state(state.part("scaling"), len(names)) if state.has("scaling") else None
        state.require(detector.n_features_in_ == len(scaling.output_names(names) if scaling else names), "width")
        return cls(detector, scaling, Surprise.from_state(state.part("surprise")) if state.has("surprise") else None)


@dataclass(frozen=True)
class Detection(Stage):
    """With several detectors, the one that a row surprises most counts."""

    name = "detection"

    members: tuple[Member, ...]

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self | None:
        if not fitting.columns.numbers:
            return None
        members, surprises, rows = [], [], MatrixRows(sample.values)
        for name in fitting.options.detectors:
            member = Member.fit(name, sample, fitting)
            scores = _sample_scores(member, rows)
            surprise = Surprise.fit(scores)
            members.append(replace(member, surprise=surprise))
            surprises.append(surprise(scores, CPU))
            fitting.auto_share = max(fitting.auto_share or 0, float(np.mean(scores > -member.detector.offset_)))
        sample.score += reduce(np.maximum, surprises)
        return cls(tuple(members))

    def apply(self, batch: Batch) -> None:
        batch.score += reduce(batch.device.xp.maximum, (own.scores(batch.values, batch.device) for own in self.members))

    def explain(self, batch: Batch) -> None:
        xp = batch.device.xp
        (best, parts), *others = (member.contributions(batch.values, batch.device) for member in self.members)
        for scores, own in others:
            best, parts = xp.maximum(best, scores), xp.where((scores > best)[:, None], own, parts)
        batch.contributions[:, : parts.shape[1]] += parts

    def to_state(self) -> State:
        return State.joined({str(index): member for index, member in enumerate(self.members)})

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        names, count = [field.name for field in columns.numbers], len(state.values["parts"])
        state.require(count, "number of detectors")
        return cls(tuple(Member.from_state(state.part(str(index)), names) for index in range(count)))


def _sample_scores(member: Member, rows: Rows) -> np.ndarray:
    device = member.detector.device_for(rows)
    return map_batches(lambda X: member.own_scores(X, device), rows, device, member.detector.batch_rows(rows, device))


def _reference_rows(name: str, sample: Batch, fitting: Fitting) -> np.ndarray:
    """The rows that a neighbour detector compares with."""
    usable = np.flatnonzero(~np.isinf(sample.values).any(axis=1))
    if len(usable) < 2:
        raise InputError(
            f"{name} needs two rows without infinities to compare, and the sample has {len(usable)}. "
            "Check `where` and `reference_rows`."
        )
    if (size := fitting.options.reference_size) and size < len(usable):
        usable = usable[Population(len(usable)).sample(keys(fitting.options.seed, _REFERENCE, 0, 1), size)[0]]
    return sample.values[usable]


def _without_copies(X: np.ndarray, is_sampled: bool) -> np.ndarray:
    """A table that was loaded several times, as if it had been loaded once.

    Every fitted row would otherwise have twins, beside which any later row looks isolated.
    """
    from gpuanom.neighbors.search.distinct import find_distinct  # A forest's job never imports that package.

    distinct = find_distinct(np.ascontiguousarray(X), CPU)
    if (copies := _copies(distinct.repeats, is_sampled)) == 1:
        return X
    if len(distinct.rows) / math.prod(len(np.unique(column)) for column in X[distinct.rows].T) >= _GRID_SHARE:
        return X
    return X[np.repeat(distinct.rows, -(-distinct.repeats // copies))]


def _copies(repeats: np.ndarray, is_sampled: bool) -> int:
    """How many repeats of a row the loading of the table explains.

    Copies give most rows one count, and a sample of them gives counts that vary no more than a Poisson distribution's.
    Among values that repeat by nature, some are far commoner than others.
    """
    bulk = repeats[repeats <= np.quantile(repeats, 0.99)]
    is_even = bulk.var() <= bulk.mean() <= _MOST_SAMPLED_COPIES
    if is_sampled and is_even and np.count_nonzero(bulk == 1) < bulk.sum() * 2 / 3:
        return 2 * int(bulk.max())
    rows_by_count = np.bincount(repeats)
    return int(rows_by_count.argmax()) if rows_by_count.max() >= len(repeats) / 2 else 1
