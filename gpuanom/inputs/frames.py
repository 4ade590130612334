"""Data frames: pandas, Polars and Arrow on the host, cuDF on the device."""

from collections.abc import Sequence

import narwhals as nw
import numpy as np
import pyarrow as pa

from gpuanom.core.typing import Array, Result
from gpuanom.device import CPU, Device
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import fill_matrix, is_number, matrix_dtype, plain_numbers
from gpuanom.inputs.periods import period_frequency, period_starts
from gpuanom.inputs.rows import MatrixRows, Rows
from gpuanom.inputs.views import in_one_chunk

_FEWEST_CHUNK_ROWS = 1 << 14  # Shorter chunks are quicker to join than to read one by one.


def as_frame(X: object) -> nw.DataFrame | None:
    if isinstance(X, pa.RecordBatch):
        X = pa.Table.from_batches([X])
    try:
        frame = nw.from_native(X, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"The frame has several columns of one name. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise InputError("The input is a lazy frame. Collect it first, or pass its files to gpuanom.fit or score.")
    if not isinstance(frame, nw.DataFrame):
        return None
    return _with_dense_columns(frame) if frame.implementation.is_pandas() else frame


def _with_dense_columns(frame: nw.DataFrame) -> nw.DataFrame:
    """Arrow has no counterpart of pandas' sparse columns. The caller's frame is left as it is."""
    native, sparse_type = frame.to_native(), nw.get_native_namespace(frame).SparseDtype
    sparse = [place for place, dtype in enumerate(native.dtypes) if isinstance(dtype, sparse_type)]
    if not sparse:
        return frame
    dense = native.copy(deep=False)
    for place in sparse:
        dense.isetitem(place, np.asarray(native.iloc[:, place]))
    return nw.from_native(dense)


def feature_names(labels: Sequence[object]) -> list[str] | None:
    """Column labels as names. As in scikit-learn, labels that are not all text are mere positions."""
    return list(map(str, labels)) if all(isinstance(label, str) for label in labels) else None


def _not_numeric(name: object, kind: object) -> InputError:
    return InputError(f"Column {name!r} holds {kind}, not numbers. Leave it out or encode it.")


def arrow_column(series: nw.Series) -> pa.Array | pa.ChunkedArray:
    native = series.to_native()
    # A cuDF column of a NumPy type can hold nulls, for which to_numpy() would round its integers to floats.
    if series.implementation.is_pandas() and isinstance(native.dtype, np.dtype) and native.dtype.kind in "fiu":
        return pa.array(native.to_numpy())  # shares memory, where to_arrow() would search for NaN
    is_arrow = isinstance(native, pa.ChunkedArray)
    if is_arrow and is_number(native.type) and len(native) >= _FEWEST_CHUNK_ROWS * native.num_chunks > 0:
        return native
    try:
        column = in_one_chunk(native) if is_arrow else with_bands_as_text(series).to_arrow()
    except (pa.ArrowException, TypeError) as error:
        raise _not_numeric(series.name, "mixed or unsupported values") from error
    frequency = period_frequency(pa.field("", column.type))
    return period_starts(column, frequency) if frequency else column


def with_bands_as_text(series: nw.Series) -> nw.Series:
    """`pandas.cut` gives categories that are intervals, which Arrow can neither compare nor store."""
    native = series.to_native()
    if series.implementation.is_pandas() and native.dtype == "category" and native.cat.categories.dtype == "interval":
        return nw.from_native(native.cat.rename_categories(str), series_only=True)
    return series


def _number_column(series: nw.Series) -> pa.Array | pa.ChunkedArray:
    if not is_number((column := arrow_column(series)).type):
        raise _not_numeric(series.name, column.type)
    return column


def like_frame(frame: nw.DataFrame, result: Array, name: str, columns: Sequence[str] | None = None) -> Result:
    """A series, or for a matrix a frame, of the same library as `frame` and with its index."""
    backend = frame.implementation
    if backend.is_pandas_like():
        library, index = nw.get_native_namespace(frame), frame.to_native().index
        if result.ndim == 1:
            return library.Series(result, index=index, name=name, copy=False)
        copy = None if backend.is_cudf() else False  # cuDF refuses any other value
        return library.DataFrame(result, index=index, columns=columns or frame.columns, copy=copy)
    if result.ndim == 1:
        return nw.new_series(name, result, backend=backend).to_native()
    return nw.from_numpy(result, schema=columns or frame.columns, backend=backend).to_native()


class FrameRows(Rows):
    """A host frame, read column by column through Arrow."""

    def __init__(self, frame: nw.DataFrame) -> None:
        self._frame = frame
        columns = [_number_column(series) for series in frame.iter_columns()]
        self._table = pa.table(columns, names=[str(index) for index in range(len(columns))])
        self.shape, self.names = frame.shape, feature_names(frame.columns)
        self.dtype = matrix_dtype(self._table.schema.types)

    def read(self, start: int, stop: int, device: Device) -> Array:
        return device.put(self._matrix(self._table.slice(start, stop - start), device))

    def take(self, positions: np.ndarray) -> np.ndarray:
        # Chunk by chunk, because Table.take first joins all chunks, at a cost that grows with the table.
        batches = self._table.to_batches()
        starts = np.cumsum([0] + [len(batch) for batch in batches])
        order = np.argsort(positions, kind="stable") if len(batches) > 1 else np.arange(len(positions))
        pieces = np.split(positions[order], np.searchsorted(positions[order], starts[1:-1]))
        taken = [batch.take(piece - start) for batch, piece, start in zip(batches, pieces, starts, strict=False)]
        out = np.empty((len(positions), self.shape[1]), self.dtype)
        out[order] = self._matrix(pa.Table.from_batches(taken, self._table.schema), CPU)
        return out

    def wrap(self, result: Array, name: str) -> Result:
        return like_frame(self._frame, result, name)

    def _matrix(self, table: pa.Table, device: Device) -> np.ndarray:
        out, start = device.staging(table.shape, self.dtype, "F"), 0
        for batch in table.to_batches():
            fill_matrix(batch.columns, out, start)
            start += len(batch)
        return out


def _cudf_rows(frame: nw.DataFrame) -> Rows:
    """A cuDF frame as one matrix on its GPU, holding the same numbers as the same frame on the host would."""
    import cupy

    native = frame.to_native()
    kinds = [_number_column(series.head(0)).type for series in frame.iter_columns()]
    matrix = cupy.empty(frame.shape, matrix_dtype(kinds), "F")
    for index, label in enumerate(frame.columns):
        column = native[label]
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
            matrix[:, index] = column.astype(matrix.dtype).to_cupy(na_value=np.nan)
        else:  # cuDF rounds durations and decimals differently, so these rarer types are converted on the host
            numbers = plain_numbers(column.to_arrow()).to_numpy(zero_copy_only=False)
            matrix[:, index] = cupy.asarray(numbers, matrix.dtype)
    rows = MatrixRows(matrix, lambda result, name: like_frame(frame, result, name))
    rows.names = feature_names(frame.columns)
    return rows


def frame_rows(frame: nw.DataFrame) -> Rows:
    """The rows of any frame."""
    return _cudf_rows(frame) if frame.implementation.is_cudf() else FrameRows(frame)
