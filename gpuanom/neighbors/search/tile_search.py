"""Exact Euclidean k-NN where no tree prunes: a matrix product finds candidates, and direct differences rank them."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from numba import njit
from threadpoolctl import ThreadpoolController

from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu
from gpuanom.device.launch import launch
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.rounding import Rounding
from gpuanom.neighbors.search.simd import at_least, lowest_bit
from gpuanom.neighbors.search.space import EUCLIDEAN
from gpuanom.neighbors.search.tensor_tiles import QUERIES_PER_BLOCK, lay_out, tile_shape
from gpuanom.neighbors.search.tree import LEAF, padded
from gpuanom.neighbors.search.walk import close_list, inlined, load_query, offer, open_list, point_distance

_QUERIES = 256  # at a time on the CPU, against this many leaves, so that their product stays in the cache
_CPU_STAGE = 16
_LOWEST_AFFINITY = -3e38


def search_tiles(index: Index, queries: Queries, distances: Array, positions: Array, device: Device) -> None:
    tree, (count, k), on_gpu = index.tree(device), distances.shape, isinstance(device, Gpu)
    steps, stage = tile_shape(tree.points.shape[1]) if on_gpu else (0, _CPU_STAGE)

    def round_points() -> tuple[Rounding, Array, Array]:
        rounding = Rounding.for_index(index, "f2" if on_gpu else "f4")
        rounded, squares = rounding.round(tree.points, device)
        rounded = lay_out(rounded, stage * LEAF, device) if on_gpu else padded(rounded, stage * LEAF, 0, device)
        return rounding, rounded, padded((squares / -2).astype("f4"), stage * LEAF, -np.inf, device)

    rounding, rounded_points, biases = index.cached(device, "tiles", round_points)
    rounded, squares = rounding.round(queries.points, device)
    arguments = (
        *(tree.points, rounded_points, biases, len(biases) // (stage * LEAF)),
        *(queries.packed, lay_out(rounded, QUERIES_PER_BLOCK, device) if on_gpu else rounded),
        *(rounding.margins(squares, device), rounding.scale, queries.homes, queries.skips, k, distances, positions),
    )
    macros, block = tree.macros | {"NORM": EUCLIDEAN, "STEPS": steps}, (QUERIES_PER_BLOCK, QUERIES_PER_BLOCK)
    with _SERIAL_BLAS.held(not on_gpu):
        launch(device, nearest_in_tiles, count, *arguments, macros=macros, block=block, grain=_QUERIES, stage=stage)


class _SerialBlas:
    """Keeps BLAS to one thread while any of ours calls it. The setting is global, hence the count of users."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, ExitStack()

    @contextmanager
    def held(self, needed: bool) -> Iterator[None]:
        with self._lock:
            if needed and not self._users:
                self._limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
            self._users += needed
        try:
            yield
        finally:
            with self._lock:
                self._users -= needed
                if not self._users:
                    self._limit.close()


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg.cython_blas  # noqa: F401  (Numba calls this BLAS, which must be loaded to be found)

    return ThreadpoolController()


_SERIAL_BLAS = _SerialBlas()


@inlined
def _needed_affinity(margins: Array, row: int, bound: float, scale: float) -> float:
    radius = math.sqrt(bound) * scale
    return max(margins[row, 0] - radius * (margins[row, 1] + radius * margins[row, 2]), _LOWEST_AFFINITY)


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
    stage: int,
) -> None:
    width, query = stage * LEAF, np.empty(points.shape[1], points.dtype)
    turns = 1
    while turns < stages:
        turns *= 2
    for first_row in range(start, stop, _QUERIES):
        height = min(_QUERIES, stop - first_row)
        own = rounded_queries[first_row : first_row + height]
        products, needed = np.empty((height, width), np.float32), np.empty(height, np.float32)
        for i in range(height):
            open_list(distances, positions, first_row + i)
            needed[i] = _LOWEST_AFFINITY
        for turn in range(turns):
            first = (turn ^ (homes[first_row + height // 2] // stage)) * width
            if first >= len(biases):
                continue
            np.dot(own, rounded_points[first : first + width].T, products)
            for i in range(height):
                row, loaded = first_row + i, False
                for offset in range(0, width, LEAF):
                    close = at_least(products, i * width + offset, biases, first + offset, needed[i])
                    while close:
                        position = first + offset + lowest_bit(close)
                        close &= close - 1
                        if position == skips[row]:
                            continue
                        if not loaded:
                            load_query(queries, row, query)
                            loaded = True
                        distance = point_distance(points, position, query)
                        bound = offer(distances, positions, row, distance, position)
                        needed[i] = _needed_affinity(margins, row, bound, scale)
        for i in range(height):
            close_list(distances, positions, first_row + i)
