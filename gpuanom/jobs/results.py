"""The files that a job writes beside its scores."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.core.storage import write_bytes
from gpuanom.findings.as_read import RowsAsRead
from gpuanom.findings.findings import Findings
from gpuanom.findings.labels import input_columns
from gpuanom.findings.places import FileCounts, Places
from gpuanom.findings.spreadsheet import write_csv
from gpuanom.jobs.columns import feature_names
from gpuanom.jobs.executors.threads import Executor
from gpuanom.jobs.output import REPORT, TOP_CSV, TOP_PARQUET, Output
from gpuanom.jobs.series import fetch_series
from gpuanom.jobs.tally import FLAGGED, MISSING_CELLS, ROWS, Tally
from gpuanom.model.profile import MISSING
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset


def result_files(report: bool) -> list[str]:
    return [TOP_PARQUET, TOP_CSV] + [REPORT] * report


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """100,000 top rows make a million small objects and no garbage. Scanning them again and again takes long."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_garbage_collection_paused()
def write_results(
    out: Output,
    dataset: Dataset,
    top: pa.Table,
    as_read: RowsAsRead,
    model: TableModel,
    tally: Tally,
    manifest: dict[str, Any],
    report: bool,
    executor: Executor,
) -> None:
    """Write `result_files(report)`."""
    files = FileCounts([file["file"] for file in manifest["inputs"]], *tally.files[:, [ROWS, FLAGGED, MISSING_CELLS]].T)
    places = Places(files, int(np.count_nonzero((tally.normal_counts + tally.flagged_counts)[:, MISSING])))
    spellings = [dataset.match(name, "The model") for name in model.inputs], feature_names(dataset, model)
    findings = Findings(top, input_columns(top, manifest), as_read, tally.top_places[:, 0], model, *spellings, places)
    table = findings.table()
    out.write_result(TOP_PARQUET, partial(pq.write_table, table))
    out.write_result(TOP_CSV, partial(write_csv, table))
    if report:
        from gpuanom.findings.page import Counts, render_page

        counts = Counts(tally.score_counts, tally.normal_counts, tally.flagged_counts, tally.groups)
        series = fetch_series(dataset, model, findings, tally.top_places, executor)
        out.write_result(REPORT, partial(write_bytes, render_page(findings, counts, series, manifest).encode()))
