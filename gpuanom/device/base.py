"""What the rest of the package may ask of a device. The base class is the CPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from gpuanom.core.typing import Array

_MOST_UNPOOLED_ITEMS = 256  # NumPy allocates a small array in a tenth of the time.


class Device:
    """The host: arrays are NumPy's, and loops are Numba's."""

    name = "cpu"
    xp: ModuleType = np  # NumPy, or CuPy on a GPU

    def put(self, array: Array) -> Array:
        """`array` in this device's memory; no copy if it is there already."""
        return to_host(array)

    def get(self, array: Array) -> np.ndarray:
        """`array` in ordinary host memory."""
        return to_host(array)

    def get_staged(self, array: Array) -> np.ndarray:
        """A quicker `get` for a short-lived result: staging memory is scarce, and a forked child cannot read it."""
        return to_host(array)

    def staging(self, shape: tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"] = "C") -> np.ndarray:
        """Empty host memory from which `put` is quickest."""
        return pooled(shape, dtype, order)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Let the block's work overlap with other threads'. It is complete when the block ends."""
        yield

    def synchronize(self) -> None:
        """Wait for this thread's queued work."""

    def release_memory(self) -> None:
        """Hand cached, unused memory back."""


def pooled(shape: tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"] = "C") -> np.ndarray:
    """`np.empty` for an array that lives for one batch.

    Arrow's pool reuses large blocks, whereas malloc maps fresh pages (always, on a Dask worker), which is slow.
    """
    if (count := math.prod(shape)) <= _MOST_UNPOOLED_ITEMS:
        return np.empty(shape, dtype, order)
    return np.ndarray(shape, dtype, pa.allocate_buffer(count * np.dtype(dtype).itemsize), order=order)


def on_gpu(array: object) -> bool:
    """Whether `array` is in a GPU's memory."""
    return hasattr(array, "__cuda_array_interface__")


def to_host(array: Array) -> np.ndarray:
    """A NumPy copy of any library's CUDA array. Anything else is returned as it is."""
    if not on_gpu(array):
        return array
    if hasattr(array, "to_numpy"):  # a cuDF series, which may have nulls that CuPy would refuse
        return array.to_numpy()
    import cupy

    return cupy.asnumpy(array)


CPU = Device()
