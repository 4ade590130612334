"""The layout of operands for the tensor cores; see kernels/neighbors/tiles.cuh."""

from gpuanom.core.typing import Array
from gpuanom.device import Device, Gpu
from gpuanom.neighbors.search.tree import LEAF, padded

QUERIES_PER_BLOCK = 256
_STEP = 32  # halves in one load of a row's operands
_FIRST_CAPABILITY = 75


def has_tensor_cores(device: Device) -> bool:
    return isinstance(device, Gpu) and device.compute_capability >= _FIRST_CAPABILITY


def tile_shape(halves: int) -> tuple[int, int]:
    """The steps in a row of this many halves, and the leaves in a stage."""
    steps = -(-halves // _STEP)
    return steps, max(1, min(8, 16 // steps))


def lay_out(halves: Array, multiple: int, device: Device) -> Array:
    """Rows of float16, padded with zeros to a multiple of `multiple` rows."""
    rows = padded(halves, multiple, 0, device)
    steps = padded(rows.T, _STEP, 0, device).reshape(-1, _STEP, len(rows) // LEAF, LEAF)
    return device.xp.ascontiguousarray(steps.transpose(2, 0, 3, 1)).view("u4")
