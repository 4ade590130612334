"""The files that a job writes beside its scores."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.core.names import match_name
from gpuanom.core.storage import Location
from gpuanom.device import CPU, choose_device
from gpuanom.findings.findings import Findings
from gpuanom.findings.places import FileCounts, Places
from gpuanom.findings.spreadsheet import write_csv
from gpuanom.jobs.output import REPORT, TOP_CSV, TOP_PARQUET
from gpuanom.jobs.tally import FLAGGED, MISSING_CELLS, ROWS, Tally
from gpuanom.jobs.writing import output_names
from gpuanom.model.batch import EncodedRows
from gpuanom.model.profile import MISSING
from gpuanom.model.reasons import Feature
from gpuanom.model.table_model import TableModel

_SECONDS_TO_OPEN_A_GPU = 0.5


def result_files(report: bool) -> list[str]:
    return [TOP_PARQUET, TOP_CSV] + [REPORT] * report


def write_results(
    folder: Location, top: pa.Table, model: TableModel, tally: Tally, manifest: dict[str, Any], report: bool
) -> None:
    """Write `result_files(report)`."""
    columns = list(manifest["columns"])
    names = dict(zip(columns, output_names(columns), strict=True))
    scored = [match_name(name, columns, "The model") for name in model.features]
    features = [Feature(name, top.field(names[name]).type, model.profile, at) for at, name in enumerate(scored)]
    files = FileCounts([file["file"] for file in manifest["inputs"]], *tally.files[:, [ROWS, FLAGGED, MISSING_CELLS]].T)
    places = Places(files, int(np.count_nonzero((tally.normal_counts + tally.flagged_counts)[:, MISSING])))
    findings = Findings.of(top, tally.top_values, tally.top_places[:, 0], partial(_explain, model), features, places)
    table = findings.table()
    with (folder / TOP_PARQUET).replacing() as target:
        pq.write_table(table, target)
    with (folder / TOP_CSV).replacing() as target:
        write_csv(table, target)
    if report:
        from gpuanom.findings.page import Histograms, render_page

        histograms = Histograms(tally.score_counts, model.score_range, tally.normal_counts, tally.flagged_counts)
        (folder / REPORT).write(render_page(findings, histograms, manifest, names).encode())


def _explain(model: TableModel, values: np.ndarray) -> np.ndarray:
    """In the client's process, which may have no GPU even if the job's workers do."""
    is_worth_a_gpu = model.device != "cpu" and model.core_seconds(len(values)) > _SECONDS_TO_OPEN_A_GPU
    rows = EncodedRows(np.asfortranarray(values), np.isnan(values).sum(axis=1))
    return model.explain_batch(rows, choose_device("auto") if is_worth_a_gpu else CPU)
