"""Forest traversal on the CPU: choosing a method, and running it on tiles of rows. Scores equal the GPU's to the bit.

Each step is a compiled loop of its own, so that a first run compiles only the steps that it takes.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpuanom.device import pooled
from gpuanom.forest.dense_walk import DenseWalk
from gpuanom.forest.explain_cpu import add_guard, add_savings
from gpuanom.forest.lanes import LANES
from gpuanom.forest.sweep import Sweep
from gpuanom.forest.tiles import COLUMNS_AT_ONCE, finish, load_tiles
from gpuanom.forest.trees import Paths, Trees, step_savings
from gpuanom.forest.walk import Walk

# A sweep is quicker than a walk until a tree has this many splits per level.
_SWEEP_SPLITS_PER_LEVEL = 40 + LANES // 12
_FEWEST_ROWS_TO_SWEEP = 16
_MOST_TERMS_TO_SWEEP = LANES // 48
# The dense walk weighs every column, which pays until a cut uses only one in this many.
_MOST_COLUMNS_PER_TERM = 4
# The rows that are loaded together should stay in the processor's cache.
_MOST_ROWS, _TILES_BYTES = 8192, 1 << 19


class CpuScorer:
    def __init__(self, trees: Trees, paths: Paths, scaling: np.ndarray) -> None:
        self._trees, self._paths = trees, paths
        self._scaling = np.array(scaling, order="C")  # a loaded array is read-only, which Numba would compile for
        self._unsplit_total = int((~paths.roots[paths.roots < 0]).sum())
        self._rows_at_once = LANES * max(1, min(_MOST_ROWS, _TILES_BYTES // (4 * len(scaling))) // LANES)
        terms = trees.weights.shape[1]
        self._is_dense = len(scaling) <= terms * _MOST_COLUMNS_PER_TERM and DenseWalk.can_hold(trees, len(scaling))
        self._sweeps = len(trees.cuts) <= _SWEEP_SPLITS_PER_LEVEL * len(trees.roots) * paths.depth
        self._sweeps &= terms <= _MOST_TERMS_TO_SWEEP or not self._is_dense

    def score(self, X: np.ndarray) -> np.ndarray:
        sweeps = self._sweeps and len(X) >= _FEWEST_ROWS_TO_SWEEP
        method = self._sweep if sweeps else self._dense_walk if self._is_dense else self._walk
        scores = pooled((len(X),), "f8")
        for rows, tiles, excesses in self._tiles(X):
            totals = np.full(len(excesses), self._unsplit_total)
            method.add_lengths(tiles, totals)
            finish(totals, excesses, self._paths.divisor, scores[rows])
        return scores

    def explain(self, X: np.ndarray) -> np.ndarray:
        walk, parts = self._walk, np.zeros(X.shape)
        for rows, tiles, excesses in self._tiles(X):
            add_savings(tiles, walk.roots, walk.records.reshape(-1), *walk.terms, self._savings, parts[rows])
            if excesses.max() > 1:
                add_guard(np.array(X[rows], np.float64, order="C"), self._scaling, excesses, parts[rows])
        return parts

    def _tiles(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Each group of rows: where it is in `X`, its tiles, and each row's largest excess."""
        count, width = X.shape
        # Flat and read-only, so that one compilation serves both memory orders and read-only input.
        cells = np.asarray(X).ravel("K").view()
        cells.flags.writeable = False
        steps = (1, count) if X.flags.f_contiguous else (width, 1)
        room = pooled((-(-min(count, self._rows_at_once) // LANES), width, LANES), "f4")
        values = np.empty(COLUMNS_AT_ONCE * LANES, cells.dtype)
        for start in range(0, count, self._rows_at_once):
            excesses = np.empty(min(self._rows_at_once, count - start), np.float32)
            tiles = room[: -(-len(excesses) // LANES)]
            load_tiles(cells, *steps, start, self._scaling, values, tiles, excesses)
            yield slice(start, start + len(excesses)), tiles, excesses

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self._trees, self._paths)

    @cached_property
    def _walk(self) -> Walk:
        return Walk(self._trees, self._paths)

    @cached_property
    def _dense_walk(self) -> DenseWalk:
        return DenseWalk(self._trees, self._paths, len(self._scaling))

    @cached_property
    def _savings(self) -> np.ndarray:
        return step_savings(self._trees) / self._paths.divisor
