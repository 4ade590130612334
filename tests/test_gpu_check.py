"""`make gpu-check`, at a tiny size on the emulated GPU."""

import json
import os
import subprocess
import sys
import time
from fnmatch import fnmatchcase

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from bench.case import Case, Rival
from bench.cases import all_cases, work
from bench.gpu_check import steps, tables
from bench.gpu_check.__main__ import app
from bench.gpu_check.check import ROOT, Check, Finished
from bench.runner import Runner
from gpuanom.evaluation.timing import Run
from tests.conftest import needs_emulator

PAGE = (ROOT / "docs" / "performance.md").read_text("utf-8")
TESTS = """
import pytest
pytestmark = pytest.mark.gpu
def test_passes(): pass
def test_fails(): assert 1 == 2
def test_skips(): pytest.skip("no reason")
def test_needs_a_library(): import no_such_library
"""


def run_check(tmp_path, *arguments, **variables):
    command = [sys.executable, "-m", "bench.gpu_check", "-o", tmp_path / "results.json", "--scale", "0", *arguments]
    finished = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    return finished, json.loads((tmp_path / "results.json").read_text())


@needs_emulator
def test_the_whole_check_and_the_docs_that_it_fills(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    sanitizer = tmp_path / "compute-sanitizer"  # it finds a race, and otherwise only runs its program
    sanitizer.write_text('#!/bin/sh\n[ "$2" = racecheck ] && echo "1 hazard" && exit 1\nshift 9\nexec "$@"\n')
    sanitizer.chmod(0o755)
    choices = "--detector", "iforest", "--case", tables.HEADLINE_CASES[0], "--tests", tmp_path / "test_some.py"
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    finished, results = run_check(tmp_path, *choices, PATH=path)
    found = {status: [] for status in ("passed", "failed", "not run")}
    for entry in results["checks"]:
        found[entry["status"]].append(entry)
    assert [entry["step"] for entry in found["passed"]] == ["gpu", "jobs", "benchmarks", "tests", *["sanitizer"] * 2]
    failed = {entry["name"].split("::")[-1] for entry in found["failed"]}
    assert failed == {"test_fails", "racecheck on iforest", "racecheck on stages"}
    reasons = {"not installed", "no reason", "no_such_library is not installed"}
    assert {entry["note"] for entry in found["not run"]} == reasons
    assert finished.returncode == 1 and "nvForest: not installed" in finished.stdout

    page = tmp_path / "page.md"
    page.write_text(PAGE, "utf-8")

    def fill(**changes):
        (tmp_path / "changed.json").write_text(json.dumps(results | changes))
        return CliRunner().invoke(app, ["fill-docs", str(tmp_path / "changed.json"), "--page", str(page)]).exit_code

    real = {"is_emulated": False, "scale": 1, "hardware": results["hardware"] | {"gpu": "Some GPU"}}
    for telltale in real:
        assert fill(**real | {telltale: results[telltale]}) == 2
    assert page.read_text("utf-8") == PAGE
    assert fill(**real) == 0
    (row,) = (line for line in page.read_text("utf-8").splitlines() if "tuned nvForest |" in line)
    assert results["cases"][0]["id"] in row and "Some GPU" in page.read_text("utf-8")


@needs_emulator
def test_it_fails_without_a_gpu(tmp_path):
    finished, results = run_check(tmp_path, EMULATED_GPUS="0")
    assert finished.returncode == 1 and [entry["status"] for entry in results["checks"]] == ["failed"]
    with pytest.raises(ValueError, match="real GPU"):
        tables.filled(PAGE, results)


def test_a_job_whose_scores_differ_fails(tmp_path, monkeypatch):
    """Both jobs are stand-ins, and the CPU's scores are off in their last bit."""

    def write_job(*command):
        output = command[command.index("-o") + 1]
        (output / "scores").mkdir(parents=True)
        (output / "report.html").touch()
        (output / "manifest.json").write_text('{"devices": ["cuda"]}')
        scores = [0.25 + (row % 100 == 0) / 2 + ("cpu" in command) * 2**-53 for row in range(2000)]
        pq.write_table(pa.table({"source_row": range(2000), "anomaly_score": scores}), output / "scores" / "a.parquet")
        return Finished(0, "")

    check = Check(tmp_path / "results.json", tmp_path, 0)
    monkeypatch.setattr(check, "run", write_job)
    steps.jobs(check, ["iforest", "knn"])
    assert [entry["status"] for entry in check.results["checks"]] == ["failed", "passed"]


def test_a_step_ends_at_its_deadline(tmp_path):
    check = Check(tmp_path / "results.json", tmp_path, 0)
    check.deadline = time.monotonic() + 0.2
    assert check.run("sleep", 1000).status is None
    steps.jobs(check, ["iforest", "knn"])
    steps.benchmarks(check, tables.HEADLINE_CASES)
    steps.gpu_tests(check, "tests")
    assert [entry["status"] for entry in check.results["checks"]] == ["failed", "not run", "not run", "not run"]


def test_every_target_has_its_cases_and_its_row():
    ids = [case.workload.id for case in all_cases() if "targets" in case.presets]
    assert all(any(fnmatchcase(own, glob) for own in ids) for glob in tables.HEADLINE_CASES)
    assert all(f"| {target} |" in PAGE for target in tables.TARGETS) and "Emulated GPU" not in PAGE


def test_a_peer_that_replaces_the_allocator_does_not_slow_later_cases(gpu, tmp_path):
    def own(workload, scratch):
        return Run(lambda: None, lambda result: None, 1)

    def peer(workload, scratch):
        gpu.xp.cuda.set_allocator(None)
        return own(workload, scratch)

    allocator = gpu.xp.cuda.get_allocator()
    record = Runner(tmp_path, 1, 0).run(Case(work("knn", "fit", "cupy", "cuda", 1, 1), own, (Rival("peer", peer),)))
    assert "ratio" in record["rivals"][0] and gpu.xp.cuda.get_allocator() == allocator
