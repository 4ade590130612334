"""The benchmark suite and `gpuanom bench`, at tiny sizes. Nothing here depends on how long anything takes."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import gpuanom
from bench import estimators, jobs, lakes, report
from bench.__main__ import app
from bench.case import Case, Rival, Scratch
from bench.cases import all_cases, work
from bench.runner import Runner
from gpuanom.cli import app as gpuanom_app
from gpuanom.evaluation.timing import Run, WrongResult, measure, require_planted_found

TINY = ["--scale", "0", "--repeats", "2", "--device", "cpu"]


def invoke(*arguments, app=app, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def test_a_run_writes_results_that_can_be_compared(tmp_path):
    globs = "iforest/score/numpy/cpu/2Mx4/*,lof/fit/numpy/cpu/100kx3/f4,iforest/score/parquet/cpu/8Mx16/f4"
    only_sklearn = ["--skip-rival", "coniferest,isotree,PyOD"]
    invoke("--case", globs, *TINY, *only_sklearn, "-o", tmp_path / "a.json")
    results = json.loads((tmp_path / "a.json").read_text())
    forest, lof, job = results["cases"]
    assert results["versions"]["gpuanom"] == gpuanom.__version__
    assert (forest["id"], lof["rows"], job["on"]) == ("iforest/score/numpy/cpu/2kx4/f4", 2000, ["cpu"])
    assert "stage.score" in job
    for case in results["cases"]:
        assert case["id"] in (tmp_path / "a.md").read_text()
        assert case["rivals"]
        for rival in case["rivals"]:
            assert rival["ratio"] == pytest.approx(case["rows_per_second"] / rival["rows_per_second"])
    assert lof["margin"] == pytest.approx(lof["rivals"][0]["ratio"] / 3)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    slower = forest | dict.fromkeys(("seconds", "fastest_seconds", "slowest_seconds"), 2 * forest["slowest_seconds"])
    (tmp_path / "b.json").write_text(json.dumps(results | {"cases": [lof, slower]}))
    lines = invoke("compare", tmp_path / "a.json", tmp_path / "b.json").splitlines()
    first, second = (line for line in lines if "/cpu/" in line and line.startswith("|"))
    assert forest["id"] in first and "slower" in first
    assert "1.00x | within the spread" in second
    assert f"Timed only before: {job['id']}" in lines


def test_ids_are_unique_and_filters_narrow_them():
    ids = [case.workload.id for case in all_cases()]
    assert len(set(ids)) == len(ids)
    filters = "--detector", "kde", "--interface", "cupy", "--min-rows", "1e6", "--skip", "*uniform", "--no-peers"
    listed = invoke("--list", "--preset", "targets", *filters).split()
    assert sorted(listed) == sorted(f"kde/{op}/cupy/cuda/1Mx{d}/f4" for op in ("fit", "score") for d in (3, 8, 32, 128))
    invoke("--case", "nothing", exit_code=2)


@pytest.mark.parametrize("scores", [np.ones(2000), np.full(2000, np.nan), np.arange(1900) % 100 == 0])
def test_a_wrong_result_is_refused_before_timing(scores):
    calls = []
    run = Run(lambda: calls.append(1) or scores, lambda result: require_planted_found(result, 2000), 2000)
    with pytest.raises(WrongResult):
        measure(run, False, repeats=5, budget_seconds=100)
    assert len(calls) == 1


@pytest.mark.parametrize("detector", ["iforest", "knn", "lof", "kde", "glosh"])
def test_each_check_refuses_scores_in_the_wrong_order(detector, tmp_path):
    run = estimators.score(work(detector, "score", "numpy", "cpu", 2000, 3), Scratch(tmp_path, None))
    scores = run.call()
    run.check(scores)
    with pytest.raises(WrongResult):
        run.check(np.roll(scores, 1))


def test_faults_are_recorded_and_missed_limits_marked(tmp_path):
    def broken(workload, scratch):
        raise RuntimeError("no licence")

    def unranked(workload, scratch):
        return replace(jobs.without_scoring(workload, scratch), check=jobs.score(workload, scratch).check)

    runner, table = Runner(tmp_path, 1, 0), work("iforest", "score", "parquet", "cpu", 2000, 4)
    rivals = Rival("absent", broken, needs=("no_such_module",)), Rival("broken", broken), Rival("constant", unranked)
    record = runner.run(Case(table, jobs.score, rivals, at_least={"rows": 4000}))
    errors = [rival["error"].split(":")[0] for rival in record["rivals"]]
    assert errors == ["not installed", "RuntimeError", "wrong result"]
    assert record["margin"] == 0.5
    assert "MISSED" in report.progress(record)
    assert "seconds" not in runner.run(Case(table, unranked))


@pytest.mark.parametrize(("layout", "files", "groups"), [("", 8, 1), ("one-file", 1, 8), ("one-group", 1, 1)])
def test_generated_layouts(layout, files, groups, tmp_path, monkeypatch):
    monkeypatch.setitem(lakes._PIECE_ROWS, layout, 500)
    lake = lakes.lake_of(work("iforest", "score", "parquet", "cpu", 4000, 3, data=layout), Scratch(tmp_path, None))
    assert (len(lake.files), pq.read_metadata(lake.files[0]).num_row_groups) == (files, groups)
    assert len(pq.read_table(lake.path)) == lake.rows == 4000


def test_gpuanom_bench_covers_every_detector():
    output = invoke("bench", "--scale", "0", "--device", "cpu", app=gpuanom_app)
    titles = [line.split(":")[0] for line in output.splitlines() if " cpu " in line]
    assert titles == ["iforest", "eif", "knn", "lof", "kde", "glosh", "iforest"]
