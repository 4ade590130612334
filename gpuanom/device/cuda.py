"""A CUDA GPU through CuPy. Nothing imports this module until a GPU is wanted."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import cupy
import cupyx
import numpy as np
from numpy.typing import DTypeLike

from gpuanom.core.threads import parallel_ranges
from gpuanom.core.typing import Array
from gpuanom.device.kernels import Gpu, Launch

_PIECE_BYTES = 1 << 21


@contextmanager
def keeping_allocator() -> Iterator[None]:
    """Undo the block's changes to CuPy's allocator.

    Importing cuML or cuDF replaces CuPy's memory pool, for the whole process, with much slower unpooled allocation.
    """
    allocator = cupy.cuda.get_allocator()
    try:
        yield
    finally:
        cupy.cuda.set_allocator(allocator)


class CudaGpu(Gpu):
    xp = cupy

    def __init__(self, index: int) -> None:
        super().__init__()
        self._device = cupy.cuda.Device(index)
        self.shared_bytes = self._device.attributes["MaxSharedMemoryPerBlockOptin"]
        self.multiprocessors = self._device.attributes["MultiProcessorCount"]
        self.compute_capability = int(self._device.compute_capability)
        # CuPy pools memory by stream, so streams are reused rather than tied to threads that come and go.
        self._idle_streams: deque[cupy.cuda.Stream] = deque()
        # A missing compiler library or an old driver should show now, not in the middle of a job.
        cupy.arange(2).get()

    def put(self, array: Array) -> Array:
        if isinstance(array, np.ndarray) and (array.flags.c_contiguous or array.flags.f_contiguous):
            # cupy.asarray would copy pinned memory into other pinned memory first.
            copy = cupy.empty(array.shape, array.dtype, "C" if array.flags.c_contiguous else "F")
            copy.set(array)
            self.synchronize()  # otherwise another thread could get the pinned source while it is still being read
            return copy
        return cupy.asarray(array)

    def get(self, array: Array) -> np.ndarray:
        if not (isinstance(array, cupy.ndarray) and array.flags.c_contiguous and array.nbytes > 2 * _PIECE_BYTES):
            return super().get(array)
        # A plain copy runs at the speed of one core that faults in fresh pages.
        out, cells = np.empty(array.size, array.dtype), array.reshape(-1)

        def copy(start: int, stop: int) -> None:
            with self.own_stream():
                out[start:stop] = self.get_staged(cells[start:stop])

        self.synchronize()
        parallel_ranges(copy, len(out), _PIECE_BYTES // array.itemsize)
        return out.reshape(array.shape)

    def get_staged(self, array: Array) -> np.ndarray:
        return array.get(out=self.staging(array.shape, array.dtype))

    def staging(self, shape: tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"] = "C") -> np.ndarray:
        try:
            return cupyx.empty_pinned(shape, dtype, order)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(f"No pinned memory: {error}") from error

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        with cupy.cuda.Device(self._device.id):
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = cupy.cuda.Stream(non_blocking=True)
            try:
                with stream:
                    yield
            finally:
                stream.synchronize()
                self._idle_streams.append(stream)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def _compile(self, source: str, name: str) -> Launch:
        kernel = cupy.RawModule(code=source, options=("--std=c++17",)).get_function(name)
        kernel.max_dynamic_shared_size_bytes = self.shared_bytes - kernel.shared_size_bytes
        return lambda blocks, threads, arguments, shared: kernel((blocks,), (threads,), arguments, shared_mem=shared)
