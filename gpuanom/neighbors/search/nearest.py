"""Exact k-NN. Every algorithm finds the same neighbours at the same distances, so the choice is only about speed."""

from typing import NamedTuple

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu, to_host
from gpuanom.neighbors.search.cuml_search import cuml_works, search_cuml
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.space import EUCLIDEAN
from gpuanom.neighbors.search.tensor_tiles import has_tensor_cores
from gpuanom.neighbors.search.tile_search import search_tiles
from gpuanom.neighbors.search.tree import LEAF
from gpuanom.neighbors.search.tree_search import search_tree

ALGORITHMS = ("auto", "tree", "brute", "cuml")

_ALWAYS_TREE_COLUMNS = 8
# For a smaller index, a trial to choose the algorithm would take longer than the search.
FEWEST_POINTS_TO_TRY = 8192
_TRIED_LEAVES, _TRIED_BOXES = 8, 128


class Neighbors(NamedTuple):
    """Each query's nearest distinct points, nearest first; equal distances go by position."""

    distances: Array
    positions: Array


def nearest(index: Index, queries: Queries, k: int, algorithm: str, device: Device) -> Neighbors:
    """The k nearest, at distances in the units of `Space.distances`. The index must hold k besides a query's skip."""
    found = nearest_reduced(index, queries, k, algorithm, device)
    return Neighbors(index.space.distances(found.distances, device), found.positions)


def nearest_reduced(index: Index, queries: Queries, k: int, algorithm: str, device: Device) -> Neighbors:
    """As `nearest`, with distances as the kernels compute them: squared, if the norm is Euclidean."""
    shape = len(queries.points), k
    found = Neighbors(device.xp.empty(shape, index.space.dtype), device.xp.empty(shape, "i4"))
    if not found.positions.size:
        return found
    if algorithm == "auto":
        algorithm = index.cached(device, ("algorithm", k), lambda: _quickest_algorithm(index, k, device))
    if algorithm == "cuml":
        uncertain = search_cuml(index, queries, *found, device)
        again = nearest_reduced(index, queries.take(uncertain, device), k, "brute", device)
        found.distances[uncertain], found.positions[uncertain] = again
    elif algorithm == "brute" and _has_product(index, device):
        search_tiles(index, queries, *found, device)
    else:
        # Where it prunes nothing, the walk is a tiled search by direct differences.
        order = queries.isolated_first(device)
        search_tree(index, queries if order is None else queries.take(order, device), *found, device)
        if order is not None:
            found.distances[order], found.positions[order] = found.distances.copy(), found.positions.copy()
    return found


def _has_product(index: Index, device: Device) -> bool:
    return index.space.norm == EUCLIDEAN and (has_tensor_cores(device) or not isinstance(device, Gpu))


def _quickest_algorithm(index: Index, k: int, device: Device) -> str:
    columns, on_gpu = index.points.shape[1], isinstance(device, Gpu)
    if columns <= _ALWAYS_TREE_COLUMNS or index.space.norm != EUCLIDEAN:
        return "tree"
    # The time of the product over all pairs, as a share of the time of direct differences over all pairs.
    product_share = 0.03 + 1.2 / columns if on_gpu else 0.2 + 1.5 / columns
    if len(index) < FEWEST_POINTS_TO_TRY:
        prunes = columns <= 2 * _ALWAYS_TREE_COLUMNS
    else:
        prunes = visited_share(index, k, 0, device) < product_share
    return "tree" if prunes else "cuml" if on_gpu and cuml_works() else "brute"


def visited_share(index: Index, k: int, beyond: float, device: Device) -> float:
    """The share of the leaves that a walk would visit, judged from a few leaves of queries.

    Each query looks as far as the squared distance of its k-th neighbour, plus `beyond`.
    """
    tree, full_leaves = index.tree(device), len(index) // LEAF

    def spaced(count: int) -> np.ndarray:
        return (2 * np.arange(count) + 1) * full_leaves // (2 * count)

    queries = index.chosen_queries((spaced(_TRIED_LEAVES)[:, None] * LEAF + np.arange(LEAF)).ravel(), device)
    bounds = nearest_reduced(index, queries, min(k, len(index) - 1), "brute", device).distances[:, -1:] + beyond
    boxes, visits = tree.boxes[device.put(tree.first_leaf + spaced(_TRIED_BOXES))], []
    for start in range(0, len(bounds), LEAF):
        points = queries.points[start : start + LEAF, None]
        gaps = device.xp.maximum(boxes[:, 0] - points, boxes[:, 1] + points).clip(0, None)
        wanted = (gaps * gaps).sum(axis=2) <= bounds[start : start + LEAF]
        # A warp visits what any of its lanes wants.
        visits.append(wanted.any(axis=0) if isinstance(device, Gpu) else wanted.ravel())
    return float(to_host(device.xp.concatenate(visits)).mean())
