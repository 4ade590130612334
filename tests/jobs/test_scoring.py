"""What a job writes."""

import datetime
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.errors import InputError
from gpuanom.jobs import sample, unit
from gpuanom.jobs.executors.threads import Executor
from gpuanom.model.catalog import DETECTORS
from gpuanom.model.stages.detection import Detection
from gpuanom.sources import reading
from gpuanom.sources.dataset import open_dataset
from tests.jobs.lakes import changed, files_in, job, scores_in, thirds, trips, write

TABLE = trips()
PARTITIONED = ["year=2022/zone=a%2Fb/x.parquet", "year=2023/zone=c/x.parquet", "year=2023/zone=d/x.parquet"]


@pytest.mark.parametrize("detector", DETECTORS)
def test_every_row_gets_its_models_score(detector, device, tmp_path):
    fare = TABLE["fare"].to_numpy().copy()
    fare[:4] = np.nan, np.inf, 1e6, np.nan
    blank = {
        name: pa.array(TABLE[name].to_numpy(), mask=np.arange(900) == 3) for name in ("distance", "seats", "driver")
    }
    table = changed(TABLE, fare=pa.array(fare), **blank)
    result = gpuanom.score(write(tmp_path / "in", thirds(table)), tmp_path / "out", detector=detector, device=device)
    scores = scores_in(tmp_path / "out").to_pandas()
    model = gpuanom.load(tmp_path / "out" / "model.safetensors", device="cpu")
    expected = model.anomaly_score(table.to_pandas().rename(columns=str.upper).iloc[:, ::-1])
    np.testing.assert_allclose(scores.anomaly_score, expected, rtol=1e-5)
    assert scores.is_anomaly.equals(scores.anomaly_score > model.threshold)
    assert 7 <= result.flagged == scores.is_anomaly.sum() <= 11 and result.rows == 900
    assert scores.missing_count[:5].tolist() == [1, 0, 0, 4, 0]
    assert scores_in(tmp_path / "out")["anomaly_score"].null_count == result.manifest["rows"]["unscored"] == 1
    assert result.top["source_row"].to_pylist()[:2] == [1, 2]


def test_neighbour_options(tmp_path):
    write(tmp_path / "in", [TABLE])
    model = gpuanom.fit(tmp_path / "in", detector="knn", reference_rows=300, pca=2, contamination=0.1)
    assert (model.sample_rows, model.detector.n_features_in_) == (300, 3)
    assert 0.05 < np.mean(job(tmp_path / "in", tmp_path / "out", model=model)["is_anomaly"]) < 0.16
    assert model.explain(TABLE.to_pandas()).shape == (900, 4)
    exact = gpuanom.fit(tmp_path / "in", detector="lof", reference_rows="all", pca=3, exclude="driver")
    assert np.argsort(exact.anomaly_score(TABLE)).tolist() == np.argsort(exact.detector.training_scores_).tolist()


def test_the_output_mirrors_the_folders_and_joins_back(tmp_path):
    scores = job(write(tmp_path / "in", thirds(TABLE), PARTITIONED), tmp_path / "out", keep=["driver", "FARE", "year"])
    assert scores.column_names[5:] == ["driver", "fare", "year", "zone"]
    assert scores.schema.types[:5] == [pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.int32()]
    assert scores["source_file"].unique().to_pylist() == PARTITIONED
    assert scores["fare"] == TABLE["fare"] and scores["zone"][0].as_py() == "a/b"
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "_SUCCESS", "manifest.json", "model.safetensors", "scores", "top.csv", "top.parquet",
    ]  # fmt: skip


def test_top_rows_are_the_highest_and_whole(tmp_path):
    rng = np.random.default_rng(0)
    table = TABLE.append_column("big", pa.array(2**62 + rng.integers(0, 2**40, 900)))
    table = table.append_column("tags", pa.array([[n] for n in range(900)])).append_column("rank", TABLE["seats"])
    table = table.append_column("gap", pa.array(rng.choice([np.nan, 1, 2, None], 900).tolist()))
    scores = job(write(tmp_path / "in", thirds(table), row_group_size=50), tmp_path / "out", top=40).to_pandas()
    top = pq.read_table(tmp_path / "out" / "top.parquet")
    order = scores.sort_values("anomaly_score", ascending=False, kind="stable").index[:40].to_numpy()
    assert top["anomaly_score"].to_pylist() == scores.anomaly_score[order].tolist()
    table = table.rename_columns({"rank": "input_rank"})
    assert str(top.select(table.column_names).to_pylist()) == str(table.take(order).to_pylist())


def test_batches_threads_and_streaming_change_nothing(tmp_path, monkeypatch):
    write(tmp_path / "in", [trips(5000), trips(3, 1), trips(2000, 2)], row_group_size=1500)
    whole = job(tmp_path / "in", tmp_path / "a")
    monkeypatch.setattr(reading, "MOST_BATCH_ROWS", 101)
    monkeypatch.setattr(reading, "MOST_CELLS_AT_ONCE", 1)
    assert job(tmp_path / "in", tmp_path / "b") == whole
    monkeypatch.setattr(unit, "FEWEST_UNIT_ROWS", 1)
    assert job(tmp_path / "in", tmp_path / "c") == whole
    assert len({files_in(tmp_path / name)["top.parquet"] for name in "abc"}) == 1


def test_running_out_of_memory_shrinks_batches(tmp_path, monkeypatch, device):
    write(tmp_path / "in", [trips(3000)])
    model, score = gpuanom.fit(tmp_path / "in"), Detection.apply
    expected = job(tmp_path / "in", tmp_path / "a", model=model)

    def small_only(self, batch):
        if len(batch) > 500:
            raise MemoryError
        return score(self, batch)

    monkeypatch.setattr(Detection, "apply", small_only)
    assert job(tmp_path / "in", tmp_path / "b", model=model, device=device) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["fair"]}, "`columns`.*'fair'.*Did you mean 'fare'"),
        ({"exclude": ["*"]}, "no column to score"),
        ({"exclude": ["label"]}, "`exclude`.*'label'"),
        ({"keep": ["x"]}, "`keep`.*'x'"),
        ({"where": "x > 1"}, "where.*'x'"),
        ({"where": "fare > 1e9"}, "No row"),
        ({"where": "driver > 3"}, "cannot compare the column 'driver'"),
        ({"where": "fare + 1 > 3"}, "Cannot read `where`"),
        ({"where": "open('x')"}, "Cannot read `where`"),
        ({"detector": "svm"}, "`detector` must be"),
        ({"params": {"trees": 3}}, "names trees, which iforest does not take"),
        ({"params": {"n_estimators": -1}}, "n_estimators"),
        ({"contamination": 2}, "contamination"),
        ({"pca": 2}, "`pca` is for"),
        ({"detector": "knn", "params": {}, "pca": 9}, "`pca` is 9"),
        ({"seed": -1}, "`seed`"),
        ({"top": 10**9}, "`top`"),
        ({"cluster": "big"}, r"cluster.? must"),
        ({"model": "m", "seed": 1}, "`seed` cannot change a saved model"),
        ({"model": gpuanom.IsolationForest()}, "needs a table model"),
    ],
    ids=str,
)
def test_bad_options_are_named_and_leave_nothing(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        job(write(tmp_path / "in", [TABLE]), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_several_inputs_globs_and_absent_ones(tmp_path):
    lake = write(tmp_path / "in", thirds(TABLE), PARTITIONED)
    scores = job([lake / "year=2022", lake / "*" / "zone=[cd]", lake / PARTITIONED[1]], tmp_path / "a")
    assert scores == job(lake, tmp_path / "b")
    for absent in ("nothing", "*.pq"):
        with pytest.raises(InputError, match="does not exist"):
            job(lake / absent, tmp_path / "c")


def test_the_manifest(tmp_path):
    job(write(tmp_path / "in", thirds(TABLE), PARTITIONED), tmp_path / "out", where="year = 2023", device="cpu")
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert [(entry["rows"], entry["rows_written"]) for entry in manifest["inputs"]] == [
        (None, 0),
        (300, 300),
        (300, 300),
    ]
    assert manifest["devices"] == ["cpu"] and manifest["identity"]["where"] == "year = 2023"
    assert {"plan", "fit", "score"} <= manifest["seconds"].keys()
    assert {"decode", "score", "write"} <= manifest["thread_seconds"].keys()


def test_the_sample_is_uniform_and_keeps_to_few_row_groups(tmp_path, monkeypatch):
    table = pa.table({"x": np.arange(20_000.0), "day": [datetime.date(2020, 1, 1)] * 20_000})
    one, many = (open_dataset(write(tmp_path / str(n), [table], row_group_size=n)) for n in (20_000, 100))

    def sampled(dataset, size):
        chunks, *_ = sample.sample_rows(dataset, reading.Reader.of(dataset, ["x"]), size, 0, Executor())
        return pa.Table.from_batches(chunks)["x"].to_numpy()

    np.testing.assert_array_equal(sampled(one, 2000), sampled(many, 2000))
    assert np.histogram(sampled(one, 2000), 4)[0].min() > 430
    monkeypatch.setattr(sample, "MOST_SAMPLED_GROUPS", 20)
    assert len(sampled(many, 100)) == 100 and 15 <= len(set(sampled(many, 100) // 100)) <= 20


@pytest.mark.parametrize("detector", ["lof", "kde", "glosh", "knn"])
def test_a_common_sentinel_does_not_blind_a_neighbour_detector(detector, tmp_path, rng):
    frame = pd.DataFrame(rng.standard_normal((5000, 3)), columns=list("abc"))
    frame.loc[::400, "b"] = -9999
    model = gpuanom.fit(write(tmp_path, [pa.table(frame)]), detector=detector)
    assert model.predict(pd.DataFrame({"a": [0, 0], "b": [0, 30], "c": [0, 0]})).tolist() == [1, -1]


def test_rows_beyond_a_compact_kernel_are_ranked_by_distance(tmp_path, rng, device):
    frame = pd.DataFrame(rng.standard_normal((2000, 3)), columns=list("abc"))
    frame.loc[[1999, 1998, 1997], "a"] = np.inf, 500, 50
    options = {"detector": "kde", "params": {"kernel": "tophat", "bandwidth": 0.2}, "device": device}
    result = gpuanom.score(write(tmp_path / "in", [pa.table(frame)]), tmp_path / "out", **options)
    assert result.top["source_row"].to_pylist()[:3] == [1999, 1998, 1997] and result.flagged == 20


def test_pca_does_not_lose_the_columns_that_it_drops(tmp_path, rng):
    frame = pd.DataFrame({"a": rng.random(500), "b": rng.random(500), "rate": 2013})
    model = gpuanom.fit(write(tmp_path, [pa.table(frame)]), detector="knn", pca=2)
    odd = frame[:1].assign(rate=-9999)
    assert model.predict(odd).item() == -1 and model.explain(odd).idxmax(axis=1).item() == "rate"


def test_a_vast_table_makes_few_units_of_small_pieces(tmp_path):
    small = open_dataset(write(tmp_path, [TABLE]))
    groups = [
        replace(
            small.row_groups[0],
            file_index=at // 100,
            groups=range(at % 100, at % 100 + 1),
            first_row=at % 100 * 10**6,
            n_rows=10**6,
        )
        for at in range(10**5)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unit, "_MOST_UNITS", 5000)
        units = unit.plan_units(replace(small, row_groups=groups), reading.Reader.of(small, ["fare"]))
    pieces = [piece.n_rows for own in units for piece in own.pieces]
    assert len(units) == 5000 and sum(pieces) == 10**11 and max(pieces) == 2 * 10**6
