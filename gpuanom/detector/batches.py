"""Running a function over rows one batch at a time, on either device."""

import logging
from collections.abc import Callable

import numpy as np

from gpuanom.core.threads import parallel_ranges, thread_count
from gpuanom.core.typing import Array
from gpuanom.device import CPU, Device, Gpu, pooled
from gpuanom.inputs import Rows
from gpuanom.inputs.rows import StagedRows

_FEWEST_ROWS = 256
_MOST_ROWS_FOR_ONE_CALL = 8  # So few rows are worth no thread, and cannot be made to need less memory.

logger = logging.getLogger("gpuanom")


def map_batches(
    function: Callable[[Array], Array], rows: Rows, device: Device, batch_rows: int, width: int | None = None
) -> Array:
    """`function` over `rows`, as float64 in the kind of memory that holds the rows.

    The result has one value per row, or `width` of them. Host rows on their way to a GPU go on several
    threads, each with its own stream and pinned buffer, so that copies and kernels overlap.
    """
    count = len(rows)
    shape = (count,) if width is None else (count, width)
    stays_on_gpu = rows.on_gpu and isinstance(device, Gpu)
    if device is CPU and not rows.on_gpu and 0 < count <= min(batch_rows, _MOST_ROWS_FOR_ONE_CALL):
        return function(rows.read(0, count, device))
    if stays_on_gpu and 0 < count <= batch_rows:
        try:
            return function(rows.read(0, count, device))
        except MemoryError:
            device.release_memory()
    out = (device.xp.empty if stays_on_gpu else pooled if isinstance(rows, StagedRows) else np.empty)(shape, "f8")

    def compute(start: int, stop: int) -> None:
        result = function(rows.read(start, stop, device))
        out[start:stop] = result if stays_on_gpu else device.get_staged(result)

    def compute_or_halve(start: int, stop: int) -> None:
        # A loop, since a closure that called itself would keep `rows` alive until the next garbage collection.
        step = stop - start
        while start < stop:
            try:
                compute(start, min(start + step, stop))
                start += step
                continue
            except MemoryError:
                if step <= _FEWEST_ROWS:
                    raise
            # Outside the handler, whose traceback would keep the failed batch's memory alive.
            logger.info("Out of memory on %s with %d rows; halving the batch.", device.name, step)
            device.release_memory()
            step //= 2

    def on_own_stream(start: int, stop: int) -> None:
        with device.own_stream():
            compute_or_halve(start, stop)

    postponed: list[tuple[int, int]] = []

    def compute_or_postpone(start: int, stop: int) -> None:
        try:
            on_own_stream(start, stop)
        except MemoryError:  # Another thread's batch may hold all the memory.
            postponed.append((start, stop))

    if stays_on_gpu:
        for start in range(0, count, batch_rows):
            compute_or_halve(start, min(start + batch_rows, count))
        return out
    even_share = -(-count // thread_count())
    parallel_ranges(compute_or_postpone, count, min(batch_rows, max(even_share, batch_rows // 8, 1)))
    for start, stop in postponed:
        on_own_stream(start, stop)
    if rows.on_gpu:
        import cupy

        return cupy.asarray(out)
    return out
