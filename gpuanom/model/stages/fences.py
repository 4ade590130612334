"""The surprise of a gross error: a value past its column's fence."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gpuanom.core.compiling import loop
from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import CPU, Device
from gpuanom.device.cache import DeviceCache
from gpuanom.device.denormals import without_denormals
from gpuanom.device.launch import launch
from gpuanom.model.batch import Batch, zeros
from gpuanom.model.columns import Columns
from gpuanom.model.profile import Profile
from gpuanom.model.stages.base import Fitting, Stage, share_out
from gpuanom.model.surprise import Surprise

# A sentinel in 3% of the rows is hardly rare, and must still rank first. So the distance counts besides its rarity.
_DOUBLINGS = Surprise.through([1.0], [0.0], 1.0)
_PER_DOUBLING = math.log10(2)
# Above any sum of finite surprises. Rows that hold an infinity all get it, so they tie and are flagged together.
_INFINITE_SUM = 1e4
# A constant column may come back from another file rounded to float32.
_ROUNDING = 2.0**-22


@dataclass(frozen=True)
class Fences(Stage):
    name = "fences"

    table: np.ndarray  # for each column: its median, its fence, and the start and slope of the excess past it
    surprise: Surprise
    _on_device: DeviceCache = field(default_factory=DeviceCache)

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self | None:
        if not (fitting.columns.numbers and fitting.options.params.get("tail_guard", True)):
            return None
        table = _fence_table(fitting.profile)
        excesses = _largest_excesses(sample, table)
        stage = cls(table, Surprise.fit(excesses, scale=1))
        stage._add(excesses, sample.score, CPU)
        return stage

    def apply(self, batch: Batch) -> None:
        self._add(_largest_excesses(batch, self._table_on(batch.device)), batch.score, batch.device)

    def explain(self, batch: Batch) -> None:
        device, xp, table = batch.device, batch.device.xp, self._table_on(batch.device)
        total = zeros(len(batch), device)
        self._add(_largest_excesses(batch, table), total, device)
        with np.errstate(all="ignore"):
            distances = xp.abs(without_denormals(batch.values, xp) - table[:, 0])
            parts = xp.where(distances > table[:, 1], 1 + xp.log2(table[:, 2] + distances * table[:, 3]), 0)
        is_infinite = xp.isinf(batch.values)
        parts = xp.where(is_infinite.any(axis=1, keepdims=True), is_infinite, xp.minimum(parts, 1000))
        batch.contributions[:, : len(table)] += share_out(total, parts, device)

    def to_state(self) -> State:
        state = State.joined({"surprise": self.surprise})
        state.arrays["table"] = self.table
        return state

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        table = np.array(state.array("table", "f8", (len(columns.numbers), 4)))
        return cls(table, Surprise.from_state(state.part("surprise")))

    def _table_on(self, device: Device) -> Array:
        return self._on_device(device, "table", lambda: device.put(self.table))

    def _add(self, excesses: Array, total: Array, device: Device) -> None:
        self.surprise.add(excesses, total, device)
        _DOUBLINGS.add(excesses, total, device, _PER_DOUBLING)
        device.xp.copyto(total, _INFINITE_SUM, where=excesses == np.inf)


def _fence_table(profile: Profile) -> np.ndarray:
    """A constant column has no fence to measure by. Leaving it counts as two fences, and more with the distance."""
    is_constant, size = profile.fence == 0, np.abs(profile.median)
    fence = np.where(is_constant, _ROUNDING * size, profile.fence)
    unit = np.where(is_constant, np.maximum(size, 1), np.maximum(profile.fence, 1e-300))
    return np.column_stack([profile.median, fence, 2.0 * is_constant, 1 / unit])


def _largest_excesses(batch: Batch, table: Array) -> Array:
    """For each row, how many fences from its median the farthest value lies, or 0 if none is past its fence."""
    excesses, macros = zeros(len(batch), batch.device), {"real": batch.values.dtype}
    launch(
        batch.device,
        largest_excess,
        len(batch),
        batch.by_column,
        len(table),
        table,
        excesses,
        macros=macros,
        grain=1 << 16,
    )
    return excesses


@loop
def largest_excess(start: int, stop: int, values: Array, columns: int, table: Array, excesses: Array) -> None:
    for column in range(columns):
        median, fence, base, slope = table[column]
        for first in range(start, stop, 256):
            block, past = values[column, first : min(first + 256, stop)], 0
            for row in range(len(block)):  # this loop is vectorised, and hardly any block needs the next
                past += abs(block[row] - median) > fence
            for row in range(len(block) if past else 0):
                distance = abs(block[row] - median)
                if distance > fence:
                    excess = distance if np.isinf(block[row]) else min(base + distance * slope, 1e300)
                    excesses[first + row] = max(excesses[first + row], excess)
