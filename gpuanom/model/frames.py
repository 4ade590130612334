"""Passing a data frame through a table model, a batch at a time."""

from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from gpuanom.core.names import match_name
from gpuanom.core.threads import parallel_ranges
from gpuanom.core.typing import Array
from gpuanom.device import CPU, Device, choose_device
from gpuanom.inputs.arrow import is_number
from gpuanom.inputs.frames import arrow_column, frame_rows
from gpuanom.model.batch import EncodedRows
from gpuanom.model.columns import Columns

_BATCH_CELLS, _FEWEST_BATCH_ROWS, _MOST_BATCH_ROWS = 1 << 21, 1024, 1 << 17

Encode = Callable[..., EncodedRows]  # TableModel.encode
Compute = Callable[[EncodedRows, Device], Array]


def with_fitted_columns(frame: nw.DataFrame, names: list[str]) -> nw.DataFrame:
    """A pandas frame as `fit` saw it: its labels are text, and a level of its index can be a column."""
    native = frame.to_native()
    if set(names) <= set(native.columns):
        return frame
    native = native.rename(columns=str)
    levels = _in_index(native, names)
    return nw.from_native(native.assign(**{name: native.index.get_level_values(own) for name, own in levels.items()}))


def without_unused_columns(frame: Any, names: list[str]) -> Any:
    """A Dask frame that reads only these columns. Each partition then goes through `with_fitted_columns`."""
    labels, levels = {str(label): label for label in frame.columns}, _in_index(frame._meta, names)
    return frame[[labels[match_name(name, labels, "The model")] for name in names if name not in levels]]


def _in_index(frame: Any, names: list[str]) -> dict[str, str]:
    """For each of the names that no column has, the level of the frame's index that has it, in any case."""
    columns = {str(label).casefold() for label in frame.columns}
    levels = {own.casefold(): own for own in frame.index.names if isinstance(own, str)}
    return {name: levels[folded] for name in names if (folded := name.casefold()) in levels and folded not in columns}


def map_frame(frame: nw.DataFrame, names: list[str], encode: Encode, compute: Compute, device: Device) -> Array:
    """`compute` on a host frame's rows. `names` are the model's spellings of the frame's columns."""
    table = pa.table([arrow_column(series) for series in frame.iter_columns()], names)
    step = max(_FEWEST_BATCH_ROWS, min(_MOST_BATCH_ROWS, _BATCH_CELLS // len(names)))

    def compute_range(start: int, stop: int) -> np.ndarray:
        return compute(encode(table.slice(start, stop - start).to_batches(), device), device)

    return np.concatenate(parallel_ranges(compute_range, max(len(table), 1), step))


def map_gpu_frame(
    frame: nw.DataFrame,
    names: list[str],
    columns: Columns,
    others: list[str],
    encode: Encode,
    compute: Compute,
    device: str,
) -> Array:
    """`compute` on a cuDF frame's rows. Number columns stay on the GPU; the `others` are looked up on the host."""
    series, numbers = dict(zip(names, frame.iter_columns(), strict=True)), [own.name for own in columns.numbers]
    is_plain = all(name in series and is_number(arrow_column(series[name].head(0)).type) for name in numbers)
    gpu = choose_device("cuda")
    if device == "cpu" or not (numbers and is_plain):
        return gpu.put(map_frame(frame, names, encode, compute, CPU if device == "cpu" else gpu))
    rows = frame_rows(frame.select(nw.col(*(series[name].name for name in numbers))))
    with rows.on_own_device():
        gpu = choose_device("cuda")
        chunks = pa.table({name: arrow_column(series[name]) for name in others}).to_batches()
        return compute(encode(chunks, gpu, rows.read(0, len(rows), gpu)), gpu)
