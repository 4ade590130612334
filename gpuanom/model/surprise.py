"""Turns a measure of strangeness into a surprise: -log10 of the share of fitted rows that are at least as strange."""

from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numba import njit

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.device.cache import DeviceCache
from gpuanom.device.launch import launch
from gpuanom.model.batch import zeros

_KNOTS, _PLACED_KNOTS = 128, 120
_LOW_KNOTS = 32
_SIDES: tuple[Literal["left", "right"], ...] = "left", "right"
_LARGEST = 1e300
# Knots closer than this share of the scale would turn a device's rounding into a visible change of score.
_LEAST_GAP = 1e-4


@dataclass(frozen=True)
class Surprise:
    """A rising curve: straight between its knots, and logarithmic past the last, so that it has no ceiling.

    It needs only rounded additions and multiplications, so every device gives the same bits.
    """

    table: np.ndarray  # (3, _KNOTS): the knots, padded with infinity; the surprise at each; the slope after each
    _on_device: DeviceCache = field(default_factory=DeviceCache)

    @classmethod
    def fit(cls, measures: np.ndarray, scale: float | None = None) -> Self:
        """Past the largest of `measures`, going `scale` further adds 1; by default a quarter of their upper range."""
        ordered, count = np.sort(np.clip(measures, -_LARGEST, _LARGEST)), len(measures)
        # The 99th percentile, since one wild measure should not flatten the curve for all others.
        bulk = ordered[[0, (count - 1) // 2, int(0.99 * (count - 1)), -1]]
        scale = scale or max(float(bulk[2] - bulk[1] or bulk[3] - bulk[0] or 4) / 4, 1e-200)
        ranks = count - np.geomspace(1, count, _PLACED_KNOTS // 2).round().astype(np.int64)
        # The value that follows a block of ties is a knot too, so that the curve steps where the shares do.
        starts, stops = (np.searchsorted(ordered, ordered[ranks], side) for side in _SIDES)
        following = stops[(stops < count) & (stops - starts > 0.05 * (count - stops))]
        knots = [ordered[0]]
        for knot in np.unique(ordered[np.append(ranks, following)]):
            if knot - knots[-1] > _LEAST_GAP * scale:
                knots.append(knot)
        heights = list(np.log10(count / (count - np.searchsorted(ordered, knots))))
        if heights[-1] < np.log10(count):  # the strangest rows tie, and a stranger one is stranger than all of them
            knots.append(max(knots[-1] + scale, np.nextafter(knots[-1], np.inf)))
            heights.append(np.log10(count))
        return cls.through(knots, heights, 1 / scale)

    @classmethod
    def through(cls, knots: list[float], heights: list[float], last_slope: float) -> Self:
        table = np.zeros((3, _KNOTS))
        table[0] = np.inf
        table[:, : len(knots)] = knots, heights, np.append(np.diff(heights) / np.diff(knots), last_slope)
        return cls(table)

    def add(self, measures: Array, total: Array, device: Device, weight: float = 1.0) -> None:
        """Add `weight` times each measure's surprise to `total`."""
        table = self._on_device(device, "table", lambda: device.put(self.table))
        launch(device, add_surprise, len(total), measures, table, weight, total, grain=1 << 16)

    def __call__(self, measures: Array, device: Device) -> Array:
        total = zeros(len(measures), device)
        self.add(measures, total, device)
        return total

    def to_state(self) -> State:
        return State({"table": self.table})

    @classmethod
    def from_state(cls, state: State) -> Self:
        table = np.array(state.array("table", "f8", (3, _KNOTS)))
        state.require(table[0, -1] == np.inf and np.isfinite(table[1:]).all(), "surprise curve")
        return cls(table)


@njit(nogil=True, cache=True)
def add_surprise(start: int, stop: int, measures: Array, table: Array, weight: float, total: Array) -> None:
    knots, heights, slopes = table[0], table[1], table[2]
    places = np.empty(256, np.int64)
    for first in range(start, stop, len(places)):
        block, out = measures[first : min(first + len(places), stop)], total[first:stop]
        above = 0
        for row in range(len(block)):
            above += block[row] > knots[0]
        if not above:  # as nearly always for fences and missing values
            continue
        # Nearly all rows lie among the low knots, and counting those with vector instructions beats a binary search.
        for row in range(len(block)):
            place = 0
            for knot in range(1, _LOW_KNOTS):
                place += knots[knot] <= min(block[row], _LARGEST)
            places[row] = place
        for row in range(len(block)):
            measure, at = min(block[row], _LARGEST), np.uint64(places[row])
            while knots[at + np.uint64(1)] <= measure:
                at += np.uint64(1)
            rise = max(measure - knots[at], 0.0) * slopes[at]
            if knots[at + np.uint64(1)] == np.inf:
                # A float's bits are its base-2 logarithm, to within 0.09.
                rise = (np.float64(1 + min(rise, _LARGEST)).view(np.int64) - 0x3FF0000000000000) * 2.0**-52
            out[row] += weight * (heights[at] + rise)
