"""Small datasets for the job tests, and ways to read what a job wrote."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpuanom

COMMAND = [sys.executable, "-m", "gpuanom"]
FAST = {"params": {"n_estimators": 10}, "report": False}


def trips(n=900, seed=0):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "distance": rng.integers(0, 2000, n) / 4,
            "fare": rng.integers(100, 9000, n) / 100,
            "seats": rng.integers(1, 7, n).astype("f8"),
            "driver": rng.choice(["ann", "bo", "cy"], n),
        }
    )


def thirds(table):
    step = len(table) // 3
    return [table.slice(start, step) for start in range(0, len(table), step)]


def write(folder, tables, names=None, **options):
    for index, table in enumerate(tables):
        path = folder / (names[index] if names else f"part-{index}.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path, **options)
    return folder


def changed(table, **columns):
    for name, values in columns.items():
        table = table.set_column(table.schema.get_field_index(name), name, pa.chunked_array([values]))
    return table


def scores_in(out):
    return pq.read_table(Path(out) / "scores").sort_by([("source_file", "ascending"), ("source_row", "ascending")])


def job(inputs, out, **options):
    """The scores of a job with a small forest."""
    gpuanom.score(inputs, out, **({"report": False} if "model" in options else FAST) | options)
    return scores_in(out)


def files_in(out):
    """Every file that must be the same however the job went. The manifest and the report hold timings."""
    paths = (path for path in Path(out).rglob("*") if path.is_file())
    return {str(p.relative_to(out)): p.read_bytes() for p in paths if p.name not in ("manifest.json", "report.html")}


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
