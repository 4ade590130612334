"""One view of every kind of input: rows that can be read a range at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.sparse

from gpuanom.core.typing import Array, Result
from gpuanom.device import Device, Gpu, on_gpu, to_host

RangeFunction = Callable[[Any, int, int, Device], tuple[Array, ...]]


@lru_cache(256)
def working_dtype(*dtypes: np.dtype) -> np.dtype:
    """float32 if it holds all of these types exactly, else float64."""
    return np.dtype("f4" if all(np.can_cast(dtype, "f4") for dtype in dtypes) else "f8")


class Rows(ABC):
    """A table of numbers. Whatever it holds, it hands out float32 or float64, with NaN for missing."""

    shape: tuple[int, int]
    dtype: np.dtype
    names: list[str] | None = None
    on_gpu = False

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def read(self, start: int, stop: int, device: Device) -> Array:
        """These rows on `device`, as a C- or Fortran-contiguous matrix that must not be written to."""

    @abstractmethod
    def take(self, positions: np.ndarray) -> np.ndarray:
        """The rows at `positions`, on the host."""

    def wrap(self, result: Array, name: str) -> Result:
        """A result with one entry per row, as the kind of container that came in."""
        return result

    def on_own_device(self) -> AbstractContextManager[object]:
        """Makes the GPU that holds these rows, if one does, the current one."""
        return nullcontext()

    def spread(self, function: RangeFunction, payload: Any, count: int, device: Device) -> tuple[Array, ...]:
        """The arrays of `function(payload, 0, count, device)`. Rows on a cluster share the range among its workers."""
        return function(payload, 0, count, device)


class MatrixRows(Rows):
    """A NumPy or CuPy matrix of any numeric type and any strides."""

    def __init__(self, matrix: Array, wrap: Callable[[Array, str], Result] | None = None) -> None:
        self._matrix, self._wrap = matrix, wrap
        self.shape, self.dtype, self.on_gpu = matrix.shape, working_dtype(matrix.dtype), on_gpu(matrix)

    def read(self, start: int, stop: int, device: Device) -> Array:
        part = self._matrix[start:stop]
        order: Any = "F" if abs(part.strides[0]) < abs(part.strides[1]) else "C"
        if self.on_gpu or not isinstance(device, Gpu):
            return device.put(part.astype(self.dtype, order=order, copy=False))
        staged = device.staging(part.shape, self.dtype, order)
        np.copyto(staged, part)
        return device.put(staged)

    def take(self, positions: np.ndarray) -> np.ndarray:
        # take() is quicker, but would first copy all of a matrix that is not C-contiguous.
        if self._matrix.flags.c_contiguous and not self.on_gpu:
            return self._matrix.take(positions, axis=0).astype(self.dtype, copy=False)
        return to_host(self._matrix[positions]).astype(self.dtype, order="C", copy=False)

    def on_own_device(self) -> AbstractContextManager[object]:
        return type(self._matrix.device)(self._matrix.device.id) if self.on_gpu else nullcontext()

    def wrap(self, result: Array, name: str) -> Result:
        return self._wrap(result, name) if self._wrap else result


class StagedRows(MatrixRows):
    """A matrix that is already in a device's staging memory."""

    def read(self, start: int, stop: int, device: Device) -> Array:
        return device.put(self._matrix) if stop - start == len(self) else super().read(start, stop, device)


class SparseRows(Rows):
    """A CSR matrix, made dense a batch at a time."""

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        self._matrix, self.shape, self.dtype = matrix, matrix.shape, working_dtype(matrix.dtype)

    def read(self, start: int, stop: int, device: Device) -> Array:
        return device.put(self._matrix[start:stop].astype(self.dtype).toarray())

    def take(self, positions: np.ndarray) -> np.ndarray:
        return self._matrix[positions].astype(self.dtype).toarray()
