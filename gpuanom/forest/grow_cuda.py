"""`grow_tree` compiled for CUDA, with one warp per tree. This is the only module that needs numba-cuda."""

import warnings
from typing import Any

import numpy as np
from numba import cuda
from numba.extending import register_jitable

from gpuanom.core.typing import Array
from gpuanom.device import Device, on_gpu
from gpuanom.forest.grow_tree import Rules, Workspace, grow_tree

_WARP, _ALL_LANES = 32, 0xFFFFFFFF

# At its first launch numba-cuda imports this module, which looks up a function that NumPy 2.5 removed.
if "row_stack" not in vars(np):
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        import numba.cuda.np.arrayobj  # noqa: F401
    finally:
        del vars(np)["row_stack"]


@register_jitable
def _lowest(value: np.float32) -> np.float32:
    for flip in (16, 8, 4, 2, 1):
        other = cuda.shfl_xor_sync(_ALL_LANES, value, flip)
        value = other if other < value else value
    return value


@register_jitable
def _rank(flag: bool) -> tuple[np.int64, np.int64]:
    votes = np.uint32(cuda.ballot_sync(_ALL_LANES, flag))
    return np.int64(cuda.popc(votes & cuda.lanemask_lt())), np.int64(cuda.popc(votes))


@register_jitable
def _sync() -> None:
    cuda.syncwarp(_ALL_LANES)


def grow_trees(rules: Rules, normals: Array, workspace: Workspace) -> None:
    lane, tree = np.int64(cuda.threadIdx.x), np.int64(cuda.blockIdx.x)
    if len(normals):
        grow_tree(lane, _WARP, _lowest, _rank, _sync, rules, normals, workspace, tree)
    else:
        grow_tree(lane, _WARP, _lowest, _rank, _sync, rules, None, workspace, tree)


_kernel = cuda.jit(cache=True)(grow_trees)


def grow_on_gpu(rules: Rules, normals: Array | None, workspace: Workspace, device: Device) -> None:
    """Fill `workspace`. All arrays are on the device."""

    def for_numba(value: Any) -> Any:
        if isinstance(value, Rules | Workspace):
            return type(value)(*map(for_numba, value))
        return cuda.as_cuda_array(value, sync=False) if on_gpu(value) else value

    if normals is None:  # which a kernel cannot be given
        normals = device.xp.empty(0)
    device.synchronize()
    with cuda.gpus[device.xp.cuda.runtime.getDevice()], warnings.catch_warnings():
        # A forest of few trees cannot fill the GPU. Numba may put colour codes before the message.
        warnings.filterwarnings("ignore", ".*Grid size")
        _kernel[len(workspace.keys), _WARP](*map(for_numba, (rules, normals, workspace)))
        cuda.default_stream().synchronize()
