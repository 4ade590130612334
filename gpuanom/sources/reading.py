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
from gpuanom.sources.layout import Layout
from gpuanom.sources.schema import Column, as_type
from gpuanom.sources.source import BATCH_BYTES, Piece, Rows, Source
from gpuanom.sources.where import Condition

# Each batch holds the GIL for a while, whatever its size, so smaller ones would leave a large machine's cores idle.
BATCH_CELLS = 1 << 23
MOST_BATCH_ROWS = 1 << 19
MOST_CELLS_AT_ONCE = 1 << 25  # row groups are joined into pieces of up to this size


class Batch(NamedTuple):
    piece: Piece
    positions: np.ndarray  # each row's position in its file
    features: pa.RecordBatch  # under any names and in the file's own types; text may be dictionary-encoded
    carried: list[pa.Array]  # in the dataset's types
    rows_before: int = 0  # the file's rows before this batch, without deleted ones
    mask: pa.Array | None = None  # which of the rows that were read `where` kept

    @property
    def ordinals(self) -> np.ndarray:
        """The positions that the rows would have if the file had been written without its deleted rows."""
        return self.rows_before + (np.arange(len(self.positions)) if self.mask is None else np.flatnonzero(self.mask))


class _Plan(NamedTuple):
    """A reader's columns under one file's names."""

    stored: list[str]
    categories: set[str]
    features: list[str] | None  # None unless the file holds every feature in a form that needs no change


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
        return as_chunks([batch], [column.name for column in self.features])[0]

    def _read(self, piece: Piece, use_threads: bool) -> Iterator[Batch]:
        plan, count = self._plan(piece.layout), 0
        for rows in self.source.read(
            piece, plan.stored, batch_rows=self.batch_rows, categories=plan.categories, use_threads=use_threads
        ):
            yield self._batch(piece, rows, plan.features, piece.rows_before + count)
            count += len(rows.positions)
        if count != piece.n_rows:
            raise InputError(f"{piece.file.location} is damaged: {piece.n_rows:,} rows were expected, not {count:,}.")

    def _plan(self, layout: Layout) -> _Plan:
        spelling = layout.spelling
        stored = [spelling[name] for name in self.columns if name in spelling]
        features = [spelling[column.name] for column in self.features if column.name in spelling]
        # A carried column is decoded, so the source must see its full size when it chooses the size of a batch.
        categories = set(features) - {spelling.get(column.name) for column in self.carried}
        are_ready = len(features) == len(self.features) and layout.converted.isdisjoint(features)
        return _Plan(stored, categories, features if are_ready and not self._has_mixed_features else None)

    @cached_property
    def _has_mixed_features(self) -> bool:
        return any(column.is_mixed for column in self.features)

    def _batch(self, piece: Piece, rows: Rows, ready_features: list[str] | None, rows_before: int) -> Batch:
        column_of, positions = partial(self._column, piece, rows), rows.positions
        if ready_features is None:
            features = pa.record_batch({own.name: _feature(column_of(own.name), own) for own in self.features})
        else:  # Making a Python object of each column would take a tenth of a small file's time.
            features = rows.columns.select(ready_features)
        carried = [_carried(column_of(column.name), column, piece) for column in self.carried]
        if self.where is None:
            return Batch(piece, positions, features, carried, rows_before)
        mask = self.where.mask(column_of)
        features, carried = features.filter(mask) if self.features else features, [own.filter(mask) for own in carried]
        return Batch(piece, positions[mask.to_numpy(zero_copy_only=False)], features, carried, rows_before, mask)

    def _column(self, piece: Piece, rows: Rows, name: str) -> pa.Array:
        if (stored := piece.layout.spelling.get(name)) is not None:
            return piece.layout.plain(stored, rows.columns[stored])
        if self.columns[name].is_partition:
            return pa.repeat(partition_value(piece.file, self.columns[name]), len(rows.positions))
        return pa.nulls(len(rows.positions))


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
    runs = [list(run) for _, run in groupby((batch.features for batch in batches), lambda features: features.schema)]
    return [pa.record_batch(features.columns, names) for run in runs for features in _joined(run)]


def _joined(run: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    try:
        return [pa.concat_batches(run)] if len(run) > 1 else run
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Their categories may not fit one dictionary's index type.
        return run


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
            size += sum(array.get_total_buffer_size() for array in (batch.features, *batch.carried))
        if 2 * count >= rows or size >= BATCH_BYTES:
            yield run
            run, count, size = [], 0, 0
    if run:
        yield run
