"""The surprise of a value beyond those that were fitted, and of a gross error: a value past its column's fence."""

import math
import sys
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gpuanom.core.compiling import loop
from gpuanom.core.fences import FLOAT32_ROUNDING
from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import CPU, Device
from gpuanom.device.cache import DeviceCache
from gpuanom.device.denormals import without_denormals
from gpuanom.device.launch import launch
from gpuanom.model.batch import Batch, zeros
from gpuanom.model.columns import Columns
from gpuanom.model.stages.base import Fitting, Stage, share_out
from gpuanom.model.surprise import Surprise

# A sentinel in 3% of the rows is hardly rare, and must still rank first. So the distance counts besides its rarity.
_DOUBLINGS = Surprise.through([1.0], [0.0], 1.0)
_PER_DOUBLING = math.log10(2)
# Above any sum of finite surprises. Rows that hold an infinity all get it, so they tie and are flagged together.
INFINITE_SUM = 1e4
# A tail is light if its fence is within this many deviations. Its honest values end by this share of the fence, which
# on Gaussian data is 4.6 deviations, so an edge that lay farther out would have been set by anomalies.
_LIGHT_TAIL, _FARTHEST_EDGE = 15, 0.6


@dataclass(frozen=True)
class Fences(Stage):
    name = "fences"

    # For each column: its median and the start of the excess past a fence. Then, below the median and above it: the
    # fences, the slopes of that excess, and the edges of the fitted values.
    table: np.ndarray
    surprise: Surprise
    _on_device: DeviceCache = field(default_factory=DeviceCache)

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self | None:
        if not (fitting.columns.numbers and fitting.options.params.get("tail_guard", True)):
            return None
        table = _fence_table(sample.values, fitting)
        excesses = _largest_excesses(sample, table)
        # A value just beyond the edge is rare but hardly strange, so it gets no knot of its own. One more row, right at
        # the fence, makes the curve reach the rarity of gross errors there, however far out they lie.
        stage = cls(table, Surprise.fit(np.append(np.where(excesses < 1 / 3, 0, excesses), 1), scale=1))
        stage._add(excesses, sample.score, CPU)
        return stage

    def apply(self, batch: Batch) -> None:
        self._add(_largest_excesses(batch, self._table_on(batch.device)), batch.score, batch.device)

    def explain(self, batch: Batch) -> None:
        device, xp, table = batch.device, batch.device.xp, self._table_on(batch.device)
        total = zeros(len(batch), device)
        self._add(_largest_excesses(batch, table), total, device)
        with np.errstate(all="ignore"):
            values, (medians, starts, *_, lows, highs) = without_denormals(batch.values, xp), table.T
            fences, slopes, edges = (xp.where(values > medians, table[:, at + 1], table[:, at]) for at in (2, 4, 6))
            distances, edges = xp.abs(values - medians), xp.abs(edges - medians)
            parts = xp.where((values < lows) | (values > highs), (distances - edges) / (fences - edges), 0)
            parts = xp.where(distances > fences, 1 + xp.log2(starts + distances * slopes), parts)
        is_infinite = xp.isinf(batch.values)
        parts = xp.where(is_infinite.any(axis=1, keepdims=True), is_infinite, xp.minimum(parts, 1000))
        batch.contributions[:, : len(table)] += share_out(total, parts, device)

    def to_state(self) -> State:
        state = State.joined({"surprise": self.surprise})
        state.arrays["table"] = self.table
        return state

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        table = np.array(state.array("table", "f8", (len(columns.numbers), 8)))
        return cls(table, Surprise.from_state(state.part("surprise")))

    def _table_on(self, device: Device) -> Array:
        return self._on_device(device, "table", lambda: device.put(self.table))

    def _add(self, excesses: Array, total: Array, device: Device) -> None:
        self.surprise.add(excesses, total, device)
        _DOUBLINGS.add(excesses, total, device, _PER_DOUBLING)
        device.xp.copyto(total, INFINITE_SUM, where=excesses == np.inf)


@np.errstate(over="ignore")
def _fence_table(sample: np.ndarray, fitting: Fitting) -> np.ndarray:
    """A constant column has no fence to measure by. Leaving it counts as two fences, and more with the distance."""
    extents, size = fitting.extents, np.minimum(fitting.magnitudes, 1e300)
    is_constant, sides = ~extents.fences.any(axis=1), extents.fences.T
    fences = np.where(is_constant, FLOAT32_ROUNDING * size, sides).T  # Another file may round a constant.
    unit = np.where(is_constant, np.maximum(np.abs(extents.median), 1), np.maximum(sides, 1e-300)).T
    edges = extents.median[:, None] + fences * [-1, 1]
    for column in np.flatnonzero(~is_constant):
        values, median = sample[:, column].astype(np.float64), extents.median[column]
        is_light = fences[column] / _LIGHT_TAIL <= extents.spread[column]
        below, above = fences[column] * np.where(is_light, _FARTHEST_EDGE, 1)
        inside = values[(median - values <= below) & (values - median <= above)]
        edges[column] = inside.min(initial=median), inside.max(initial=median)
    edges = np.clip(edges, -sys.float_info.max, sys.float_info.max)
    return np.column_stack([extents.median, 2.0 * is_constant, fences, 1 / unit, edges])


def _largest_excesses(batch: Batch, table: Array) -> Array:
    """For each row, how many fences from its median the farthest value lies.

    Inside the fence, the excess rises from 0 at the edge of the fitted values, where a forest's score stops rising.
    """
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
        own = table[column]
        median, base, low, high = own[0], own[1], own[6], own[7]
        for first in range(start, stop, 256):
            block, beyond = values[column, first : min(first + 256, stop)], 0
            for row in range(len(block)):  # this loop is vectorised, and hardly any block needs the next
                beyond += (block[row] < low) | (block[row] > high)
            for row in range(len(block) if beyond else 0):
                if block[row] < low or block[row] > high:
                    side = np.int64(block[row] > high)
                    fence, slope = own[2 + side], own[4 + side]
                    distance, edge = abs(block[row] - median), abs(own[6 + side] - median)
                    if distance > fence:
                        excess = distance if np.isinf(block[row]) else min(base + distance * slope, 1e300)
                    else:
                        excess = (distance - edge) / (fence - edge) if distance > edge else 0.0
                    excesses[first + row] = max(excesses[first + row], excess)
