"""--json, --fail-on, progress in a log, and the recipe in docs/nightly.md."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.cli import main
from gpuanom.jobs import progress
from tests.jobs.lakes import changed, trips, write

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "nightly.md").read_text()


def keys_of(answer):
    rows = [*answer.get("top", ()), *(answer.get("checks") or ()), *answer.get("failures", ())]
    return {*answer, *(key for row in rows for key in row)}


@pytest.fixture
def ask(monkeypatch, capfd):
    """Runs the command with --json, and checks what holds for every answer."""

    def ask(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpuanom", *map(str, arguments), "--json"])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        monkeypatch.setattr("warnings.formatwarning", None)
        with pytest.raises(SystemExit) as stop:
            main()
        out, ask.log = capfd.readouterr()
        answer = json.loads(out, parse_constant=pytest.fail)
        assert out.count("\n") == 1 and answer["command"] == arguments[0]
        assert answer["exit_status"] == (1 if isinstance(stop.value.code, str) else stop.value.code)
        assert {key for key in keys_of(answer) if f"`{key}`" not in PAGE} == set()
        return answer

    return ask


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    folder, later = tmp_path_factory.mktemp("nights"), trips(1000, 1)
    gpuanom.fit(write(folder / "old", [trips(3000)]), params={"n_estimators": 10}).save(folder / "model")
    write(folder / "good", [later])
    write(folder / "bad", [changed(later, fare=pa.array([None] * 970 + [float("inf")] * 30))])
    return folder


def score(ask, nights, night, out, *flags):
    return ask("score", nights / night, "-o", out, "--model", nights / "model", "--no-report", *flags)


def test_a_failed_job_completes_its_output_and_inspect_agrees(ask, nights, tmp_path):
    answer = score(ask, nights, "bad", tmp_path, "--fail-on", "drift, rows<500", "--fail-on", "flagged>3%")
    assert (answer["status"], answer["exit_status"], answer["error"]) == ("failed", 3, None)
    assert [failure["condition"] for failure in answer["failures"]] == ["drift", "flagged>3%"]
    assert {check["column"] for check in answer["checks"]} == {"fare"} and (tmp_path / "_SUCCESS").exists()
    assert "  fare: 97% of the values are missing" in ask.log and "Failed on drift." in ask.log
    inspected = ask("inspect", tmp_path)
    assert (inspected["kind"], inspected["status"]) == ("job", "ok")
    assert all(inspected[key] == answer[key] for key in ("rows", "checks", "top", "model"))


def test_limits_are_exact(ask, nights, tmp_path):
    answer = score(ask, nights, "good", tmp_path / "a", "--fail-on", "drift,rows<1000,unscored>0", "--keep", "driver")
    assert (answer["status"], answer["checks"], answer["failures"]) == ("ok", [], [])
    assert "No column has changed" in ask.log
    assert re.fullmatch("driver = (ann|bo|cy)", label := answer["top"][0]["label"]) and f" {label}; score" in ask.log
    count = answer["rows"]["flagged"]
    met = ["rows<=1000", "rows>999", f"flagged>={count / 10}%", f"flagged>{count - 1}"]
    unmet = [f"flagged>{count / 10}%", f"flagged<{count}"]
    answer = score(ask, nights, "good", tmp_path / "b", "--fail-on", ",".join(met + unmet))
    assert [failure["condition"] for failure in answer["failures"]] == met


@pytest.mark.parametrize("drop", ["csv", "parquet", "delta", "partition", "no match", "no match to fit"])
def test_an_empty_drop_fails_on_its_count(ask, nights, tmp_path, drop):
    source, out, flags = tmp_path / f"drop.{drop}", tmp_path / "out", ["--model", nights / "model"]
    if drop == "csv":
        source.write_text("fare,driver\n")
    elif drop == "parquet":
        pq.write_table(trips(10)[:0], source)
    elif drop == "delta":
        pytest.importorskip("deltalake").DeltaTable.create(source, pa.schema({"fare": pa.float64()}))
    elif drop == "partition":
        write(source / "night=1", [trips(10)])
        flags += ["--where", "night = 2"]
    else:
        source, flags = nights / "good", ["--where", "fare = 50.005", *(flags if drop == "no match" else [])]
    answer = ask(
        "score", source, "-o", out, *flags, "--fail-on", "drift,rows<500" if "--model" in flags else "rows<500"
    )
    (failure,) = answer["failures"]
    assert (answer["exit_status"], answer["output"], failure["condition"]) == (3, None, "rows<500")
    assert "The number of rows is 0" in ask.log and "`" not in failure["message"] and not (out / "_SUCCESS").exists()
    assert ask("score", source, "-o", out, *flags, "--fail-on", "rows>500,flagged<1")["exit_status"] == 1
    assert ask("score", tmp_path / "absent", "-o", out, "--fail-on", "rows<500")["exit_status"] == 1


@pytest.mark.parametrize(
    "text", ["drift", "flagged", "flagged>0.03", "rows<5%", "flagged>300%", "rows<1,000", "", "x>1"]
)
def test_a_bad_condition_stops_the_job_before_it_starts(ask, nights, tmp_path, text):
    answer = ask("score", nights / "good", "-o", tmp_path / "out", "--fail-on", text)
    assert answer["exit_status"] == 2 and "--fail-on" in answer["error"] and not (tmp_path / "out").exists()


def test_errors_are_objects_too(ask, nights, tmp_path, monkeypatch):
    answer = ask("score", nights / "good", "-o", tmp_path, "--top", -1)
    assert answer["status"] == "error" and answer["error"].startswith("--top must be")
    assert "--nonsense" in ask("fit", nights / "good", "--nonsense")["error"]

    def interrupted(*arguments, **options):
        os.write(1, b"from a native library\n")
        raise KeyboardInterrupt

    monkeypatch.setattr(gpuanom, "fit", interrupted)
    assert ask("fit", nights / "good", "-o", tmp_path / "m")["exit_status"] == 130 and "native" in ask.log


def test_fit_inspect_and_evaluate(ask, nights, tmp_path):
    fitted = ask("fit", nights / "good", "-o", tmp_path / "m", "--param", "n_estimators=5")
    assert fitted["model"]["threshold"] == gpuanom.load(fitted["output"]).threshold
    assert ask("inspect", tmp_path / "m")["model"] == fitted["model"]
    dataset = ask("inspect", nights / "good")
    assert (dataset["rows_to_read"], dataset["columns"], dataset["types"]["fare"]) == (
        1000,
        fitted["columns"],
        "double",
    )
    gpuanom.IsolationForest(n_estimators=3).fit([[0.0], [1.0], [9.0]]).save(tmp_path / "bare")
    assert ask("inspect", tmp_path / "bare")["model"]["parameters"]["n_estimators"] == 3
    old = ask("inspect", shutil.copytree(ROOT / "tests/released/v1/job", tmp_path / "v1"))
    assert (old["rows"]["written"], old["checks"]) == (60, None)
    # Each row has a twin, so that none is above the threshold and the precision is undefined.
    twins = pa.table({"x": [1.0, 2.0] * 50, "label": [0] * 95 + [1] * 5})
    flags = "--label", "label", "--detector", "iforest", "--seeds", 1, "--contamination", 0
    evaluated = ask("evaluate", write(tmp_path / "labelled", [twins]), *flags)
    assert evaluated["anomalies"] == 5 and evaluated["summary"][0]["precision"] is None


def test_a_log_gets_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_PAUSE", 0.01)
    log, deadline = "", time.monotonic() + 30
    with progress.Progress.of(True) as shown:
        shown.stage("Scoring", 4000, 1000)
        shown.advance(2000)
        while "75%" not in log and time.monotonic() < deadline:
            time.sleep(0.01)
            log += capsys.readouterr().err
    assert re.search(r"^\[\d+ s\] Scoring: 1,000 of 4,000 rows \(25%\)\n", log, re.M) and "3,000 of 4,000" in log
    assert "\r" not in log and "\x1b" not in log


def test_the_recipe(nights, tmp_path):
    (script,) = re.findall(r"```sh\n(#!/bin/sh.*?)```", PAGE, re.S)
    (tmp_path / "nightly.sh").write_text(script)
    shutil.copy(nights / "model", tmp_path / "model.safetensors")
    for day, night in ("2024-05-01", "good"), ("2024-05-02", "bad"):
        shutil.copytree(nights / night, tmp_path / "lake" / f"day={day}")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for day, status in ("2024-05-01", 0), ("2024-05-02", 3):
        done = subprocess.run(["sh", "nightly.sh", day], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        assert json.loads((tmp_path / "scores" / f"{day}.json").read_text())["exit_status"] == status
        assert "Scoring: 0 of 1,000 rows" in done.stderr


def test_skipped_empty_rows_of_a_csv_file_can_fail_a_night(ask, nights, tmp_path):
    rows = trips(100, 1).to_pandas()
    rows.reindex(range(200)).to_csv(tmp_path / "drop.csv", index=False)
    with pytest.warns(UserWarning, match="Skipped 100 rows"):
        answer = score(ask, nights, tmp_path / "drop.csv", tmp_path / "out", "--fail-on", "empty>49%,empty>50%")
    assert (answer["rows"]["scored"], answer["rows"]["empty"], answer["exit_status"]) == (100, 100, 3)
    assert [failure["condition"] for failure in answer["failures"]] == ["empty>49%"]
