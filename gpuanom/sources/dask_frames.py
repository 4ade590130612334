"""A Dask frame as a source to fit on. Each partition is a row group."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
from narwhals.dependencies import get_dask_dataframe

from gpuanom.errors import InputError
from gpuanom.sources.frames import arrow_table, frame_listing, table_rows
from gpuanom.sources.listing import Listing, Request, SourceFile
from gpuanom.sources.schema import as_type, common_type
from gpuanom.sources.source import Piece, RowGroup, Rows, Source

if TYPE_CHECKING:
    from dask.delayed import Delayed


_HEAD_ROWS = 1024
_at_hand: ContextVar[Mapping[int, object]] = ContextVar("partitions_at_hand")


def is_dask_frame(data: object) -> bool:
    library = get_dask_dataframe()  # None unless it has been imported
    return library is not None and isinstance(data, library.DataFrame)


class DaskFrameSource(Source):
    """Inside `with_partitions` it reads the partitions of a Dask task. Anywhere else, it fetches them."""

    def __init__(self, frame: Any) -> None:
        from dask import compute, delayed

        # As in pandas, a named index can be a key or a filter, but is not scored by default.
        levels = frame._meta.index.names
        index = [] if {None, *frame.columns} & set(levels) else list(map(str, levels))
        self.partitions: Sequence[Delayed] = (frame.reset_index() if index else frame).to_delayed()
        self._lengths, schemas = zip(*compute(*map(delayed(_length_and_schema), self.partitions)), strict=True)
        filled = [schema for schema, length in zip(schemas, self._lengths, strict=True) if length]
        kinds = {name: {own.field(name).type for own in filled} - {pa.null()} for name in schemas[0].names}
        metadata = {"pandas": json.dumps({"index_columns": index})}
        self._schema = pa.schema({name: common_type(own) for name, own in kinds.items()}, metadata)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"partitions": ()}  # a task must not carry the whole graph

    @classmethod
    def open(cls, request: Request) -> tuple[Self, Listing] | None:
        if not is_dask_frame(request.inputs):
            return None
        if request.may_resume:
            raise InputError(
                "`score` does not take a Dask frame. Score it with `model.anomaly_score(frame)`, or pass its files."
            )
        return cls(request.inputs), frame_listing()

    def describe(self, file: SourceFile) -> tuple[pa.Schema, list[RowGroup]]:
        return self._schema, list(map(RowGroup, accumulate(self._lengths, initial=0), self._lengths))

    def read(
        self, piece: Piece, columns: Sequence[str], *, batch_rows: int, categories: Collection[str], use_threads: bool
    ) -> Iterator[Rows]:
        position = piece.first_row
        for index in piece.groups:
            for table in self._tables(index, columns):
                for positions, arrays in table_rows(table, columns, position, batch_rows):
                    typed = [as_type(arrays[name], self._schema.field(name).type) for name in columns]
                    yield Rows(positions, pa.record_batch(typed, columns))
                position += len(table)

    def _tables(self, index: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        from dask import delayed

        arguments = columns, self._lengths[index]
        if index in _at_hand.get({}):
            yield _table(_at_hand.get()[index], *arguments)
        else:  # Choosing the columns needs only the first rows, and then stops.
            for start, count in (0, _HEAD_ROWS), (_HEAD_ROWS, None):
                yield delayed(_table)(self.partitions[index], *arguments, start, count).compute()


def with_partitions[R](partitions: Mapping[int, object], function: Callable[[], R]) -> R:
    """Call `function` while the source reads these partitions, by their index."""
    token = _at_hand.set(partitions)
    try:
        return function()
    finally:
        _at_hand.reset(token)


def _length_and_schema(partition: object) -> tuple[int, pa.Schema]:
    table = _as_arrow(partition)
    return len(table), table.schema


def _table(
    partition: object, columns: Sequence[str], length: int, start: int = 0, count: int | None = None
) -> pa.Table:
    table = _as_arrow(partition)
    if len(table) != length:
        raise InputError("The Dask frame gives different rows each time it is computed. Persist it first.")
    table = table.select(columns).slice(start, count)
    return (
        table if count is None else table.take(pa.arange(0, len(table)))
    )  # a slice would be sent with all its buffers


def _as_arrow(partition: object) -> pa.Table:
    table = arrow_table(partition, keep_index=False)
    assert table is not None
    return table
