"""The definitions, in float64 and as plainly as they can be written. Everything is quadratic or worse."""

import math

import numpy as np
from scipy.integrate import quad
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

PROFILES = {
    "gaussian": lambda r: -r * r / 2,
    "exponential": lambda r: -r,
    "tophat": lambda r: np.log(1.0 * (r < 1)),
    "epanechnikov": lambda r: np.log(np.maximum(1 - r * r, 0)),
    "linear": lambda r: np.log(np.maximum(1 - r, 0)),
    "cosine": lambda r: np.log(np.where(r < 1, np.cos(np.pi / 2 * r), 0)),
}


def clustered(rng, rows, columns, dtype="f8"):
    """Four clusters of unequal spread, with every fiftieth row scattered."""
    centres, spreads = np.random.default_rng(1).uniform(-10, 10, (4, columns)), np.array([[0.3], [0.6], [1], [1.5]])
    which = rng.integers(0, 4, rows)
    X = centres[which] + spreads[which] * rng.standard_normal((rows, columns))
    X[::50] = rng.uniform(-15, 15, X[::50].shape)
    return X.astype(dtype)


def distances(X, new=None, metric="euclidean"):
    """From each new row to each row of X; without new rows, among the rows of X, each infinitely far from itself."""
    queries = X if new is None else new
    matrix = cdist(queries.astype("f8"), X.astype("f8"), "cityblock" if metric == "manhattan" else metric)
    if new is None:
        np.fill_diagonal(matrix, np.inf)
    return matrix


def nearest(X, k, new=None, metric="euclidean"):
    return np.sort(distances(X, new, metric), axis=1)[:, :k]


def lof(X, k, new=None, metric="euclidean"):
    """Breunig et al.'s factor with the k-distinct distance. Distinct rows must not tie."""
    distinct = np.unique(X, axis=0)
    to_distinct = distances(distinct, X, metric)
    to_distinct[(X[:, None] == distinct).all(axis=2)] = np.inf
    k_distances = np.sort(to_distinct, axis=1)[:, k - 1]

    def mean_reach(matrix, radii):
        inside = matrix <= radii[:, None]
        return np.where(inside, np.maximum(matrix, k_distances), 0).sum(axis=1) / inside.sum(axis=1), inside

    fitted, inside = mean_reach(distances(X, None, metric), k_distances)
    own = fitted
    if new is not None:
        own, inside = mean_reach(distances(X, new, metric), nearest(distinct, k, new, metric)[:, -1])
    return own * (inside / fitted).sum(axis=1) / inside.sum(axis=1)


def log_density(X, bandwidth, kernel="gaussian", new=None, weights=None, k=None, metric="euclidean"):
    """At the new rows, or at each row of X from the others."""
    columns, matrix = X.shape[1], distances(X, new, metric)
    weights = np.ones(len(X)) if weights is None else weights
    if k is not None:
        matrix[matrix > np.sort(matrix, axis=1)[:, k - 1 : k]] = np.inf
    with np.errstate(all="ignore"):
        end = {"gaussian": 40, "exponential": 300}.get(kernel, 1)
        radial = quad(lambda r: r ** (columns - 1) * np.exp(PROFILES[kernel](r)), 0, end, epsabs=0, epsrel=1e-12)[0]
        sums = logsumexp(PROFILES[kernel](matrix / bandwidth) + np.log(weights), axis=1)
    volume = radial * 2 * math.pi ** (columns / 2) / math.gamma(columns / 2)
    return sums - np.log(weights.sum() - (weights if new is None else 0)) - np.log(volume) - columns * np.log(bandwidth)


def glosh(X, min_cluster_size, min_samples, new=None, metric="euclidean"):
    """Scores straight from the components of the mutual reachability graph. Rows must not repeat."""
    matrix = distances(X, None, metric)
    cores = np.sort(matrix, axis=1)[:, min_samples - 1]
    reach = np.maximum(matrix, np.maximum(cores, cores[:, None]))
    # Minimax path lengths: the level at which two rows are first connected.
    for middle in range(len(X)):
        reach = np.minimum(reach, np.maximum(reach[:, middle, None], reach[middle]))
    np.fill_diagonal(reach, cores)
    levels = np.sort(reach, axis=1)[:, min_cluster_size - 1]
    entry, via = levels, np.arange(len(X))
    if new is not None:
        matrix = distances(X, new, metric)
        ordered = np.sort(matrix, axis=1)
        entries = np.maximum(np.maximum(matrix, ordered[:, min_samples - 1, None]), levels)
        entries[matrix > ordered[:, 2 * min_samples - 1, None]] = np.inf
        nearest_first = np.argsort(matrix, axis=1)
        via = nearest_first[np.arange(len(new)), np.take_along_axis(entries, nearest_first, 1).argmin(axis=1)]
        entry = entries.min(axis=1)
    return 1 - np.where(reach[via] <= entry[:, None], levels, np.inf).min(axis=1) / entry


def spanning_weights(X, min_samples):
    """The sorted weights of a minimum spanning tree of mutual reachability, by Prim's algorithm."""
    matrix = distances(X)
    cores = np.sort(matrix, axis=1)[:, min_samples - 1]
    reach = np.maximum(matrix, np.maximum(cores, cores[:, None]))
    outside, best, weights = np.arange(1, len(X)), reach[0], []
    while len(outside):
        row = outside[best[outside].argmin()]
        weights.append(best[row])
        outside, best = outside[outside != row], np.minimum(best, reach[row])
    return np.sort(weights)


def is_connected(sources, targets, count):
    graph = np.zeros((count, count), bool)
    graph[sources, targets] = True
    return connected_components(graph, directed=False)[0] == 1
