"""What a job learns besides the scores: counts, histograms and the strangest rows, in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numba import njit

from gpuanom.core import model_file
from gpuanom.core.compiling import loop
from gpuanom.core.model_file import State
from gpuanom.device import pooled
from gpuanom.errors import ModelFileError
from gpuanom.jobs.census import Census, sample_of
from gpuanom.model.batch import EncodedRows
from gpuanom.model.profile import BINS, histograms
from gpuanom.model.table_model import TableModel
from gpuanom.sources.reading import Batch, positions_of

SCORE_BINS = 80
# The columns of `Tally.files`.
FILE, ROWS, FLAGGED, UNSCORED, MISSING_CELLS = range(5)


@dataclass
class Tally:
    """Tallies add up, in any order, to the same result."""

    files: np.ndarray  # int64 (files, 5), with a row for each file that may be added
    score_counts: np.ndarray  # SCORE_BINS equal bins over the model's score range, then one for all above it
    normal_counts: np.ndarray  # the profile's histograms of the rows that are not flagged, estimated from a sample
    flagged_counts: np.ndarray  # the same for the flagged rows, which are all counted
    census: Census
    top_scores: np.ndarray
    top_places: np.ndarray  # int64 (rows, 2): the file's index and the position in it
    top_values: np.ndarray  # float64 (rows, features)
    # int64 (groups with rows, 3), in order of group: its number in the model, its rows and its flagged rows
    groups: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    seconds: Counter[str] = field(default_factory=Counter)
    devices: set[str] = field(default_factory=set)
    part_bytes: int = 0

    @classmethod
    def empty(cls, file_indices: Iterable[int], model: TableModel) -> Self:
        n_features, indices = len(model.columns.numbers), sorted(set(file_indices))
        files = np.zeros((len(indices), 5), np.int64, "F")
        files[:, FILE] = indices
        normal, flagged = np.zeros((2, n_features, BINS + 3), np.int64)
        top = np.empty(0), np.empty((0, 2), np.int64), np.empty((0, n_features))
        return cls(files, np.zeros(SCORE_BINS + 1, np.int64), normal, flagged, Census.empty(model), *top)

    @classmethod
    def of(
        cls, batches: Sequence[Batch], rows: EncodedRows, scores: np.ndarray, model: TableModel,
        stride: int, top: int, top_floor: float,
    ) -> Self:  # fmt: skip
        """Tally some scored rows.

        At least one row in `stride` is sampled. Only rows that score above `top_floor` are offered for the top.
        """
        X, ends = rows.numbers, np.cumsum([len(batch.positions) for batch in batches])
        low, high = model.score_range
        files, score_counts = np.zeros((len(ends), 5), np.int64), np.zeros(SCORE_BINS + 1, np.int64)
        flagged, best = pooled((2, len(scores)), "i8")
        limits = model.threshold, low, high, top_floor
        n_flagged, n_best = _scan(scores, rows.missing, ends, *limits, files, score_counts, flagged, best)
        flagged, best = flagged[:n_flagged], best[:n_best]
        files[:, FILE] = [batch.piece.file_index for batch in batches]
        if len(best) > len(flagged) >= top:
            best = flagged
        if len(best) > top:
            least = np.partition(scores[best], -top)[-top] if top else np.inf
            best = best[scores[best] >= least]
            best = best[np.argsort(-scores[best], kind="stable")[:top]]
        owners = np.searchsorted(ends, best, "right")
        places = np.column_stack([files[owners, FILE], positions_of(batches)[best]])
        sampled, normal, weight = sample_of(batches, scores, model.threshold, stride)
        census = Census.of(rows, model, sampled, weight, normal, flagged)
        normal, flagged = (histograms(X, own, model.profile.low, model.profile.high) for own in (normal, flagged))
        top_rows = scores[best], places, X[best].astype(np.float64)
        return cls(files, score_counts, normal * weight, flagged, census, *top_rows)

    def add(self, other: "Tally", top: int) -> None:
        np.add.at(
            self.files[:, ROWS:], np.searchsorted(self.files[:, FILE], other.files[:, FILE]), other.files[:, ROWS:]
        )
        self.score_counts += other.score_counts
        self.normal_counts += other.normal_counts
        self.flagged_counts += other.flagged_counts
        self.census.add(other.census)
        if len(other.groups):
            self.groups = _merge_groups(self.groups, np.array(other.groups))
        self.seconds.update(other.seconds)
        self.devices |= other.devices
        if len(other.top_scores):
            scores = np.concatenate([self.top_scores, other.top_scores])
            places = np.concatenate([self.top_places, other.top_places])
            order = np.lexsort((places[:, 1], places[:, 0], -scores))[:top]
            self.top_scores, self.top_places = scores[order], places[order]
            self.top_values = np.concatenate([self.top_values, other.top_values])[order]

    def top_floor(self, top: int) -> float:
        """What a later row must beat to enter the top."""
        return np.inf if not top else -np.inf if len(self.top_scores) < top else float(self.top_scores[-1])

    def total(self, column: int) -> int:
        return int(self.files[:, column].sum())

    def rows_in_unseen_groups(self, model: TableModel) -> int:
        return int(self.groups[model.groups.is_unseen(self.groups[:, 0]), 1].sum()) if model.groups else 0

    def encode(self) -> bytes:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        values = {"seconds": self.seconds, "devices": sorted(self.devices), "part_bytes": self.part_bytes}
        own = State(arrays, values)
        return model_file.encode(State.joined({"tally": own, "census": self.census}))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        state = model_file.decode(data, "A tally")
        if "parts" not in state.values:
            raise ModelFileError("A tally is from another release.")
        values = state.part("tally").values
        return cls(
            **state.part("tally").arrays,
            census=Census(**state.part("census").arrays),
            seconds=Counter(values["seconds"]),
            devices=set(values["devices"]),
            part_bytes=values["part_bytes"],
        )


@loop
def _scan(
    scores: np.ndarray, missing: np.ndarray, ends: np.ndarray, threshold: float, low: float, high: float,
    top_floor: float, files: np.ndarray, counts: np.ndarray, flagged: np.ndarray, best: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Fill the last four arrays, and return how many rows went into `flagged` and into `best`."""
    n_flagged, n_best, start, scale = 0, 0, 0, SCORE_BINS / (high - low)
    for batch, stop in enumerate(ends):
        flagged_before, unscored = n_flagged, 0
        for row in range(start, stop):
            score = scores[np.uint64(row)]
            if score != score:
                unscored += 1
                continue
            place = (score - low) * scale
            counts[np.uint32(max(place, 0.0) if place < SCORE_BINS else SCORE_BINS)] += 1
            if score > threshold:
                flagged[n_flagged], n_flagged = row, n_flagged + 1
            if score > top_floor:
                best[n_best], n_best = row, n_best + 1
        files[batch, ROWS], files[batch, FLAGGED] = stop - start, n_flagged - flagged_before
        files[batch, UNSCORED], files[batch, MISSING_CELLS] = unscored, missing[start:stop].sum()
        start = stop
    return n_flagged, n_best


class GroupCounter:
    """Counts one unit's rows and flagged rows by group. Merging sparse counts after every batch would cost more."""

    def __init__(self, model: TableModel) -> None:
        self._model = model
        self._counts = np.zeros((len(model.groups.depths) if model.groups else 0, 2), np.int64)

    def add(self, rows: EncodedRows, scores: np.ndarray) -> None:
        if groups := self._model.groups:
            _count_groups(rows.lookups[groups.name], scores, self._model.threshold, self._counts)

    def table(self) -> np.ndarray:
        """The counts as `Tally.groups` holds them."""
        present = np.flatnonzero(self._counts[:, 0])
        return np.column_stack([present, self._counts[present]])


@njit(nogil=True, cache=True)
def _count_groups(groups: np.ndarray, scores: np.ndarray, threshold: float, counts: np.ndarray) -> None:
    for row in range(len(groups)):
        counts[np.uint32(groups[row]), 0] += 1
        counts[np.uint32(groups[row]), 1] += scores[row] > threshold


@njit(nogil=True, cache=True)
def _merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    out, used, left, right = np.empty((len(first) + len(second), 3), np.int64), 0, 0, 0
    while left < len(first) or right < len(second):
        from_first = right == len(second) or (left < len(first) and first[left, 0] <= second[right, 0])
        from_second = left == len(first) or (right < len(second) and second[right, 0] <= first[left, 0])
        out[used, 0] = first[left, 0] if from_first else second[right, 0]
        for column in (1, 2):
            out[used, column] = (first[left, column] if from_first else 0) + (
                second[right, column] if from_second else 0
            )
        used, left, right = used + 1, left + from_first, right + from_second
    return out[:used]
