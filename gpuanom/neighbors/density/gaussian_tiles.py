"""Gaussian sums over every point on the tensor cores, for float32 data whose kernel is too wide for the tree to prune.

Rows are centred and scaled so that none is longer than 2,048, then split into whole numbers and fractions, both in
half precision. That moves a coordinate about as far as rounding it to float32 would at the data's radius, so the
method is used only where that radius is a few dozen bandwidths at most.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.nearest import FEWEST_POINTS_TO_TRY, visited_share
from gpuanom.neighbors.search.space import sum_columns
from gpuanom.neighbors.search.tensor_tiles import QUERIES_PER_BLOCK, has_tensor_cores, lay_out, tile_shape
from gpuanom.neighbors.search.tree import LEAF, padded

_LONGEST = 2048  # half precision holds every whole number up to this
_HEADROOM = 1.125  # for new rows a little beyond the fitted ones
_WIDEST_RADIUS = 28  # in bandwidths, at 32 columns or fewer
_FINEST_RTOL = 4e-6
_CHUNK_VALUES = 1 << 23
_PART = 4  # columns whose whole parts lie together, followed by their fractions


class GaussianTiles(NamedTuple):
    center: Array
    scale: float
    rate: float  # powers of two for a unit of `q.p`
    points: Array
    biases: Array
    weights: Array

    @classmethod
    def if_quicker(
        cls, index: Index, shares: Array, bandwidth: float, rtol: float, device: Device
    ) -> "GaussianTiles | None":
        """The points' operands, or None if the tree is the quicker or the only accurate way."""
        count, columns = index.points.shape
        if not has_tensor_cores(device) or index.space.dtype != "f4" or rtol < _FINEST_RTOL:
            return None
        if count < FEWEST_POINTS_TO_TRY or not 1e-30 < bandwidth < 1e30:
            return None
        xp, tree = device.xp, index.tree(device)
        root = tree.boxes[1].astype("f8")
        center = (root[0] - root[1]) / 2
        if float((center - root[0]).max()) > _widest(columns) * bandwidth:
            return None
        farthest = max(float(xp.square(chunk - center).sum(axis=1).max()) for chunk in _chunks(tree.points))
        radius = math.sqrt(farthest) * _HEADROOM
        # The time of the products, as a share of the time of direct differences over all pairs.
        product_share = (0.25 + 0.2 * -(-columns // 16)) / (0.25 + 0.08 * columns)
        if not 1e-6 < radius / bandwidth < _widest(columns) or product_share > 1:
            return None
        if visited_share(index, 1, bandwidth**2 * math.log(count / rtol**2), device) < product_share:
            return None
        scale = (_LONGEST - math.sqrt(columns)) / radius
        rate = float(np.float32(math.log2(math.e) / (bandwidth * scale) ** 2))
        scale = math.sqrt(math.log2(math.e) / rate) / bandwidth  # so that the rounded rate is the exact one
        halves, whole_squares, squares = _split(tree.points, center, scale, device)
        weights = (shares * xp.exp2((whole_squares - squares) * (rate / 2))).astype("f4")
        stage = tile_shape(halves.shape[1])[1] * LEAF
        biases = padded((whole_squares / -2).astype("f4"), stage, -np.inf, device)
        return cls(center, scale, rate, lay_out(halves, stage, device), biases, padded(weights, stage, 0, device))

    def log_sums(self, queries: Queries, device: Device) -> tuple[Array, Array]:
        """The log of each query's weighted sum, and the numbers of the queries that lie too far out for it to hold."""
        assert isinstance(device, Gpu)
        xp, count = device.xp, len(queries.points)
        halves, whole_squares, squares = _split(queries.points, self.center, self.scale, device)
        steps, stage = tile_shape(halves.shape[1])
        kernel = device.kernel("neighbors/gaussian_tiles.cu", "gaussian_tiles", STEPS=steps, STAGE=stage)
        totals, shifts = xp.empty(count), xp.empty(count)
        arguments = (
            *(self.points, self.biases, self.weights, len(self.biases) // (stage * LEAF)),
            *(lay_out(halves, QUERIES_PER_BLOCK, device), queries.skips, self.rate, totals, shifts),
        )
        kernel(-(-count // QUERIES_PER_BLOCK), QUERIES_PER_BLOCK, count, *arguments)
        sums = xp.log(totals) + (shifts - squares / 2) * (self.rate * math.log(2))
        return sums, xp.flatnonzero(whole_squares >= _LONGEST**2)


def _widest(columns: int) -> float:
    """Wider rows lie farther apart, so the same error is a smaller share of their log density."""
    return _WIDEST_RADIUS * math.sqrt(max(1, columns / 32))


def _chunks(points: Array) -> list[Array]:
    """So that float64 temporaries stay small beside the points."""
    step = max(1, _CHUNK_VALUES // points.shape[1])
    return [points[start : start + step] for start in range(0, len(points), step)]


def _split(points: Array, center: Array, scale: float, device: Device) -> tuple[Array, ...]:
    """The moved points' halves, and the squared lengths of their whole parts and of both parts together."""
    parts = [_split_chunk((chunk - center) * scale, device) for chunk in _chunks(points)]
    return tuple(device.xp.concatenate(arrays) for arrays in zip(*parts, strict=True))


def _split_chunk(rows: Array, device: Device) -> tuple[Array, Array, Array]:
    xp = device.xp
    rows = xp.clip(rows, -_LONGEST, _LONGEST, out=rows)
    wholes = xp.rint(rows)
    fractions = (rows - wholes).astype("f2")
    parts = [
        padded(part.T, _PART, 0, device).T.reshape(len(rows), -1, _PART) for part in (wholes.astype("f2"), fractions)
    ]
    halves = xp.concatenate(parts, axis=2).reshape(len(rows), -1)
    return halves, xp.square(wholes).sum(axis=1), sum_columns(xp.square(wholes + fractions))
