"""What a job counts about each column's values, so that it can compare them with the fitted ones."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuanom.core.compiling import loop
from gpuanom.core.model_file import State
from gpuanom.core.sampling import below
from gpuanom.device import CPU
from gpuanom.model.batch import MISSING_CODE, EncodedRows
from gpuanom.model.quantile_bins import CUTS, count_in_bins
from gpuanom.model.table_model import TableModel
from gpuanom.sources.reading import Batch

# A category's codes below this one each have a bin. The later codes, which are rarer, are dealt in turn to as many more
# bins, so that a rare value still stands out if it takes over the column.
FIRST_SHARED_BIN = 64
CODE_BINS = 2 * FIRST_SHARED_BIN

# `where` may keep far fewer rows than the job's stride was chosen for.
_FEWEST_SAMPLED_ROWS = 1024


def sample_of(
    batches: Sequence[Batch], scores: np.ndarray, threshold: float, stride: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """One random row from each run of up to `stride` rows, those that are not flagged, and the length of a run.

    Evenly spaced rows could all come from the same sensor of a table that cycles through its sensors. The choice
    depends only on where the rows are stored, so it is the same on any cluster and after a resume.
    """
    step = max(1, min(stride, len(scores) // _FEWEST_SAMPLED_ROWS))
    piece = batches[0].piece
    key = zlib.crc32(ascii((piece.file.name, piece.first_row, batches[0].positions[:1].tolist())).encode())
    sampled, normal = np.empty((2, -(-len(scores) // step)), np.int64)
    n_sampled, n_normal = _draw_from_runs(scores, threshold, step, np.uint64(key), sampled, normal)
    return sampled[:n_sampled], normal[:n_normal], step


def rows_by_bin(level_rows: np.ndarray) -> np.ndarray:
    """The fitted rows of a category's values, in the bins that a census counts them in."""
    codes = np.arange(len(level_rows)) + 2
    bins = np.minimum(codes, FIRST_SHARED_BIN + codes % FIRST_SHARED_BIN)
    return np.bincount(bins, level_rows, CODE_BINS).astype(np.float64)


@dataclass
class Census:
    """Counts over a sample of the rows, scaled up to all of them. Censuses add up, in any order, to the same result."""

    numbers: np.ndarray  # (numbers, CUTS + 1): counts in the profile's quantile bins
    within_groups: np.ndarray  # the same after standardising by group; it has no rows unless the model has groups
    normal_codes: np.ndarray  # (categories, CODE_BINS): the rows that are not flagged, by their code's bin
    flagged_codes: np.ndarray  # the same for the flagged rows, which are all counted
    extremes: np.ndarray  # (features, 2): the least and the greatest value or code
    weights: np.ndarray  # the sum of the sampled rows' weights, and the sum of their squares

    @classmethod
    def empty(cls, model: TableModel) -> Self:
        n_numbers = len(model.columns.numbers)
        bins = (np.zeros((count, CUTS + 1), np.int64) for count in (n_numbers, n_numbers if model.groups else 0))
        normal, flagged = np.zeros((2, len(model.columns.categories), CODE_BINS), np.int64)
        extremes = np.tile([np.inf, -np.inf], (len(model.features), 1))
        return cls(next(bins), next(bins), normal, flagged, extremes, np.zeros(2, np.int64))

    @classmethod
    def of(
        cls, rows: EncodedRows, model: TableModel, sampled: np.ndarray, weight: int, normal: np.ndarray,
        flagged: np.ndarray,
    ) -> Self:  # fmt: skip
        """`normal` is the part of the `sampled` rows that is not flagged, and `flagged` is every flagged row."""
        numbers, extremes = count_in_bins(rows.numbers, sampled, model.profile.cuts)
        within_groups = numbers[:0]
        if groups := model.groups:
            batch = rows.subset(sampled).read(0, len(sampled), CPU)
            groups.apply(batch)
            within_groups = count_in_bins(batch.values, np.arange(len(sampled)), groups.profile.cuts)[0]
        codes, code_extremes = _count_codes(rows.codes, normal, weight, flagged)
        weights = np.array([len(sampled) * weight, len(sampled) * weight**2])
        extremes = np.concatenate([extremes, code_extremes])
        return cls(numbers * weight, within_groups * weight, codes[0], codes[1], extremes, weights)

    @property
    def effective_rows(self) -> float:
        """The size of an unweighted sample that is as precise as this one."""
        total, squares = self.weights.tolist()
        return total**2 / max(squares, 1)

    @property
    def is_complete(self) -> bool:
        """Whether every row was counted."""
        return bool(self.weights[0] == self.weights[1])

    def add(self, other: "Census") -> None:
        self.numbers += other.numbers
        self.within_groups += other.within_groups
        self.normal_codes += other.normal_codes
        self.flagged_codes += other.flagged_codes
        self.weights += other.weights
        np.minimum(self.extremes[:, 0], other.extremes[:, 0], out=self.extremes[:, 0])
        np.maximum(self.extremes[:, 1], other.extremes[:, 1], out=self.extremes[:, 1])

    def to_state(self) -> State:
        return State(dict(vars(self)))


@loop
def _draw_from_runs(
    scores: np.ndarray, threshold: float, step: int, key: np.uint64, sampled: np.ndarray, normal: np.ndarray
) -> tuple[int, int]:
    """Fill the last two arrays, and return how many rows went into each."""
    n_sampled = n_normal = 0
    for run in range(len(sampled)):
        row = run * step + below(key, run, step)
        if row < len(scores):
            sampled[n_sampled], n_sampled = row, n_sampled + 1
            if not scores[row] > threshold:
                normal[n_normal], n_normal = row, n_normal + 1
    return n_sampled, n_normal


def _count_codes(
    codes: np.ndarray, normal: np.ndarray, weight: int, flagged: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    counts, extremes = np.zeros((2, len(codes), CODE_BINS), np.int64), np.tile([np.inf, -np.inf], (len(codes), 1))
    if len(codes):
        _add_codes(codes, normal, weight, counts[0], extremes)
        _add_codes(codes, flagged, 1, counts[1], extremes)
    return counts, extremes


@loop
def _add_codes(codes: np.ndarray, rows: np.ndarray, weight: int, counts: np.ndarray, extremes: np.ndarray) -> None:
    for category in range(len(codes)):
        least, greatest = extremes[category, 0], extremes[category, 1]
        for row in rows:
            code = codes[category, row]
            counts[category, min(code, FIRST_SHARED_BIN + code % FIRST_SHARED_BIN)] += weight
            if code != MISSING_CODE:
                least, greatest = min(least, code), max(greatest, code)
        extremes[category, 0], extremes[category, 1] = least, greatest
