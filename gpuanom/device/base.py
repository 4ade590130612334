"""What the rest of the package may ask of a device. The base class is the CPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from gpuanom.core.typing import Array


class Device:
    """The host: arrays are NumPy's, and loops are Numba's."""

    name = "cpu"
    xp: Any = np

    def put(self, array: Array) -> Array:
        """`array` in this device's memory; no copy if it is there already."""
        return to_host(array)

    def get(self, array: Array) -> np.ndarray:
        """A result in host memory, by the quickest way for a batch."""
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

    Arrow's pool reuses large blocks. malloc maps fresh pages, always so on a Dask worker, and faulting them in is slow.
    """
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize), order=order)


def on_gpu(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def to_host(array: Array) -> np.ndarray:
    return array.get() if on_gpu(array) else array


CPU = Device()
