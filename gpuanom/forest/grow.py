"""Growing many trees: allocating their memory, and running the growth on the CPU or a GPU."""

import logging
from collections.abc import Callable
from functools import cache

import numpy as np
from numba.extending import register_jitable
from scipy.special import ndtri

from gpuanom.core.compiling import loop
from gpuanom.core.threads import parallel_ranges, thread_count
from gpuanom.core.typing import Array
from gpuanom.device import CPU, Device, to_host
from gpuanom.forest.grow_tree import Rules, Workspace, grow_tree
from gpuanom.forest.trees import Trees, concatenate, shifted

_NORMALS = ndtri((np.arange(4096) + 0.5) / 4096).astype(np.float32).astype(np.float64)
_SCRATCH_BYTES = 1 << 30
# Less work than this, in rows times terms, is not worth handing to another thread.
_LEAST_WORK_PER_THREAD = 6000

logger = logging.getLogger("gpuanom")


def tag_mask(n_columns: int) -> int:
    """The low bits in which a cut can name its column, so that a GPU reads both in one word."""
    return (1 << (n_columns - 1).bit_length()) - 1 if n_columns <= 256 else 0


def grow(
    sample: np.ndarray,
    members: np.ndarray,
    pools: np.ndarray,
    keys: np.ndarray,
    max_depth: int,
    terms: int,
    units: np.ndarray,
    device: Device,
) -> Trees:
    """Grow one tree per key, on its `members` of `sample` and its pool of columns.

    `terms` is the number of columns that a cut weighs, or 0 for axis-parallel cuts.
    """
    grow_on_gpu = None if device.xp is np else _gpu_grower()
    device = device if grow_on_gpu else CPU
    size, n_columns = members.shape[1], sample.shape[1]
    rules = Rules(device.put(sample), device.put(units), max_depth, tag_mask(n_columns))
    normals = device.put(_NORMALS) if terms else None
    # An oblique cut may miss all of a node's rows, so only depth bounds its splits.
    most_splits = max(1, min(2**max_depth - 1, size // 2 * max_depth if terms else size - 1))
    column_terms = 0 if terms == n_columns else max(terms, 1)

    def grow_range(start: int, stop: int) -> Trees:
        def empty(dtype: str, *shape: int) -> Array:
            return device.xp.empty((stop - start, *shape), dtype)

        workspace = Workspace(
            device.put(keys[start:stop]),
            device.put(pools[start:stop]),
            empty("i4", 2, size),
            empty("i4", 2 * most_splits + 1, 3),
            empty("f4", pools.shape[1], 2),
            empty("f8", terms),
            empty("i4", 2 * most_splits + 1),
            empty("f4", most_splits),
            empty("i4", most_splits, column_terms),
            empty("u2", most_splits, terms),
            empty("i4"),
        )
        workspace.members[:, 0] = device.put(members[start:stop])
        if grow_on_gpu:
            grow_on_gpu(rules, normals, workspace, device)
        else:
            _grow_trees_on_cpu(rules, normals, workspace)
        return _collect_trees(workspace)

    at_once = max(1, _SCRATCH_BYTES // (8 * size + most_splits * (36 + 6 * terms)))
    if grow_on_gpu:
        return concatenate([grow_range(at, min(at + at_once, len(keys))) for at in range(0, len(keys), at_once)])
    threads = thread_count()
    share = max(-(-len(keys) // threads), _LEAST_WORK_PER_THREAD // (size * max(terms, 1)))
    return concatenate(parallel_ranges(grow_range, len(keys), max(1, min(share, at_once // threads))))


def _collect_trees(workspace: Workspace) -> Trees:
    counts = to_host(workspace.split_counts)
    most = int(counts.max())
    used = (np.arange(most) < counts[:, None]).ravel()
    links = to_host(workspace.links[:, : 2 * most + 1])
    links = shifted(links, (np.cumsum(counts) - counts)[:, None])
    outputs = (to_host(array[:, :most]) for array in (workspace.cuts, workspace.columns, workspace.weights))
    by_split = links[:, 1:].reshape(len(links), most, 2), *outputs
    return Trees(
        links[:, 0].copy(), *(array.reshape(used.size, *array.shape[2:]).compress(used, 0) for array in by_split)
    )


@cache
def _gpu_grower() -> Callable[[Rules, Array | None, Workspace, Device], None] | None:
    """The function that grows trees on a GPU, or None without numba-cuda and its compiler."""
    try:
        import numba_cuda  # noqa: F401  # Numba's own CUDA target does not work with current drivers
        from numba import cuda

        from gpuanom.forest.grow_cuda import grow_on_gpu
    except (ImportError, AttributeError) as error:
        logger.info("numba-cuda is unusable (%s); the same trees grow on the host.", error)
        return None
    return grow_on_gpu if cuda.is_available() else None


@register_jitable
def _lowest(value: np.float32) -> np.float32:
    return value


@register_jitable
def _rank(flag: bool) -> tuple[int, np.int64]:
    return 0, np.int64(flag)


@register_jitable
def _sync() -> None:
    pass


@loop
def _grow_trees_on_cpu(rules: Rules, normals: np.ndarray | None, workspace: Workspace) -> None:
    for tree in range(len(workspace.keys)):
        grow_tree(0, 1, _lowest, _rank, _sync, rules, normals, workspace, tree)
