"""Weighted sums of a density kernel over the tree, pruned to a relative error."""

import math

import numpy as np
from numba import njit

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.device.launch import launch
from gpuanom.neighbors.density.kernel_shapes import EPANECHNIKOV, EXPONENTIAL, GAUSSIAN, KERNELS, LINEAR, TOPHAT
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.simd import leaf_distances, leaf_sum, multiply_add
from gpuanom.neighbors.search.space import EUCLIDEAN
from gpuanom.neighbors.search.tree import LEAF
from gpuanom.neighbors.search.walk import (
    box_distance,
    descend,
    farthest,
    inlined,
    load_query,
    move_on,
    start_walk,
)

ROWS_PER_THREAD = 2
_THREADS = 128
_LOG2_E = math.log2(math.e)
_EXP2_SERIES = tuple(math.log(2) ** power / math.factorial(power) for power in range(11, -1, -1))


def log_sums(
    index: Index, weights: Array, queries: Queries, kernel: str, bandwidth: float, rtol: float, device: Device
) -> Array:
    """The log of each query's sum of weight times kernel. `weights` add up to 1, and are padded like the leaves."""
    tree = index.tree(device)
    xp, count, shape, kind = device.xp, len(queries.points), KERNELS.index(kernel), np.finfo(tree.points.dtype)
    order = queries.isolated_first(device)
    queries = queries if order is None else queries.take(order, device)
    largest, inverse = float(kind.max) / 16, 1 / bandwidth
    rate = {GAUSSIAN: inverse * inverse * _LOG2_E / 2, EXPONENTIAL: inverse * _LOG2_E}.get(shape, inverse * inverse)
    reach = min(max(bandwidth * bandwidth, float(kind.tiny)), largest) if shape >= TOPHAT else largest
    totals, shifts = xp.empty(count), xp.empty(count)
    arguments = (
        *(*tree.walk_arguments, weights, queries.packed, queries.homes, queries.skips),
        *(min(max(rate, float(kind.tiny)), largest), reach, math.log2(rtol) if rtol else -math.inf, totals, shifts),
    )
    macros, block = tree.macros | {"ROWS": ROWS_PER_THREAD}, (_THREADS, _THREADS * ROWS_PER_THREAD)
    launch(
        device, kernel_sums, count, *arguments, macros=macros, block=block, grain=32, shape=shape, norm=index.space.norm
    )
    sums = xp.log(totals)
    if shape < TOPHAT:
        sums -= shifts * inverse * (inverse / 2) if shape == GAUSSIAN else shifts * inverse
    if order is not None:
        sums[order] = sums.copy()
    return sums


@inlined
def _exp2(power: float) -> float:
    """For powers up to 0, to 1e-14, and never quite 0. Unlike the library's, it can be vectorised."""
    power = power if power > -1000.0 else -1000.0
    whole = np.rint(power)
    value = 0.0
    for coefficient in _EXP2_SERIES:
        value = multiply_add(value, power - whole, coefficient)
    return value * np.int64(np.int64(np.int32(whole) + 1023) << 52).view(np.float64)


@inlined
def _tail_sum(falloffs: Array, weights: Array, leaf: int, shift: float, rate: float, terms: Array) -> float:
    for point in range(len(falloffs)):
        terms[point] = weights[np.uint64(leaf * LEAF + point)] * _exp2((shift - falloffs[point]) * rate)
    return leaf_sum(terms)


@inlined
def _compact_sum(squares: Array, weights: Array, leaf: int, rate: float, reach: float, shape: int) -> float:
    total = 0.0
    for point in range(LEAF):
        if squares[point] < reach:
            ratio, value = min(squares[point] * rate, 1.0), 1.0
            if shape == EPANECHNIKOV:
                value = 1 - ratio
            elif shape != TOPHAT:
                value = 1 - math.sqrt(ratio) if shape == LINEAR else math.cos(math.pi / 2 * math.sqrt(ratio))
            total += weights[leaf * LEAF + point] * value
    return total


@njit(nogil=True, cache=True, error_model="numpy")
def kernel_sums(
    start: int,
    stop: int,
    leaves: Array,
    boxes: Array,
    first_leaf: int,
    weights: Array,
    queries: Array,
    homes: Array,
    skips: Array,
    rate: float,
    reach: float,
    log_tolerance: float,
    totals: Array,
    shifts: Array,
    shape: int,
    norm: int,
) -> None:
    query, falloffs = np.empty(leaves.shape[1], leaves.dtype), np.empty(LEAF, leaves.dtype)
    terms = np.empty(LEAF)
    for row in range(start, stop):
        load_query(queries, row, query)
        total, shift, bound, tightened_at = 0.0, farthest(leaves), reach, 0.0
        node, pending = start_walk(first_leaf, homes[row])
        while node:
            # The kernels and the bound take squared distances under every norm.
            gap = box_distance(boxes, node, query, norm)
            if (gap if norm == EUCLIDEAN else gap * gap) <= bound:
                if node < first_leaf:
                    node, pending = descend(boxes, first_leaf, node, pending, query, norm)
                    continue
                leaf = node - first_leaf
                if not leaf_distances(leaves, leaf, query, norm, bound if norm == EUCLIDEAN else np.inf, falloffs):
                    node, pending = move_on(node, pending)
                    continue
                if norm != EUCLIDEAN:
                    for point in range(len(falloffs)):
                        falloffs[point] *= falloffs[point]
                if skips[row] // LEAF == leaf:
                    falloffs[skips[row] % LEAF] = np.inf
                if shape >= TOPHAT:
                    total += _compact_sum(falloffs, weights, leaf, rate, reach, shape)
                else:
                    nearer = False
                    for point in range(len(falloffs)):
                        if shape == EXPONENTIAL:
                            falloffs[point] = math.sqrt(falloffs[point])
                        nearer |= falloffs[point] < shift
                    if nearer:
                        least = falloffs.min()
                        total, shift, tightened_at = total * _exp2((least - shift) * rate), least, 0.0
                    total += _tail_sum(falloffs, weights, leaf, shift, rate, terms)
                    if total > 1.25 * tightened_at:
                        # The weights add up to 1, so all beyond the bound adds at most the tolerance times the sum.
                        falloff = (shift + max(-log_tolerance - math.log2(total), 0.0) / rate) * 1.000001
                        bound, tightened_at = min(bound, falloff * falloff if shape == EXPONENTIAL else falloff), total
            node, pending = move_on(node, pending)
        totals[row], shifts[row] = total if shape >= TOPHAT or shift < farthest(leaves) else 0.0, shift
