"""Exact k-NN from cuML's candidates.

cuML works in float32 with the expanded formula, so it gets centred rows and is asked for more neighbours than are
wanted. Those are ranked by direct differences. A row's result is certain if its last candidate is farther than its
k-th neighbour by more than the rounding error, because every point that cuML left out is then farther too.
"""

import logging
from functools import cache
from importlib.util import find_spec
from typing import Any

from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu
from gpuanom.errors import DeviceError
from gpuanom.neighbors.search.index import Index, Queries
from gpuanom.neighbors.search.rounding import Rounding
from gpuanom.neighbors.search.space import EUCLIDEAN

_SPARE_CANDIDATES = 12
_THREADS = 128

logger = logging.getLogger("gpuanom")


def _nearest_neighbors_class() -> Any:
    from gpuanom.device.cuda import keeping_allocator

    try:
        with keeping_allocator():
            from cuml.neighbors import NearestNeighbors
    except Exception as error:
        message = f"`algorithm` 'cuml' needs cuML: install gpuanom's rapids12 or rapids13 extra ({error})."
        raise DeviceError(message) from error
    return NearestNeighbors


@cache
def cuml_works() -> bool:
    if not find_spec("cuml"):
        return False
    try:
        _nearest_neighbors_class()
    except DeviceError as error:
        logger.warning("cuML is installed but unusable, so the tiled search does its work. %s", error)
        return False
    return True


def search_cuml(index: Index, queries: Queries, distances: Array, positions: Array, device: Device) -> Array:
    """Fill in the neighbours, and return the numbers of the rows that must be searched again."""
    if not isinstance(device, Gpu):
        raise DeviceError("`algorithm` 'cuml' needs a GPU, but this runs on the CPU. Set it to 'auto'.")
    xp, tree, (count, k), norm = device.xp, index.tree(device), distances.shape, index.space.norm

    def fit() -> tuple[Rounding, Any]:
        rounding = Rounding.for_index(index, "f4")
        # Not "auto", which takes a ball cover with limits of its own for two and three columns.
        metric = "euclidean" if norm == EUCLIDEAN else index.space.metric
        model = _nearest_neighbors_class()(algorithm="brute", metric=metric, output_type="cupy")
        rounded = rounding.round(tree.points, device)[0]
        device.synchronize()
        return rounding, model.fit(rounded)

    rounding, model = index.cached(device, "cuml", fit)
    rounded, squares = rounding.round(queries.points, device)
    width = min(k + _SPARE_CANDIDATES, len(index))
    device.synchronize()  # cuML reads from a stream of its own
    rough, candidates = model.kneighbors(rounded, n_neighbors=width)
    candidates = xp.ascontiguousarray(candidates, "i4")
    rank = device.kernel("neighbors/nearest_among.cu", "nearest_among", **tree.macros, NORM=norm)
    arguments = tree.points, queries.packed, queries.skips, candidates, width, k, distances, positions
    rank(-(-count // _THREADS), _THREADS, count, *arguments)
    if width == len(index):
        return xp.empty(0, "i8")
    last, kth = rough.max(axis=1).astype("f8"), distances[:, -1].astype("f8")
    if norm != EUCLIDEAN:
        # The bound is Manhattan's. Chebyshev distance takes the largest of the same terms, so it is off by less.
        summing = (tree.points.shape[1] + 8) * 2.0**-22
        rounded_off = 2.0**-22 * xp.abs(rounded).sum(axis=1, dtype="f8") + 2.0**-100
        return xp.flatnonzero(~(last > kth * rounding.scale * (1 + summing) + rounded_off))
    radius, margins = xp.sqrt(kth) * rounding.scale, rounding.margins(squares, device)
    needed = margins[:, 0] - radius * (margins[:, 1] + radius * margins[:, 2])
    return xp.flatnonzero(~((squares - last * last) / 2 < needed))
