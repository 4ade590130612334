"""Parquet files as a source."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.core.threads import core_count
from gpuanom.device import pooled
from gpuanom.inputs.arrow import is_moment, is_text
from gpuanom.sources.layout import IN_UTC
from gpuanom.sources.listing import Listing, Request, SourceFile
from gpuanom.sources.parquet_file import Handle, RemoteFile, open_file, parquet_reader
from gpuanom.sources.source import BATCH_BYTES, Piece, RowGroup, Rows, Source

# A larger piece is streamed through buffers. A smaller one is fetched whole, which is quicker on object storage.
_MOST_BYTES_AT_ONCE = 1 << 27
# A local file's pages are still in the processor's cache when they are decoded, if the buffer is this small.
_BUFFER_BYTES = _FEWEST_BUFFERED_ROWS = 1 << 16
# The footer does not tell how long text or lists are once decoded, so the first batch is small and each batch sizes
# the next. The upper limit bounds the harm when the values suddenly get longer.
_FIRST_VARIABLE_ROWS, _MOST_VARIABLE_ROWS = 256, 1 << 14
_MOST_DICTIONARY_BYTES = 1 << 17
_COUNTING = np.arange(1 << 19)
_COUNTING.flags.writeable = False


class ParquetSource(Source):
    def __init__(self) -> None:
        # A slot for the footer of each file that is being read. Parsing it for each row group takes quadratic time.
        self._footer_slot: Callable[[str], list[pq.FileMetaData]] = lru_cache(2 * core_count())(lambda path: [])

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_footer_slot": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        ParquetSource.__init__(self)

    @classmethod
    def open(cls, request: Request) -> tuple[Self, Listing] | None:
        return cls(), request.listing

    def describe(self, file: SourceFile) -> tuple[pa.Schema, list[RowGroup]]:
        with open_file(file) as handle:
            parquet = parquet_reader(file, handle)
            schema, footer, paths = parquet.schema_arrow, parquet.metadata, parquet.reader.column_paths
        if b"org.apache.spark.version" in (footer.metadata or ()):
            schema = _with_instants_marked(schema, footer.schema, paths)
        groups, first_row = [], 0
        for group in map(footer.row_group, range(footer.num_row_groups)):
            groups.append(RowGroup(first_row, group.num_rows, partial(_bounds, schema, paths, group)))
            first_row += group.num_rows
        return schema, groups

    def read(
        self, piece: Piece, columns: Sequence[str], *, batch_rows: int, categories: Collection[str], use_threads: bool
    ) -> Iterator[Rows]:
        file, position = piece.file, piece.first_row
        with open_file(file) as handle:
            for records in self._decode(handle, piece, columns, batch_rows, categories, use_threads):
                count = len(records)
                # Checked after the read, so that no row of a newer file gets out. Each remote check is a request.
                if file.location.is_local or position in (piece.first_row, piece.first_row + piece.n_rows - count):
                    file.require_unchanged()
                yield Rows(_counting(position, count), records)
                position += count

    def _open(self, file: SourceFile, handle: Handle, **options: Any) -> pq.ParquetFile:
        slot = self._footer_slot(file.location.path)
        parquet = parquet_reader(file, handle, slot[0] if slot else None, **options)
        slot[:] = [parquet.metadata]
        return parquet

    def _decode(
        self,
        handle: Handle,
        piece: Piece,
        columns: Sequence[str],
        most_rows: int,
        categories: Collection[str],
        use_threads: bool,
    ) -> Iterator[pa.RecordBatch]:
        variable = {name: kind for name, kind in piece.layout.variable_width.items() if name in columns}
        dictionaries, stored_bytes = [], 0
        for name, index, chunks in _chunks(self._open(piece.file, handle), piece, set(variable)) if variable else ():
            stored_bytes += (own_bytes := sum(chunk.total_uncompressed_size for chunk in chunks))
            # Arrow keeps every distinct value of a row group.
            is_suitable = own_bytes <= BATCH_BYTES and all(map(_has_small_dictionary, chunks))
            if name in categories and is_text(variable[name]) and is_suitable:
                dictionaries.append(index)
                del variable[name]
        is_large = 4 * piece.n_rows * len(columns) + stored_bytes > _MOST_BYTES_AT_ONCE
        if isinstance(handle, RemoteFile):
            buffer_bytes = max(_BUFFER_BYTES, min(1 << 20, (1 << 25) // len(columns))) if is_large else 0
        else:
            buffer_bytes = _BUFFER_BYTES if is_large or piece.n_rows >= _FEWEST_BUFFERED_ROWS else 0
        parquet = self._open(piece.file, handle, buffer_bytes=buffer_bytes, dictionaries=dictionaries)
        if isinstance(handle, RemoteFile):
            use_threads = False
            if not is_large:
                handle.prefetch(
                    _byte_range(own) for *_, chunks in _chunks(parquet, piece, set(columns)) for own in chunks
                )
        rows = most_rows = min(most_rows, len(_COUNTING))
        if variable:
            most_rows = min(most_rows, _MOST_VARIABLE_ROWS, _rows_that_fit(piece.n_rows, stored_bytes))
            rows = min(most_rows, _FIRST_VARIABLE_ROWS)
        # Arrow cannot read a batch across row groups if a nested column has a dictionary inside.
        has_nested = any(map(pa.types.is_nested, variable.values()))
        for groups in [[group] for group in piece.groups] if has_nested else [piece.groups]:
            for records in parquet.iter_batches(rows, groups, columns, use_threads):
                if variable:
                    decoded_bytes = sum(_decoded_bytes(records[name]) for name in variable)
                    rows = min(most_rows, _rows_that_fit(len(records), decoded_bytes))
                    parquet.reader.set_batch_size(rows)
                yield records


def _with_instants_marked(schema: pa.Schema, stored: pq.ParquetSchema, paths: list[list[str]]) -> pa.Schema:
    """Spark's INT96 timestamps are instants in UTC, to which Arrow gives no zone."""
    instants = [path for index, path in enumerate(paths) if stored.column(index).physical_type == "INT96"]
    first = schema[0]
    return schema.set(0, first.with_metadata((first.metadata or {}) | {IN_UTC: json.dumps(instants)}))


def _counting(start: int, count: int) -> np.ndarray:
    """`np.arange(start, start + count)`, without touching fresh memory."""
    if start + count <= len(_COUNTING):
        return _COUNTING[start : start + count]
    return np.add(_COUNTING[:count], start, out=pooled((count,), "i8"))


def _chunks(
    parquet: pq.ParquetFile, piece: Piece, names: set[str]
) -> Iterator[tuple[str, int, list[pq.ColumnChunkMetaData]]]:
    """For each leaf of these columns: the column's name, the leaf's index, and its chunks in the piece."""
    for index, (name, *_) in enumerate(parquet.reader.column_paths):
        if name in names:
            yield name, index, [parquet.metadata.row_group(group).column(index) for group in piece.groups]


def _has_small_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Arrow hashes a dictionary again for each batch, so a large one costs five times as much as plain text."""
    size = chunk.data_page_offset - (chunk.dictionary_page_offset or 0)
    return chunk.has_dictionary_page and size <= _MOST_DICTIONARY_BYTES and "DELTA" not in str(chunk.encodings)


def _byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _rows_that_fit(n_rows: int, their_bytes: int) -> int:
    return max(1, BATCH_BYTES * n_rows // max(their_bytes, 1))


def _decoded_bytes(values: pa.Array) -> int:
    if pa.types.is_dictionary(values.type):
        return len(values) * values.dictionary.get_total_buffer_size() // max(len(values.dictionary), 1)
    return values.get_total_buffer_size()


def _bounds(schema: pa.Schema, paths: list[list[str]], group: pq.RowGroupMetaData, name: str) -> pa.Array | None:
    statistics = group.column(paths.index([name])).statistics if [name] in paths else None
    if not (statistics and statistics.has_min_max):
        return None
    kind = schema.field(name).type
    if getattr(kind, "unit", "") == "ns":  # Python's datetime would round these bounds
        return pa.array([statistics.min_raw, statistics.max_raw], kind) if pa.types.is_timestamp(kind) else None
    tests = pa.types.is_integer, pa.types.is_float32, pa.types.is_float64, pa.types.is_decimal, is_moment
    if not (kind in (pa.string(), pa.large_string()) or any(test(kind) for test in tests)):
        return None
    try:
        low, high = statistics.min, statistics.max
        return pa.array([low, high], kind) if low <= high else None
    except (ValueError, OverflowError, pa.ArrowException):
        return None  # a shortened text bound, or a date that Python cannot hold
