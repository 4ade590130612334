"""Passing a data frame through a table model, a batch at a time."""

from collections.abc import Callable, Sequence

import narwhals as nw
import numpy as np
import pyarrow as pa

from gpuanom.core.threads import parallel_ranges
from gpuanom.core.typing import Array
from gpuanom.device import Device, choose_device
from gpuanom.inputs.frames import arrow_column, frame_rows
from gpuanom.model.batch import EncodedRows

_BATCH_CELLS, _FEWEST_BATCH_ROWS, _MOST_BATCH_ROWS = 1 << 21, 1024, 1 << 17

Encode = Callable[[Sequence[pa.RecordBatch], Device], EncodedRows]
Compute = Callable[[EncodedRows, Device], Array]


def map_frame(frame: nw.DataFrame, names: list[str], encode: Encode, compute: Compute, device: Device) -> Array:
    """`compute` on a host frame's rows. `names` are the model's spellings of the frame's columns."""
    table = pa.table([arrow_column(series) for series in frame.iter_columns()], names)
    step = max(_FEWEST_BATCH_ROWS, min(_MOST_BATCH_ROWS, _BATCH_CELLS // len(names)))

    def compute_range(start: int, stop: int) -> np.ndarray:
        return compute(encode(table.slice(start, stop - start).to_batches(), device), device)

    return np.concatenate(parallel_ranges(compute_range, max(len(table), 1), step))


def map_gpu_frame(frame: nw.DataFrame, compute: Compute, requested_device: str) -> Array:
    """`compute` on a cuDF frame's rows, which stay on their GPU."""
    rows = frame_rows(frame)
    with rows.on_own_device():
        gpu = choose_device("cuda")
        numbers = rows.read(0, len(rows), gpu)
        encoded = EncodedRows(numbers, gpu.xp.isnan(numbers).sum(axis=1))
        return compute(encoded, choose_device("cpu") if requested_device == "cpu" else gpu)
