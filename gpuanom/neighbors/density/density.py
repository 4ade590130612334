"""A kernel density over an index: everything that scoring needs, in a form that can be sent to a worker."""

import math
from dataclasses import dataclass

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.neighbors.density.gaussian_tiles import GaussianTiles
from gpuanom.neighbors.density.kernel_shapes import log_kernel, log_volume
from gpuanom.neighbors.density.kernel_sums import log_sums
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.nearest import nearest
from gpuanom.neighbors.search.space import EUCLIDEAN, sum_columns, times_power_of_two
from gpuanom.neighbors.search.tree import LEAF, padded


@dataclass(frozen=True)
class Density:
    """Weights are cached on the index, so all densities over one index must have the same weights."""

    index: Index
    weights: np.ndarray | None  # of each point, with all its repeats; None if each row weighs 1
    kernel: str
    rtol: float
    n_neighbors: int | None
    algorithm: str
    bandwidth: float = 1.0
    is_temporary: bool = False  # one of many bandwidths being tried, so nothing is cached for it

    def log_density(self, queries: Queries, device: Device) -> Array:
        """At each query, from all points but its skip. The weights count as shares of their full total."""
        with np.errstate(over="ignore", divide="ignore"):
            if self.n_neighbors is not None:
                return self._nearest_sums(queries, self.n_neighbors, self._shares(device), device) + self.log_peak
            sums = self._full_sums(queries, device)
            if queries.stretch is not None:
                # Seen from that far, all the weight lies at one distance.
                far = device.xp.flatnonzero(queries.stretch)
                sums[far] = self._nearest_sums(queries.take(far, device), 1, device.xp.ones(len(self.index)), device)
        return sums + self.log_peak

    @property
    def log_peak(self) -> float:
        """The log density if all the weight lay at the query."""
        columns = self.index.points.shape[1]
        return -log_volume(self.kernel, columns) - columns * math.log(self.bandwidth)

    def point_weights(self, device: Device) -> Array:
        return self.index.tree(device).repeats.astype("f8") if self.weights is None else device.put(self.weights)

    @property
    def _scaled_bandwidth(self) -> float:
        return min(max(float(times_power_of_two(self.bandwidth, self.index.space.exponent, np)), 1e-300), 1e300)

    def _shares(self, device: Device) -> Array:
        def shares() -> Array:
            return self.point_weights(device) / (self.index.row_count if self.weights is None else self.weights.sum())

        return self.index.cached(device, "shares", shares)

    def _full_sums(self, queries: Queries, device: Device) -> Array:
        index, shares, bandwidth = self.index, self._shares(device), self._scaled_bandwidth

        def through_tree(some: Queries) -> Array:
            weights = index.cached(device, "weights", lambda: padded(shares.astype(index.space.dtype), LEAF, 0, device))
            return log_sums(index, weights, some, self.kernel, bandwidth, self.rtol, device)

        def prepare() -> GaussianTiles | None:
            return GaussianTiles.if_quicker(index, shares, bandwidth, self.rtol, device)

        if self.kernel != "gaussian" or index.space.norm != EUCLIDEAN:
            return through_tree(queries)
        tiles = prepare() if self.is_temporary else index.cached(device, ("gaussian", bandwidth, self.rtol), prepare)
        if tiles is None:
            return through_tree(queries)
        sums, outside = tiles.log_sums(queries, device)
        if len(outside):
            sums[outside] = through_tree(queries.take(outside, device))
        return sums

    def _nearest_sums(self, queries: Queries, k: int, shares: Array, device: Device) -> Array:
        xp = device.xp
        k = min(k, len(self.index) - bool((queries.skips >= 0).any()))
        if not k:
            return xp.full(len(queries.points), -np.inf)
        distances, positions = nearest(self.index, queries, k, self.algorithm, device)
        ratios = distances.astype("f8") / self._scaled_bandwidth
        if queries.stretch is not None:
            ratios = times_power_of_two(ratios, queries.stretch[:, None], xp)
        terms = log_kernel(self.kernel, ratios, xp) + xp.log(shares[positions])
        shifts = xp.maximum(terms.max(axis=1), np.finfo("f8").min)
        return xp.log(sum_columns(xp.exp(terms - shifts[:, None]))) + shifts


def own_log_density(density: Density, start: int, stop: int, device: Device) -> tuple[Array]:
    return (density.log_density(density.index.own_queries(start, stop, device), device),)
