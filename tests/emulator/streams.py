"""Devices, streams and memory.

Work really runs at once, but counts as unfinished until its stream is synchronised. So every race is found every
time, whatever the timing.
"""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from typing import NamedTuple

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")
_thread = threading.local()
_streams = weakref.WeakSet()
_unreported = []  # faults that a destructor found, since it cannot raise


class GpuFault(AssertionError):
    """Something that a real GPU would get silently wrong, at least now and then."""


class CUDARuntimeError(RuntimeError):
    pass


def _check(status):
    if status:
        raise CUDARuntimeError(f"CUDA error {status}")


def get_device():
    index = ctypes.c_int(0)
    _check(driver.cuInit(0))
    driver.cuCtxGetDevice(ctypes.byref(index))
    return index.value


def set_device(index):
    """Like cudaSetDevice, this creates the GPU's context."""
    context = ctypes.c_void_p()
    _check(driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index))
    _check(driver.cuCtxSetCurrent(context))


def _device_in_use():
    index = ctypes.c_int(0)
    if driver.cuCtxGetDevice(ctypes.byref(index)):
        set_device(0)
    return index.value


class Device:
    attributes = property(lambda self: {"MaxSharedMemoryPerBlockOptin": 232_448, "MultiProcessorCount": 2})
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = get_device() if device is None else int(device)

    def use(self):
        set_device(self.id)

    def __enter__(self):
        _thread.__dict__.setdefault("devices", []).append(get_device())
        if self.id != get_device():
            self.use()
        return self

    def __exit__(self, *error):
        set_device(_thread.devices.pop())


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.non_blocking, self.ptr = non_blocking, 0 if null else id(self)
        self.device_id = None if null else _device_in_use()
        self.queued, self.finished = 0, 0
        self.pinned_sources = []  # of unfinished copies: the host's bytes, and what they were when the copy began
        _streams.add(self)

    def enqueue(self):
        if self.device_id not in (None, _device_in_use()):
            raise CUDARuntimeError("The current stream belongs to another GPU than the current one.")
        self.queued += 1
        return Work(self, self.queued, _product_line())

    def synchronize(self):
        self.finished = self.queued
        sources, self.pinned_sources = self.pinned_sources, []
        if any(not np.array_equal(now, before) for now, before in sources):
            raise GpuFault("A pinned buffer was reused before its copy to the GPU had finished.")
        if _unreported:
            raise GpuFault(_unreported.pop())

    def __enter__(self):
        _thread.__dict__.setdefault("streams", []).append(self)
        return self

    def __exit__(self, *error):
        _thread.streams.pop()


Stream.null = Stream(null=True)


def current_stream():
    return (getattr(_thread, "streams", None) or [Stream.null])[-1]


def synchronize_device():
    for stream in list(_streams):
        stream.synchronize()


def forget_unfinished_work():
    """Clean up after a fault that was caused on purpose."""
    for stream in list(_streams):
        stream.finished, stream.pinned_sources = stream.queued, []
    _unreported.clear()


class Work(NamedTuple):
    stream: Stream
    number: int
    line: str

    def may_overlap(self, stream):
        """Only the default stream and a blocking one wait for each other."""
        pair = self.stream, stream
        is_ordered = self.stream is stream or (stream.null in pair and not any(own.non_blocking for own in pair))
        return self.number > self.stream.finished and not is_ordered


def _product_line():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tests.emulator", "gpuanom.device")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class MemoryPool:
    def __init__(self):
        self.sizes, self._limit = {}, 0

    def malloc(self, size):
        if self._limit and self.used_bytes() + size > self._limit:
            raise MemoryError(f"Out of memory allocating {size:,} bytes.")

    def used_bytes(self):
        return sum(list(self.sizes.values()))

    def set_limit(self, size):
        self._limit = size

    def free_all_blocks(self):
        pass


pool = MemoryPool()


class Memory:
    """An allocation on a GPU, with the last write to it and each stream's last read."""

    def __init__(self, size):
        self._write, self._reads = None, {}
        pool.malloc(size)
        pool.sizes[id(self)] = size
        self.device_id, self._own_stream = _device_in_use(), current_stream()

    def read(self, stream=None):
        work = self._start(stream, [self._write])
        self._reads[work.stream] = work

    def write(self, stream=None):
        self._write = self._start(stream, [self._write, *list(self._reads.values())])

    def _start(self, stream, earlier):
        if self.device_id != _device_in_use():
            raise ValueError("The array is on another GPU than the current one.")
        work = (stream or current_stream()).enqueue()
        for other in filter(None, earlier):
            if other.may_overlap(work.stream):
                raise GpuFault(f"Streams race: {work.line} uses memory with unfinished work from {other.line}.")
        return work

    def __del__(self, sizes=pool.sizes, unreported=_unreported):
        sizes.pop(id(self), None)
        # CuPy hands a freed block straight to the next allocation on the stream that first asked for it.
        for work in filter(None, [self._write, *self._reads.values()]):
            if work.may_overlap(self._own_stream):
                unreported.append(f"Memory was freed while another stream had unfinished work from {work.line}.")


class _PinnedBlock:
    """The owner of a pinned array. Once the array is dropped the block is overwritten, as its next user would."""

    def __init__(self, size):
        pages = mmap.mmap(-1, max(size, 1))
        pages.madvise(mmap.MADV_DONTFORK)  # a forked child does not inherit pinned memory
        self.bytes = np.frombuffer(pages, "u1")[:size]
        self.bytes[:] = 0xFF
        self.__array_interface__ = self.bytes.__array_interface__
        self._process = os.getpid()

    def __del__(self, getpid=os.getpid):
        if getpid() == self._process:
            self.bytes[:] = 0xFF


def empty_pinned(shape, dtype=float, order="C"):
    _device_in_use()
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    return np.asarray(_PinnedBlock(size)).view(dtype).reshape(shape, order=order)


def start_copy_from(host):
    """A copy from pageable memory has read its source when it returns. One from pinned memory has not."""
    owner = host
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, _PinnedBlock):
        source = owner.bytes[host.ctypes.data - owner.bytes.ctypes.data :][: host.nbytes]
        current_stream().pinned_sources.append((source, source.copy()))
