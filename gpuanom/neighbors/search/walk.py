"""The CPU's side of kernels/neighbors/{distance,walk,lists}.cuh: distances, the traversal and a query's list."""

from typing import Any

import numpy as np
from numba import njit

from gpuanom.core.typing import Array
from gpuanom.neighbors.search.simd import distance_to_box, lowest_bit
from gpuanom.neighbors.search.tree import LEAF

# Beyond this length a heap is quicker than a sorted list.
_LONGEST_SORTED = 128

# `njit` for a function that allocates nothing. Counting references to shared arrays would make threads queue.
_INLINED: dict[str, Any] = {"nogil": True, "error_model": "numpy", "forceinline": True, "_nrt": False}
inlined = njit(**_INLINED)


@inlined
def farthest(like: Array) -> float:
    """A finite bound beyond every distance, which padding and empty boxes still exceed."""
    return 3e38 if like.itemsize == 4 else 1e308


@inlined
def load_query(packed: Array, row: int, query: Array) -> None:
    for column in range(len(query)):
        query[column] = packed[row // LEAF, column, row % LEAF]


@inlined
def box_distance(boxes: Array, node: int, query: Array, norm: int) -> float:
    """At most the reduced distance to any point in the box. The factor covers the difference in rounding."""
    return distance_to_box(boxes, node, query, norm) * (1 - (len(query) + 2) * 2.0**-22)


@inlined
def start_walk(first_leaf: int, leaf: int) -> tuple[int, int]:
    """A walk is the current node and a mask. Bit i is set if the sibling of the node i levels up is still to visit."""
    return first_leaf + leaf, first_leaf - 1


@inlined
def descend(boxes: Array, first_leaf: int, node: int, pending: int, query: Array, norm: int) -> tuple[int, int]:
    child = 2 * node
    if node < first_leaf // 4:
        child += box_distance(boxes, child + 1, query, norm) < box_distance(boxes, child, query, norm)
    return child, pending << 1 | 1


@inlined
def move_on(node: int, pending: int) -> tuple[int, int]:
    """The next node that is not under this one; 0 at the end."""
    if not pending:
        return 0, 0
    up = lowest_bit(pending)
    return (node >> up) ^ 1, (pending >> up) ^ 1


@inlined
def _before(distance: float, position: int, other_distance: float, other_position: int) -> bool:
    return distance < other_distance or (distance == other_distance and position < other_position)


@inlined
def open_list(distances: Array, positions: Array, row: int) -> float:
    for slot in range(distances.shape[1]):
        distances[row, slot], positions[row, slot] = farthest(distances), 0
    return distances[row, 0]


@inlined
def _replace_worst(distances: Array, positions: Array, row: int, size: int, distance: float, position: int) -> None:
    slot, child = 0, 1
    while child < size:
        other = min(child + 1, size - 1)
        child += _before(distances[row, child], positions[row, child], distances[row, other], positions[row, other])
        if not _before(distance, position, distances[row, child], positions[row, child]):
            break
        distances[row, slot], positions[row, slot] = distances[row, child], positions[row, child]
        slot, child = child, 2 * child + 1
    distances[row, slot], positions[row, slot] = distance, position


@inlined
def offer(distances: Array, positions: Array, row: int, distance: float, position: int) -> float:
    """Put a point in the row's list if it belongs there. Returns the distance that the next must not exceed."""
    k = distances.shape[1]
    worst = k - 1 if k <= _LONGEST_SORTED else 0
    if _before(distance, position, distances[row, worst], positions[row, worst]):
        if k > _LONGEST_SORTED:
            _replace_worst(distances, positions, row, k, distance, position)
        else:
            # Unsigned, so that Numba does not test each index for being negative.
            own, slot, one = np.uint64(row), np.uint64(worst), np.uint64(1)
            while slot and _before(distance, position, distances[own, slot - one], positions[own, slot - one]):
                distances[own, slot], positions[own, slot] = distances[own, slot - one], positions[own, slot - one]
                slot -= one
            distances[own, slot], positions[own, slot] = distance, position
    return distances[row, worst]


@inlined
def close_list(distances: Array, positions: Array, row: int) -> None:
    if distances.shape[1] > _LONGEST_SORTED:
        for size in range(distances.shape[1] - 1, 0, -1):
            distance, position = distances[row, size], positions[row, size]
            distances[row, size], positions[row, size] = distances[row, 0], positions[row, 0]
            _replace_worst(distances, positions, row, size, distance, position)
