"""gpuanom's table jobs: Parquet in, Parquet out."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import pyarrow.parquet as pq

import gpuanom
from bench.case import Scratch, Workload
from bench.lakes import Lake, lake_of, require_scored, table_model
from bench.tables import FLEETS
from gpuanom.evaluation.timing import Run, growth, require, require_planted_found
from gpuanom.jobs.score import ScoreResult

_LONG_JOB_ROWS = 500_000_000

_PLAN = """
import json, sys, time
from gpuanom.jobs.unit import plan_units
from gpuanom.sources.dataset import open_dataset
from gpuanom.sources.reading import Reader
start = time.perf_counter()
dataset = open_dataset(sys.argv[1])
units = plan_units(dataset, Reader.of(dataset, list(dataset.columns)))
print(json.dumps({"planning_seconds": time.perf_counter() - start, "planned_rows": sum(u.n_rows for u in units)}))
"""


def output_folder(scratch: Scratch) -> tuple[Path, Callable[[], None]]:
    """A folder that does not exist yet, and a function that makes it so again."""
    output = Path(scratch.resources.enter_context(tempfile.TemporaryDirectory(dir=scratch.folder))) / "out"
    return output, lambda: shutil.rmtree(output, ignore_errors=True)


def _stages(manifest: dict[str, Any]) -> dict[str, Any]:
    units = manifest["units"]["all"]
    figures = {f"stage.{name}": seconds for name, seconds in manifest["seconds"].items()}
    figures |= {f"threads.{name}": seconds for name, seconds in manifest["thread_seconds"].items()}
    return figures | {"units": units, "seconds_per_unit": figures["stage.score"] / units, "on": manifest["devices"]}


def _require_complete(lake: Lake, result: ScoreResult, is_ranked: bool) -> None:
    if result.manifest["identity"]["write"] == "all":
        require_scored(lake, result.scores, is_ranked)
        return
    written = pq.read_table(result.scores, columns=["is_anomaly"]).num_rows
    require(result.rows == lake.rows and 0 < written == result.flagged, "not every flagged row was written")


def score(work: Workload, scratch: Scratch, client: Any = None) -> Run:
    """With a fitted model and no report. The workload's `top`, `write` and `by` are the job's."""
    lake, (output, clear) = lake_of(work, scratch), output_folder(scratch)
    chosen = replace(lake, columns=None) if work.param("columns", None) == "default" else lake
    model, write = table_model(chosen, work.detector, work.device, work.param("by", None)), work.param("write", "all")
    options = {"model": model, "top": work.param("top", 200), "write": write, "report": False}
    options |= {"cluster": "none"} if client is None else {"client": client}
    return Run(
        lambda: gpuanom.score(lake.path, output, device=work.device, **options),
        lambda result: _require_complete(lake, result, is_ranked=work.dtype not in FLEETS or model.groups is not None),
        lake.rows,
        clear,
        lambda result: _stages(result.manifest),
        warm_up=lake.rows < _LONG_JOB_ROWS,
    )


def without_scoring(work: Workload, scratch: Scratch) -> Run:
    """The same job with ready-made scores, of which 1% are flagged: the most that any detector or GPU could reach."""
    run, lake = score(work, scratch), lake_of(work, scratch)
    scores = -np.log10(np.random.default_rng(0).random(1 << 20))
    constant = mock.patch.object(gpuanom.TableModel, "score_batch", lambda self, rows, device: scores[: len(rows)])
    scratch.resources.enter_context(constant)
    return replace(run, check=lambda result: _require_complete(lake, result, is_ranked=False))


def fit_and_score(work: Workload, scratch: Scratch) -> Run:
    lake, (output, clear) = lake_of(work, scratch), output_folder(scratch)
    options = {"by": work.param("by", None), "device": work.device, "cluster": "none", "report": False}
    return Run(
        lambda: gpuanom.score(lake.path, output, detector=work.detector, **options),
        lambda result: require_scored(lake, result.scores),
        lake.rows,
        clear,
    )


def fit(work: Workload, scratch: Scratch) -> Run:
    lake = lake_of(work, scratch)
    head = next(pq.ParquetFile(lake.files[0]).iter_batches(10_000)).to_pandas()
    return Run(
        lambda: gpuanom.fit(
            lake.path, detector=work.detector, columns=lake.columns, device=work.device, cluster="none"
        ),
        lambda model: require_planted_found(model.anomaly_score(head), len(head)),
        lake.rows,
    )


def serve(work: Workload, scratch: Scratch) -> Run:
    """`score_rows` on one ordinary row."""
    lake = lake_of(replace(work, rows=10_000), scratch)
    model, table = table_model(lake, work.detector, work.device), pq.read_table(lake.files[0])
    scores = model.anomaly_score(table).to_numpy()
    rows = table.slice(int(scores.argmin()), 1).to_pylist()
    return Run(
        lambda: model.score_rows(rows),
        lambda result: require(result[0]["anomaly_score"] == scores.min(), "the score differs from a frame's"),
        1,
    )


@contextmanager
def _on_cores(count: int | None) -> Iterator[None]:
    """A process started in the block inherits this thread's affinity."""
    if count is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _python(arguments: list[Any], cores: int | None = None, variables: dict[str, str] | None = None) -> tuple[str, int]:
    """A new interpreter's output and peak resident bytes. The peak is sampled: getrusage would report the parent's."""
    readings = [0]

    def resident() -> int:
        with suppress(psutil.NoSuchProcess):
            readings.append(process.memory_info().rss)
        return readings[-1]

    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    # An installed package has its bytecode, so a checkout must not be compiled again for each run.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (variables or {})
    with _on_cores(cores):
        process = psutil.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment)
    with growth(resident):
        output, errors = process.communicate()
    if process.returncode:
        raise ChildProcessError(errors.strip()[-400:])
    return output, max(readings)


def command(work: Workload, scratch: Scratch) -> Run:
    """`gpuanom score` in a new process: imports, fit, scores and report. Its peak memory is the whole process's."""
    lake, (output, clear) = lake_of(work, scratch), output_folder(scratch)
    arguments = ["-m", "gpuanom", "score", lake.path, "-o", output, "--detector", work.detector]
    arguments += ["--device", work.device, "--cluster", work.param("cluster", "none")]
    arguments += ["--report" if work.param("report", True) else "--no-report"]
    caches = ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR") if work.param("cache", None) == "empty" else ()

    def variables() -> dict[str, str]:
        return {name: tempfile.mkdtemp(dir=scratch.folder) for name in caches}

    if work.operation == "memory":
        table_model(lake, work.detector, work.device)  # fills the cache, so that the peak is not a compiler's
    return Run(
        lambda: _python(arguments, work.param("cores", None), variables())[1],
        lambda peak: require_scored(lake, output / "scores"),
        lake.rows,
        clear,
        lambda peak: _stages(json.loads((output / "manifest.json").read_text())) | {"peak_host_bytes": peak},
        warm_up=work.operation != "memory",
    )


def plan(work: Workload, scratch: Scratch) -> Run:
    """Listing, footers and units, in a new process."""
    lake = lake_of(work, scratch)

    def call() -> dict[str, Any]:
        output, peak = _python(["-c", _PLAN, lake.path])
        return json.loads(output) | {"peak_host_bytes": peak, "files": len(lake.files)}

    def check(figures: dict[str, Any]) -> None:
        require(figures["planned_rows"] == lake.rows, f"{figures['planned_rows']:,} of {lake.rows:,} rows planned")

    return Run(call, check, lake.rows, details=dict, warm_up=False)
