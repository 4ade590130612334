"""A dataset as its footers describe it: columns, and the row groups that a job must read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.core.names import match_name
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_moment, is_number
from gpuanom.sources.files import open_parquet
from gpuanom.sources.listing import Inputs, Listing, SourceFile, list_files
from gpuanom.sources.schema import Column, Layout, common_type, pandas_index, partition_columns, unify
from gpuanom.sources.where import Condition, parse_where

# Local footers cost interpreter time, which more threads only fight over; remote ones cost latency.
_LOCAL_THREADS, _REMOTE_THREADS = 2, 64
_FOOTER_BUFFER_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Piece:
    """Adjacent row groups of one file."""

    file_index: int
    file: SourceFile
    layout: Layout
    groups: range
    first_row: int
    n_rows: int


@dataclass(frozen=True)
class Dataset:
    listing: Listing
    file_rows: list[int | None]  # for each file; None if --where ruled out its partition
    row_groups: list[Piece]  # one for each row group that has rows and that --where may match
    columns: dict[str, Column]
    where: Condition | None

    @property
    def n_rows(self) -> int:
        """Rows to read: those before `where` is applied row by row."""
        return sum(piece.n_rows for piece in self.row_groups)

    def match(self, wanted: str, asked_by: str) -> str:
        return match_name(wanted, list(self.columns), asked_by)

    def require_numbers(self, names: Sequence[str]) -> None:
        """Stop unless every file holds numbers, or nothing but nulls, in each of these columns."""
        faults = {
            layout: [name for name in names if not _holds_numbers(layout, self.columns[name])]
            for layout in {piece.layout for piece in self.row_groups}
        }
        for piece in self.row_groups:
            for name in faults[piece.layout]:
                kind, remedy = (
                    piece.layout.type_of(name),
                    "Mend the file, or leave the column out (--exclude) and refit.",
                )
                if kind is None:
                    raise InputError(f"{piece.file.location} has no column {name!r}. {remedy}")
                if not _is_all_null(piece, name):
                    raise InputError(f"{piece.file.location} holds {kind}, not numbers, in column {name!r}. {remedy}")


def open_dataset(inputs: Inputs, storage_options: dict[str, Any] | None = None, where: str | None = None) -> Dataset:
    listing = list_files(inputs, storage_options)
    condition = None if where is None else parse_where(where)
    keys = partition_columns(file.partition for file in listing.files)
    footers = _Footers(condition, keys)
    threads = _LOCAL_THREADS if listing.files[0].location.is_local else _REMOTE_THREADS
    indices = range(len(listing.files))
    with ThreadPoolExecutor(threads) as pool:
        step = max(1, min(64, len(indices) // threads))
        runs = pool.map(
            lambda at: [footers.read(i, listing.files[i]) for i in indices[at : at + step]], indices[::step]
        )
        file_rows, pieces = zip(*chain.from_iterable(runs), strict=True)
    row_groups = list(chain.from_iterable(pieces))
    if not row_groups:
        what = f"No row matches --where {where!r} in" if where else "There are no rows in"
        raise InputError(f"{what} {', '.join(map(str, listing.inputs))}.")
    columns = unify(Counter(own[0].layout for own in pieces if own))
    columns |= {name: _unless_void(column, row_groups) for name, column in columns.items() if column.is_mixed}
    by_folded_name = {name.casefold(): name for name in columns}
    for key, column in keys.items():
        name = by_folded_name.get(key.casefold(), key)  # some writers store the key in the files as well
        columns[name] = replace(columns.get(name, column), is_partition=True)
    if condition:
        condition = condition.renamed(lambda name: match_name(name, list(columns), "--where"))
    return Dataset(listing, list(file_rows), row_groups, columns, condition)


def joined(pieces: Sequence[Piece], most_rows: int) -> Iterator[Piece]:
    """`pieces`, with neighbours in one file made one, up to `most_rows`."""
    run = pieces[0]
    for piece in pieces[1:]:
        follows = (piece.file_index, piece.first_row) == (run.file_index, run.first_row + run.n_rows)
        if follows and run.n_rows + piece.n_rows <= most_rows:
            run = replace(run, groups=range(run.groups.start, piece.groups.stop), n_rows=run.n_rows + piece.n_rows)
        else:
            yield run
            run = piece
    yield run


def partition_value(file: SourceFile, column: Column) -> pa.Scalar:
    values = {key.casefold(): value for key, value in file.partition.items()}
    return pa.scalar(values.get(column.name.casefold()), pa.string()).cast(column.type)


class _Footers:
    """Reads footers and keeps only a few numbers of each, so that 100,000 files fit in memory."""

    def __init__(self, where: Condition | None, keys: dict[str, Column]) -> None:
        self._where, self._keys = where, {key.casefold(): column for key, column in keys.items()}
        self._layouts: dict[tuple[bytes, frozenset[str]], Layout] = {}

    def read(self, index: int, file: SourceFile) -> tuple[int | None, list[Piece]]:
        if self._where and not self._where.might_match(partial(self._partition_bounds, file)):
            return None, []
        with open_parquet(file, _FOOTER_BUFFER_BYTES) as parquet:
            layout, metadata = self._layout(parquet.schema_arrow, file), parquet.metadata
            pieces, first_row = [], 0
            for group in range(metadata.num_row_groups):
                n_rows = metadata.row_group(group).num_rows
                if n_rows and (not self._where or self._where.might_match(partial(self._bounds, file, parquet, group))):
                    pieces.append(Piece(index, file, layout, range(group, group + 1), first_row, n_rows))
                first_row += n_rows
        return first_row, pieces

    def _layout(self, schema: pa.Schema, file: SourceFile) -> Layout:
        plain, index = schema.remove_metadata(), pandas_index(schema)
        key = plain.serialize().to_pybytes(), index
        if key not in self._layouts and len(set(plain.names)) < len(plain):
            raise InputError(f"{file.location} has two columns named {Counter(plain.names).most_common(1)[0][0]!r}.")
        return self._layouts.setdefault(key, Layout(plain, index))

    def _partition_bounds(self, file: SourceFile, name: str) -> pa.Array | None:
        if name.casefold() not in map(str.casefold, file.partition):
            return None
        return pa.repeat(partition_value(file, self._keys[name.casefold()]), 2)

    def _bounds(self, file: SourceFile, parquet: pq.ParquetFile, group: int, name: str) -> pa.Array | None:
        schema = parquet.schema_arrow
        matches = [field for field in schema if field.name.casefold() == name.casefold()]
        if len(matches) != 1:
            return None if matches else self._partition_bounds(file, name)
        kind, statistics = matches[0].type, _statistics(parquet, group, matches[0].name)
        tests = pa.types.is_integer, pa.types.is_float32, pa.types.is_float64, pa.types.is_decimal, is_moment
        is_ordered = kind in (pa.string(), pa.large_string()) or any(test(kind) for test in tests)
        if not (is_ordered and statistics and statistics.has_min_max) or getattr(kind, "unit", "") == "ns":
            # Python's datetime would round a nanosecond bound, so those are taken raw.
            is_raw = pa.types.is_timestamp(kind) and statistics and statistics.has_min_max
            return pa.array([statistics.min_raw, statistics.max_raw], kind) if is_raw else None
        try:
            low, high = statistics.min, statistics.max
            return pa.array([low, high], kind) if low <= high else None
        except (ValueError, OverflowError, pa.ArrowException):
            return None  # a shortened text bound, or a date that Python cannot hold


def _statistics(parquet: pq.ParquetFile, group: int, stored_name: str) -> Any:
    paths = parquet.reader.column_paths
    if [stored_name] not in paths:
        return None
    return parquet.metadata.row_group(group).column(paths.index([stored_name])).statistics


def _holds_numbers(layout: Layout, column: Column) -> bool:
    kind = layout.type_of(column.name) or (column.type if column.is_partition else None)
    return kind is not None and (is_number(kind) or (is_moment(kind) and not column.is_number))


def _unless_void(column: Column, row_groups: list[Piece]) -> Column:
    """`column` as text, or whatever else it holds, if its numbers are only files in which it is all null."""
    kinds = {layout: layout.type_of(column.name) or pa.null() for layout in {piece.layout for piece in row_groups}}
    others = {kind for kind in kinds.values() if not is_number(kind)}
    numeric = (piece for piece in row_groups if kinds[piece.layout] not in (pa.null(), *others))
    if others and all(_is_all_null(piece, column.name) for piece in numeric):
        return replace(column, type=common_type(others), is_number=False)
    return column


def _is_all_null(piece: Piece, name: str) -> bool:
    """Writers give a column without values whatever type they like, text included."""
    with open_parquet(piece.file, _FOOTER_BUFFER_BYTES) as parquet:
        stored = piece.layout.spelling[name]
        batches = parquet.iter_batches(row_groups=piece.groups, columns=[stored])
        return all(batch[stored].null_count == len(batch) for batch in batches)
