import re
from contextlib import nullcontext

import pytest
from typer.testing import CliRunner

import gpuanom
from gpuanom.cli import app
from gpuanom.cli.flags import with_flags
from gpuanom.jobs.executors import dask, threads
from tests.jobs.lakes import run, scores_in, thirds, trips, write


def said(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def lake(tmp_path):
    return write(tmp_path / "in", thirds(trips().rename_columns({"driver": "[red]\x1b[2J"})))


def test_fit_score_and_inspect(lake, tmp_path):
    model, out = tmp_path / "m", tmp_path / "out"
    flags = "--detector eif --param scale=none --param n_estimators=7 --exclude seats --contamination 0.1 --seed 3"
    assert "excluded" in said("fit", lake, "-o", model, *flags.split())
    parameters = gpuanom.load(model).detector.get_params()
    assert [parameters[name] for name in ("scale", "n_estimators", "random_state")] == ["none", 7, 3]
    assert "Flagged 90 rows" in said("score", lake, "-o", out, "--model", model, "--keep", "fare,seats")
    assert scores_in(out).column_names[-2:] == ["fare", "seats"]
    assert "ExtendedIsolationForest" in said("inspect", model)
    assert "A finished job" in said("inspect", out)
    described = said("inspect", lake)
    assert "3 files" in described and "900 rows" in described
    assert re.search(r"\[red\]\\x1b\[2J +string +scored as a category", described)


def test_the_demo_finds_what_it_planted_and_spares_a_real_job(lake, tmp_path):
    for _ in range(2):
        assert said("demo", "--rows", 40_000, "-o", tmp_path / "demo").count("Found 32 of 32") == 3
    said("score", lake, "-o", tmp_path / "real")
    with pytest.raises(gpuanom.GpuanomError, match="finished job"):
        said("demo", "--rows", 40_000, "-o", tmp_path / "real")


def test_an_error_is_one_message(tmp_path):
    (tmp_path / "a.json").write_text("{}")
    result = run("score", tmp_path / "a.json", "-o", tmp_path / "out")
    assert result.returncode == 1 and re.fullmatch(r"Error: .*a\.json is a JSON file.*\n", result.stderr)


def test_only_a_large_table_on_several_gpus_starts_a_cluster_by_default(monkeypatch):
    def chosen(device, n_rows):
        with threads.open_executor(None, "auto", device, n_rows) as executor:
            return executor if isinstance(executor, str) else None

    monkeypatch.setattr(threads, "gpu_count", lambda: 2)
    monkeypatch.setattr(dask, "open_cluster", lambda client, cluster, *_: nullcontext(cluster))
    monkeypatch.setattr(threads, "find_spec", lambda name: object())
    assert [chosen("auto", 10**8), chosen("auto", 400), chosen("cpu", 10**8)] == ["cuda", None, None]
    monkeypatch.setattr(threads, "find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="needs dask-cuda"):
        assert chosen("auto", 10**8) is None


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("score", "`params`, `reference_rows`, `storage_options`", "--param, --reference-rows, --storage-option"),
        ("score", 'Pass `cluster="none"` or `overwrite=True`.', "Pass --cluster none or --overwrite."),
        ("score", "`report=False`, then `gpuanom.fit`", "--no-report, then gpuanom fit"),
        ("score", "The job's `where` is '`top` > 1'; `top`", "The job's --where is '`top` > 1'; --top"),
        ("fit", "`top` and `n_estimators`", "`top` and `n_estimators`"),
        ("evaluate", "`detectors`, `detector`, `max_rows`", "--detector, --detector, --max-rows"),
    ],
)
def test_keywords_become_the_running_commands_flags(command, message, expected):
    said(command, "--help")
    assert with_flags(message) == expected


def test_the_commands_errors_name_flags(lake, tmp_path):
    assert "Error: --top must be" in run("score", lake, "-o", tmp_path / "out", "--top", "-1").stderr


def test_the_summary_counts_the_files_that_were_scored(tmp_path):
    lake = write(tmp_path / "in", thirds(trips()), ["k=1/a", "k=2/a", "k=3/a"])
    flags = "--where", "k = 2", "--threads", 1, "--no-report"
    assert "Scored 300 rows of 1 file " in said("score", lake, "-o", tmp_path / "out", *flags)
    assert '"executor": "1 threads"' in (tmp_path / "out" / "manifest.json").read_text()
