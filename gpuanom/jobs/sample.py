"""The fitting sample, and any other chosen rows, read by a job's executor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product

import numpy as np
import pyarrow as pa

from gpuanom.core.sampling import Population, keys
from gpuanom.errors import NoRowsError
from gpuanom.jobs.executors.threads import Executor, heartbeat
from gpuanom.sources.dataset import Dataset, Piece
from gpuanom.sources.reading import Batch, Reader, as_chunks

# Reading a row costs reading its row group, so a sample keeps to this many once they hold plenty of rows.
MOST_SAMPLED_GROUPS = 1000
_ROWS_A_SAMPLED_ROW = 16
_GROUPS, _ROWS = 100, 101  # sequences of the seed that no detector uses
_TASK_ROWS, _TASK_PIECES = 1 << 18, 64
_COLUMNS_AT_ONCE = 32  # Each open column holds a page and a dictionary.

# A row group, and which of the rows that the reader yields from it are wanted, ascending.
Wanted = tuple[Piece, np.ndarray]
# Rows' features, in chunks that keep their files' types, and their carried columns.
Taken = tuple[list[pa.RecordBatch], pa.Table]


def sample_rows(
    dataset: Dataset, reader: Reader, size: int | None, seed: int, executor: Executor
) -> tuple[list[pa.RecordBatch], pa.Table, np.ndarray]:
    """A uniform sample of `size` of the rows that `where` keeps (None for all), and the file index of each."""
    groups = dataset.row_groups if size is None else _sampled_groups(dataset.row_groups, size, seed)
    counts = _kept_counts(reader, groups, executor)
    if size is not None and counts.sum() < size and len(groups) < len(dataset.row_groups):
        groups = dataset.row_groups  # a narrow `where`: the rows may be anywhere
        counts = _kept_counts(reader, groups, executor)
    if not (total := int(counts.sum())):
        raise _no_match(dataset)
    positions = sample_positions(total, size, seed)
    starts = np.cumsum(counts) - counts
    parts = np.split(positions, np.searchsorted(positions, starts[1:]))
    wanted = [(group, part - start) for group, part, start in zip(groups, parts, starts, strict=True) if len(part)]
    files = np.repeat([group.file_index for group, _ in wanted], [len(indices) for _, indices in wanted])
    chunks, tables = zip(*executor.map(_take, reader, _tasks(wanted, [w[0] for w in wanted])), strict=True)
    return list(chain.from_iterable(chunks)), pa.concat_tables(tables), files


def require_kept_row(dataset: Dataset, executor: Executor) -> None:
    """Look for one row that `where` keeps, in ever more row groups at once. The first batch usually has one."""
    if dataset.where is None:
        return
    reader, start = Reader.of(dataset, ()), 0
    while some := dataset.row_groups[start : 8 * start + 1]:
        if any(executor.map(_keeps_a_row, reader, _tasks(some, some))):
            return
        start += len(some)
    raise _no_match(dataset)


def _no_match(dataset: Dataset) -> NoRowsError:
    return NoRowsError(f"No row of {dataset.listing.inputs[0]} matches `where`.")


def _keeps_a_row(reader: Reader, groups: list[Piece]) -> bool:
    return any(len(batch.positions) for batch in reader.batches(groups))


def sample_positions(total: int, size: int | None, seed: int) -> np.ndarray:
    return np.sort(Population(total).sample(keys(seed, _ROWS, 0, 1), size or total)[0])


def take_whole_rows(reader: Reader, wanted: Sequence[Wanted], executor: Executor) -> list[list[pa.Array]]:
    """A few rows of any number of features, as each feature's chunks.

    The rows are given by their positions in the file, where deleted rows leave gaps.
    """
    parts = executor.map(_take_whole, reader, _tasks(wanted, [w[0] for w in wanted]))
    return [list(chain.from_iterable(own)) for own in zip(*parts, strict=True)]


def _sampled_groups(groups: list[Piece], size: int, seed: int) -> list[Piece]:
    order = np.argsort(keys(seed, _GROUPS, 0, len(groups)))
    enough = np.searchsorted(np.cumsum([groups[index].n_rows for index in order]), _ROWS_A_SAMPLED_ROW * size) + 1
    return [groups[index] for index in np.sort(order[: max(MOST_SAMPLED_GROUPS, int(enough))])]


def _tasks(items: Sequence, pieces: Sequence[Piece]) -> list[list]:
    tasks: list[list] = []
    rows = _TASK_ROWS
    for item, piece in zip(items, pieces, strict=True):
        if rows >= _TASK_ROWS or len(tasks[-1]) >= _TASK_PIECES:
            tasks.append([])
            rows = 0
        tasks[-1].append(item)
        rows += piece.n_rows
    return tasks


def _kept_counts(reader: Reader, groups: list[Piece], executor: Executor) -> np.ndarray:
    if reader.where is None:
        return np.array([group.n_rows for group in groups])
    tests_only = replace(reader, features=(), carried=())
    return np.array(list(chain.from_iterable(executor.map(_count, tests_only, _tasks(groups, groups)))))


def _count(reader: Reader, groups: list[Piece]) -> list[int]:
    return [sum(len(batch.positions) for batch in reader.batches([group])) for group in groups]


def _take_whole(reader: Reader, wanted: list[Wanted]) -> list[list[pa.Array]]:
    starts, chunks = range(0, len(reader.features), _COLUMNS_AT_ONCE), [list[pa.Array]() for _ in reader.features]
    readers = [replace(reader, features=reader.features[start : start + _COLUMNS_AT_ONCE]) for start in starts]
    # One row group at a time, so that its file's footer is parsed once.
    for (piece, positions), (start, narrow) in product(wanted, zip(starts, readers, strict=True)):
        for batch in _picked(narrow, piece, positions, by_position=True):
            for index, values in enumerate(batch.features.columns, start):
                chunks[index].append(values)
    return chunks


def _take(reader: Reader, wanted: list[Wanted]) -> Taken:
    batches = [batch for piece, indices in wanted for batch in _picked(reader, piece, indices, by_position=False)]
    carried = [pa.chunked_array(chunks) for chunks in zip(*(batch.carried for batch in batches), strict=True)]
    chunks = as_chunks(batches, [column.name for column in reader.features])
    return chunks, pa.table(carried, names=[column.name for column in reader.carried])


def _picked(reader: Reader, piece: Piece, indices: np.ndarray, by_position: bool) -> Iterator[Batch]:
    start = 0
    for batch in reader.batches([piece]):
        heartbeat(0)
        stop = batch.positions.max(initial=start - 1) + 1 if by_position else start + len(batch.positions)
        own = indices[np.searchsorted(indices, start) : np.searchsorted(indices, stop)]
        inside = np.searchsorted(batch.positions, own) if by_position else own - start
        if len(inside):
            arrays, names = [*batch.features.columns, *batch.carried], batch.features.schema.names
            taken = pa.record_batch(arrays, names=[""] * len(arrays)).take(inside).columns
            # A few rows must not keep their row group's whole dictionary alive.
            taken = [own.dictionary_decode() if pa.types.is_dictionary(own.type) else own for own in taken]
            features = pa.record_batch(taken[: len(names)], names)
            yield Batch(piece, batch.positions[inside], features, taken[len(names) :])
        if stop > indices[-1]:
            return
        start = stop


def take_from_chunks(chunks: Sequence[pa.RecordBatch], positions: np.ndarray) -> list[pa.RecordBatch]:
    """The rows at these ascending positions."""
    starts = np.cumsum([0, *map(len, chunks)])
    parts = np.split(positions, np.searchsorted(positions, starts[1:-1]))
    return [chunk.take(part - start) for chunk, part, start in zip(chunks, parts, starts, strict=False) if len(part)]
