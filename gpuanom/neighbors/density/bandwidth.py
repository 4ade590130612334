"""Choosing a bandwidth from the data."""

import math
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar

from gpuanom.device import Device, to_host
from gpuanom.neighbors.density.density import Density
from gpuanom.neighbors.density.kernel_shapes import is_compact, standard_deviation
from gpuanom.neighbors.search.nearest import nearest
from gpuanom.neighbors.search.space import times_power_of_two

_SPREAD_SAMPLE = 16384
_LIKELIHOOD_SAMPLE = 2048
# The most isolated rows are the outliers that the bandwidth is meant to reveal, so they are left out of its choice.
_TRUSTED_SHARE = 0.95
# A row this many times farther from the center than the trusted rows is left out of the spread.
_OUTLIER_FACTOR = 10


def choose_bandwidth(rule: str, density: Density, weights: np.ndarray | None, size: float, device: Device) -> float:
    """`weights` are the points', or None if equal; `size` is the number of rows that they are worth."""
    index, columns = density.index, density.index.points.shape[1]
    if len(index) == 1:
        return 1.0
    positions, shares = index.sample(_SPREAD_SAMPLE, weights)
    spread = _spread(index.points[positions].astype("f8"), shares)
    spread = spread or _spread(index.points.astype("f8"), np.ones(len(index)))
    factor = (size * (columns + 2) / 4 if rule == "silverman" else size) ** (-1 / (columns + 4))
    bandwidth = spread * factor / standard_deviation(density.kernel, columns, index.space.norm)
    if rule == "cv":
        bandwidth = _maximum_likelihood(density, weights, bandwidth, device)
    return _unscaled(bandwidth, density)


def _unscaled(bandwidth: float, density: Density) -> float:
    return float(np.clip(times_power_of_two(np.float64(bandwidth), -density.index.space.exponent, np), 5e-324, 1e308))


def _quantile(values: np.ndarray, fraction: float, weights: np.ndarray) -> float:
    return float(np.quantile(values, fraction, weights=weights, method="inverted_cdf"))


def _spread(points: np.ndarray, weights: np.ndarray) -> float:
    """The root of the columns' mean variance."""
    points = points - np.median(points, axis=0)
    radii = np.abs(points).max(axis=1)
    if radii.any():
        ordinary = radii <= _OUTLIER_FACTOR * _quantile(radii[radii > 0], _TRUSTED_SHARE, weights[radii > 0])
        points, weights = points[ordinary], weights[ordinary]
    shares = weights / weights.sum()
    return math.sqrt(np.mean(shares @ (points - shares @ points) ** 2))


def _maximum_likelihood(density: Density, weights: np.ndarray | None, rule_of_thumb: float, device: Device) -> float:
    """The bandwidth under which a sample of rows is likeliest, each left out with all its repeats."""
    index, columns = density.index, density.index.points.shape[1]
    positions, shares = index.sample(_LIKELIHOOD_SAMPLE, weights)
    gaps = to_host(nearest(index, index.chosen_queries(positions, device), 1, density.algorithm, device).distances)
    gaps = np.maximum(gaps[:, 0].astype("f8"), np.finfo(gaps.dtype).tiny ** 0.5)
    trusted = gaps <= _quantile(gaps, _TRUSTED_SHARE, shares)
    queries, gaps, shares = index.chosen_queries(positions[trusted], device), gaps[trusted], shares[trusted]

    def loss(log_bandwidth: float) -> float:
        bandwidth = _unscaled(math.exp(log_bandwidth), density)
        trial = replace(density, bandwidth=bandwidth, n_neighbors=None, rtol=1e-3, is_temporary=True)
        return -float(np.average(to_host(trial.log_density(queries, device)), weights=shares))

    # Under the lower end the likelihood only rises: rows are out of reach even of their nearest neighbours.
    lowest = 1.001 * gaps.max() if is_compact(density.kernel) else np.average(gaps, weights=shares) / (2 * columns)
    bounds = math.log(lowest), math.log(4 * max(rule_of_thumb, gaps.max()))
    return math.exp(minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 0.02}).x)
