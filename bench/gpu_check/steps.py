"""The steps of the check, most valuable first."""

import json
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from bench.case import FORESTS, Scratch, Workload, scaled_rows, short_count
from bench.gpu_check.check import FAILED, NOT_RUN, OUT_OF_TIME, PASSED, Check, verdict_on
from bench.lakes import Lake, lake_of, require_scored
from bench.report import progress
from bench.runner import Record
from gpuanom.core.threads import core_count
from gpuanom.evaluation.timing import WrongResult, require

# The rows and columns of each detector's job.
JOB_SHAPES = {"iforest": (16_000_000, 16), "eif": (1_000_000, 16)} | dict.fromkeys(
    ("knn", "lof", "kde", "glosh"), (100_000, 4)
)
_NEIGHBOR_TOLERANCE = 1e-4
_MOST_TEST_PROCESSES, _PYTEST_COULD_NOT_START = 8, 4
_SANITIZER_TOOLS = ("memcheck", "racecheck")


def jobs(check: Check, detectors: list[str]) -> None:
    """Each detector's whole job through the command, on the GPU and on the CPU. The first runs alone."""
    scratch, lakes = Scratch(check.folder, ExitStack()), {}
    for detector in detectors:
        rows, columns = JOB_SHAPES[detector]
        work = Workload(detector, "score", "command", "cuda", scaled_rows(rows, check.scale), columns)
        lakes[detector] = lake_of(work, scratch)

    def compare(detector: str, if_too_slow: str = NOT_RUN) -> None:
        lake = lakes[detector]
        name = f"{detector} on {short_count(lake.rows)} rows"
        outputs = {device: check.folder / f"{detector}-{device}" for device in ("cuda", "cpu")}
        for device, output in outputs.items():
            flags = "--detector", detector, "--device", device, "--cluster", "none"
            finished = check.run(sys.executable, "-m", "gpuanom", "score", lake.path, "-o", output, *flags)
            if finished.status is None:
                return check.record("jobs", name, if_too_slow, OUT_OF_TIME)
            if finished.status:
                return check.record("jobs", name, FAILED, f"exit status {finished.status}\n{finished.output[-3000:]}")
        try:
            difference = _largest_difference(lake, *outputs.values())
            allowed = 0 if detector in FORESTS else _NEIGHBOR_TOLERANCE
            require(difference <= allowed, f"scores differ from the CPU's by up to {difference:.2g}")
            check.record("jobs", name, PASSED, f"largest difference from the CPU's scores: {difference:.2g}")
        except WrongResult as error:
            check.record("jobs", name, FAILED, str(error))

    compare(detectors[0], FAILED)  # a check that never saw a job finish must not pass
    with ThreadPoolExecutor(max(1, core_count() // 2)) as pool:
        list(pool.map(compare, detectors[1:]))


def _largest_difference(lake: Lake, on_gpu: Path, on_cpu: Path) -> float:
    """Between two jobs' scores, as a share of the score where that is above 1."""
    devices = json.loads((on_gpu / "manifest.json").read_text())["devices"]
    require(devices == ["cuda"], f"the job ran on {devices}")
    require((on_gpu / "report.html").exists(), "the job wrote no report")
    require_scored(lake, on_gpu / "scores")
    ours, theirs = (pq.read_table(out / "scores", columns=["anomaly_score"])[0].to_numpy() for out in (on_gpu, on_cpu))
    return float((np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1)).max())


def benchmarks(check: Check, globs: list[str]) -> None:
    """The cases behind the GPU targets, beside whichever peers are installed."""
    file = check.folder / "benchmarks.json"
    flags = "--preset", "targets", "--scale", check.scale, "--repeats", 5, "--budget", min(check.scale, 1)
    results: Record = {"planned": ["every case"], "cases": []}

    def record_new_cases() -> None:
        known = len(results["cases"])
        results.update(json.loads(file.read_text()) if file.exists() else {})
        check.results["cases"] = results["cases"]
        for case in results["cases"][known:]:
            status, note = verdict_on(case["error"]) if "error" in case else (PASSED, "")
            check.record("benchmarks", case["id"], status, note or " ".join(progress(case).split()[1:]))

    command = sys.executable, "-m", "bench", "--case", ",".join(globs), *flags, "-o", file
    finished = check.run(*command, meanwhile=record_new_cases)
    rivals = (rival for case in results["cases"] for rival in case["rivals"] if "error" in rival)
    for (name, is_peer, error), count in Counter((own["name"], own["is_peer"], own["error"]) for own in rivals).items():
        # A rival that is no peer is gpuanom's own code or the suite's, so its error is a failure.
        verdict = (NOT_RUN, error) if is_peer else verdict_on(error)
        check.record("benchmarks", f"comparisons with {name}", *verdict, count)
    unfinished = results["planned"][len(results["cases"]) :]
    if unfinished and finished.status is not None:
        check.record(
            "benchmarks", unfinished.pop(0), FAILED, f"exit status {finished.status}\n{finished.output[-3000:]}"
        )
    for name in unfinished:
        check.record("benchmarks", name, NOT_RUN, OUT_OF_TIME if finished.status is None else "an earlier case crashed")


def gpu_tests(check: Check, path: str) -> None:
    """Every test that uses the GPU."""
    if not find_spec("pytest"):
        return check.record("tests", "all", NOT_RUN, "pytest is not installed")
    file = check.folder / "tests.jsonl"
    flags = ["-q", "-m", "gpu", "--continue-on-collection-errors", "-p", "bench.gpu_check.outcomes"]
    if find_spec("xdist") and "::" not in path:
        flags += ["-n", str(min(core_count(), _MOST_TEST_PROCESSES)), "--dist", "loadgroup"]
    finished = check.run(
        sys.executable, "-m", "pytest", path, *flags, GPU_CHECK_OUTCOMES=str(file), PYTEST_XDIST_WORKER=""
    )
    lines = file.read_text().splitlines() if file.exists() else []
    outcomes = {name: (outcome, text) for name, outcome, text in map(json.loads, lines)}
    grouped: Counter[tuple[str, str, str]] = Counter()
    for name, (outcome, text) in outcomes.items():
        known = {"passed": (PASSED, ""), "skipped": (NOT_RUN, text), "waiting": (NOT_RUN, OUT_OF_TIME)}
        status, note = known.get(outcome) or verdict_on(text)
        grouped[name if status == FAILED else name.split("::")[0], status, note] += 1
    for (name, status, note), count in sorted(grouped.items()):
        check.record("tests", name + f", {count} tests" * (count > 1), status, note, count)
    if finished.status is None and not outcomes:
        check.record("tests", "all", NOT_RUN, OUT_OF_TIME)
    elif finished.status == _PYTEST_COULD_NOT_START:
        check.record("tests", "all", *verdict_on(finished.output))
    elif finished.status is not None and (finished.status not in (0, 1) or not outcomes):
        check.record("tests", "pytest", FAILED, f"exit status {finished.status}\n{finished.output[-3000:]}")


def sanitizer(check: Check, detectors: list[str]) -> None:
    """The kernels under compute-sanitizer, which finds accesses out of bounds and races in shared memory."""
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if not program:
        return check.record("sanitizer", "all", NOT_RUN, "compute-sanitizer is not installed")

    def run(tool: str, kernels: str) -> None:
        flags = ["--tool", tool, "--error-exitcode", 1, "--print-limit", 3, "--report-api-errors", "no"]
        flags += ["--force-blocking-launches"]  # so that it tracks one launch at a time
        finished = check.run(program, *flags, sys.executable, "-m", "bench.gpu_check.kernels", kernels)
        if finished.status is None:
            verdict = NOT_RUN, OUT_OF_TIME
        elif "Device not supported" in finished.output:
            verdict = NOT_RUN, "compute-sanitizer does not support this GPU"
        else:
            verdict = (
                (FAILED, f"exit status {finished.status}\n{finished.output[:3000]}")
                if finished.status
                else (PASSED, "")
            )
        check.record("sanitizer", f"{tool} on {kernels}", *verdict)

    with ThreadPoolExecutor(core_count()) as pool:
        runs = [pool.submit(run, tool, own) for tool in _SANITIZER_TOOLS for own in (*detectors, "stages")]
    for finished_run in runs:
        finished_run.result()
