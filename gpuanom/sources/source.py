"""The interface that each kind of input implements. To add a kind, subclass `Source` and list it in registry.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from gpuanom.sources.conditions import Comparison
from gpuanom.sources.layout import Layout
from gpuanom.sources.listing import Listing, Request, SourceFile
from gpuanom.sources.schema import Column, partition_columns

BATCH_BYTES = 1 << 24  # the size that a source aims for when rows are long


class RowGroup(NamedTuple):
    """The smallest part of a file that can be read alone. A file that cannot be split is one row group."""

    first_row: int  # its position in the file
    n_rows: int  # exactly how many rows `Source.read` gives; deleted rows do not count
    # A column's least and greatest value, or None if they are not known. `where` uses them to skip the group.
    bounds: Callable[[str], pa.Array | None] = lambda name: None


@dataclass(frozen=True, slots=True)
class Piece:
    """Adjacent row groups of one file."""

    file_index: int
    file: SourceFile
    layout: Layout
    groups: range  # indices into the list that `Source.describe` returned
    first_row: int
    n_rows: int
    rows_before: int = 0  # in the file, without deleted ones


class Rows(NamedTuple):
    """One batch of a piece."""

    positions: np.ndarray  # each row's `source_row`, ascending; deleted rows leave gaps
    columns: pa.RecordBatch


class Needs(NamedTuple):
    """What a model needs of some columns, where their types are not stored or the files disagree about them."""

    text: Collection[str] = ()  # to be read as text, whatever their values look like
    clocks: Collection[str] = ()  # times that must keep the hour and the day that were written
    is_saved: bool = False  # whether the model exists already, so that other files must not change a row's clock


class Source(ABC):
    """Lists, describes and reads one kind of table.

    Everything else is shared: reconciling the files' schemas, partition columns, `where`, sampling and planning.
    A source is pickled once for each worker and used by many threads at once. What concerns only one file, such as
    its deleted rows, belongs in a subclass of `SourceFile`, which travels with the file's pieces.
    """

    reads_to_describe = False  # whether describing a file reads all of it, and so needs a core
    stores_types = True

    @classmethod
    @abstractmethod
    def open(cls, request: Request) -> tuple[Self, Listing] | None:
        """The source and its files, or None if the input is of another kind. A table pins its snapshot here."""

    def file_bounds(self, file: SourceFile, name: str) -> pa.Array | None:
        """A column's least and greatest value in the file, if they are known without opening it."""
        return None

    def prepare(self, file: SourceFile) -> SourceFile:
        """The file as `describe` and `read` get it. Work here is skipped for a partition that `where` rules out."""
        return file

    def reconcile(self, files: list[SourceFile], needs: Needs) -> list[SourceFile]:
        """The prepared files, where a format that stores no types has made its choices of them agree."""
        return files

    def require_comparable(self, file: SourceFile, name: str, comparison: Comparison) -> None:  # noqa: B027
        """Stop if `comparison` would pick the wrong rows, because of how the file's column `name` is read."""

    def empty_rows(self, file: SourceFile) -> int:
        """The number of rows without any value that `read` skips in a prepared file."""
        return 0

    @abstractmethod
    def describe(self, file: SourceFile) -> tuple[pa.Schema, list[RowGroup]]:
        """The file's columns, under the names that users know, and its row groups.

        It is called once per file, unless `where` rules out the file's partition.
        """

    @abstractmethod
    def read(
        self, piece: Piece, columns: Sequence[str], *, batch_rows: int, categories: Collection[str], use_threads: bool
    ) -> Iterator[Rows]:
        """The piece's rows in order, in batches of at most `batch_rows` rows and about `BATCH_BYTES` at most.

        `columns` are names from `describe`, and may be empty. Text in the columns named by `categories` may be
        delivered dictionary-encoded, if that is quicker. A file that is damaged, or that has changed since it
        was listed, raises an `InputError` that names it.
        """

    def partition_columns(self, files: Sequence[SourceFile], needs: Needs) -> dict[str, Column]:
        """The partition keys. Their types are inferred from the values, unless a source knows them."""
        return partition_columns((file.partition for file in files), needs.text)
