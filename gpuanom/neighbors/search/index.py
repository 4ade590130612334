"""The fitted rows as every neighbour detector holds them, and queries made ready to search them."""

from typing import NamedTuple

import numpy as np
from numba import njit

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu
from gpuanom.device.cache import DeviceCache
from gpuanom.device.launch import launch
from gpuanom.errors import InputError
from gpuanom.neighbors.search.distinct import find_distinct, row_hashes
from gpuanom.neighbors.search.space import METRICS, Space
from gpuanom.neighbors.search.tree import LEAF, Tree, pack, tree_order
from gpuanom.neighbors.search.walk import box_distance, load_query

# Positions are 32-bit, and some kernels pad them to a multiple of a block.
_MOST_ROWS = 2**31 - 2**16
_FEWEST_COLUMNS_TO_REORDER = 6
_ISOLATED_SPREAD = 4


class Queries(NamedTuple):
    """Points whose neighbours are wanted. Sorted by home leaf, they let adjacent threads take similar walks."""

    points: Array
    packed: Array
    homes: Array  # for each query, a leaf near it, where its walk starts
    skips: Array  # for each query, the position of a point to leave out, or -1
    stretch: Array | None = None  # see `Space.embed`

    def take(self, rows: Array, device: Device) -> "Queries":
        points, stretch = self.points[rows], None if self.stretch is None else self.stretch[rows]
        return Queries(points, pack(points, device), self.homes[rows], self.skips[rows], stretch)

    def isolated_first(self, device: Device) -> Array | None:
        """An order that gathers the queries far from the rest of their warp, or None if it would gain nothing.

        A warp visits what any of its lanes wants, and in several columns an outlier wants most of the tree.
        """
        xp, count = device.xp, len(self.points)
        if not isinstance(device, Gpu) or self.points.shape[1] < _FEWEST_COLUMNS_TO_REORDER or count < 4 * LEAF:
            return None
        warps = self.packed[: count // LEAF]
        spreads = xp.square(warps - warps.mean(axis=2, keepdims=True)).sum(axis=1) / LEAF
        isolated = xp.zeros(count, bool)
        isolated[: spreads.size] = (spreads > _ISOLATED_SPREAD * spreads.mean(axis=1, keepdims=True)).ravel()
        return xp.concatenate([xp.flatnonzero(isolated), xp.flatnonzero(~isolated)]) if isolated.any() else None


class Index:
    """The distinct fitted rows in tree order. A row's position is its point's place in that order."""

    def __init__(self, space: Space, points: np.ndarray, repeats: np.ndarray, row_count: int, salt: int) -> None:
        self.space, self.points, self.repeats, self.row_count, self._salt = space, points, repeats, row_count, salt
        self.cached = DeviceCache()

    @classmethod
    def build(cls, X: Array, metric: str, device: Device, precise: bool = False) -> tuple["Index", Array]:
        """The index of the rows of `X`, and each row's position."""
        if len(X) > _MOST_ROWS:
            raise InputError(f"X has {len(X):,} rows; a neighbour detector fits at most {_MOST_ROWS:,}. Fit a sample.")
        xp = device.xp
        space, points = Space.fit(X, metric, precise, device)
        distinct = find_distinct(points, device)
        points = points.take(distinct.rows, axis=0)
        order = tree_order(points, device)
        tree = Tree.over(points.take(order, axis=0), distinct.repeats[order], device)
        positions = xp.empty_like(order)
        positions[order] = xp.arange(len(order), dtype="i4")
        index = cls(space, device.get(tree.points), device.get(tree.repeats), len(X), distinct.salt)
        index.cached(device, "tree", lambda: tree)
        return index, positions[distinct.inverse]

    def __len__(self) -> int:
        return len(self.points)

    def tree(self, device: Device) -> Tree:
        return self.cached(device, "tree", lambda: Tree.over(device.put(self.points), device.put(self.repeats), device))

    def own_queries(self, start: int, stop: int, device: Device) -> Queries:
        """A run of the index's points, from the start of a leaf, each to be left out of its own search."""
        tree, positions = self.tree(device), device.xp.arange(start, stop, dtype="i4")
        return Queries(tree.points[start:stop], tree.leaves[start // LEAF :], positions // LEAF, positions)

    def chosen_queries(self, positions: np.ndarray, device: Device) -> Queries:
        return self.own_queries(0, len(self), device).take(device.put(positions), device)

    def matches(self, points: Array, device: Device) -> Array:
        """The position of the point that each of `points` equals, or -1."""
        xp, own = device.xp, self.tree(device).points

        def sorted_hashes() -> tuple[Array, Array]:
            hashes = row_hashes(own, self._salt, device)
            order = xp.argsort(hashes)
            return hashes[order], order.astype("i4")

        hashes, order = self.cached(device, "hashes", sorted_hashes)
        wanted = row_hashes(points, self._salt, device)
        places = xp.minimum(xp.searchsorted(hashes, wanted), len(self) - 1)
        positions = xp.where(hashes[places] == wanted, order[places], np.int32(-1))
        hits = xp.flatnonzero(positions >= 0)
        positions[hits[(own[positions[hits]] != points[hits]).any(axis=1)]] = -1
        return positions

    def queries(self, points: Array, stretch: Array | None, skips: Array, device: Device) -> tuple[Queries, Array]:
        """`points` as queries sorted by home leaf, and the order that sorts them."""
        tree, packed, homes = self.tree(device), pack(points, device), device.xp.empty(len(points), "i4")
        arguments = tree.boxes, tree.first_leaf, packed, homes
        launch(device, home_leaves, len(points), *arguments, macros=tree.macros, norm=self.space.norm)
        queries = Queries(points, packed, homes, skips, stretch)
        if len(points) <= LEAF:
            return queries, slice(None)
        order = device.xp.argsort(homes)
        return queries.take(order, device), order

    def sample(self, size: int, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The positions and weights of up to `size` points that stand for all, being evenly spaced in tree order."""
        if len(self) <= size:
            return np.arange(len(self)), np.ones(len(self)) if weights is None else weights.astype("f8")
        shares = (np.arange(size) + 0.5) / size
        if weights is None:
            return (shares * len(self)).astype("i8"), np.ones(size)
        ends = np.cumsum(weights, dtype="f8")
        positions, counts = np.unique(np.searchsorted(ends, shares * ends[-1]), return_counts=True)
        return positions, counts.astype("f8")

    def state(self) -> State:
        arrays = {"points": self.points, "repeats": self.repeats}
        return State(arrays, {"metric": self.space.metric, "exponent": self.space.exponent, "salt": self._salt})

    @classmethod
    def restore(cls, state: State, n_columns: int) -> "Index":
        metric = state.values["metric"]
        state.require(metric in METRICS, "metric")
        dtype = "f4" if state.arrays["points"].dtype == "f4" else "f8"
        points = state.array("points", dtype, (None, n_columns + (metric == "cosine")))
        repeats = state.array("repeats", "i4", (len(points),))
        exponent, salt, row_count = state.values["exponent"], state.values["salt"], int(repeats.sum(dtype="i8"))
        state.require(isinstance(exponent, int) and abs(exponent) < 2048, "exponent")
        state.require(isinstance(salt, int) and 0 <= salt < 2**32, "salt")
        space = Space(metric, points.dtype, exponent)
        state.require(len(points) and np.abs(points).max() <= space.largest_coordinate, "points")
        state.require(repeats.min() > 0 and row_count <= _MOST_ROWS, "repeats")
        return cls(space, points, repeats, row_count, salt)


@njit(nogil=True, cache=True)
def home_leaves(start: int, stop: int, boxes: Array, first_leaf: int, queries: Array, homes: Array, norm: int) -> None:
    query = np.empty(queries.shape[1], queries.dtype)
    for row in range(start, stop):
        load_query(queries, row, query)
        node = 1
        while node < first_leaf:
            node *= 2
            node += box_distance(boxes, node + 1, query, norm) < box_distance(boxes, node, query, norm)
        homes[row] = node - first_leaf
