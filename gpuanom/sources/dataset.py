"""A dataset as its source describes it: the columns, and the row groups that a job must read."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import accumulate, chain, product
from typing import Any

import pyarrow as pa

from gpuanom.core.names import match_name
from gpuanom.core.stopping import raise_if_stopped, stoppable, stoppable_map
from gpuanom.core.threads import thread_count, thread_limit
from gpuanom.errors import InputError, NoRowsError
from gpuanom.sources.agreement import agree_on_field_names, agree_on_zones, disputed_zones, forget_types_without_values
from gpuanom.sources.layout import Layout, pandas_index
from gpuanom.sources.listing import Inputs, Listing, Request, Snapshot, SourceFile
from gpuanom.sources.registry import open_source
from gpuanom.sources.schema import Column, unify
from gpuanom.sources.source import Needs, Piece, RowGroup, Source
from gpuanom.sources.where import Condition, parse_where

# Describing a local file is interpreter work, which more threads would only compete for. A remote one is waiting.
_LOCAL_THREADS, _REMOTE_THREADS = 2, 64


@dataclass(frozen=True)
class Dataset:
    listing: Listing
    file_rows: list[int | None]  # for each file; None if `where` ruled out its partition
    row_groups: list[Piece]  # one for each row group that has rows and that `where` may match
    columns: dict[str, Column]
    where: Condition | None
    source: Source
    overridden_keys: frozenset[str] = frozenset()  # partition keys, case-folded, that files store with other values

    @property
    def n_rows(self) -> int:
        """The number of rows to read, before `where` is applied to each row."""
        return sum(piece.n_rows for piece in self.row_groups)

    @property
    def n_empty_rows(self) -> int:
        """The number of rows in those files that are skipped because they hold nothing."""
        return sum(map(self.source.empty_rows, {piece.file_index: piece.file for piece in self.row_groups}.values()))

    def match(self, wanted: str, asked_by: str) -> str:
        return match_name(wanted, self.columns, asked_by)

    def require_clear(self, names: Collection[str], remedy: str = "Fix the file.") -> None:
        """Stop if one of these columns is text only because its source could not read all of it as numbers."""
        for layout in dict.fromkeys(piece.layout for piece in self.row_groups):
            for name in names if layout.doubts else ():
                if doubt := layout.doubts.get(layout.spelling.get(name, "")):
                    raise InputError(f"{doubt} {remedy}")


def open_dataset(
    inputs: Inputs,
    storage_options: Mapping[str, Any] | None = None,
    where: str | None = None,
    *,
    may_resume: bool = True,
    snapshot: Snapshot | None = None,
    needs: Needs | None = None,
) -> Dataset:
    """A table is read at `snapshot` if that is one of its own, and otherwise as it is now."""
    source, listing = open_source(Request(inputs, storage_options, may_resume, snapshot))
    condition = None if where is None else parse_where(where)
    needs = needs or Needs()
    keys = source.partition_columns(listing.files, needs)
    planner = _Planner(source, condition, keys)
    file_rows, pieces = planner.plan(listing.files)
    if planner.overridden_keys and None in file_rows:  # Those keys may have ruled out files that hold matching rows.
        file_rows, pieces = planner.plan(listing.files)
    if source.stores_types and len(planner.layouts) > 1 and disputed_zones(planner.layouts):
        # The zone decides which row groups `where` may match, so all of them have a say in it.
        unpruned = list(chain.from_iterable(planner.plan(listing.files, prunes_groups=False)[1] if where else pieces))
        forget_types_without_values(source, unpruned)
        compared = [own.column for own in condition.comparisons() if own.is_local] if condition else []
        agree_on_zones({piece.layout for piece in unpruned}, needs, compared)
        pieces = planner.plan(listing.files)[1] if where else pieces
    pieces = planner.reconciled(pieces, needs)
    row_groups = list(chain.from_iterable(pieces))
    if not row_groups:
        what = f"No row matches `where` {where!r} in" if where else "There are no rows in"
        raise NoRowsError(f"{what} {', '.join(map(str, listing.inputs))}.")
    layouts = Counter(own[0].layout for own in pieces)
    if source.stores_types and len(layouts) > 1:  # Otherwise the source has chosen the types, or they agree.
        agree_on_field_names(layouts)
        forget_types_without_values(source, row_groups)
    columns = unify(layouts)
    by_folded_name = {name.casefold(): name for name in columns}
    for key, column in keys.items():
        name = by_folded_name.get(key.casefold(), key)  # some writers store the key in the files as well
        columns[name] = replace(columns.get(name, column), is_partition=True)
    if condition:
        condition = condition.renamed(lambda name: match_name(name, list(columns), "`where`"))
    dataset = Dataset(
        listing, list(file_rows), row_groups, columns, condition, source, frozenset(planner.overridden_keys)
    )
    if condition:
        dataset.require_clear([own.column for own in condition.comparisons() if isinstance(own.value, Decimal)])
        for comparison, (piece, *_) in product(condition.comparisons(), pieces):
            if stored := piece.layout.spelling.get(comparison.column):
                source.require_comparable(piece.file, stored, comparison)
    return dataset


def joined(pieces: Sequence[Piece], most_rows: int) -> Iterator[Piece]:
    """`pieces`, with adjacent ones in the same file merged into pieces of at most `most_rows` rows."""
    run = pieces[0]
    for piece in pieces[1:]:
        follows = (piece.file_index, piece.groups.start) == (run.file_index, run.groups.stop)
        if follows and run.n_rows + piece.n_rows <= most_rows:
            run = replace(run, groups=range(run.groups.start, piece.groups.stop), n_rows=run.n_rows + piece.n_rows)
        else:
            yield run
            run = piece
    yield run


def partition_value(file: SourceFile, column: Column) -> pa.Scalar:
    values = {key.casefold(): value for key, value in file.partition.items()}
    return pa.scalar(values.get(column.name.casefold()), pa.string()).cast(column.type)


class _Planner:
    """Picks the row groups to read. It keeps only a few numbers per group, so that 100,000 files fit in memory."""

    def __init__(self, source: Source, where: Condition | None, keys: dict[str, Column]) -> None:
        self._source, self._where = source, where
        self._keys = {key.casefold(): column for key, column in keys.items()}
        self._layouts: dict[tuple[bytes, frozenset[str]], Layout] = {}
        self.overridden_keys: set[str] = set()

    @property
    def layouts(self) -> Collection[Layout]:
        """Those of all files that have been opened, even if `where` keeps none of their rows."""
        return self._layouts.values()

    def plan(
        self, files: Sequence[SourceFile], prunes_groups: bool = True
    ) -> tuple[Sequence[int | None], Sequence[list[Piece]]]:
        """Each file's number of rows, and its row groups that `where` may match."""
        threads = min(_LOCAL_THREADS, thread_count()) if files[0].location.is_local else _REMOTE_THREADS
        threads = thread_count() if self._source.reads_to_describe else threads
        indices, step = range(len(files)), max(1, min(64, len(files) // threads))
        threads_per_file = max(1, thread_count() // len(files))

        def plan_run(start: int) -> list[tuple[int | None, list[Piece]]]:
            with thread_limit(threads_per_file):
                return [self._pieces_of(index, files[index], prunes_groups) for index in indices[start : start + step]]

        file_rows, pieces = zip(*chain.from_iterable(stoppable_map(plan_run, indices[::step], threads)), strict=True)
        if all(rows is None for rows in file_rows):  # One file shows whether the folders' keys can be trusted.
            self._describe(0, stoppable(self._source.prepare)(files[0]))
        return file_rows, pieces

    def reconciled(self, pieces: Sequence[list[Piece]], needs: Needs) -> list[list[Piece]]:
        """The row groups of each file that has some, described again if the source has changed the file's types."""
        pieces = [own for own in pieces if own]
        files = self._source.reconcile([own[0].file for own in pieces], needs)
        return [
            own if file is own[0].file else self._describe(own[0].file_index, file)[1]
            for own, file in zip(pieces, files, strict=True)
        ]

    def _pieces_of(self, index: int, file: SourceFile, prunes_groups: bool) -> tuple[int | None, list[Piece]]:
        raise_if_stopped()
        if self._where and not self._where.might_match(partial(self._file_bounds, file)):
            return None, []
        return self._describe(index, self._source.prepare(file), prunes_groups)

    def _describe(self, index: int, file: SourceFile, prunes_groups: bool = True) -> tuple[int, list[Piece]]:
        schema, groups = self._source.describe(file)
        starts = [0, *accumulate(group.n_rows for group in groups)]
        layout = self._layout(schema, file)
        for key, text in file.partition.items():
            for name in (name for name in schema.names if name.casefold() == key.casefold()):
                if not all(_is_only(group.bounds(name), text) for group in groups if group.n_rows):
                    self.overridden_keys.add(key.casefold())
        where = self._where if prunes_groups else None
        return starts[-1], [
            Piece(index, file, layout, range(at, at + 1), group.first_row, group.n_rows, starts[at])
            for at, group in enumerate(groups)
            if group.n_rows and (not where or where.might_match(partial(self._bounds, file, layout, group)))
        ]

    def _layout(self, schema: pa.Schema, file: SourceFile) -> Layout:
        key = schema.remove_metadata().serialize().to_pybytes(), pandas_index(schema)
        if key not in self._layouts:
            if len(set(schema.names)) < len(schema):
                name = Counter(schema.names).most_common(1)[0][0]
                raise InputError(f"{file.location} has two columns named {name!r}.")
            self._layouts.setdefault(key, Layout.of(schema))
        return self._layouts[key]

    def _file_bounds(self, file: SourceFile, name: str) -> pa.Array | None:
        return None if name.casefold() in self.overridden_keys else self._partition_bounds(file, name)

    def _partition_bounds(self, file: SourceFile, name: str) -> pa.Array | None:
        if name.casefold() not in map(str.casefold, file.partition):
            return self._source.file_bounds(file, name)
        return pa.repeat(partition_value(file, self._keys[name.casefold()]), 2)

    def _bounds(self, file: SourceFile, layout: Layout, group: RowGroup, name: str) -> pa.Array | None:
        matches = [stored for stored in layout.schema.names if stored.casefold() == name.casefold()]
        if not matches:
            return self._partition_bounds(file, name)
        bounds = group.bounds(matches[0]) if len(matches) == 1 and matches[0] not in layout.periods else None
        return None if bounds is None else layout.plain(matches[0], bounds)


def _is_only(bounds: pa.Array | None, text: str | None) -> bool:
    """Whether a column with these bounds holds only the value that a folder spells as `text`."""
    if bounds is None or text is None:
        return bounds is None and text is None
    try:
        return bool(pa.array([text, text]).cast(bounds.type).equals(bounds))
    except pa.ArrowException:
        return False
