"""Growing one tree: the one source for the CPU and the GPU.

A team of lanes grows the tree together, all taking the same branches: one lane on the CPU, a warp on the GPU.
`lowest(value)` gives the least of the lanes' values, `rank(flag)` how many earlier lanes and how many in all
raised the flag, and `sync()` makes each lane's writes visible to the others.

Both devices grow identical trees: every product that feeds a sum is exact in float64, so a GPU's fused
multiply-add rounds as the CPU does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from gpuanom.core.sampling import below, draw, fraction
from gpuanom.core.typing import Array
from gpuanom.forest.scaling import SMALLEST

# An operation that all of a team's lanes call together: `lowest`, `rank` or `sync`.
Collective = Callable[..., Any]

# The number of lanes is a constant to the compiler only once these functions are inlined.
_inlined = register_jitable(forceinline=True)

# Columns are drawn at random this many times before all are searched for one that varies.
_RANDOM_COLUMN_TRIES = 4
# A weight in this range times any scaled value is a normal float, and even the widest column gets a weight.
_SMALLEST_WEIGHT, _LARGEST_WEIGHT = 2.0**-66, 2.0**60


class Rules(NamedTuple):
    """The inputs that all trees share."""

    sample: Array  # float32 (rows, columns), scaled
    units: Array  # for `scale="none"`, each column's unit; empty to divide weights by the node's ranges
    max_depth: int
    tag_mask: int  # an axis-parallel cut carries its column in these low bits where it can


class Workspace(NamedTuple):
    """Each tree's own inputs, scratch space and outputs. The first axis of every array is the tree."""

    keys: Array  # the seed of each tree's random numbers
    pools: Array  # the columns that the tree may cut, ascending
    members: Array  # (2, sample size): rows of the sample, read from one half and partitioned into the other
    spans: Array  # for each node, its start and stop in `members`, and its depth
    ranges: Array  # for each column of the pool, its least and greatest value in the current node
    normal: Array  # the current split's weights
    links: Array  # the root's, then each split's two children
    cuts: Array
    columns: Array
    weights: Array
    split_counts: Array


@_inlined
def _column_range(
    lane: int, lanes: int, lowest: Collective, sample: Array, rows: Array, column: int
) -> tuple[np.float32, np.float32]:
    low, high = np.float32(np.inf), np.float32(-np.inf)
    for index in range(lane, len(rows), lanes):
        value = sample[np.uint32(rows[index]), np.uint32(column)]
        low = value if value < low else low
        high = value if value > high else high
    return lowest(low), -lowest(-high)


@_inlined
def _all_ranges(
    lane: int, lanes: int, lowest: Collective, sample: Array, rows: Array, pool: Array, ranges: Array
) -> int:
    """Fill `ranges` and count the columns that vary."""
    varying = 0
    for slot in range(len(pool)):
        low, high = _column_range(lane, lanes, lowest, sample, rows, pool[slot])
        ranges[slot, 0], ranges[slot, 1] = low, high
        varying += low < high
    return varying


@_inlined
def _between(low: np.float32, high: np.float32, share: float) -> np.float32:
    point = np.float32(np.float64(low) + share * np.float64(np.float32(high - low)))
    if abs(point) < SMALLEST:  # no value lies strictly between 0 and SMALLEST
        point = np.float32(SMALLEST / 2 if point >= 0 else -SMALLEST / 2)
    return point


@_inlined
def _axis_cut(low: np.float32, high: np.float32, key: np.uint64, column: int, tag_mask: int) -> np.float32:
    cut = _between(low, high, fraction(key, 0))
    tagged = (np.int64(np.float32(cut).view(np.uint32)) & ~tag_mask) | (column & tag_mask)
    for bits in (tagged, tagged + tag_mask + 1, tagged - tag_mask - 1):
        candidate = np.uint32(bits).view(np.float32)
        if low <= candidate < high:
            return candidate
    return cut if cut < high else low


@_inlined
def _axis_split(
    lane: int, lanes: int, lowest: Collective, rules: Rules, rows: Array, pool: Array, ranges: Array, key: np.uint64
) -> tuple[np.int64, np.float32]:
    """A column that varies, or -1, and a cut in it."""
    for attempt in range(_RANDOM_COLUMN_TRIES):
        column = np.int64(pool[below(key, 1 + attempt, len(pool))])
        low, high = _column_range(lane, lanes, lowest, rules.sample, rows, column)
        if low < high:
            return column, _axis_cut(low, high, key, column, rules.tag_mask)
    varying = _all_ranges(lane, lanes, lowest, rules.sample, rows, pool, ranges)
    wanted = below(key, 1 + _RANDOM_COLUMN_TRIES, max(varying, 1))
    for slot in range(len(pool)):
        if ranges[slot, 0] < ranges[slot, 1]:
            if wanted == 0:
                return np.int64(pool[slot]), _axis_cut(
                    ranges[slot, 0], ranges[slot, 1], key, pool[slot], rules.tag_mask
                )
            wanted -= 1
    return np.int64(-1), np.float32(0)


@_inlined
def _oblique_split(
    rules: Rules,
    normals: Array,
    pool: Array,
    ranges: Array,
    varying: int,
    key: np.uint64,
    columns: Array,
    weights: Array,
    normal: Array,
) -> np.float32:
    """Draw a normal into `columns`, `weights` and `normal`, and return its cut through a point of the node's box."""
    by_range = len(rules.units) == 0
    largest_unit = 0.0
    for slot in range(len(pool)):
        if not by_range and ranges[slot, 0] < ranges[slot, 1]:
            largest_unit = max(largest_unit, rules.units[pool[slot]])
    candidates = varying if by_range else len(pool)
    wanted, term, cut = min(len(weights), candidates), 0, 0.0
    normal[:] = 0
    weights[:] = 0
    columns[:] = 0
    for slot in range(len(pool)):
        low, high = ranges[slot, 0], ranges[slot, 1]
        if by_range and low == high:
            continue
        # Selection sampling, which leaves the chosen columns in order.
        chosen = wanted == candidates or below(key, 3 * slot, candidates) < wanted
        candidates -= 1
        if not chosen:
            continue
        unit = 1 / np.float64(np.float32(high - low)) if by_range else rules.units[pool[slot]] / largest_unit
        exact = normals[below(key, 3 * slot + 1, len(normals))] * min(unit, _LARGEST_WEIGHT)
        bits = np.float32(exact).view(np.uint32) >> np.uint32(16) if abs(exact) >= _SMALLEST_WEIGHT else np.uint32(0)
        at = term if len(columns) else slot
        if len(columns):
            columns[at] = pool[slot]
        weights[at], normal[at] = bits, np.uint32(bits << np.uint32(16)).view(np.float32)
        point = _between(low, high, fraction(key, 3 * slot + 2)) if low < high else low
        cut += normal[at] * np.float64(point)
        term, wanted = term + 1, wanted - 1
    return np.float32(cut)


@_inlined
def _projection(sample: Array, row: int, columns: Array, normal: Array) -> np.float32:
    dot = 0.0
    for term in range(len(normal)):
        dot += normal[term] * np.float64(sample[np.uint32(row), np.uint32(columns[term] if len(columns) else term)])
    return np.float32(dot)


@_inlined
def grow_tree(
    lane: int,
    lanes: int,
    lowest: Collective,
    rank: Collective,
    sync: Collective,
    rules: Rules,
    normals: Array | None,
    workspace: Workspace,
    tree: int,
) -> None:
    """Grow tree `tree` of `workspace` breadth first.

    `normals` holds quantiles of a Gaussian, since a GPU's log and cos differ from the host's. It is None for
    axis-parallel cuts, and Numba then leaves the oblique code out.
    """
    pool, members, spans, links = (
        workspace.pools[tree],
        workspace.members[tree],
        workspace.spans[tree],
        workspace.links[tree],
    )
    ranges, normal, cuts = workspace.ranges[tree], workspace.normal[tree], workspace.cuts[tree]
    spans[0, 0], spans[0, 1], spans[0, 2] = 0, members.shape[1], 0
    node, splits = 0, 0
    while node <= 2 * splits:
        sync()
        start, stop, depth = spans[node, 0], spans[node, 1], spans[node, 2]
        rows, key = members[depth % 2, start:stop], draw(workspace.keys[tree], node)
        found = stop - start > 1 and depth < rules.max_depth
        if normals is None:
            if found:
                column, cut = _axis_split(lane, lanes, lowest, rules, rows, pool, ranges, key)
                found = column >= 0
                if found:
                    workspace.columns[tree, splits, 0], cuts[splits] = column, cut
        elif found:
            varying = _all_ranges(lane, lanes, lowest, rules.sample, rows, pool, ranges)
            found = varying > 0
            if found and lane == 0:
                columns, weights = workspace.columns[tree, splits], workspace.weights[tree, splits]
                cuts[splits] = _oblique_split(rules, normals, pool, ranges, varying, key, columns, weights, normal)
        links[node] = splits if found else ~(stop - start)
        node += 1
        if not found:
            continue
        sync()
        left, right = np.int64(start), np.int64(stop)
        partitioned, columns, cut = members[(depth + 1) % 2], workspace.columns[tree, splits], cuts[splits]
        # Marking first and moving after lets the loads of many rows overlap.
        for index in range(lane, len(rows), lanes):
            if normals is None:
                value = rules.sample[np.uint32(rows[index]), np.uint32(columns[0])]
            else:
                value = _projection(rules.sample, rows[index], columns, normal)
            rows[index] ^= -np.int32(value > cut)
        for first in range(0, len(rows), lanes):
            active = max(1, min(lanes, len(rows) - first))  # the 1 shows the compiler that a single lane is active
            marked = rows[np.uint32(first + lane)] if lane < active else np.int32(0)
            before, total = rank(marked < 0)
            if lane < active:
                place = left + lane - before + (marked < 0) * (right - 1 - left - lane)
                partitioned[np.uint32(place)] = marked ^ (marked >> 31)
            left, right = left + active - total, right - total
        child = 2 * splits + 1
        spans[child, 0], spans[child, 1], spans[child, 2] = start, left, depth + 1
        spans[child + 1, 0], spans[child + 1, 1], spans[child + 1, 2] = left, stop, depth + 1
        splits += 1
    workspace.split_counts[tree] = splits
