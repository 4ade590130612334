"""Parquet files as a source."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache, partial
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.core.threads import core_count
from gpuanom.device import pooled
from gpuanom.inputs.arrow import is_moment, is_text
from gpuanom.sources.listing import Listing, Request, SourceFile
from gpuanom.sources.parquet_file import open_file, parquet_reader, read_footer
from gpuanom.sources.source import BATCH_BYTES, Piece, RowGroup, Rows, Source

# A larger piece is streamed through buffers. A smaller one is fetched whole, which is quicker on object storage.
_MOST_BYTES_AT_ONCE = 1 << 27
# The footer does not tell how long text or lists are once decoded, so the first batch is small and each batch sizes
# the next. The upper limit bounds the harm when the values suddenly get longer.
_FIRST_VARIABLE_ROWS, _MOST_VARIABLE_ROWS = 256, 1 << 14
_COUNTING = np.arange(1 << 17)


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
            parquet = read_footer(file, handle)
            schema, footer, paths = parquet.schema_arrow, parquet.metadata, parquet.reader.column_paths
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
            if not (slot := self._footer_slot(file.location.path)):
                slot.append(read_footer(file, handle).metadata)
            for records in _decode(handle, slot[0], piece, columns, batch_rows, categories, use_threads):
                count = len(records)
                # Checked after the read, so that no row of a newer file gets out. Each remote check is a request.
                if file.location.is_local or position in (piece.first_row, piece.first_row + piece.n_rows - count):
                    file.require_unchanged()
                positions = np.add(_COUNTING[:count], position, out=pooled((count,), "i8"))
                yield Rows(positions, dict(zip(records.schema.names, records.columns, strict=True)))
                position += count


def _decode(
    handle: pa.NativeFile,
    footer: pq.FileMetaData,
    piece: Piece,
    columns: Sequence[str],
    batch_rows: int,
    categories: Collection[str],
    use_threads: bool,
) -> Iterator[pa.RecordBatch]:
    kinds = {name: piece.layout.schema.field(name).type for name in columns}
    variable = {name for name, kind in kinds.items() if not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind))}
    dictionaries, stored_bytes = {}, 0
    for index, path in enumerate(parquet_reader(handle, footer).reader.column_paths if variable else ()):
        if (name := path[0]) in variable:
            chunks = [footer.row_group(group).column(index) for group in piece.groups]
            stored_bytes += sum(chunk.total_uncompressed_size for chunk in chunks)
            if name in categories and is_text(kinds[name]) and all(map(_suits_a_dictionary, chunks)):
                dictionaries[name] = index
    variable -= dictionaries.keys()
    is_large = 4 * piece.n_rows * len(columns) + stored_bytes > _MOST_BYTES_AT_ONCE
    parquet = parquet_reader(
        handle,
        footer,
        buffer_bytes=max(1 << 16, min(1 << 20, (1 << 25) // len(columns))) if is_large else 0,
        prefetch=not (is_large or piece.file.location.is_local),
        dictionaries=dictionaries.values(),
    )
    rows = most_rows = min(batch_rows, len(_COUNTING))
    if variable:
        most_rows = max(1, min(most_rows, _MOST_VARIABLE_ROWS, BATCH_BYTES * piece.n_rows // max(stored_bytes, 1)))
        rows = min(most_rows, _FIRST_VARIABLE_ROWS)
    # Arrow cannot read a batch across row groups if a nested column has a dictionary inside.
    has_nested = any(pa.types.is_nested(kinds[name]) for name in variable)
    for groups in [[group] for group in piece.groups] if has_nested else [piece.groups]:
        for records in parquet.iter_batches(rows, groups, columns, use_threads):
            if variable:
                decoded_bytes = sum(_decoded_bytes(records[name]) for name in variable)
                rows = max(1, min(most_rows, BATCH_BYTES * len(records) // max(decoded_bytes, 1)))
                parquet.reader.set_batch_size(rows)
            yield records


def _suits_a_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Arrow keeps every distinct value of the row group, and cannot make a dictionary from the delta encodings."""
    return chunk.total_uncompressed_size <= BATCH_BYTES and not any("DELTA" in name for name in chunk.encodings)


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
