"""The sweep: every split of a tree is tested for all rows of a tile at once, so that no row takes a branch."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from gpuanom.core.compiling import loop
from gpuanom.device import pooled
from gpuanom.forest import lanes
from gpuanom.forest.lanes import LANES
from gpuanom.forest.trees import TREES_PER_WORD, Paths, Trees, first_splits, levels, sums_below

# A run of trees goes over all tiles before the next begins, so the processor learns its branches and caches it.
_SPLITS_PER_RUN = 1000

# A step is four words: its column above these flags, its cut, and the path lengths of the sides that are leaves.
_LEFT_SPLITS, _RIGHT_SPLITS, _ENDS_TREE, _FLAG_BITS = 1, 2, 4, 3


class Sweep:
    """Quickest for small trees whose cuts weigh few columns."""

    def __init__(self, trees: Trees, paths: Paths) -> None:
        starts, order = first_splits(trees), _children_first(trees)
        flags = (trees.children >= 0) @ np.array([_LEFT_SPLITS, _RIGHT_SPLITS], np.int32)
        flags[trees.roots[trees.roots >= 0]] |= _ENDS_TREE
        if not trees.is_oblique:
            flags |= trees.columns[:, 0] << _FLAG_BITS
        self._steps = np.column_stack([flags, trees.cuts.view(np.int32), ~paths.children])[order]
        self._terms = (trees.term_columns()[order], trees.float_weights()[order]) if trees.is_oblique else (None, None)
        self._runs = np.append(starts[np.unique(starts // _SPLITS_PER_RUN, return_index=True)[1]], len(order))
        self._depth = paths.depth

    def add_lengths(self, tiles: np.ndarray, totals: np.ndarray) -> None:
        """Add each row's path lengths, in the trees that have a split, to `totals`."""
        _sweep(tiles, self._steps, *self._terms, self._runs, pooled((self._depth + 3, LANES), "u4"), totals)


def _children_first(trees: Trees) -> np.ndarray:
    """The splits of each tree in the order left side, right side, parent."""
    on_right = sums_below(trees, np.ones_like(trees.children))[:, 1] - 1  # a subtree has one leaf more than splits
    places = np.empty(len(trees.cuts), np.int64)
    places[trees.roots[trees.roots >= 0]] = first_splits(trees)[1:][trees.roots >= 0] - 1
    for splits in levels(trees):
        links, before = trees.children[splits], places[splits] - 1
        places[links[links >= 0]] = np.column_stack([before - on_right[splits], before])[links >= 0]
    return np.argsort(places)


@register_jitable(inline="always")
def _join_sides(values: Any, steps: np.ndarray, step: int, lengths: Any, stack: np.ndarray, top: int) -> Any:
    """Each row's path length below a split, from those of its two sides, and the new top of the stack."""
    flags, cut = steps[step, 0], lanes.fill(steps[step, 1])
    if flags & _LEFT_SPLITS and flags & _RIGHT_SPLITS:
        return lanes.branch(values, cut, lanes.load(stack, top - 1), lengths), top - 1
    if flags & _LEFT_SPLITS:
        return lanes.branch(values, cut, lengths, lanes.fill(steps[step, 3])), top
    if flags & _RIGHT_SPLITS:
        return lanes.branch(values, cut, lanes.fill(steps[step, 2]), lengths), top
    lanes.store(stack, top, lengths)
    return lanes.branch(values, cut, lanes.fill(steps[step, 2]), lanes.fill(steps[step, 3])), top + 1


@loop
def _sweep(
    tiles: np.ndarray,
    steps: np.ndarray,
    columns: np.ndarray | None,
    weights: np.ndarray | None,
    runs: np.ndarray,
    stack: np.ndarray,
    totals: np.ndarray,
) -> None:
    """`lengths` holds the last finished subtree's path lengths, and earlier ones wait on the stack.

    Row 0 of the stack sums a few trees at a time.
    """
    for run in range(len(runs) - 1):
        for index in range(len(tiles)):
            tile, at, stop, summed = tiles[index], runs[run], runs[run + 1], 0
            lengths = lanes.fill(0)
            lanes.store(stack, 0, lengths)
            while at < stop:
                flags, top = 0, 1
                while not flags & _ENDS_TREE:
                    step, at = np.uint64(at), at + 1
                    flags = steps[step, 0]
                    if weights is None:
                        column = tile[np.uint64(flags >> _FLAG_BITS)]
                        lengths, top = _join_sides(column, steps, step, lengths, stack, top)
                    else:
                        dots = lanes.fill(0)
                        for term in range(weights.shape[1]):
                            values = lanes.load(tile, columns[step, term])  # type: ignore[index]
                            dots = lanes.multiply_add(weights[step, term], values, dots)
                        lengths, top = _join_sides(dots, steps, step, lengths, stack, top)
                lanes.store(stack, 0, lanes.add(lanes.load(stack, 0), lengths))
                summed += 1
                if summed % TREES_PER_WORD == 0 or at == stop:
                    for row in range(min(LANES, len(totals) - index * LANES)):
                        totals[np.uint64(index * LANES + row)] += stack[0, row]
                    lanes.store(stack, 0, lanes.fill(0))
