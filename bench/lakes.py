"""A workload's rows in Parquet files, written with pyarrow's default encoding, or in CSV files."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

import gpuanom
from bench.case import Scratch, Workload
from bench.data import arrow_table, column_names, generate
from bench.tables import FLEETS, TYPICAL, typical_table
from gpuanom.core.threads import core_count, parallel_map
from gpuanom.evaluation.timing import PLANTED_EVERY, finite_scores, require, require_planted_found

# The rows of a file, or of a row group where there is one file.
_PIECE_ROWS = {
    "": 1_000_000,
    "one-file": 1_000_000,
    "one-group": 1_000_000,
    "of-500": 100_000,
    "small-files": 1000,
    "tiny-folders": 200,
}
_DISTINCT_PIECES, _FEWEST_CHECKED_ROWS = 4, 2000


@dataclass(frozen=True)
class Lake:
    path: Path
    files: tuple[Path, ...]
    rows: int
    columns: tuple[str, ...] | None  # to score; None for real data, where gpuanom chooses


def lake_of(work: Workload, scratch: Scratch) -> Lake:
    if work.data not in _PIECE_ROWS:
        return Lake(Path(work.data), (Path(work.data),), work.rows, None)
    suffix = "csv" if work.interface == "csv" else "parquet"
    return _generated(scratch.folder, work.data, work.rows, work.columns, work.dtype, suffix)


@cache
def table_model(lake: Lake, detector: str, device: str, by: str | None = None) -> gpuanom.TableModel:
    """Fitted on a few files, since the rest repeat them."""
    files = lake.files[:_DISTINCT_PIECES]
    return gpuanom.fit(files, detector=detector, columns=lake.columns, by=by, device=device, cluster="none")


@cache
def _generated(root: Path, layout: str, rows: int, n_columns: int, dtype: str, suffix: str) -> Lake:
    """A few distinct pieces, repeated, so that a billion rows take seconds to write."""
    folder = root / f"{layout or 'files'}-{rows}x{n_columns}-{dtype}-{suffix}"
    folder.mkdir()
    count = max(-(-rows // _PIECE_ROWS[layout]), core_count() if rows >= 100_000 else 1)
    piece_rows = rows // count // PLANTED_EVERY * PLANTED_EVERY

    def piece(seed: int) -> pa.Table:
        table = typical_table(piece_rows, n_columns, dtype, seed) if dtype in TYPICAL else None
        table = table or arrow_table(generate(piece_rows, n_columns, dtype, False, seed))
        if dtype in FLEETS:
            return table
        width = 500 if layout == "of-500" else n_columns
        return pa.table([table[index % n_columns] for index in range(width)], column_names(width))

    # A small table repeats nothing, because to a neighbour detector the copies of an anomaly are a cluster.
    pieces = parallel_map(piece, range(count if count <= core_count() else min(count, _DISTINCT_PIECES)))
    if layout == "one-group":
        table = pa.concat_tables(pieces[index % len(pieces)] for index in range(count))
        files = [folder / "all.parquet"]
        pq.write_table(table, files[0], row_group_size=len(table))
    elif layout == "one-file":
        files = [folder / "all.parquet"]
        count = _write_repeated_groups(pieces, count, files[0])
    else:
        name = "{0}/part.{1}" if layout == "tiny-folders" else "part-{0:06}.{1}"
        files = [folder / name.format(index, suffix) for index in range(count)]
        write_parquet = partial(pq.write_table, compression="zstd" if dtype in ("prices", "mixed") else "snappy")
        _write_linked(pieces, files, csv.write_csv if suffix == "csv" else write_parquet)
    return Lake(folder, tuple(files), count * piece_rows, tuple(column_names(n_columns)))


def _write_linked(pieces: list[pa.Table], files: list[Path], write: Callable[[pa.Table, Path], None]) -> None:
    for parent in {file.parent for file in files}:
        parent.mkdir(exist_ok=True)
    parallel_map(lambda index: write(pieces[index], files[index]), range(len(pieces)))
    for index in range(len(pieces), len(files)):
        try:
            os.link(files[index % len(pieces)], files[index])
        except OSError:
            shutil.copyfile(files[index % len(pieces)], files[index])


def _write_repeated_groups(pieces: list[pa.Table], count: int, path: Path) -> int:
    """One file whose last footer lists its row groups several times: the hard link's counterpart. Gives their count."""
    pq.write_table(pa.concat_tables(pieces), path, row_group_size=len(pieces[0]))
    footer, once, encoded = pq.read_metadata(path), pq.read_metadata(path), pa.BufferOutputStream()
    while footer.num_row_groups < count:
        footer.append_row_groups(once)
    footer.write_metadata_file(encoded)
    with path.open("ab") as file:
        file.write(encoded.getvalue()[len(b"PAR1") :])
    return footer.num_row_groups


def require_scored(lake: Lake, folder: Any, is_ranked: bool = True) -> None:
    """Every row is in `folder`, and its first and last files rank the planted anomalies high."""
    parts = sorted(Path(folder).rglob("*.parquet"))
    written = sum(pq.read_metadata(part).num_rows for part in parts)
    require(written == lake.rows, f"{written:,} rows written for {lake.rows:,} read")
    if not is_ranked:
        return
    ends = -(-_FEWEST_CHECKED_ROWS * len(parts) // lake.rows)
    checked = dict.fromkeys(parts[:ends] + parts[-ends:])
    table = pa.concat_tables(pq.ParquetFile(part).read(["source_row", "anomaly_score"]) for part in checked)
    if lake.columns is None:
        scores = table["anomaly_score"].drop_null()
        require(len(scores) and finite_scores(scores, len(scores)).std() > 0, "all rows have the same score")
    else:
        require_planted_found(table["anomaly_score"], len(table), table["source_row"].to_numpy())
