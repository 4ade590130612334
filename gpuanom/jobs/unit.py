"""A unit of work scores some row groups into one output file. Threads and Dask run the same units."""

import posixpath
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from gpuanom.core.storage import Location
from gpuanom.core.threads import pipelined, prefetched, thread_count
from gpuanom.device import Device
from gpuanom.errors import InputError
from gpuanom.jobs.executors.threads import heartbeat, in_background
from gpuanom.jobs.folders import output_folders
from gpuanom.jobs.lock import Guard, write_guarded
from gpuanom.jobs.tally import ROWS, UNSCORED, GroupCounter, Tally
from gpuanom.jobs.writing import scores_schema, scores_table, sync, write_scores
from gpuanom.model.batch import EncodedRows
from gpuanom.model.profile import MISSING
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset, Piece, joined
from gpuanom.sources.reading import MOST_CELLS_AT_ONCE, Batch, Reader, as_chunks, gathered

FEWEST_UNIT_ROWS, _ROWS_AT_ONCE, _MOST_UNIT_FILES = 1 << 16, 1 << 21, 128
_UNITS_WANTED = 256  # Enough to keep a large machine's cores busy until the end.
_MOST_UNITS = 50_000  # A scheduler spends milliseconds on each unit.


@dataclass(frozen=True, slots=True)
class Unit:
    index: int
    pieces: tuple[Piece, ...]
    folder: str  # below scores/

    @property
    def part(self) -> str:
        """Its output file, relative to the scores' folder."""
        return posixpath.join(self.folder, f"part-{self.index:06}.parquet")

    @property
    def tally_name(self) -> str:
        """The file whose presence says that the part is complete."""
        return f"{self.index}.tally"

    @property
    def n_rows(self) -> int:
        return sum(piece.n_rows for piece in self.pieces)


@dataclass(frozen=True)
class Work:
    """What all units of a job share. It is sent to each worker once."""

    model: TableModel
    reader: Reader
    device: str
    n_rows: int
    top: int
    scores: Location
    tallies: Location
    only_flagged: bool
    guard: Guard


def plan_units(dataset: Dataset, reader: Reader) -> list[Unit]:
    """The plan depends only on the row groups to read, so that a job resumes on any machine or cluster."""
    at_once = min(_ROWS_AT_ONCE, MOST_CELLS_AT_ONCE // len(reader.columns))
    most = max(FEWEST_UNIT_ROWS, min(at_once, dataset.n_rows // _UNITS_WANTED), dataset.n_rows // _MOST_UNITS)
    runs: list[list[Piece]] = []
    rows, files = 0, set[int]()
    for piece in dataset.row_groups:
        files.add(piece.file_index)
        in_same_folder = runs and runs[-1][0].file.folder == piece.file.folder
        if not in_same_folder or len(files) > _MOST_UNIT_FILES or rows + piece.n_rows > most:
            runs.append([])
            rows, files = 0, {piece.file_index}
        runs[-1].append(piece)
        rows += piece.n_rows
    folders = output_folders(dataset)
    return [Unit(index, tuple(joined(run, at_once)), folders[run[0].file.folder]) for index, run in enumerate(runs)]


def score_unit(work: Work, unit: Unit) -> Tally:
    """Write the unit's part, then its tally. Each is written atomically, so running a unit twice does no harm."""
    part = work.scores / unit.part
    tally = write_guarded(part, partial(_write_part, work, unit), work.guard, durable=False)
    tally.part_bytes = part.size()
    in_background(partial(_record_as_finished, part, work.tallies / unit.tally_name, tally.encode()))
    return tally


def _write_part(work: Work, unit: Unit, target: Any) -> Tally:
    model, reader, threads = work.model, work.reader, thread_count()
    device = model.device_for(work.n_rows, work.device)
    schema, stride = scores_schema(reader.carried), (work.n_rows >> 16) | 1
    tally = Tally.empty((piece.file_index for piece in unit.pieces), model)
    tally.devices.add(device.name)
    groups, counting = GroupCounter(model), threading.Lock()

    def score_batches(batches: list[Batch]) -> tuple[pa.Table, Tally]:
        seconds: Counter[str] = Counter()
        with timed(seconds, "stage"):
            rows = _encode(model, batches, device)
        with timed(seconds, "score"):
            scores = model.score_batch(rows, device)
        with timed(seconds, "tally"):
            own = Tally.of(batches, rows, scores, model, stride, work.top, tally.top_floor(work.top))
            with counting:
                groups.add(rows, scores)
            unscored = own.total(UNSCORED) > 0
            table = scores_table(schema, batches, scores, model.threshold, rows.missing, work.only_flagged, unscored)
        own.seconds = seconds
        return table, own

    def tables() -> Generator[pa.Table, None, None]:
        decoded = _timed_items(
            gathered(reader.batches(unit.pieces, threads), reader.batch_rows), tally.seconds, "decode"
        )
        for table, own in pipelined(score_batches, prefetched(decoded) if threads > 1 else decoded, threads):
            tally.add(own, work.top)
            heartbeat(own.total(ROWS))
            yield table

    expects_gaps = bool(model.profile.shares[:, MISSING].any())
    waiting: Counter[str] = Counter()
    with closing(tables()) as scored, timed(tally.seconds, "write"):
        write_scores(_timed_items(scored, waiting, "write"), schema, target, expects_gaps)
    tally.seconds.subtract(waiting)
    tally.groups = groups.table()
    return tally


def _record_as_finished(part: Location, record: Location, tally: bytes) -> None:
    """A resumed job trusts any part that has a tally, so the part must reach the disk first."""
    sync(part)
    record.write(tally, durable=False)


def _encode(model: TableModel, batches: list[Batch], device: Device) -> EncodedRows:
    try:
        return model.encode(as_chunks(batches, model.inputs), device)
    except InputError as error:
        for batch in batches[:-1]:  # to find the file at fault
            _encode(model, [batch], device)
        raise InputError(f"{batches[-1].piece.file.location}: {error}") from error


@contextmanager
def timed(seconds: Counter[str], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] += time.perf_counter() - start  # type: ignore[assignment]


def _timed_items[T](items: Iterable[T], seconds: Counter[str], stage: str) -> Iterator[T]:
    source = iter(items)
    while True:
        with timed(seconds, stage):
            item = next(source, None)
        if item is None:
            return
        yield item
