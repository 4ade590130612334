"""Neighbourhoods in a table that mostly repeats a few rows, such as ratings from 1 to 5.

LOF and GLOSH measure density by the distance to the k-th nearest distinct row, which keeps repeats from being
infinitely dense. Where a table has only a few common rows, that distance reaches past all of them to the outliers,
and every row looks equally sparse. In such a table a neighbourhood ends as soon as it holds enough rows.
"""

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.neighbors.search.index import Index
from gpuanom.neighbors.search.nearest import Neighbors

# A row that leaves less than this share of the table to the others counts as denser than they are.
_MINORITY_SHARE = 0.1


def has_few_common_rows(index: Index, k: int) -> bool:
    """Whether rows repeat, and one neighbourhood of `k` distinct rows could hold most of the table."""
    if index.row_count == len(index):
        return False
    rare = max(0, len(index) - k - 1)
    return bool(np.partition(index.repeats, rare)[rare:].sum() > index.row_count / 2)


def needed_neighbors(found: Neighbors, skips: Array, index: Index, k: int, device: Device) -> Array:
    """A mask of the fewest nearest points that hold `k` rows besides the query, and at least one point.

    The query's own repeats count as rows only where the rest of the table has fewer than `2 * k`. The neighbourhood
    must still hold half of that rest.
    """
    xp, repeats = device.xp, index.tree(device).repeats
    own = xp.where(skips >= 0, repeats[xp.maximum(skips, 0)], 1).astype("f8")
    wanted = xp.maximum(k - (own - 1), xp.minimum((index.row_count - own) / 2, k))
    counts = repeats[found.positions].astype("i8")
    return xp.cumsum(counts, axis=1) - counts < wanted[:, None]


def neighborhood_radii(distances: Array, needed: Array, skips: Array, index: Index, device: Device) -> Array:
    """The float64 distance from each of the index's points to its last needed neighbour.

    It shrinks for a point that is nearly the whole table, whose only neighbours are the exceptions to it.
    """
    xp = device.xp
    others = 1 - index.tree(device).repeats[skips].astype("f8") / index.row_count
    return xp.where(needed, distances, 0).max(axis=1).astype("f8") * xp.minimum(others / _MINORITY_SHARE, 1)
