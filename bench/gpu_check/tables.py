"""The GPU tables of docs/performance.md."""

import re
from fnmatch import fnmatchcase

from bench import report
from bench.case import short_count
from bench.gpu_check.check import FAILED, NOT_RUN, PASSED
from bench.runner import Record
from gpuanom.evaluation.timing import describe

# Each target with the cases that measure it, in the order in which they run. bench/cases.py holds the same limits.
TARGETS = {
    "Isolation Forest on device data, 16 columns: 5× tuned nvForest": ["iforest/score/cupy/cuda/*x16/f4"],
    "table job: 3× pandas with nvForest, and 85% of the job with scoring switched off": [
        "iforest/score/parquet/cuda/*x16/f4"
    ],
    "extended forest on device data, 16 columns: 700 M rows/s on an H200": ["eif/score/cupy/cuda/*x16/f4"],
    "Isolation Forest with NumPy in and out: 4× nvForest": ["iforest/score/numpy/cuda/*x16/f4"],
    "Isolation Forest on device data: 4× nvForest at 4 columns, 3.5× at 64": [
        f"iforest/score/cupy/cuda/*x{columns}/f4" for columns in (4, 64)
    ],
    "k-NN and LOF: 15× the best peer up to 8 columns, 4× at 32": [
        *(f"knn/fit/cupy/cuda/*x{columns}/f4" for columns in (3, 8, 32)),
        "lof/fit/cupy/cuda/*x3/f4",
    ],
    "KDE: 10× KeOps": ["kde/fit/cupy/cuda/*x3/f4", "kde/fit/cupy/cuda/*x32/f4"],
    "GLOSH on 10M × 3 in 5 s": ["glosh/fit/numpy/cuda/*x3/f4"],
    "neighbour detectors where nothing prunes: 2× the best peer": [
        f"{detector}/fit/cupy/cuda/*x128/f4/uniform" for detector in ("knn", "kde")
    ],
    "a dask-cuda worker: 90% of the local executor": ["iforest/score/cluster/cuda/*x16/f4"],
    "one column or neighbour past a tile size or register limit keeps 70% of the rate": [
        "iforest/score/cupy/cuda/*x17/f4",
        "eif/score/cupy/cuda/*x33/f4",
        "knn/fit/cupy/cuda/*x17/f4",
        "knn/fit/cupy/cuda/*/n_neighbors=65",
    ],
    '`device="auto"` reaches 80% of the faster device, once the GPU is open': ["iforest/score/numpy/auto/*"],
}
HEADLINE_CASES = [glob for globs in TARGETS.values() for glob in globs]

_STEPS = {
    "jobs": "each detector's table job, against the CPU's scores",
    "benchmarks": "benchmarks and their comparisons",
    "tests": "GPU tests",
    "sanitizer": "compute-sanitizer",
}
_BLOCK = re.compile(r"(?<=<!-- gpu-check -->\n).*?(?=<!-- /gpu-check -->)", re.DOTALL)


def _figure(cases: list[Record], globs: list[str]) -> str:
    lines = (
        "; ".join([f"`{case['id']}`: {short_count(case['rows_per_second'])} rows/s", *report.verdicts(case)])
        for case in cases
        if "error" not in case and any(fnmatchcase(case["id"], glob) for glob in globs)
    )
    return "<br>".join(lines) or "not measured"


def _step_row(step: str, checks: list[Record]) -> list[str]:
    own = [entry for entry in checks if entry["step"] == step]
    counts = (sum(entry["count"] for entry in own if entry["status"] == status) for status in (PASSED, FAILED))
    reasons = dict.fromkeys(f"{entry['name']} ({entry['note']})" for entry in own if entry["status"] == NOT_RUN)
    return [_STEPS[step], *map(str, counts), report.one_line("; ".join(reasons), 600)]


def markdown(results: Record | None) -> str:
    """The tables for a check's results, or for a project that has none."""
    cases = results.get("cases", []) if results else []
    targets = report.table(["target", "figure"], ([text, _figure(cases, globs)] for text, globs in TARGETS.items()))
    if results is None:
        return f"**No GPU figure is measured for this code.**\n\n{targets}"
    steps = report.table(
        ["check", "passed", "failed", "not run"], (_step_row(own, results["checks"]) for own in _STEPS)
    )
    return f"Measured on {results['started'][:10]} with **{describe(results['hardware'])}**.\n\n{targets}\n{steps}"


def filled(page: str, results: Record) -> str:
    """`page` with its GPU tables rewritten. Only a full-size run on real hardware may do that."""
    if results.get("is_emulated") is not False or "Emulated" in describe(results["hardware"]):
        raise ValueError("These results are not from a real GPU, so they cannot go into the docs.")
    if results["scale"] != 1:
        raise ValueError("These results were taken with --scale, and the targets hold only at their full size.")
    page, count = _BLOCK.subn(lambda match: markdown(results), page)
    if count != 1:
        raise ValueError("The page must have one block between <!-- gpu-check --> and <!-- /gpu-check -->.")
    return page
