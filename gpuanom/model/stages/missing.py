"""The surprise of a row's missing values."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numba import njit

from gpuanom.core.model_file import State
from gpuanom.core.text import percent
from gpuanom.core.typing import Array
from gpuanom.device.cache import DeviceCache
from gpuanom.device.launch import launch
from gpuanom.model.batch import MISSING_CODE, Batch, EncodedRows, zeros
from gpuanom.model.columns import Columns
from gpuanom.model.reasons import Reason
from gpuanom.model.stages.base import Fitting, Stage, share_out
from gpuanom.model.surprise import Surprise

# Two features go missing together if this share of the rows that lack the rarer one lack the other too.
_TOGETHER = 0.9
_MOST_COMPARED_ROWS = 1 << 15


@dataclass(frozen=True)
class MissingValues(Stage):
    """A missing value is as rare as it was in its column. Of columns that go missing together, the rarest counts."""

    name = "missing"

    shares: np.ndarray  # of the fitted rows that lack each feature
    rarities: np.ndarray
    sets: np.ndarray  # for each feature, the one that stands for those that go missing with it
    surprise: Surprise = field(default_factory=lambda: Surprise.through([0], [0], 1))
    _on_device: DeviceCache = field(default_factory=DeviceCache)

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self:
        count = len(fitting.columns.features)
        is_missing = _is_missing(sample) if sample.has_missing else np.zeros((0, count), bool)
        counts = is_missing.sum(axis=0)
        rarities = np.log((len(sample) + 0.5) / (counts + 0.5))
        arrays = counts / len(sample), rarities, _sets(is_missing, counts)
        stage = cls(*arrays, Surprise.fit(cls(*arrays).sums(sample), scale=1))
        stage.apply(sample)
        return stage

    def apply(self, batch: Batch) -> None:
        if batch.has_missing:
            self.surprise.add(self.sums(batch), batch.score, batch.device)

    def explain(self, batch: Batch) -> None:
        parts = _is_missing(batch) * batch.device.put(self.rarities)
        batch.contributions += share_out(self.surprise(self.sums(batch), batch.device), parts, batch.device)

    def describe(self, reason: Reason, rows: EncodedRows, row: int, kept_share: float) -> None:
        if reason.is_missing:
            share = self.share(reason.index, kept_share)
            reason.context = f"missing in {percent(share)} of rows" if share else "never missing when fitted"

    def share(self, feature: int, kept_share: float) -> float:
        """The share of the whole sample that lacks a feature."""
        return float(self.shares[feature] * kept_share + (1 - kept_share))

    def to_state(self) -> State:
        state = State.joined({"surprise": self.surprise})
        state.arrays |= {"shares": self.shares, "rarities": self.rarities, "sets": self.sets}
        return state

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        shape = (len(columns.features),)
        shares, rarities = (np.array(state.array(name, "f8", shape)) for name in ("shares", "rarities"))
        return cls(shares, rarities, state.array("sets", "i8", shape), Surprise.from_state(state.part("surprise")))

    @cached_property
    def _tables(self) -> tuple[np.ndarray, ...]:
        """The features set by set and rarest first, where each one's set ends in that order, and their rarities."""
        order = np.lexsort((-self.rarities, self.sets))
        return order, np.searchsorted(self.sets[order], self.sets[order], "right"), self.rarities

    def sums(self, batch: Batch) -> Array:
        device, sums = batch.device, zeros(len(batch), batch.device)
        if batch.has_missing:
            tables = self._on_device(device, "tables", lambda: tuple(map(device.put, self._tables)))
            arguments = batch.by_column, batch.values.shape[1], batch.codes, len(self.sets), *tables, sums
            launch(device, sum_missing, len(batch), *arguments, macros={"real": batch.values.dtype}, grain=1 << 16)
        return sums


def _is_missing(batch: Batch) -> Array:
    xp = batch.device.xp
    return xp.concatenate([xp.isnan(batch.values), batch.codes.T == MISSING_CODE], axis=1)


def _sets(is_missing: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each feature joins the first commoner one that it goes missing with. Those never missing form one set."""
    sets, order = np.full(len(counts), -1), np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    gaps = is_missing[is_missing.any(axis=1)]
    gaps = gaps[:: len(gaps) // _MOST_COMPARED_ROWS + 1, order].astype(np.float32)
    both = gaps.T @ gaps
    for place, feature in enumerate(order):
        # A mostly empty column is missing beside every other, which is no sign of a common cause.
        together = (both[place, :place] >= max(_TOGETHER * both[place, place], 1)) & (
            counts[order[:place]] < len(is_missing) / 2
        )
        together |= (both[place, :place] >= _TOGETHER * both.diagonal()[:place]) & (both[place, :place] > 0)
        sets[feature] = sets[order[together.argmax()]] if together.any() else feature
    return sets


@njit(nogil=True, cache=True)
def sum_missing(
    start: int, stop: int, values: Array, numbers: int, codes: Array, features: int, order: Array, ends: Array,
    rarities: Array, sums: Array,
) -> None:  # fmt: skip
    # A few thousand rows at a time and a column at a time, so that the loops are vectorised and stay in the cache.
    rarest = np.zeros(4096)
    for first in range(start, stop, len(rarest)):
        own = slice(first, min(first + len(rarest), stop))
        out = sums[own]
        for at in range(features):
            feature, rarity = order[at], rarities[order[at]]
            if feature < numbers:
                column = values[feature, own]
                for row in range(len(out)):
                    rarest[row] = max(rarest[row], rarity if column[row] != column[row] else 0.0)
            else:
                category = codes[feature - numbers, own]
                for row in range(len(out)):
                    rarest[row] = max(rarest[row], rarity if category[row] == MISSING_CODE else 0.0)
            if at + 1 == ends[at]:
                for row in range(len(out)):
                    out[row], rarest[row] = out[row] + rarest[row], 0.0
