"""pandas, Polars, Arrow and cuDF frames as a source."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import fsspec
import numpy as np
import pyarrow as pa

from gpuanom.core.storage import Info, Location
from gpuanom.core.threads import parallel_map
from gpuanom.errors import InputError
from gpuanom.inputs.frames import as_frame, with_bands_as_text
from gpuanom.inputs.views import in_one_chunk
from gpuanom.sources.listing import Listing, Request, SourceFile
from gpuanom.sources.source import BATCH_BYTES, Piece, RowGroup, Rows, Source

_GROUP_ROWS = 1 << 20  # as in a Parquet file that Arrow writes


class _Memory(fsspec.AbstractFileSystem):
    """A frame travels to the workers with its source, so every worker can reach it."""

    protocol = "frame"

    def info(self, path: str, **options: object) -> Info:
        return {"name": path, "type": "file", "size": 0}


@dataclass(frozen=True, slots=True, repr=False)
class _InMemory(Location):
    def __str__(self) -> str:
        return self.path


def frame_listing(size: int = 0, version: str = "") -> Listing:
    """A frame counts as one file."""
    location = _InMemory(_Memory(), "the frame")
    return Listing([SourceFile(location, "frame", size, version, "")], {}, [location])


class FrameSource(Source):
    def __init__(self, table: pa.Table) -> None:
        self._table = table

    @classmethod
    def open(cls, request: Request) -> tuple[Self, Listing] | None:
        if (table := arrow_table(request.inputs)) is None:
            return None
        return cls(table), frame_listing(table.nbytes, _content_hash(table) if request.may_resume else "")

    def describe(self, file: SourceFile) -> tuple[pa.Schema, list[RowGroup]]:
        count = len(self._table)
        return self._table.schema, [RowGroup(at, min(_GROUP_ROWS, count - at)) for at in range(0, count, _GROUP_ROWS)]

    def read(
        self, piece: Piece, columns: Sequence[str], *, batch_rows: int, categories: Collection[str], use_threads: bool
    ) -> Iterator[Rows]:
        return table_rows(self._table.slice(piece.first_row, piece.n_rows), columns, piece.first_row, batch_rows)


def table_rows(table: pa.Table, columns: Sequence[str], first_row: int, batch_rows: int) -> Iterator[Rows]:
    """The table in batches that do not depend on how it is chunked."""
    count, chosen = len(table), table.select(columns)
    step = max(1, min(batch_rows, BATCH_BYTES * count // max(chosen.nbytes, 1)))
    for start in range(0, count, step):
        parts = (column.slice(start, step) for column in chosen.columns)
        arrays = list(map(in_one_chunk, parts))
        yield Rows(first_row + np.arange(start, min(start + step, count)), pa.record_batch(arrays, columns))


def arrow_table(data: object, keep_index: bool = True) -> pa.Table | None:
    """The table that the frame would be in a Parquet file, or None if `data` is not a frame."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    if (frame := as_frame(data)) is None:
        return None
    try:
        if frame.implementation.is_pandas():
            native = frame.to_native().rename(columns=str)
            for index in np.flatnonzero(native.dtypes == "category"):
                native.isetitem(index, with_bands_as_text(frame[:, int(index)]).to_native().array)
            return pa.Table.from_pandas(native, preserve_index=keep_index and (any(native.index.names) or None))
        return pa.table({str(series.name): series.to_arrow() for series in frame.iter_columns()})
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        cause = "; ".join(map(str, error.args[::-1]))
        raise InputError(f"The frame cannot be read: {cause}. Give each column one type, or drop it.") from None


def _content_hash(table: pa.Table) -> str:
    """Stands in for a file's modification time, so that a job resumes only on the frame that it began with."""

    def of_group(start: int) -> bytes:
        digest = hashlib.sha256()
        for batch in table.slice(start, _GROUP_ROWS).to_batches(1 << 16):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as stream:  # unlike `serialize`, this includes dictionaries
                stream.write_batch(batch)
            digest.update(sink.getvalue())
        return digest.digest()

    return hashlib.sha256(b"".join(parallel_map(of_group, range(0, len(table), _GROUP_ROWS)))).hexdigest()
