"""The files that a job writes beside its scores."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.jobs.model import TableModel
from gpuanom.jobs.output import TOP_PARQUET
from gpuanom.jobs.tally import Tally
from gpuanom.storage import Location


def result_files(report: bool) -> list[str]:
    return [TOP_PARQUET]


def write_results(
    folder: Location, top: pa.Table, model: TableModel, tally: Tally, manifest: dict[str, Any], report: bool
) -> None:
    """Write `result_files(report)`."""
    with (folder / TOP_PARQUET).replacing() as target:
        pq.write_table(top, target)
