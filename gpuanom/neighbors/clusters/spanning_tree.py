"""The exact minimum spanning tree of mutual reachability, by Boruvka's algorithm over the k-d tree.

An edge weighs the largest of its length and its ends' core distances, all in reduced form. Equal weights are common
and are broken arbitrarily: every minimum spanning tree gives the same hierarchy.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.device.launch import launch
from gpuanom.neighbors.search.index import Index
from gpuanom.neighbors.search.simd import leaf_distances, lowest_bit
from gpuanom.neighbors.search.tree import LEAF, node_minima, padded
from gpuanom.neighbors.search.walk import box_distance, descend, inlined, load_query, move_on, start_walk


class Edges(NamedTuple):
    sources: Array
    targets: Array
    weights: Array


def spanning_tree(index: Index, cores: Array, neighbors: Array, device: Device) -> Edges:
    """The edges, lightest first. `neighbors` are points within each point's core distance, or the point itself."""
    xp, tree, count = device.xp, index.tree(device), len(index)
    bits = np.dtype(f"u{cores.itemsize}")
    padded_cores = padded(cores, LEAF, np.inf, device)
    node_cores = node_minima(padded_cores.reshape(-1, LEAF).min(axis=1), np.inf, device)
    # A point's lightest edge out of its component weighs at least its floor. If the point has a target, which is
    # always foreign (in another component), the edge leads there and weighs exactly the floor.
    floors, targets, components = cores.copy(), xp.full(count, -1, "i4"), xp.arange(count, dtype="i4")
    for column in neighbors.T[::-1]:
        targets = xp.where((cores[column] <= cores) & (column != components), column, targets)
    found = [Edges(targets[:0], targets[:0], floors[:0])]

    def lightest(remaining: int) -> tuple[Array, Array]:
        """The points whose lightest edge is known, and each component's least known weight."""
        known = xp.flatnonzero(targets >= 0)
        bounds = xp.full(remaining, np.finfo(cores.dtype).max, cores.dtype)
        xp.minimum.at(bounds.view(bits), components[known], floors[known].view(bits))
        return known, bounds

    remaining = count
    while remaining > 1:
        bounds = lightest(remaining)[1]
        searching = xp.flatnonzero((targets < 0) & (floors < bounds[components])).astype("i4")
        arguments = (
            *(*tree.walk_arguments, searching, padded_cores, node_cores),
            *(*_component_tables(components, device), bounds, floors, targets),
        )
        macros, norm = tree.macros | {"bits": bits}, index.space.norm
        launch(device, nearest_foreign, len(searching), *arguments, macros=macros, grain=256, norm=norm)
        known, bounds = lightest(remaining)
        winners, sources = known[floors[known] == bounds[components[known]]], xp.empty(remaining, "i4")
        sources[components[winners]] = winners
        joins, labels = np.empty(remaining, bool), np.arange(remaining, dtype=np.int32)
        remaining = _merge(device.get(components[targets[sources]]), joins, labels)
        sources = sources[device.put(joins)]
        found.append(Edges(sources, targets[sources], floors[sources]))
        components = device.put(labels)[components]
        targets = xp.where(components[xp.maximum(targets, 0)] == components, np.int32(-1), targets)
    edges = [xp.concatenate(parts) for parts in zip(*found, strict=True)]
    order = xp.argsort(edges[2])
    return Edges(*(values[order] for values in edges))


def _component_tables(components: Array, device: Device) -> tuple[Array, Array]:
    """Each point's component, padded like the leaves; and each node's, or -1 if it holds several."""
    xp = device.xp
    by_leaf = padded(components, LEAF, components[-1], device).reshape(-1, LEAF)
    extremes = node_minima(xp.stack([by_leaf.min(axis=1), -by_leaf.max(axis=1)], axis=1), 2**31 - 1, device)
    return by_leaf.ravel(), xp.where(extremes[:, 0] == -extremes[:, 1], extremes[:, 0], np.int32(-1))


@inlined
def find_root(parents: Array, item: int) -> int:
    while parents[item] != item:
        parents[item] = parents[parents[item]]
        item = parents[item]
    return item


@njit(nogil=True, cache=True)
def _merge(chosen: Array, joins: Array, parents: Array) -> int:
    """Join each component to the one that it chose, and count those that remain.

    `joins` gets which choices close no cycle. `parents` comes with the components' numbers, and gets their new ones.
    """
    for component in range(len(chosen)):
        own, other = find_root(parents, component), find_root(parents, chosen[component])
        joins[component] = own != other
        parents[max(own, other)] = min(own, other)
    remaining = 0
    for component in range(len(chosen)):
        # A parent comes before its children, so it has its new number by now.
        parent = parents[component]
        parents[component] = remaining if parent == component else parents[parent]
        remaining += parent == component
    return remaining


@njit(nogil=True, cache=True)
def nearest_foreign(
    start: int,
    stop: int,
    leaves: Array,
    boxes: Array,
    first_leaf: int,
    searching: Array,
    cores: Array,
    node_cores: Array,
    components: Array,
    node_components: Array,
    bounds: Array,
    floors: Array,
    targets: Array,
    norm: int,
) -> None:
    query, measured = np.empty(leaves.shape[1], leaves.dtype), np.empty(LEAF, leaves.dtype)
    for point in searching[start:stop]:
        component, floor, target = components[point], floors[point], -1
        bound = bounds[component]
        load_query(leaves, point, query)
        node, pending = start_walk(first_leaf, point // LEAF)
        while node and floor < bound:
            foreign = node_components[node] != component and node_cores[node] < bound
            if foreign and box_distance(boxes, node, query, norm) < bound:
                if node < first_leaf:
                    node, pending = descend(boxes, first_leaf, node, pending, query, norm)
                    continue
                close = leaf_distances(leaves, node - first_leaf, query, norm, bound, measured)
                while close:
                    position = (node - first_leaf) * LEAF + lowest_bit(close)
                    close &= close - 1
                    weight = max(measured[position % LEAF], cores[position], floor)
                    if weight < bound and components[position] != component:
                        bound, target = weight, position
            node, pending = move_on(node, pending)
        floors[point], targets[point] = max(floor, bound), target
        # Threads may overwrite each other here. Any edge's weight is a valid bound, so that only costs time.
        if bound < bounds[component]:
            bounds[component] = bound
