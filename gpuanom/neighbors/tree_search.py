"""Exact k-NN through the tree."""

import numpy as np
from numba import njit

from gpuanom.device import Device
from gpuanom.neighbors.index import Index, Queries
from gpuanom.neighbors.launch import launch
from gpuanom.neighbors.simd import leaf_distances, lowest_bit
from gpuanom.neighbors.tree import LEAF
from gpuanom.neighbors.walk import (
    box_distance,
    close_list,
    descend,
    load_query,
    move_on,
    offer,
    open_list,
    start_walk,
)
from gpuanom.typing import Array

# The lengths of list that a GPU thread can keep in registers, by bytes a distance.
_SLOTS = {4: (8, 16, 20, 24, 32, 48, 64, 100), 8: (8, 16, 20, 24, 32, 52)}


def search_tree(index: Index, queries: Queries, distances: Array, positions: Array, device: Device) -> None:
    tree, (count, k) = index.tree(device), distances.shape
    macros = tree.macros | {"SLOTS": next((slots for slots in _SLOTS[distances.itemsize] if slots >= k), 0)}
    arguments = *tree.walk_arguments, queries.packed, queries.homes, queries.skips, k, distances, positions
    launch(device, nearest_in_tree, count, *arguments, macros=macros, grain=128, manhattan=index.space.manhattan)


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
    manhattan: bool,
) -> None:
    query, measured = np.empty(leaves.shape[1], leaves.dtype), np.empty(LEAF, leaves.dtype)
    for row in range(start, stop):
        load_query(queries, row, query)
        bound = open_list(distances, positions, row)
        node, pending = start_walk(first_leaf, homes[row])
        while node:
            if box_distance(boxes, node, query, manhattan) <= bound:
                if node < first_leaf:
                    node, pending = descend(boxes, first_leaf, node, pending, query, manhattan)
                    continue
                close = leaf_distances(leaves, node - first_leaf, query, manhattan, bound, measured)
                while close:
                    point = lowest_bit(close)
                    close &= close - 1
                    position = (node - first_leaf) * LEAF + point
                    if position != skips[row]:
                        bound = offer(distances, positions, row, measured[point], position)
            node, pending = move_on(node, pending)
        close_list(distances, positions, row)
