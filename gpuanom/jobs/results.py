"""The files that a job writes beside its scores."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.core.storage import Location
from gpuanom.findings.findings import Findings
from gpuanom.findings.places import FileCounts, Places
from gpuanom.findings.spreadsheet import write_csv
from gpuanom.jobs.columns import feature_names
from gpuanom.jobs.output import REPORT, TOP_CSV, TOP_PARQUET
from gpuanom.jobs.tally import FLAGGED, MISSING_CELLS, ROWS, Tally
from gpuanom.jobs.writing import output_names
from gpuanom.model.profile import MISSING
from gpuanom.model.reasons import number_features
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset


def result_files(report: bool) -> list[str]:
    return [TOP_PARQUET, TOP_CSV] + [REPORT] * report


def write_results(
    folder: Location,
    dataset: Dataset,
    top: pa.Table,
    model: TableModel,
    tally: Tally,
    manifest: dict[str, Any],
    report: bool,
) -> None:
    """Write `result_files(report)`."""
    names = dict(zip(dataset.columns, output_names(list(dataset.columns)), strict=True))
    inputs = [top[names[dataset.match(name, "The model")]].combine_chunks() for name in model.inputs]
    chunk, spellings = pa.record_batch(inputs, model.inputs), feature_names(dataset, model)
    features = number_features(model.columns, model.profile, chunk.schema, spellings)
    files = FileCounts([file["file"] for file in manifest["inputs"]], *tally.files[:, [ROWS, FLAGGED, MISSING_CELLS]].T)
    places = Places(files, int(np.count_nonzero((tally.normal_counts + tally.flagged_counts)[:, MISSING])))
    findings = Findings.of(top, model.reasons(chunk, spellings), tally.top_places[:, 0], features, places)
    table = findings.table()
    with (folder / TOP_PARQUET).replacing() as target:
        pq.write_table(table, target)
    with (folder / TOP_CSV).replacing() as target:
        write_csv(table, target)
    if report:
        from gpuanom.findings.page import Histograms, render_page

        histograms = Histograms(tally.score_counts, model.score_range, tally.normal_counts, tally.flagged_counts)
        (folder / REPORT).write(render_page(findings, histograms, manifest, names).encode())
