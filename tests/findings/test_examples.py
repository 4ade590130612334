"""The examples run, and show what the docs say they show."""

import re
import runpy
from pathlib import Path

import matplotlib
import pandas as pd
import pytest

import gpuanom

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)

    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern, text)]


def test_unequal_density(run):
    printed = run("unequal_density")
    local, density = numbers(r"(?:LOF|GLOSH).*AUROC ([\d.]+)", printed), numbers(r"KDE.*AUROC ([\d.]+)", printed)
    assert len(local) == 4 and min(local) > 0.99 and max(density) < 0.9
    assert Path("unequal_density.png").exists()


def test_extended_forest(run):
    printed = run("extended_forest")
    plain, extended = numbers(r"ring ([\d.]+)", printed)
    assert extended < plain / 3
    plain, extended = numbers(r"precision ([\d.]+)", printed)
    assert extended > plain + 0.1
    assert Path("extended_forest.png").exists()


def test_parameter_sweeps(run):
    printed = run("parameter_sweeps")
    assert len(numbers(r"extension_level=\d +([\d.]+)", printed)) == 6
    assert max(numbers(r"lof n_neighbors=\d+ +([\d.]+)", printed)) > max(numbers(r"bandwidth=\S+ +([\d.]+)", printed))
    assert Path("parameter_sweeps.png").exists()


def test_dask_workflow(run):
    in_pipeline, in_job = numbers(r"flagged (\d+) rows", run("dask_workflow"))
    assert in_pipeline == in_job > 0
    assert "repeated temperature_c = -9999" in Path("readings-job/report.html").read_text("utf-8")
    gpuanom.score("readings", "on-threads")
    for name in ("top.parquet", "top.csv"):
        assert Path("on-threads", name).read_bytes() == Path("readings-job", name).read_bytes()


def test_fleet_sensors_and_the_recipe_for_rolling_windows(run):
    alone, by_freezer, by_hour = numbers(r"hold (\d+) of", run("fleet_sensors"))
    assert max(alone, by_freezer) <= 5 and by_hour == 30
    assert "<polyline" in Path("freezers-job/report.html").read_text("utf-8")

    readings = pd.read_parquet("freezers.parquet")
    stuck = readings.index[(readings.freezer == 3) & readings.ts.between("2025-03-05 12:00", "2025-03-05 14:00")]
    readings.loc[stuck, "temperature"] = readings.temperature[stuck[0]]
    readings.to_parquet("freezers.parquet")
    recipe = re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "docs" / "groups.md").read_text("utf-8"), re.S)[-1]
    exec(recipe, names := {})
    top = names["result"].top.to_pandas()
    top = top[(top.freezer == 3) & top.ts.isin(readings.ts[stuck]) & top.is_anomaly]
    assert len(top) >= 8 and top.reasons.str.startswith("log_wobble = ").sum() >= 8
