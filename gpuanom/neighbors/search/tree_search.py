"""Exact k-NN through the tree."""

import numpy as np
from numba import njit

from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu
from gpuanom.device.launch import launch
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.simd import leaf_distances, lowest_bit
from gpuanom.neighbors.search.tree import LEAF
from gpuanom.neighbors.search.walk import (
    box_distance,
    close_list,
    descend,
    load_query,
    move_on,
    offer,
    open_list,
    start_walk,
)

# The list lengths that a GPU thread can keep in registers, for 4-byte and for 8-byte distances.
_SLOTS = {4: (8, 16, 20, 24, 32, 48, 64), 8: (8, 16, 20, 24, 32, 52)}
_BUFFER_BYTES_PER_BLOCK = 1 << 15


def search_tree(index: Index, queries: Queries, distances: Array, positions: Array, device: Device) -> None:
    tree, (count, k), norm = index.tree(device), distances.shape, index.space.norm
    arguments = *tree.walk_arguments, queries.packed, queries.homes, queries.skips, k, distances, positions
    slots = next((slots for slots in _SLOTS[distances.itemsize] if slots >= k), 0)
    capacity = 1 << (k + max(LEAF, k // 2) - 1).bit_length()
    buffer_bytes = capacity * 2 * distances.itemsize
    if isinstance(device, Gpu) and not slots and buffer_bytes <= device.shared_bytes:
        file, name = "neighbors/many_nearest_in_tree.cu", "many_nearest_in_tree"
        warps = min(4, max(1, _BUFFER_BYTES_PER_BLOCK // buffer_bytes))
        kernel = device.kernel(file, name, **tree.macros, NORM=norm)
        kernel(-(-count // warps), 32 * warps, count, *arguments, capacity, shared=warps * buffer_bytes)
    else:
        macros = tree.macros | {"SLOTS": slots}
        launch(device, nearest_in_tree, count, *arguments, macros=macros, grain=128, norm=norm)


@njit(nogil=True, cache=True)
def nearest_in_tree(
    start: int,
    stop: int,
    leaves: Array,
    boxes: Array,
    first_leaf: int,
    queries: Array,
    homes: Array,
    skips: Array,
    k: int,
    distances: Array,
    positions: Array,
    norm: int,
) -> None:
    query, measured = np.empty(leaves.shape[1], leaves.dtype), np.empty(LEAF, leaves.dtype)
    for row in range(start, stop):
        load_query(queries, row, query)
        bound = open_list(distances, positions, row)
        node, pending = start_walk(first_leaf, homes[row])
        while node:
            if box_distance(boxes, node, query, norm) <= bound:
                if node < first_leaf:
                    node, pending = descend(boxes, first_leaf, node, pending, query, norm)
                    continue
                close = leaf_distances(leaves, node - first_leaf, query, norm, bound, measured)
                while close:
                    point = lowest_bit(close)
                    close &= close - 1
                    position = (node - first_leaf) * LEAF + point
                    if position != skips[row]:
                        bound = offer(distances, positions, row, measured[point], position)
            node, pending = move_on(node, pending)
        close_list(distances, positions, row)
