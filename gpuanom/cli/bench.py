"""gpuanom bench."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import gpuanom

if TYPE_CHECKING:
    from gpuanom.evaluation.timing import Run

_REPEATS, _SECONDS_EACH = 5, 2.0
_FOREST_COLUMNS, _NEIGHBOR_COLUMNS, _FEWEST_ROWS = 16, 8, 2000
# Rows on one core. A GPU gets as many as 32 cores would.
_ROWS = {"iforest": 500_000, "eif": 100_000, "knn": 20_000, "lof": 20_000, "kde": 20_000, "glosh": 20_000}
_GPU_CORES, _FILE_ROWS = 32, 500_000


def bench(
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="auto times the CPU, and the GPU if any.")] = "auto",
    scale: Annotated[float, Option(min=0, max=100, help="Multiply the numbers of rows.")] = 1.0,
) -> None:
    """Measure this machine's throughput, in about a minute. Every answer is checked first."""
    from gpuanom.cli.summary import say
    from gpuanom.device import choose_device
    from gpuanom.evaluation.timing import describe, hardware, measure

    best, machine = choose_device(device).name, hardware()
    say(describe(machine))
    say(f"{'':30}{'device':7}{'table':>17}{'rows/s':>16}{'spread':>8}{'first call':>12}")
    for place in dict.fromkeys(("cpu", best) if device == "auto" else (best,)):
        size = scale * (_GPU_CORES if place == "cuda" else min(machine["cores"], _GPU_CORES))
        for name in (*_ROWS, "parquet"):
            with tempfile.TemporaryDirectory(prefix="gpuanom-bench-") as folder:
                rows = max(_FEWEST_ROWS, int(size * _ROWS.get(name, 2 * _FILE_ROWS)))
                title, columns, run = (
                    _in_memory(name, rows, place) if name in _ROWS else _job(rows, place, Path(folder))
                )
                timing = measure(run, place == "cuda", _REPEATS, _SECONDS_EACH * min(scale, 1))
            spread = (timing["slowest_seconds"] - timing["fastest_seconds"]) / timing["seconds"]
            figures = f"{timing['rows_per_second']:16,.0f}{spread:8.0%}{timing['cold_seconds']:10.2f} s"
            say(f"{title:30}{place:7}{run.rows:12,} x {columns:2}{figures}")


def _in_memory(name: str, rows: int, device: str) -> tuple[str, int, "Run"]:
    """NumPy in and out."""
    from gpuanom.evaluation.timing import Run, clustered_rows, require_planted_found
    from gpuanom.model.catalog import detector_class

    detector, check = detector_class(name)(device=device), partial(require_planted_found, count=rows)
    if detector.compares_distances:
        X = clustered_rows(rows, _NEIGHBOR_COLUMNS)
        return f"{name}: fit and scores", X.shape[1], Run(lambda: detector.fit(X).training_scores_, check, rows)
    X = clustered_rows(rows, _FOREST_COLUMNS)
    detector.set_params(random_state=0).fit(X)
    return f"{name}: scores", X.shape[1], Run(lambda: detector.anomaly_score(X), check, rows)


def _job(rows: int, device: str, folder: Path) -> tuple[str, int, "Run"]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from gpuanom.evaluation.timing import Run, clustered_rows, require_planted_found
    from gpuanom.jobs.score import ScoreResult

    X, lake, output = clustered_rows(min(rows, _FILE_ROWS), _FOREST_COLUMNS), folder / "in", folder / "out"
    lake.mkdir()
    pq.write_table(pa.table({f"x{index}": column for index, column in enumerate(X.T)}), lake / "0.parquet")
    copies = rows // len(X)
    for index in range(1, copies):
        shutil.copyfile(lake / "0.parquet", lake / f"{index}.parquet")
    model = gpuanom.fit(lake / "0.parquet", device=device, cluster="none")

    def check(result: ScoreResult) -> None:
        table = pq.read_table(result.scores, columns=["source_row", "anomaly_score"])
        require_planted_found(table["anomaly_score"], copies * len(X), table["source_row"].to_numpy())

    def job() -> ScoreResult:
        return gpuanom.score(lake, output, model=model, report=False, device=device, cluster="none")

    run = Run(job, check, copies * len(X), reset=lambda: shutil.rmtree(output, ignore_errors=True))
    return "iforest: Parquet to Parquet", X.shape[1], run
