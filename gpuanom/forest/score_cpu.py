"""Forest traversal on the CPU, a tile of rows at a time. Its scores equal the GPU's to the bit."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from gpuanom.device import pooled
from gpuanom.forest import lanes
from gpuanom.forest.lanes import LANES, fma
from gpuanom.forest.scaling import CENTER, GUARD_CAP, GUARD_SCALE, SCALE, excess, scaled
from gpuanom.forest.trees import MAX_DEPTH, TREES_PER_WORD, Paths, Trees, first_splits, split_records, step_savings

# A sweep tests every split for all rows of a tile at once. A walk visits one split per level, one row at a time.
# The sweep is quicker until a tree has this many splits per level.
_SWEEP_SPLITS_PER_LEVEL = 6 + LANES // 2
_FEWEST_ROWS_TO_SWEEP = 6
# A run of trees goes over many tiles before the next begins, so the processor learns its branches and caches it.
_SPLITS_PER_RUN, _MOST_TILES, _TILES_BYTES = 1000, 64, 1 << 19

# A step's first word holds its column above these flags.
_LEFT_SPLITS, _RIGHT_SPLITS, _ENDS_TREE, _FLAG_BITS = 1, 2, 4, 3


class _Forest(NamedTuple):
    divisor: float
    roots: np.ndarray
    records: np.ndarray
    cuts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    scaling: np.ndarray


class CpuScorer:
    def __init__(self, trees: Trees, paths: Paths, scaling: np.ndarray) -> None:
        weights = (trees.weights.astype(np.uint32) << 16).view(np.float32)
        arrays = (paths.roots, split_records(trees, paths), trees.cuts, trees.columns, weights, scaling)
        # Unpickled and loaded arrays can be read-only, which Numba would compile afresh for.
        self._forest = _Forest(paths.divisor, *(np.require(array, requirements=["C", "W"]) for array in arrays))
        self._trees = trees
        sweeps = len(trees.cuts) <= _SWEEP_SPLITS_PER_LEVEL * len(trees.roots) * paths.depth
        self._steps = _plan_sweep(self._forest) if sweeps else np.empty((0, 4), np.int32)
        starts = first_splits(trees)
        edges = np.append(np.unique(starts[:-1] // _SPLITS_PER_RUN, return_index=True)[1], len(trees.roots))
        self._runs = np.column_stack([edges[:-1], edges[1:], starts[edges[:-1]], starts[edges[1:]]])
        self._savings: np.ndarray | None = None

    def score(self, X: np.ndarray) -> np.ndarray:
        width, out = X.shape[1], pooled((len(X),), "f8")
        group = max(1, min(_MOST_TILES, _TILES_BYTES // (4 * LANES * width), -(-len(X) // LANES)))
        words = pooled((group * width + MAX_DEPTH + 3, LANES), "f4")
        tiles, stack = words[: group * width].reshape(group, width, LANES), words[group * width :]
        _score(*_cells(X), self._forest, self._steps, self._runs, tiles, stack, out)
        return out

    def explain(self, X: np.ndarray) -> np.ndarray:
        if self._savings is None:
            self._savings = step_savings(self._trees)
        return _explain(*_cells(X), self._forest, self._savings)


def _cells(X: np.ndarray) -> tuple[np.ndarray, int, bool]:
    """`X` as a flat, read-only array, so that one compilation serves both memory orders and read-only input."""
    cells = np.asarray(X).ravel("K").view()
    cells.flags.writeable = False
    return cells, len(X), X.flags.f_contiguous


@njit(nogil=True, cache=True)
def _plan_sweep(forest: _Forest) -> np.ndarray:
    """Each tree's splits, children first: (flags and column, the cut's bits or the split, two leaves' lengths)."""
    steps, at = np.empty((len(forest.cuts), 4), np.int32), len(forest.cuts)
    pending, cut_bits = np.empty(MAX_DEPTH + 2, np.int32), forest.cuts.view(np.int32)
    is_oblique = forest.weights.shape[1] > 0
    for root in forest.roots[::-1]:
        pending[0], top = root, int(root >= 0)
        while top:
            split, top, at = pending[top - 1], top - 1, at - 1
            flags = _ENDS_TREE * (split == root)
            for side in range(2):
                link = forest.records[split, 2 + side]
                steps[at, 2 + side] = ~link
                if link >= 0:
                    pending[top], top, flags = link, top + 1, flags | (_RIGHT_SPLITS if side else _LEFT_SPLITS)
            steps[at, 0] = flags | (0 if is_oblique else forest.columns[split, 0] << _FLAG_BITS)
            steps[at, 1] = split if is_oblique else cut_bits[split]
    return steps


@njit(nogil=True, cache=True, error_model="numpy")
def _load_tile(
    cells: np.ndarray, n: int, by_column: bool, start: int, scaling: np.ndarray, tile: np.ndarray, excesses: np.ndarray
) -> int:
    """Scale the rows from `start` on into tile[column, row], note each one's largest excess, and count them."""
    count, width = min(LANES, n - start), len(scaling)
    values = np.empty(LANES, cells.dtype)
    excesses[:] = 1
    for column in range(width):
        if by_column:
            for row in range(count):
                values[row] = cells[np.uint64(column * n + start + row)]
        else:
            at = np.uint64(start * width + column)
            for row in range(count):
                values[row], at = cells[at], at + np.uint64(width)
        if _FEWEST_ROWS_TO_SWEEP <= count < LANES:
            tile[column, count:] = 0  # stale bits in unused lanes could be denormals, which are slow
        center, scale = scaling[column, CENTER], scaling[column, SCALE]
        for row in range(count):
            tile[column, row] = scaled(values[row] - center, scale)
        guard_scale, guard_cap = scaling[column, GUARD_SCALE], scaling[column, GUARD_CAP]
        for row in range(count if guard_cap else 0):
            ratio = excess(values[row] - center, guard_scale, guard_cap)
            excesses[row] = ratio if ratio > excesses[row] else excesses[row]
    return count


@njit(inline="always")
def _step(
    flags: int, values: Any, cut: np.float32, left: int, right: int, lengths: Any, stack: np.ndarray, top: int
) -> Any:
    """Join a split's two sides. `lengths` holds the last finished subtree's; earlier ones wait on the stack."""
    if flags & _LEFT_SPLITS:
        if flags & _RIGHT_SPLITS:
            return lanes.branch(values, cut, lanes.load(stack, top - 1), lengths), top - 1
        return lanes.branch(values, cut, lengths, lanes.fill(right)), top
    if flags & _RIGHT_SPLITS:
        return lanes.branch(values, cut, lanes.fill(left), lengths), top
    lanes.store(stack, top, lengths)
    return lanes.branch(values, cut, lanes.fill(left), lanes.fill(right)), top + 1


@njit(nogil=True, cache=True)
def _sweep(tile: np.ndarray, forest: _Forest, steps: np.ndarray, stack: np.ndarray, totals: np.ndarray) -> None:
    """Add every tree that has a split to `totals`. Row 0 of the stack sums a few trees at a time."""
    columns, weights, cuts = forest.columns, forest.weights, forest.cuts
    cut_of, sums = steps.view(np.float32), stack[0].view(np.uint32)
    lengths, ahead, top, summed, at = lanes.fill(0), lanes.fill(0), 1, 0, 0
    lanes.store(stack, 0, lengths)
    while at < len(steps):
        flags = 0
        while not flags & _ENDS_TREE and weights.shape[1] == 0:
            here = np.uint64(at)
            flags, at = steps[here, 0], at + 1
            values = lanes.load(tile, flags >> _FLAG_BITS)
            lengths, top = _step(flags, values, cut_of[here, 1], steps[here, 2], steps[here, 3], lengths, stack, top)
        while not flags & _ENDS_TREE:
            flags, split, values = steps[at, 0], np.uint32(steps[at, 1]), lanes.fill(0)
            if columns.shape[1]:
                for term in range(weights.shape[1]):
                    values = lanes.multiply_add(weights[split, term], lanes.load(tile, columns[split, term]), values)
            elif at % 2:
                values = ahead
            else:  # two splits per pass, since a tile of wide rows does not fit in the nearest cache
                second, ahead = np.uint32(steps[min(at + 1, len(steps) - 1), 1]), lanes.fill(0)
                for term in range(weights.shape[1]):
                    column = lanes.load(tile, term)
                    values = lanes.multiply_add(weights[split, term], column, values)
                    ahead = lanes.multiply_add(weights[second, term], column, ahead)
            lengths, top = _step(flags, values, cuts[split], steps[at, 2], steps[at, 3], lengths, stack, top)
            at += 1
        lanes.store(stack, 0, lanes.add(lanes.load(stack, 0), lengths))
        top, summed = 1, summed + 1
        if summed % TREES_PER_WORD == 0 or at == len(steps):
            for row in range(LANES):
                totals[row] += sums[row]
            lanes.store(stack, 0, lanes.fill(0))


@njit(inline="always")
def _goes_right(
    tile: np.ndarray, row: int, cuts: np.ndarray, columns: np.ndarray, weights: np.ndarray, split: np.uint32
) -> np.uint32:
    if weights.shape[1] == 0:
        return np.uint32(tile[np.uint32(columns[split, 0]), row] > cuts[split])
    dot = np.float32(0)
    for term in range(weights.shape[1]):
        dot = fma(weights[split, term], tile[np.uint32(columns[split, term] if columns.shape[1] else term), row], dot)
    return np.uint32(dot > cuts[split])


@njit(nogil=True, cache=True)
def _walk(tile: np.ndarray, count: int, forest: _Forest, roots: np.ndarray, totals: np.ndarray) -> None:
    """Add each of these trees that has a split to `totals`. Rows descend by level, so that their loads overlap."""
    cuts, columns, weights = forest.cuts, forest.columns, forest.weights
    records, values = forest.records.reshape(-1), tile.reshape(-1)
    record_cuts = records.view(np.float32)
    splits, rows, ends = np.empty(LANES, np.int32), np.empty(LANES, np.uint32), np.empty(LANES, np.int32)
    for root in roots:
        if root < 0:
            continue
        for row in range(count):
            splits[row], rows[row] = root, row
        walking = np.uint64(count)
        while walking:
            kept = np.uint64(0)
            for index in range(walking):
                split, walker = np.uint32(splits[index]), rows[index]
                at = np.uint64(split) * np.uint64(4)
                if weights.shape[1]:
                    side = _goes_right(tile, walker, cuts, columns, weights, split)
                else:
                    side = np.uint32(values[np.uint64(records[at + np.uint64(1)] * LANES + walker)] > record_cuts[at])
                link = records[at + np.uint64(2) + side]
                splits[kept], rows[kept], ends[walker] = link, walker, link
                kept += np.uint64(link >= 0)
            walking = kept
        for row in range(count):
            totals[row] += ~ends[row]


@njit(inline="always")
def _log2(value: float) -> float:
    """This and `_half_to_power` are written out step by step, because maths libraries differ in the last bit."""
    mantissa, exponent = math.frexp(value)
    ratio = (2 * mantissa - 1) / (2 * mantissa + 1)
    series = 0.0
    for odd in range(25, 0, -2):
        series = fma(series, ratio * ratio, 1.0 / odd)
    return fma(series * ratio, 2 / math.log(2), exponent - 1.0)


@njit(inline="always")
def _half_to_power(power: float) -> float:
    whole = np.floor(power + 0.5)
    x, series = (whole - power) * math.log(2), 1.0
    for order in range(12, 0, -1):
        series = fma(series * x, 1.0 / order, 1.0)
    return series * np.int64((1023 - np.int64(whole)) << 52).view(np.float64)


@njit(inline="always")
def _guarded(ratio: float, row_excess: np.float32) -> float:
    return ratio / (1 + _log2(np.float64(row_excess))) if row_excess < np.inf else 0.0


@njit(inline="always")
def _unsplit_total(roots: np.ndarray) -> int:
    total = 0
    for root in roots:
        total += ~root if root < 0 else 0
    return total


@njit(nogil=True, cache=True, error_model="numpy")
def _score(
    cells: np.ndarray,
    n: int,
    by_column: bool,
    forest: _Forest,
    steps: np.ndarray,
    runs: np.ndarray,
    tiles: np.ndarray,
    stack: np.ndarray,
    out: np.ndarray,
) -> None:
    group = len(tiles)
    excesses, totals = np.empty((group, LANES), np.float32), np.empty((group, LANES), np.int64)
    counts = np.empty(group, np.int64)
    for first in range(0, n, group * LANES):
        scores = out[first : first + group * LANES]
        used = -(-len(scores) // LANES)
        for at in range(used):
            counts[at] = _load_tile(cells, n, by_column, first + at * LANES, forest.scaling, tiles[at], excesses[at])
        totals[:] = _unsplit_total(forest.roots)
        for first_tree, last_tree, first_step, last_step in runs:
            for at in range(used):
                if len(steps) and counts[at] >= _FEWEST_ROWS_TO_SWEEP:
                    _sweep(tiles[at], forest, steps[first_step:last_step], stack, totals[at])
                else:
                    _walk(tiles[at], counts[at], forest, forest.roots[first_tree:last_tree], totals[at])
        _finish(totals.reshape(-1), excesses.reshape(-1), forest.divisor, scores)


@njit(inline="always")
def _finish(totals: np.ndarray, excesses: np.ndarray, divisor: float, scores: np.ndarray) -> None:
    for row in range(len(scores)):
        scores[row] = totals[row] / divisor
    for row in range(len(scores)):
        if excesses[row] > 1:
            scores[row] = _guarded(scores[row], excesses[row])
    for row in range(len(scores)):
        scores[row] = _half_to_power(scores[row])


@njit(inline="always")
def _divide_saving(
    saving: float, tile: np.ndarray, row: int, columns: np.ndarray, weights: np.ndarray, sign: float, out: np.ndarray
) -> None:
    """Divide an oblique split's saving among the columns, by how far each pushed the row to its side."""
    pushed = 0.0
    for term in range(len(weights)):
        pushed += max(0.0, sign * weights[term] * tile[columns[term] if len(columns) else term, row])
    for term in range(len(weights)):
        column = columns[term] if len(columns) else term
        push = max(0.0, sign * weights[term] * tile[column, row])
        out[column] += saving * (push / pushed if pushed else 1 / len(weights))


@njit(nogil=True, cache=True, error_model="numpy")
def _explain(cells: np.ndarray, n: int, by_column: bool, forest: _Forest, savings: np.ndarray) -> np.ndarray:
    children, cuts, columns, weights = forest.records[:, 2:], forest.cuts, forest.columns, forest.weights
    width = len(forest.scaling)
    out, tile, excesses = np.zeros((n, width)), np.empty((width, LANES), np.float32), np.empty(LANES, np.float32)
    for start in range(0, n, LANES):
        count = _load_tile(cells, n, by_column, start, forest.scaling, tile, excesses)
        for root in forest.roots:
            for row in range(count):
                link = root
                while link >= 0:
                    split = np.uint32(link)
                    side = _goes_right(tile, row, cuts, columns, weights, split)
                    saving = savings[split, side] / forest.divisor
                    if weights.shape[1]:
                        _divide_saving(
                            saving, tile, row, columns[split], weights[split], 2.0 * side - 1, out[start + row]
                        )
                    else:
                        out[start + row, columns[split, 0]] += saving
                    link = children[split, side]
        for row in range(start, start + count):
            if excesses[row - start] > 1:
                ratio = 1 - out[row].sum()
                for column, (center, _, guard_scale, guard_cap) in enumerate(forest.scaling):
                    value = cells[column * n + row if by_column else row * width + column]
                    if excess(value - center, guard_scale, guard_cap) == excesses[row - start]:
                        out[row, column] += ratio - _guarded(ratio, excesses[row - start])
                        break
    return out
