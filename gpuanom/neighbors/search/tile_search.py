"""Exact Euclidean k-NN where no tree prunes: a matrix product finds candidates, and direct differences rank them."""

import math

import numpy as np
from numba import njit

from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu
from gpuanom.device.launch import launch
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.rounding import Rounding
from gpuanom.neighbors.search.simd import TILE_ROWS, leaf_candidates, lowest_bit
from gpuanom.neighbors.search.space import EUCLIDEAN
from gpuanom.neighbors.search.tensor_tiles import QUERIES_PER_BLOCK, lay_out, tile_shape
from gpuanom.neighbors.search.tree import LEAF, pack, padded
from gpuanom.neighbors.search.walk import close_list, inlined, offer, open_list

_QUERIES = 40 * TILE_ROWS  # at a time on the CPU, so that they stay in the cache while the leaves pass by
_LOWEST_AFFINITY = -3e38


def search_tiles(index: Index, queries: Queries, distances: Array, positions: Array, device: Device) -> None:
    """Fill in the squared distances and the positions of each query's nearest points."""
    tree, (count, k), on_gpu = index.tree(device), distances.shape, isinstance(device, Gpu)
    steps, stage = tile_shape(tree.points.shape[1]) if on_gpu else (0, 1)

    def round_points() -> tuple[Rounding, Array, Array]:
        rounding = Rounding.for_index(index, "f2" if on_gpu else "f4")
        rounded, squares = rounding.round(tree.points, device)
        rounded = lay_out(rounded, stage * LEAF, device) if on_gpu else pack(padded(rounded, LEAF, 0, device), device)
        return rounding, rounded, padded((squares / -2).astype("f4"), stage * LEAF, -np.inf, device)

    rounding, rounded_points, biases = index.cached(device, "tiles", round_points)
    rounded, squares = rounding.round(queries.points, device)
    arguments = (
        *(tree.points, rounded_points, biases, len(biases) // (stage * LEAF)),
        *((queries.packed, lay_out(rounded, QUERIES_PER_BLOCK, device)) if on_gpu else (queries.points, rounded)),
        *(rounding.margins(squares, device), rounding.scale, queries.homes, queries.skips, k, distances, positions),
    )
    macros, block = tree.macros | {"NORM": EUCLIDEAN, "STEPS": steps, "STAGE": stage}, (QUERIES_PER_BLOCK,) * 2
    launch(device, nearest_in_tiles, count, *arguments, macros=macros, block=block, grain=_QUERIES)


@inlined
def _needed_affinity(margins: Array, row: int, bound: float, scale: float) -> float:
    """The least affinity of any point within the squared distance `bound` of a query; see `Rounding.margins`."""
    radius = math.sqrt(bound) * scale
    return max(margins[row, 0] - radius * (margins[row, 1] + radius * margins[row, 2]), _LOWEST_AFFINITY)


@inlined
def _measure(points: Array, queries: Array, pairs: Array, count: int, measured: Array) -> None:
    """The squared distances of `count` pairs of a query and a point, bit for bit as `leaf_distances` gives them.

    Each addition must wait for the one before it, so four pairs are measured side by side. That may go past `count`.
    """
    for at in range(0, count, 4):
        first = second = third = fourth = points.dtype.type(0)
        for column in range(points.shape[1]):
            first += _squared_gap(points, queries, pairs, at, column)
            second += _squared_gap(points, queries, pairs, at + 1, column)
            third += _squared_gap(points, queries, pairs, at + 2, column)
            fourth += _squared_gap(points, queries, pairs, at + 3, column)
        measured[at], measured[at + 1], measured[at + 2], measured[at + 3] = first, second, third, fourth


@inlined
def _squared_gap(points: Array, queries: Array, pairs: Array, at: int, column: int) -> float:
    gap = points[np.uint64(pairs[at, 1]), column] - queries[np.uint64(pairs[at, 0]), column]
    return gap * gap


@njit(nogil=True, cache=True)
def nearest_in_tiles(
    start: int,
    stop: int,
    points: Array,
    rounded_points: Array,
    biases: Array,
    stages: int,
    queries: Array,
    rounded_queries: Array,
    margins: Array,
    scale: float,
    homes: Array,
    skips: Array,
    k: int,
    distances: Array,
    positions: Array,
) -> None:
    """On the CPU a stage is one leaf, and `queries` are plain rows."""
    most = min(_QUERIES, -(-(stop - start) // TILE_ROWS) * TILE_ROWS)
    own, needed = np.zeros((most, points.shape[1]), np.float32), np.empty(most, np.float32)
    found = np.empty(TILE_ROWS, np.int64)
    pairs, measured = np.zeros((most * LEAF, 2), np.int64), np.empty(most * LEAF, points.dtype)
    turns = 1
    while turns < stages:
        turns *= 2
    for first_row in range(start, stop, _QUERIES):
        height = min(_QUERIES, stop - first_row)
        # The last tile may have rows to spare, and no point reaches an infinite affinity.
        needed[:] = np.inf
        for i in range(height):
            open_list(distances, positions, first_row + i)
            needed[i] = _LOWEST_AFFINITY
            for column in range(own.shape[1]):
                own[i, column] = rounded_queries[first_row + i, column]
        for turn in range(turns):
            leaf = turn ^ homes[first_row + height // 2]  # the leaves nearest in the tree come first
            if leaf >= stages:
                continue
            count = 0
            for tile in range(0, height, TILE_ROWS):
                if not leaf_candidates(rounded_points, biases, leaf, own, tile, needed, found):
                    continue
                for i in range(tile, tile + TILE_ROWS):
                    row, close = first_row + i, found[i - tile]
                    while close:
                        position = leaf * LEAF + lowest_bit(close)
                        close &= close - 1
                        pairs[count, 0], pairs[count, 1] = row, position
                        count += position != skips[row]
            _measure(points, queries, pairs, count, measured)
            for at in range(count):
                row = pairs[at, 0]
                bound = offer(distances, positions, row, measured[at], pairs[at, 1])
                needed[row - first_row] = _needed_affinity(margins, row, bound, scale)
        for i in range(height):
            close_list(distances, positions, first_row + i)
