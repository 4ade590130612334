import numpy as np

from gpuanom.device import to_host
from gpuanom.neighbors import GLOSH, KernelDensity, LocalOutlierFactor, NeighborDistance
from gpuanom.neighbors.search.index import Index
from gpuanom.neighbors.search.nearest import nearest
from gpuanom.neighbors.search.space import times_power_of_two

DETECTORS = [LocalOutlierFactor, KernelDensity, GLOSH, NeighborDistance]


def close(actual, expected, rtol=1e-9, atol=0.0):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def search(X, k, place, new=None, algorithm="tree", metric="euclidean"):
    """Distances and row numbers of the k nearest rows of X to each new row, or to each of its own."""
    index, positions = Index.build(place.put(X), metric, place)
    positions = to_host(positions)
    if new is None:
        queries, order = index.own_queries(0, len(index), place), np.argsort(positions)
    else:
        points, stretch = index.space.embed(place.put(new), place)
        queries, order = index.queries(points, stretch, place.xp.full(len(new), -1, "i4"), place)
        order = np.arange(len(new))[to_host(order)]
    distances, found = map(to_host, nearest(index, queries, k, algorithm, place))
    distances = times_power_of_two(distances.astype("f8"), -index.space.distance_exponent, np)
    return distances[np.argsort(order)], np.argsort(positions)[found][np.argsort(order)]
