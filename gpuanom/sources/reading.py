"""Reads pieces as batches of the dataset's columns, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuanom.core.threads import thread_count
from gpuanom.errors import InputError
from gpuanom.sources.dataset import Dataset, partition_value
from gpuanom.sources.schema import Column, as_type
from gpuanom.sources.source import BATCH_BYTES, Piece, Source
from gpuanom.sources.where import Condition

BATCH_CELLS = 1 << 22
MOST_BATCH_ROWS = 1 << 18
MOST_CELLS_AT_ONCE = 1 << 25  # row groups are joined into pieces of up to this size


class Batch(NamedTuple):
    piece: Piece
    positions: np.ndarray  # each row's position in its file
    features: list[pa.Array]  # in the file's own types, and text may be dictionary-encoded
    carried: list[pa.Array]  # in the dataset's types
    rows_before: int = 0  # the file's rows before this batch, without deleted ones
    mask: pa.Array | None = None  # which of the rows that were read `where` kept

    @property
    def ordinals(self) -> np.ndarray:
        """The positions that the rows would have if the file had been written without its deleted rows."""
        return self.rows_before + (np.arange(len(self.positions)) if self.mask is None else np.flatnonzero(self.mask))


@dataclass(frozen=True)
class Reader:
    """What to read of each piece. It is small, because it is sent to workers."""

    source: Source
    features: tuple[Column, ...]
    carried: tuple[Column, ...]
    where: Condition | None
    tested: tuple[Column, ...]  # the columns that `where` looks at

    @classmethod
    def of(
        cls, dataset: Dataset, features: Sequence[str], carried: Sequence[str] = (), filtered: bool = True
    ) -> "Reader":
        where = dataset.where if filtered else None
        tested = [comparison.column for comparison in where.comparisons()] if where else []
        first, second, third = (tuple(dataset.columns[name] for name in names) for names in (features, carried, tested))
        return cls(dataset.source, first, second, where, third)

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {column.name: column for column in (*self.features, *self.carried, *self.tested)}

    @cached_property
    def batch_rows(self) -> int:
        """The most rows in a batch. It depends only on the columns, so that output is the same on any machine."""
        return min(
            MOST_BATCH_ROWS, max(1024, BATCH_CELLS // (len(self.columns) + 3 * len(self.carried)) // 1024 * 1024)
        )

    def batches(self, pieces: Iterable[Piece], threads: int | None = None) -> Iterator[Batch]:
        for piece in pieces:
            yield from self._read(piece, (threads or thread_count()) > 1)

    def chunk(self, batch: Batch) -> pa.RecordBatch:
        """The batch's features under their names, as a model takes them."""
        return pa.record_batch(batch.features, names=[column.name for column in self.features])

    def _read(self, piece: Piece, use_threads: bool) -> Iterator[Batch]:
        spelling, count = piece.layout.spelling, 0
        stored = [spelling[name] for name in self.columns if name in spelling]
        categories = {spelling[column.name] for column in self.features if column.name in spelling}
        # A carried column is decoded, so the source must see its full size when it chooses the size of a batch.
        categories -= {spelling.get(column.name) for column in self.carried}
        for positions, columns in self.source.read(
            piece, stored, batch_rows=self.batch_rows, categories=categories, use_threads=use_threads
        ):
            by_name = {name: piece.layout.plain(name, columns[name]) for name in stored}
            yield self._batch(piece, by_name, positions, piece.rows_before + count)
            count += len(positions)
        if count != piece.n_rows:
            raise InputError(f"{piece.file.location} is damaged: {piece.n_rows:,} rows were expected, not {count:,}.")

    def _batch(self, piece: Piece, by_name: dict[str, pa.Array], positions: np.ndarray, rows_before: int) -> Batch:
        column_of = partial(self._column, piece, by_name, len(positions))
        features = [_feature(column_of(column.name), column) for column in self.features]
        carried = [_carried(column_of(column.name), column, piece) for column in self.carried]
        if self.where is None:
            return Batch(piece, positions, features, carried, rows_before)
        mask = self.where.mask(column_of)
        features, carried = ([array.filter(mask) for array in arrays] for arrays in (features, carried))
        return Batch(piece, positions[mask.to_numpy(zero_copy_only=False)], features, carried, rows_before, mask)

    def _column(self, piece: Piece, by_name: dict[str, pa.Array], count: int, name: str) -> pa.Array:
        if name in piece.layout.spelling:
            return by_name[piece.layout.spelling[name]]
        if self.columns[name].is_partition:
            return pa.repeat(partition_value(piece.file, self.columns[name]), count)
        return pa.nulls(count)


def _feature(values: pa.Array, column: Column) -> pa.Array:
    if column.is_mixed and values.null_count == len(values):
        return pa.nulls(len(values))  # writers give a column without values whatever type they like
    return values


def _carried(values: pa.Array, column: Column, piece: Piece) -> pa.Array:
    try:
        return as_type(values, column.type)
    except pa.ArrowException as error:
        raise InputError(
            f"{piece.file.location} holds {values.type} in column {column.name!r}, which does not fit the "
            f"{column.type} of other files: {error}"
        ) from error


def as_chunks(batches: Sequence[Batch], names: Sequence[str]) -> list[pa.RecordBatch]:
    """The batches' features under these names. Small batches are joined, since each costs a model time per column."""
    chunks = [pa.RecordBatch.from_arrays(batch.features, names) for batch in batches]
    runs = [list(run) for _, run in groupby(chunks, lambda chunk: chunk.schema)]
    return [pa.concat_batches(run) if len(run) > 1 else run[0] for run in runs]


def positions_of(batches: Sequence[Batch]) -> np.ndarray:
    """Each row's position in its file; no copy for a single batch."""
    return np.concatenate([batch.positions for batch in batches]) if len(batches) > 1 else batches[0].positions


def gathered(batches: Iterable[Batch], rows: int) -> Iterator[list[Batch]]:
    """Runs of batches with at least half of `rows`, so that small files do not each pay for a launch.

    A run of long rows ends earlier, once it holds `BATCH_BYTES`.
    """
    run, count, size = [], 0, 0
    for batch in batches:
        if len(batch.positions):
            run.append(batch)
            count += len(batch.positions)
            size += sum(array.get_total_buffer_size() for array in (*batch.features, *batch.carried))
        if 2 * count >= rows or size >= BATCH_BYTES:
            yield run
            run, count, size = [], 0, 0
    if run:
        yield run
