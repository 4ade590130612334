"""The k-d tree: points in tree order, 32 to a leaf, under a complete binary tree of boxes.

The root is node 1 and the children of n are 2n and 2n + 1. Leaves fill from the left, so the points of a node are a
run of the array, and any order of the points makes a correct tree. A good order makes one that prunes.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from gpuanom.core.threads import parallel_ranges
from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu
from gpuanom.device.launch import launch

LEAF = 32
_SAMPLES = 64


class Tree(NamedTuple):
    points: Array  # (points, columns)
    repeats: Array  # (points,) how many fitted rows each one stands for
    leaves: Array  # (leaves, columns, LEAF), padded with infinity
    boxes: Array  # (nodes, 2, columns): lows and negated highs, infinite for an empty node

    @classmethod
    def over(cls, points: Array, repeats: Array, device: Device) -> "Tree":
        leaves = pack(points, device)
        lows, highs = leaves.min(axis=2), leaves.max(axis=2)
        highs[-1] = points[(len(leaves) - 1) * LEAF :].max(axis=0)
        return cls(points, repeats, leaves, node_minima(device.xp.stack([lows, -highs], axis=1), np.inf, device))

    @property
    def first_leaf(self) -> int:
        return len(self.boxes) // 2

    @property
    def macros(self) -> dict[str, Any]:
        return {"real": self.points.dtype, "COLUMNS": self.points.shape[1]}

    @property
    def walk_arguments(self) -> tuple[Array, Array, int]:
        return self.leaves, self.boxes, self.first_leaf


def padded(values: Array, multiple: int, fill: float, device: Device) -> Array:
    """A copy of `values`, lengthened to a multiple of `multiple`."""
    longer = device.xp.empty((-(-len(values) // multiple) * multiple, *values.shape[1:]), values.dtype)
    longer[: len(values)], longer[len(values) :] = values, fill
    return longer


def pack(points: Array, device: Device) -> Array:
    """Rows in leaves, a column at a time, which is how both SIMD lanes and warps want them."""
    leaves = padded(points, LEAF, np.inf, device).reshape(-1, LEAF, points.shape[1])
    return device.xp.ascontiguousarray(leaves.transpose(0, 2, 1))


def node_minima(by_leaf: Array, empty: float, device: Device) -> Array:
    """For every node, the least of its leaves' values."""
    width = 1 << (len(by_leaf) - 1).bit_length()
    nodes = device.xp.full((2 * width, *by_leaf.shape[1:]), empty, by_leaf.dtype)
    nodes[width : width + len(by_leaf)] = by_leaf
    while width > 1:
        device.xp.minimum(nodes[width : 2 * width : 2], nodes[width + 1 : 2 * width : 2], out=nodes[width // 2 : width])
        width //= 2
    return nodes


def tree_order(points: Array, device: Device) -> Array:
    """The order that makes a k-d tree of `points`: the same on every device."""
    xp, (count, width) = device.xp, points.shape
    options: dict[str, Any] = {"file": "tree_order", "macros": {"real": points.dtype}}
    order, keys = xp.arange(count, dtype="i4"), xp.empty(count, "i8")
    levels = ((count - 1) // LEAF).bit_length()
    while levels:
        shift = levels + LEAF.bit_length() - 1
        columns = xp.empty(((count - 1) >> shift) + 1, "i4")
        launch(device, split_columns, len(columns), points, width, order, count, shift, columns, grain=256, **options)
        launch(device, split_keys, count, points, width, order, shift, columns, keys, grain=1 << 15, **options)
        if isinstance(device, Gpu):
            keys.sort()
        else:
            parallel_ranges(lambda start, stop: keys[start:stop].sort(), count, max(1 << shift, 1 << 14))
        order = order[(keys >> (32 + shift) << shift) | (keys & ((1 << shift) - 1))]
        # With few columns each is cut several times anyway, and one sort serves all of its cuts.
        levels -= max(1, levels // max(width, 3))
    return order


@njit(nogil=True, cache=True)
def split_columns(
    start: int, stop: int, points: Array, width: int, order: Array, total: int, shift: int, columns: Array
) -> None:
    rows = np.empty(_SAMPLES, np.int64)
    for node in range(start, stop):
        first = node << shift
        for i in range(_SAMPLES):
            rows[i] = order[first + min(1 << shift, total - first) * i // _SAMPLES]
        widest = -1.0
        for column in range(width):
            mean = spread = 0.0
            for i in range(_SAMPLES):
                mean += points[rows[i], column]
            mean /= _SAMPLES
            for i in range(_SAMPLES):
                spread += abs(points[rows[i], column] - mean)
            if spread > widest:
                widest, columns[node] = spread, column


@njit(nogil=True, cache=True)
def split_keys(
    start: int, stop: int, points: Array, width: int, order: Array, shift: int, columns: Array, keys: Array
) -> None:
    for place in range(start, stop):
        first, column = place >> shift << shift, columns[place >> shift]
        middle = (first + min(first + (1 << shift), len(order))) >> 1
        value = np.float64(np.float64(points[order[place], column]) - points[order[middle], column])
        high = value.view(np.int64) >> 32
        keys[place] = first << 32 | (~high if high < 0 else high + (1 << 31)) << shift | (place - first)
