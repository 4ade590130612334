"""Rows rounded for a matrix product, and a bound on what the rounding can hide.

Rows are centred, scaled and clamped to a box. Clamping never lengthens a distance, so rows that are close in truth
are close here, to within rounding. The product gives the affinity `q.p - |p|^2 / 2`, which is higher for nearer p.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.neighbors.search.index import Index

_SAMPLE = 1024
_CHUNK_VALUES = 1 << 26
_TYPICAL_EXPONENT = 4
_CLAMP = 60000.0  # half precision ends at 65,504


class Rounding(NamedTuple):
    center: np.ndarray
    scale: float
    dtype: np.dtype

    @classmethod
    def for_index(cls, index: Index, dtype: str) -> "Rounding":
        """Medians, so that a few rows at another scale do not cost the rest their precision."""
        sample = index.points[:: max(1, len(index) // _SAMPLE)].astype("f8")
        center = np.median(sample, axis=0)
        typical = float(np.median(np.abs(sample - center).max(axis=1))) or index.space.largest_coordinate
        return cls(center, math.ldexp(1, min(_TYPICAL_EXPONENT - math.frexp(typical)[1], 500)), np.dtype(dtype))

    def round(self, points: Array, device: Device) -> tuple[Array, Array]:
        """The rounded rows, and their squared lengths."""
        xp, center = device.xp, device.put(self.center)
        rounded, squares = xp.empty(points.shape, self.dtype), xp.empty(len(points))
        step = max(1, _CHUNK_VALUES // points.shape[1])
        for start in range(0, len(points), step):
            part = slice(start, start + step)
            moved = points[part] - center
            moved *= self.scale
            rounded[part] = xp.clip(moved, -_CLAMP, _CLAMP, out=moved)
            squares[part] = xp.square(rounded[part], dtype="f8").sum(axis=1)
        return rounded, squares

    def margins(self, squares: Array, device: Device) -> Array:
        """Rows (a, b, c): every point within r of a query has an affinity of at least `a - b r - c r^2`.

        r is in scaled units. Such a point is no longer than the query plus r, which bounds its own rounding.
        """
        xp, width, kind = device.xp, len(self.center), np.finfo(self.dtype)
        relative = float(kind.eps) * 0.501
        # A sum of `width` float32 terms, with room for tensor cores, which truncate. It covers the exact side too.
        summing = (width + 8) * 2.0**-23
        lengths = 2.002 * xp.sqrt(squares)
        slack = relative * lengths + 4 * math.sqrt(width) * max(float(kind.smallest_subnormal), 2.0**-60)
        growth = 1 + relative + summing
        # The rounded distance is at most growth r + slack, and its square is off by summing (lengths + growth r)^2.
        constant = (squares - slack * slack - summing * lengths * lengths) / 2
        linear = growth * (slack + summing * lengths)
        return xp.stack([constant, linear, xp.full(len(squares), growth * growth * (1 + summing) / 2)], axis=1)
