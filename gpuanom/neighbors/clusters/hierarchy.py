"""HDBSCAN's hierarchy of clusters, from the spanning tree. A level is a distance, the inverse of the paper's lambda.

Edges of equal weight act at once: a cluster that would form and end at one level is dissolved, so the order of such
edges, and with it the order of the rows, makes no difference.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from gpuanom.core.typing import Array
from gpuanom.neighbors.clusters.spanning_tree import find_root
from gpuanom.neighbors.search.walk import inlined

# The columns of a component's record, which share a cache line.
_PARENT, _SIZE, _CLUSTER, _NEXT = range(4)


class Hierarchy(NamedTuple):
    """Clusters are numbered children first; the last is the root, and is its own parent."""

    parents: Array  # of each cluster
    ends: Array  # the level at which each cluster merges into its parent; infinite for the root
    clusters: Array  # the first cluster that each point joins as the level rises
    levels: Array  # the level at which it does


@inlined
def _absorb(records: Array, root: int, cluster: int, level: float, clusters: Array, levels: Array) -> None:
    """The points of a small component, which form a ring, join a cluster."""
    point = root
    while True:
        clusters[point], levels[point] = cluster, level
        point = records[point, _NEXT]
        if point == root:
            return


def build_hierarchy(sources: Array, targets: Array, weights: Array, repeats: Array, min_size: int) -> Hierarchy:
    """Edges come lightest first. `min_size` is at most the number of rows."""
    count = len(repeats)
    capacity = 2 * min(count, int(repeats.sum()) // min_size) + 1
    out = Hierarchy(np.empty(capacity, np.int32), np.empty(capacity), np.empty(count, np.int32), np.empty(count))
    real = _fill_hierarchy(sources, targets, weights, repeats, min_size, out)
    return out._replace(parents=out.parents[:real].copy(), ends=out.ends[:real].copy())


@njit(nogil=True, cache=True)
def _fill_hierarchy(
    sources: Array, targets: Array, weights: Array, repeats: Array, min_size: int, out: Hierarchy
) -> int:
    """Returns the number of clusters."""
    real_parents, real_ends, clusters, levels = out
    count, capacity = len(repeats), len(real_parents)
    parents, is_leaf = np.arange(capacity, dtype=np.int32), np.ones(capacity, np.bool_)
    starts, ends, made = np.zeros(capacity), np.full(capacity, np.inf), 0
    records = np.empty((count, 4), np.int32)
    for point in range(count):
        records[point, _PARENT] = records[point, _NEXT] = point
        records[point, _SIZE], records[point, _CLUSTER] = repeats[point], -1
        if repeats[point] >= min_size:
            # A block of repeats is a cluster by itself, and nothing joins it before its core distance.
            records[point, _CLUSTER], clusters[point], levels[point], starts[made] = made, made, 0, -1
            made += 1
    links = records[:, _PARENT]
    for edge in range(len(weights)):
        large, small, level = find_root(links, sources[edge]), find_root(links, targets[edge]), weights[edge]
        if records[large, _SIZE] < records[small, _SIZE]:
            large, small = small, large
        links[small] = large
        records[large, _SIZE] += records[small, _SIZE]
        kept, other = records[large, _CLUSTER], records[small, _CLUSTER]
        if other < 0 <= kept:
            _absorb(records, small, kept, level, clusters, levels)
        elif other < 0:
            records[large, _NEXT], records[small, _NEXT] = records[small, _NEXT], records[large, _NEXT]
            if records[large, _SIZE] >= min_size:
                _absorb(records, large, made, level, clusters, levels)
                records[large, _CLUSTER], starts[made] = made, level
                made += 1
        else:
            # A leaf formed at this very level is only loose points; a parent formed at it takes more children.
            kept_is_new, other_is_new = starts[kept] == level, starts[other] == level
            if other_is_new and is_leaf[other]:
                parents[other], ends[other] = kept, level
            elif kept_is_new and is_leaf[kept]:
                parents[kept], ends[kept], records[large, _CLUSTER] = other, level, other
            elif kept_is_new:
                parents[other], ends[other] = kept, level
            elif other_is_new:
                parents[kept], ends[kept], records[large, _CLUSTER] = other, level, other
            else:
                parents[kept] = parents[other] = records[large, _CLUSTER] = made
                ends[kept] = ends[other] = starts[made] = level
                is_leaf[made] = False
                made += 1
    numbers, real = np.empty(made, np.int32), 0
    for cluster in range(made):
        numbers[cluster] = real
        real += starts[cluster] != ends[cluster]
    for cluster in range(made):
        if starts[cluster] != ends[cluster]:
            parent = _ancestor_at(parents, ends, cluster, ends[cluster])
            real_parents[numbers[cluster]], real_ends[numbers[cluster]] = numbers[parent], ends[cluster]
    for point in range(count):
        clusters[point] = numbers[_ancestor_at(parents, ends, clusters[point], levels[point])]
    return real


@inlined
def _ancestor_at(parents: Array, ends: Array, cluster: int, level: float) -> int:
    while ends[cluster] == level and parents[cluster] != cluster:
        cluster = parents[cluster]
    return cluster


@njit(nogil=True, cache=True, error_model="numpy")
def summarise(hierarchy: Hierarchy, resolutions: Array, repeats: Array, labels: Array) -> Array:
    """The lowest level within each cluster. Fills in each point's label, by excess of mass; -1 is noise.

    No point counts as denser than its resolution, which keeps a block of repeats from being infinitely dense.
    """
    parents, ends, clusters, levels = hierarchy
    root = len(parents) - 1
    lowest, stability, sizes = np.full(root + 1, np.inf), np.zeros(root + 1), np.zeros(root + 1)
    for point in range(len(clusters)):
        cluster, level = clusters[point], max(levels[point], resolutions[point])
        lowest[cluster] = min(lowest[cluster], level)
        stability[cluster] += repeats[point] * max(1 / level - 1 / ends[cluster], 0.0)
        sizes[cluster] += repeats[point]
    below, chosen = np.zeros(root + 1), np.full(root + 1, -1, np.int32)
    for cluster in range(root):
        parent = parents[cluster]
        lowest[parent] = min(lowest[parent], lowest[cluster])
        sizes[parent] += sizes[cluster]
        stability[parent] += sizes[cluster] * (1 / ends[cluster] - 1 / ends[parent])
        below[parent] += max(stability[cluster], below[cluster])
    for cluster in range(root - 1, -1, -1):
        inherited = chosen[parents[cluster]]
        chosen[cluster] = cluster if inherited < 0 and stability[cluster] >= below[cluster] else inherited
    # Numbered by first point, since the clusters' own numbers depend on the order of equal edges.
    names, named = np.full(root + 1, -1, np.int32), 0
    for point in range(len(clusters)):
        cluster, labels[point] = chosen[clusters[point]], -1
        if cluster >= 0:
            if names[cluster] < 0:
                names[cluster], named = named, named + 1
            labels[point] = names[cluster]
    return lowest


@njit(nogil=True, cache=True)
def ancestor_jumps(parents: Array) -> Array:
    """Myers' jump pointers, with which any ancestor is a logarithmic number of jumps and single steps away."""
    jumps, depths = parents.copy(), np.zeros(len(parents), np.int32)
    for cluster in range(len(parents) - 2, -1, -1):
        parent = parents[cluster]
        jump, depths[cluster] = jumps[parent], depths[parent] + 1
        if depths[parent] - depths[jump] == depths[jump] - depths[jumps[jump]]:
            jumps[cluster] = jumps[jump]
    return jumps
