"""Files that released versions wrote must always open. Never rewrite tests/released; add a folder for a new version."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import gpuanom
from gpuanom.model.catalog import DETECTORS
from tests.test_cli import said

each_version = pytest.mark.parametrize(
    "folder", sorted((Path(__file__).parent / "released").iterdir()), ids=lambda p: p.name
)


@each_version
@pytest.mark.parametrize("name", DETECTORS)
def test_a_model_gives_the_scores_that_it_gave(folder, name):
    model, expected = gpuanom.load(folder / f"{name}.safetensors"), json.loads((folder / "expected.json").read_text())
    assert model.threshold == expected[name]["threshold"]
    scores = model.anomaly_score(pd.read_parquet(folder / "rows.parquet"))
    assert scores.tolist() == pytest.approx(expected[name]["scores"], rel=1e-5)


@each_version
def test_a_job_is_described_and_can_be_replaced(folder, tmp_path):
    out = shutil.copytree(folder / "job", tmp_path / "out")
    assert "Scored 60 rows" in said("inspect", out)
    assert gpuanom.score(folder / "rows.parquet", out, model=out / "model.safetensors", overwrite=True).rows == 8
    assert len(pd.read_parquet(out / "scores")) == 8
