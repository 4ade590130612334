"""Fetches the rows around a few top rows, so that the report can plot each one in its series."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuanom.findings.findings import Findings, RowSeries
from gpuanom.jobs.columns import schema_of
from gpuanom.jobs.executors.threads import Executor, heartbeat
from gpuanom.model.fitted_types import FittedTypes
from gpuanom.model.series import Timeline
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset, Piece
from gpuanom.sources.reading import Reader

MOST_SERIES, MOST_POINTS = 4, 480
# How far to look on each side of a top row. These bounds keep the cost the same for a table of any size.
WINDOW_ROWS, WINDOW_PIECES = 1 << 17, 32
_CANDIDATE_ROWS = 200


class _Window(NamedTuple):
    """The part of one row group that is near one top row."""

    row: int  # an index into the top rows
    series_key: np.uint64
    time: float
    start: int  # counted from the first row of the row group
    stop: int


@dataclass(frozen=True)
class _Search:
    reader: Reader
    names: list[str]  # the model's spellings of the reader's features
    types: FittedTypes
    timeline: Timeline


def fetch_series(
    dataset: Dataset, model: TableModel, findings: Findings, places: np.ndarray, executor: Executor
) -> list[RowSeries]:
    """`places` holds each top row's file index and position. Without groups or a time, there is nothing to plot."""
    # A column that the model does not read has not been checked, so it serves as the time only if it has one type.
    schema = pa.schema([field for field in schema_of(dataset) if not dataset.columns[field.name].is_mixed])
    if not (len(places) and (groups := model.groups) and (timeline := Timeline.of(groups, schema))):
        return []
    key_names = [key.field.path[0] for key in (*groups.keys, timeline.time)]
    names = list(dict.fromkeys([*model.inputs, *key_names]))
    top = findings.as_read.selected([dataset.match(name, "The model") for name in names], names)
    top = top.taken(np.arange(_CANDIDATE_ROWS)).changed(model.fitted_types.applied)
    series_keys, times = top.map(timeline.series_keys), top.map(timeline.seconds)
    chosen = findings.rows_to_plot(series_keys, times, MOST_SERIES)
    windows: dict[int, list[_Window]] = defaultdict(list)
    for row in chosen:
        for index, start, stop in _around(dataset.row_groups, *places[row].tolist()):
            windows[index].append(_Window(row, series_keys[row], times[row], start, stop))
    fields = {row: model.columns.numbers[reason.index] for row, reason in chosen.items()}
    names = list(dict.fromkeys([*(field.path[0] for field in fields.values()), *key_names]))
    reader = Reader.of(dataset, [dataset.match(name, "The model") for name in names])
    search = _Search(reader, names, model.fitted_types, timeline)
    tasks = [(dataset.row_groups[index], own) for index, own in sorted(windows.items())]
    found = [pair for pairs in (executor.map(_read_windows, search, tasks) if tasks else ()) for pair in pairs]
    plotted = []
    for row, reason in chosen.items():
        chunks = _nearest([chunk for own, chunk in found if own == row], timeline, times[row])
        (itself,) = top.taken(np.array([row])).chunks
        if series := timeline.series(groups, fields[row], reason.index, itself, chunks):
            plotted.append(RowSeries(row, reason, timeline.label(itself), series))
    return plotted


def _around(pieces: list[Piece], file_index: int, position: int) -> Iterator[tuple[int, int, int]]:
    """The row groups near a row, in its file and the next ones: each one's index, and the part of it that is near."""
    own = bisect_right(pieces, (file_index, position), key=lambda piece: (piece.file_index, piece.first_row)) - 1
    first = max(own - WINDOW_PIECES, 0)
    sizes = [piece.n_rows for piece in pieces[first : own + WINDOW_PIECES + 1]]
    center = sum(sizes[: own - first]) + min(position - pieces[own].first_row, pieces[own].n_rows)
    for index, size in enumerate(sizes, first):
        if -WINDOW_ROWS < center < size + WINDOW_ROWS:
            yield index, center - WINDOW_ROWS, center + WINDOW_ROWS
        center -= size


def _read_windows(search: _Search, task: tuple[Piece, list[_Window]]) -> list[tuple[int, pa.RecordBatch]]:
    piece, windows = task
    found = []
    for batch in search.reader.batches([piece]):
        heartbeat(0)
        offsets, chunk = batch.positions - piece.first_row, pa.record_batch(batch.features.columns, search.names)
        for window in windows:
            start, stop = np.searchsorted(offsets, [window.start, window.stop])
            if len(near := search.types.applied(chunk.slice(start, stop - start))):
                near = near.filter(search.timeline.series_keys(near) == window.series_key)
                found += [(window.row, _decoded(own)) for own in _nearest([near], search.timeline, window.time)]
        if len(offsets) and offsets[-1] >= max(window.stop for window in windows):
            break
    return found


def _nearest(chunks: list[pa.RecordBatch], timeline: Timeline, time: float) -> list[pa.RecordBatch]:
    """The `MOST_POINTS` rows that are nearest to `time`."""
    gaps = np.concatenate([[], *(np.abs(timeline.seconds(chunk) - time) for chunk in chunks)])
    is_kept = np.zeros(len(gaps), bool)
    is_kept[np.argsort(gaps, kind="stable")[:MOST_POINTS]] = True
    masks = np.split(is_kept, np.cumsum([len(chunk) for chunk in chunks], dtype=int))
    return [chunk.filter(mask) for chunk, mask in zip(chunks, masks, strict=False) if mask.any()]


def _decoded(chunk: pa.RecordBatch) -> pa.RecordBatch:
    """A few rows must not carry their row group's whole dictionaries to the client."""
    columns = [own.dictionary_decode() if pa.types.is_dictionary(own.type) else own for own in chunk.columns]
    return pa.record_batch(columns, chunk.schema.names)
