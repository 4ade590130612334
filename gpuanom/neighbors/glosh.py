"""GLOSH, the outlier score of HDBSCAN."""

from typing import ClassVar

import numpy as np

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.detector.parameters import NONE, Constraints, whole_number
from gpuanom.device import Device
from gpuanom.inputs import Rows
from gpuanom.neighbors.base import METRIC, NEIGHBOR_COUNT, POWER, NeighborDetector, stretched
from gpuanom.neighbors.clusters.hierarchy import ancestor_jumps, build_hierarchy, summarise
from gpuanom.neighbors.clusters.spanning_tree import spanning_tree
from gpuanom.neighbors.repeats import has_few_common_rows, needed_neighbors, neighborhood_radii
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.nearest import nearest_reduced
from gpuanom.neighbors.search.neighborhoods import row_distances

# Neighbours within a core distance are edges that the spanning tree need not search for. A few give most of them.
_SEEDS = 8


class GLOSH(NeighborDetector):
    """How much less dense a row is than the densest part of its HDBSCAN cluster (Campello et al., 2015).

    The spanning tree is exact, and neither scores nor labels depend on the order of the rows.

    Parameters
    ----------
    min_cluster_size : int, default=5
        The fewest rows that make a cluster.
    min_samples : int, optional
        A row's core distance is the distance to this many other rows, at most 100,000. The default is
        `min_cluster_size`.
    metric : {"minkowski", "euclidean", "manhattan", "chebyshev", "cosine"}, default="minkowski"
        The distance between rows. scikit-learn's other names for these are accepted too.
    algorithm : {"auto", "tree", "brute", "cuml", "kd_tree", "ball_tree"}, default="auto"
        How neighbours are found. All find the same ones, and the last two mean "tree".
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to flag, from 0 to 0.5. With 0, only rows stranger than all of them are flagged.
        "auto" flags scores above Tukey's upper fence, taken on `1 / (1 - score)` of the fitted rows.
    novelty : bool, default=False
        False offers `fit_predict`, which labels the fitted rows. True offers `predict` and scores for new rows.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to fit and score.
    n_jobs : int, optional
        The number of CPU threads. The default is all cores.
    p : {1, 2, inf}, default=2
        The power of the "minkowski" metric: 1 is Manhattan, 2 is Euclidean and infinity is Chebyshev.

    Attributes
    ----------
    outlier_scores_, training_scores_ : ndarray of shape (n_samples,)
        The score of each fitted row, from 0 to 1.
    labels_ : ndarray of shape (n_samples,)
        The cluster of each fitted row, chosen by excess of mass. Noise is -1.
    min_samples_ : int
        `min_samples`, or the number of other rows if that is less.
    offset_ : float
        The opposite of the anomaly score above which a row is flagged.
    device_ : str
        Where the fit ran: "cpu" or "cuda".
    n_features_in_ : int
        The number of fitted columns.
    feature_names_in_ : ndarray of str
        The names of the fitted columns, if they had names.

    Examples
    --------
    >>> import numpy as np
    >>> from gpuanom import GLOSH
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> GLOSH(novelty=True).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    _constraints: ClassVar[Constraints] = NeighborDetector._constraints | {
        "min_cluster_size": [whole_number(2)],
        "min_samples": [NONE, NEIGHBOR_COUNT],
        "metric": [METRIC],
        "p": [NONE, POWER],
    }

    min_cluster_size: int
    min_samples: int | None

    def __init__(
        self,
        min_cluster_size: int = 5,
        *,
        min_samples: int | None = None,
        metric: str = "minkowski",
        algorithm: str = "auto",
        contamination: str | float = "auto",
        novelty: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
        p: float | None = 2,
    ) -> None:
        self._set_parameters(locals())

    @property
    def outlier_scores_(self) -> np.ndarray:
        return self.training_scores_

    def _neighbors_asked(self) -> int:
        return int(self.min_samples or self.min_cluster_size)

    def _fit_points(self, rows: Rows, positions: Array, device: Device) -> Array:
        xp, index = device.xp, self._index
        self.min_samples_ = self._fitting_neighbors("min_samples")
        payload = index, self.min_samples_, self._search_algorithm
        cores, resolutions, seeds = rows.spread(_own_cores, payload, len(index), device)
        edges = spanning_tree(index, cores, seeds, device)
        weights, resolutions = (
            device.get(index.space.distances(reduced.astype("f8"), device)) for reduced in (edges.weights, resolutions)
        )
        min_size = min(int(self.min_cluster_size), len(rows))
        ends = device.get(edges.sources), device.get(edges.targets)
        hierarchy = build_hierarchy(*ends, weights, index.repeats, min_size)
        self._parents, self._ends, self._clusters, levels = hierarchy
        labels = np.empty(len(resolutions), np.int32)
        self._lowest = summarise(hierarchy, resolutions, index.repeats, labels)
        # A block of repeats is a cluster from level 0, but joins nothing before its core distance.
        levels = xp.maximum(device.put(levels), index.space.distances(cores.astype("f8"), device))
        self._levels, self.labels_ = device.get(levels), device.get(device.put(labels)[positions].astype("i8"))
        return _scores(device.put(self._lowest)[device.put(self._clusters)], levels, device)

    def _score_queries(self, queries: Queries, device: Device) -> Array:
        """A new row joins the hierarchy through the neighbour that lets it in at the lowest level."""
        xp, index = device.xp, self._index
        found = self._nearest(queries, min(2 * self.min_samples_, len(index)), device)
        cores = row_distances(found, queries.skips, index.tree(device).repeats, self.min_samples_, device)[1]
        entries = xp.maximum(xp.maximum(found.distances, cores[:, None]), self._on(device, "_levels")[found.positions])
        best = xp.arange(len(cores)), entries.argmin(axis=1)
        levels, clusters = stretched(entries[best], queries, 0, device), self._on(device, "_clusters")
        # A new row often enters at the very level where its cluster ends. Every device settles that tie alike,
        # because distances are the same to the bit on all of them.
        clusters = self._cluster_at(clusters[found.positions[best]], levels, device)
        return _scores(self._on(device, "_lowest")[clusters], levels, device)

    def _cluster_at(self, clusters: Array, levels: Array, device: Device) -> Array:
        """The ancestor of each cluster that exists at its level."""
        xp, parents, ends = device.xp, self._on(device, "_parents"), self._on(device, "_ends")
        jumps = self._cached(device, "jumps", lambda: device.put(ancestor_jumps(self._parents)))
        climbing = xp.flatnonzero(ends[clusters] <= levels)
        while len(climbing):
            below, level = clusters[climbing], levels[climbing]
            clusters[climbing] = above = xp.where(ends[jumps[below]] <= level, jumps[below], parents[below])
            climbing = climbing[ends[above] <= level]
        return clusters

    def _auto_threshold(self) -> float:
        """Scores crowd just below 1, so the fence is put on the ratio of distances that they come from."""
        return 1 - 1 / self._upper_fence(lambda scores: 1 / np.maximum(1 - scores, 1e-16))

    def _state(self) -> State:
        state = super()._state()
        state.arrays |= {"point_clusters": self._clusters, "point_levels": self._levels, "labels": self.labels_}
        state.arrays |= {"cluster_parents": self._parents, "cluster_ends": self._ends, "cluster_lowest": self._lowest}
        state.values["min_samples"] = self.min_samples_
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self.min_samples_ = state.values["min_samples"]
        state.require(isinstance(self.min_samples_, int) and 0 < self.min_samples_ < self._index.row_count, "k")
        self._parents = parents = state.array("cluster_parents", "i4", (None,))
        self._ends = state.array("cluster_ends", "f8", parents.shape)
        self._lowest = state.array("cluster_lowest", "f8", parents.shape)
        self._clusters = state.array("point_clusters", "i4", (len(self._index),))
        self._levels = state.array("point_levels", "f8", (len(self._index),))
        self.labels_ = state.array("labels", "i8", self.training_scores_.shape)
        root = len(parents) - 1
        state.require(self._clusters.min() >= 0 and self._clusters.max() <= root, "point_clusters")
        rises = (parents[:-1] > np.arange(root)).all() and parents.max() == parents[-1] == root
        state.require(rises and self._ends[-1] == np.inf, "hierarchy")


def _own_cores(payload: tuple[Index, int, str], start: int, stop: int, device: Device) -> tuple[Array, Array, Array]:
    """For each point: its core distance, its resolution, and some points within its core distance.

    The resolution is the core distance that it would have if no row repeated. Both are in reduced form.
    """
    (index, wanted, algorithm), xp = payload, device.xp
    queries, k = index.own_queries(start, stop, device), min(wanted, len(index) - 1)
    found = nearest_reduced(index, queries, k, algorithm, device)
    cores = row_distances(found, queries.skips, index.tree(device).repeats, wanted, device)[1]
    within = found.distances[:, :_SEEDS] <= cores[:, None]
    seeds = xp.where(within, found.positions[:, :_SEEDS], queries.skips[:, None])
    if not k or not index.cached(device, ("few common rows", wanted), lambda: has_few_common_rows(index, wanted)):
        return cores, found.distances[:, -1].copy() if k else cores, seeds
    needed = needed_neighbors(found, queries.skips, index, wanted, device)
    return cores, neighborhood_radii(found.distances, needed, queries.skips, index, device), seeds


def _scores(lowest: Array, levels: Array, device: Device) -> Array:
    """`1 - lambda / lambda_max`, and 0 for a row that is as dense as its cluster gets."""
    return device.xp.maximum(levels - lowest, 0) / device.xp.maximum(levels, np.finfo("f8").tiny)
