"""The walk: each row visits one split per level, for trees that are too large to sweep and for very few rows."""

import numpy as np
from numba.extending import register_jitable

from gpuanom.core.compiling import loop
from gpuanom.forest.lanes import LANES, fma
from gpuanom.forest.trees import Paths, Trees, split_records


class Walk:
    def __init__(self, trees: Trees, paths: Paths) -> None:
        self.roots, self.records = paths.roots[paths.roots >= 0], split_records(trees, paths)
        self.terms = (trees.term_columns(), trees.float_weights()) if trees.is_oblique else (None, None)

    def add_lengths(self, tiles: np.ndarray, totals: np.ndarray) -> None:
        """Add each row's path lengths, in the trees that have a split, to `totals`."""
        _walk(tiles, self.roots, self.records.reshape(-1), *self.terms, np.empty((3, LANES), np.int32), totals)


@register_jitable
def goes_right(
    tile: np.ndarray, row: int, records: np.ndarray, split: int, columns: np.ndarray | None, weights: np.ndarray | None
) -> np.uint64:
    """`records` is `split_records`, flattened. Without `weights`, cuts are axis-parallel."""
    at = np.uint64(split) * np.uint64(4)
    if weights is None:
        value = tile[np.uint32(records[at + np.uint64(1)]), row]
    else:
        value = np.float32(0)
        for term in range(weights.shape[1]):
            value = fma(weights[split, term], tile[np.uint32(columns[split, term]), row], value)  # type: ignore[index]
    return np.uint64(value > np.int32(records[at]).view(np.float32))


@loop
def _walk(
    tiles: np.ndarray,
    roots: np.ndarray,
    records: np.ndarray,
    columns: np.ndarray | None,
    weights: np.ndarray | None,
    scratch: np.ndarray,
    totals: np.ndarray,
) -> None:
    """The rows of a tile descend a level at a time, so that their loads overlap."""
    splits, rows, ends = scratch[0], scratch[1], scratch[2]
    for root in roots:
        for index in range(len(tiles)):
            tile, count = tiles[index], min(LANES, len(totals) - index * LANES)
            for row in range(count):
                splits[row], rows[row] = root, row
            walking = np.uint64(count)
            while walking:
                kept = np.uint64(0)
                for place in range(walking):
                    split, walker = np.uint32(splits[place]), np.uint32(rows[place])
                    side = goes_right(tile, walker, records, split, columns, weights)
                    link = records[np.uint64(split) * np.uint64(4) + np.uint64(2) + side]
                    splits[kept], rows[kept], ends[walker] = link, walker, link
                    kept += np.uint64(link >= 0)
                walking = kept
            for row in range(count):
                totals[np.uint64(index * LANES + row)] += ~ends[row]
