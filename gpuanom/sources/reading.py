"""Row groups to batches of columns, and batches to matrices, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuanom.core.threads import thread_count
from gpuanom.device import pooled
from gpuanom.errors import InputError
from gpuanom.sources.dataset import Dataset, Piece, partition_value
from gpuanom.sources.files import open_parquet
from gpuanom.sources.listing import version_of
from gpuanom.sources.schema import Column, as_type
from gpuanom.sources.where import Condition

BATCH_CELLS = 1 << 21
MOST_BATCH_ROWS = 1 << 17
# A larger piece is streamed through buffers; a smaller one is mapped or fetched whole, which is quicker.
MOST_CELLS_AT_ONCE = 1 << 25
_COUNTING = np.arange(MOST_BATCH_ROWS)


class UnfitValuesError(InputError):
    """A file's values do not survive the cast to the type that other files give their column."""


class Batch(NamedTuple):
    piece: Piece
    positions: np.ndarray  # in the file
    features: list[pa.Array]  # as the file has them
    carried: list[pa.Array]  # in the dataset's types


@dataclass(frozen=True)
class Reader:
    """What to read of each piece. It is small, and travels to workers."""

    features: tuple[Column, ...]
    carried: tuple[Column, ...]
    where: Condition | None
    tested: tuple[Column, ...]  # by `where`

    @classmethod
    def of(
        cls, dataset: Dataset, features: Sequence[str], carried: Sequence[str] = (), filtered: bool = True
    ) -> "Reader":
        where = dataset.where if filtered else None
        tested = [comparison.column for comparison in where.comparisons()] if where else []
        first, second, third = (tuple(dataset.columns[name] for name in names) for names in (features, carried, tested))
        return cls(first, second, where, third)

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {column.name: column for column in (*self.features, *self.carried, *self.tested)}

    @cached_property
    def batch_rows(self) -> int:
        """Depends on nothing but the columns, so that output is the same on any machine."""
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
        file, spelling = piece.file, piece.layout.spelling
        stored = [spelling[name] for name in self.columns if name in spelling]
        streams = piece.n_rows * len(stored) > MOST_CELLS_AT_ONCE
        position = piece.first_row
        with open_parquet(file, max(1 << 16, min(1 << 20, (1 << 25) // len(stored))) if streams else 0) as parquet:
            info = file.location.fs.info(file.location.path)
            if (info["size"], version_of(info)) != (file.size, file.version):
                raise InputError(f"{file.location} changed while the job was running.")
            for records in parquet.iter_batches(self.batch_rows, piece.groups, stored, use_threads):
                by_name = dict(zip(records.schema.names, records.columns, strict=True))
                positions = np.add(_COUNTING[: len(records)], position, out=pooled((len(records),), "i8"))
                yield self._batch(piece, by_name, positions)
                position += len(records)
        if position != piece.first_row + piece.n_rows:
            raise InputError(f"{file.location} is damaged: it holds other rows than its footer says.")

    def _batch(self, piece: Piece, by_name: dict[str, pa.Array], positions: np.ndarray) -> Batch:
        column_of = partial(self._column, piece, by_name, len(positions))
        features = [column_of(column.name) for column in self.features]
        carried = [_carried(column_of(column.name), column, piece) for column in self.carried]
        if self.where is None:
            return Batch(piece, positions, features, carried)
        mask = self.where.mask(column_of)
        features, carried = ([array.filter(mask) for array in arrays] for arrays in (features, carried))
        return Batch(piece, positions[mask.to_numpy(zero_copy_only=False)], features, carried)

    def _column(self, piece: Piece, by_name: dict[str, pa.Array], count: int, name: str) -> pa.Array:
        if name in piece.layout.spelling:
            return by_name[piece.layout.spelling[name]]
        return (
            pa.repeat(partition_value(piece.file, self.columns[name]), count)
            if self.columns[name].is_partition
            else pa.nulls(count)
        )


def _carried(values: pa.Array, column: Column, piece: Piece) -> pa.Array:
    try:
        return as_type(values, column.type)
    except pa.ArrowException as error:
        raise UnfitValuesError(
            f"{piece.file.location} holds {values.type} in column {column.name!r}, which does not fit the "
            f"{column.type} of other files: {error}"
        ) from error


def positions_of(batches: Sequence[Batch]) -> np.ndarray:
    """Each row's position in its file; no copy for a single batch."""
    return np.concatenate([batch.positions for batch in batches]) if len(batches) > 1 else batches[0].positions


def gathered(batches: Iterable[Batch], rows: int) -> Iterator[list[Batch]]:
    """Runs of batches with at least half of `rows`, so that small files do not each pay for a launch."""
    run, count = [], 0
    for batch in batches:
        if len(batch.positions):
            run.append(batch)
            count += len(batch.positions)
        if 2 * count >= rows:
            yield run
            run, count = [], 0
    if run:
        yield run
