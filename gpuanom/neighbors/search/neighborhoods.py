"""Summaries of each query's neighbours, each counted as often as its row repeats.

The other repeats of the point that a search skipped are neighbours at distance 0.
"""

from numba import njit

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.device.launch import launch
from gpuanom.neighbors.search.nearest import Neighbors


def mean_over(found: Neighbors, skips: Array, repeats: Array, values: Array, reach: bool, device: Device) -> Array:
    """The mean of the neighbours' `values`; under `reach`, of each value or the distance to it if that is more."""
    count, k = found.positions.shape
    means, macros = device.xp.empty(count), {"real": found.distances.dtype}
    arguments = *found, k, skips, repeats, values, reach, means
    launch(device, neighbor_means, count, *arguments, file="neighborhoods", macros=macros)
    return means


def row_distances(found: Neighbors, skips: Array, repeats: Array, wanted: int, device: Device) -> tuple[Array, Array]:
    """The mean and the largest distance to the `wanted` nearest rows."""
    (count, k), dtype = found.positions.shape, found.distances.dtype
    means, largest = device.xp.empty(count), device.xp.empty(count, dtype)
    arguments = *found, k, skips, repeats, wanted, means, largest
    launch(device, nearest_rows, count, *arguments, file="neighborhoods", macros={"real": dtype})
    return means, largest


@njit(nogil=True, cache=True, error_model="numpy")
def neighbor_means(
    start: int,
    stop: int,
    distances: Array,
    positions: Array,
    k: int,
    skips: Array,
    repeats: Array,
    values: Array,
    reach: bool,
    means: Array,
) -> None:
    for row in range(start, stop):
        weight = total = 0.0
        if skips[row] >= 0:
            weight = repeats[skips[row]] - 1.0
            total = weight * values[skips[row]]
        for slot in range(k):
            position = positions[row, slot]
            weight += repeats[position]
            total += repeats[position] * (max(values[position], distances[row, slot]) if reach else values[position])
        means[row] = total / weight


@njit(nogil=True, cache=True)
def nearest_rows(
    start: int,
    stop: int,
    distances: Array,
    positions: Array,
    k: int,
    skips: Array,
    repeats: Array,
    wanted: int,
    means: Array,
    largest: Array,
) -> None:
    for row in range(start, stop):
        missing = wanted - (0 if skips[row] < 0 else repeats[skips[row]] - 1)
        total = last = 0.0
        for slot in range(k):
            if missing <= 0:
                break
            taken = min(repeats[positions[row, slot]], missing)
            last = distances[row, slot]
            total += last * taken
            missing -= taken
        means[row], largest[row] = total / wanted, last
