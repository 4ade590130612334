"""A kernel density over an index: everything that scoring needs, small enough in kind to send to a worker."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuanom.device import Device
from gpuanom.neighbors.index import Index, Queries
from gpuanom.neighbors.kernel_shapes import log_kernel, log_volume
from gpuanom.neighbors.kernel_sums import log_sums
from gpuanom.neighbors.search import nearest
from gpuanom.neighbors.space import sum_columns, times_power_of_two
from gpuanom.neighbors.tree import LEAF, padded
from gpuanom.typing import Array


@dataclass(frozen=True)
class Density:
    """An index has one set of weights, whatever the bandwidth."""

    index: Index
    weights: np.ndarray | None  # of each point, with all its repeats; None if each row weighs 1
    kernel: str
    rtol: float
    n_neighbors: int | None
    algorithm: str
    bandwidth: float = 1.0

    def log_density(self, queries: Queries, device: Device) -> Array:
        """At each query, from all points but its skip. The weights count as shares of their full total."""
        xp, index = device.xp, self.index
        shares, padded_shares = index.cached(device, "shares", lambda: self._shares(device))
        bandwidth = float(
            np.clip(times_power_of_two(np.float64(self.bandwidth), index.space.exponent, np), 1e-300, 1e300)
        )
        with np.errstate(over="ignore", divide="ignore"):
            if self.n_neighbors is not None:
                sums = self._nearest_sums(queries, self.n_neighbors, shares, bandwidth, device)
            else:
                tree = index.tree(device)
                sums = log_sums(tree, padded_shares, queries, self.kernel, bandwidth, self.rtol, device)
                if queries.stretch is not None:
                    # Seen from that far, all the weight lies at one distance.
                    far = xp.flatnonzero(queries.stretch)
                    sums[far] = self._nearest_sums(queries.take(far, device), 1, xp.ones(len(index)), bandwidth, device)
        return sums + self.log_peak

    @property
    def log_peak(self) -> float:
        """The log density if all the weight lay at the query."""
        columns = self.index.points.shape[1]
        return -log_volume(self.kernel, columns) - columns * math.log(self.bandwidth)

    def point_weights(self, device: Device) -> Array:
        return self.index.tree(device).repeats.astype("f8") if self.weights is None else device.put(self.weights)

    def _shares(self, device: Device) -> tuple[Array, Array]:
        shares = self.point_weights(device) / (self.index.row_count if self.weights is None else self.weights.sum())
        return shares, padded(shares.astype(self.index.space.dtype), LEAF, 0, device)

    def _nearest_sums(self, queries: Queries, k: int, shares: Array, bandwidth: float, device: Device) -> Array:
        xp: Any = device.xp
        k = min(k, len(self.index) - bool((queries.skips >= 0).any()))
        if not k:
            return xp.full(len(queries.points), -np.inf)
        distances, positions = nearest(self.index, queries, k, self.algorithm, device)
        ratios = distances.astype("f8") / bandwidth
        if queries.stretch is not None:
            ratios = times_power_of_two(ratios, queries.stretch[:, None], xp)
        terms = log_kernel(self.kernel, ratios, xp) + xp.log(shares[positions])
        shifts = xp.maximum(terms.max(axis=1), np.finfo("f8").min)
        return xp.log(sum_columns(xp.exp(terms - shifts[:, None]))) + shifts


def own_log_density(density: Density, start: int, stop: int, device: Device) -> tuple[Array]:
    return (density.log_density(density.index.own_queries(start, stop, device), device),)
