"""The stage that keeps a small sample's threshold right for the rows that come after it.

A fitted row has helped to shape the model: the trees have grown around it, and its values have been seen. So in a
sample with few rows per column or category, an ordinary later row looks stranger than any fitted one.
"""

import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from gpuanom.core.model_file import State
from gpuanom.device import CPU, to_host
from gpuanom.errors import InputError
from gpuanom.inputs import MatrixRows
from gpuanom.model.batch import Batch, EncodedRows, zeros
from gpuanom.model.columns import Columns
from gpuanom.model.keys import ABSENT, KeyIndex, row_keys
from gpuanom.model.profile import Extents
from gpuanom.model.stages.base import Fitting, Stage
from gpuanom.model.stages.detection import Detection
from gpuanom.model.stages.fences import INFINITE_SUM, Fences
from gpuanom.model.stages.missing import MissingValues
from gpuanom.model.stages.rarity import Rarity
from gpuanom.model.surprise import Surprise

MEASURES: tuple[type[Stage], ...] = Rarity, MissingValues, Detection, Fences

_ENOUGH_ROWS_PER_LONE_VALUE = 50
_FOLDS, _ENOUGH_HELD_OUT = 5, 2000
_MOST_ONE_OFF_FAULTS = 5
_ORDINARY_LEAD = 1.5  # of the highest sum over the next
# Python's warning filters are global, so two threads that changed them at once could leave all warnings off.
_SILENCING = threading.Lock()


@dataclass(frozen=True)
class LaterRows(Stage):
    """A row that was not fitted gets the sum of the fitted row whose rank it would have among held-out rows."""

    name = "later_rows"

    fitted_keys: np.ndarray
    curve: Surprise  # from a later row's sum to the fitted rows' scale

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self | None:
        if not (_is_small(sample, fitting.columns) and (gains := _gains_when_held_out(sample, fitting)).any()):
            return None
        fitted = np.sort(sample.score[sample.score < INFINITE_SUM])
        later = np.sort(fitted + gains[np.arange(len(fitted)) * len(gains) // len(fitted)])
        knots = Surprise.fit(later, scale=1).table[0]
        knots = knots[knots <= later[-1]]
        curve = Surprise.through([*knots, INFINITE_SUM], [*fitted[np.searchsorted(later, knots)], INFINITE_SUM], 1)
        return cls(np.unique(_keys(fitting.rows)), curve)

    def look_up(self, chunks: Sequence[pa.RecordBatch], rows: EncodedRows) -> np.ndarray:
        """Whether each row is a later one."""
        return self._index.find(_keys(rows)) == ABSENT

    def apply(self, batch: Batch) -> None:
        lowered = batch.device.xp.minimum(self.curve(batch.score, batch.device), batch.score)
        batch.score = batch.device.xp.where(batch.lookups[self.name], lowered, batch.score)

    def to_state(self) -> State:
        state = State.joined({"curve": self.curve})
        state.arrays["fitted_keys"] = self.fitted_keys
        return state

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        return cls(state.array("fitted_keys", "u8", (None,)), Surprise.from_state(state.part("curve")))

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.fitted_keys)


def _is_small(sample: Batch, columns: Columns) -> bool:
    """Whether many rows hold a value that no other row vouches for: a column's extreme, or a category seen once."""
    lone_values = 2 * len(columns.features) + sum(np.count_nonzero(own.counts == 1) for own in columns.levels)
    return bool(len(sample) < _ENOUGH_ROWS_PER_LONE_VALUE * lone_values)


def _keys(rows: EncodedRows) -> np.ndarray:
    return row_keys(np.ascontiguousarray(to_host(rows.numbers).T), np.ascontiguousarray(rows.codes))


def _gains_when_held_out(sample: Batch, fitting: Fitting) -> np.ndarray:
    """From the lowest rank to the highest, how much higher the sum is among rows that are left out of the fit."""
    # Dealing by rank gives each fold its share of the strange rows, whatever the order of the table.
    ranked = np.argsort(-sample.score, kind="stable")
    ranked = ranked[sample.score[ranked] < INFINITE_SUM]
    fitted: list[float] = []
    held_out: list[float] = []
    for fold in range(min(_FOLDS, len(ranked))):
        is_held = np.isin(np.arange(len(sample)), ranked[fold::_FOLDS])
        if len(held_out) >= _ENOUGH_HELD_OUT or is_held.all():
            break
        # What is left of a tiny sample may be too few rows for the detector's parameters.
        with suppress(InputError), _SILENCING, warnings.catch_warnings(action="ignore"):
            held_out += _held_out_sums(sample, is_held, fitting).tolist()
            fitted += sample.score[is_held].tolist()
    if len(fitted) < 2:
        return np.zeros(1)
    fitted.sort()
    gains = np.sort(held_out) - fitted
    # A few one-off faults in the sample gain far more than ordinary rows do, and must not excuse later faults.
    gains = np.minimum(gains, 2 * np.sort(gains)[-1 - min(-(-len(gains) // 10), _MOST_ONE_OFF_FAULTS)])
    # The strangest row may be an error, above all if it is far ahead, and a later error like it must still be flagged.
    lead = fitted[-1] - fitted[-2]
    gains[-1] = min(gains[-1], gains[-2] - 0.99 * lead * (lead > _ORDINARY_LEAD))
    return np.maximum(gains, 0)


def _held_out_sums(sample: Batch, is_held: np.ndarray, fitting: Fitting) -> np.ndarray:
    """The sums that the held rows get from a model of the others."""
    others, held = _unscored(sample, ~is_held), _unscored(sample, is_held)
    # This may be a job's client, which lacks the GPU that cuML needs. Every search finds the same neighbours.
    params = {name: value for name, value in fitting.options.params.items() if name != "algorithm"}
    fitting = replace(
        fitting,
        options=replace(fitting.options, params=params),
        extents=Extents.of(others.values, fitting.noise),
        device="cpu" if fitting.device == "cpu" else "auto",
        spreading=MatrixRows,
    )
    for stage in filter(None, (measure.fit(others, fitting) for measure in MEASURES)):
        stage.apply(held)
    return held.score


def _unscored(sample: Batch, is_kept: np.ndarray) -> Batch:
    values, codes = sample.by_column.compress(is_kept, axis=1).T, sample.codes.compress(is_kept, axis=1)
    return Batch(CPU, values, codes, {}, sample.has_missing, zeros(len(values), CPU))
