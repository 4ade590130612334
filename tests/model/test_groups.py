"""Judging each row against its own group."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import gpuanom
from gpuanom.core import model_file
from gpuanom.errors import InputError
from gpuanom.jobs import groups as group_pass
from gpuanom.model import group_sample
from gpuanom.model.catalog import DETECTORS
from tests.data import NAB_TAXI, needs_real_data
from tests.jobs.lakes import write
from tests.model.helpers import fitted, fleet, ranks


@pytest.mark.parametrize("detector", DETECTORS)
def test_odd_readings_are_found_among_devices_that_differ_far_more(detector, tmp_path, rng):
    frame = fleet(rng, 200, 30)
    planted = np.arange(0, 6000, 500)
    frame.loc[planted, "load"] += 10
    model = fitted(tmp_path, frame, by="device", detector=detector, contamination=0.005)
    assert (model.predict(frame)[planted] == -1).sum() >= 11
    assert model.roles["device"] == "a group key" and model.features == ["heat", "load"]


def test_reasons_give_the_original_values_and_the_group(tmp_path, rng):
    frame = pd.DataFrame({"origin": ["LGA"] * 2000 + [None] * 2000, "air_time": rng.uniform(40, 50, 4000).round()})
    frame.loc[2000:, "air_time"] += 300
    model = fitted(tmp_path, frame, by="origin")
    rows = [{"origin": "LGA", "air_time": 345}, {"origin": None, "air_time": 45}, {"origin": None, "air_time": 345}]
    short, unknown, ordinary = (row["reasons"] for row in model.score_rows(rows))
    assert re.fullmatch(r"air_time = 345 \(usually 40 to 5[01] for origin = LGA\)", short[0])
    assert unknown[0].endswith(" for origin missing)") and not ordinary


def test_an_unseen_group_is_judged_by_its_parent_and_counted(tmp_path, rng):
    frame = fleet(rng, 10, 400).assign(shift=rng.choice(["early", "late"], 4000))
    model = fitted(tmp_path, frame, by=["device", "shift"])
    later = frame[:100].assign(shift="night")
    later.loc[0, "load"] += 20
    later.loc[99, "device"] = "new"
    result = gpuanom.score(write(tmp_path / "later", [pa.table(later)]), tmp_path / "out", model=model)
    assert result.manifest["rows"]["in_unseen_groups"] == 100 and result.flagged <= 5
    assert "for device = d0; its own group was never seen)" in result.top["reasons"][0].as_py()


def test_constant_tiny_and_wide_groups_do_not_flood_the_top(tmp_path, rng):
    def batch():
        usual = pd.DataFrame({"device": np.repeat(np.arange(100), 100), "load": rng.normal(size=10_000)})
        usual.loc[usual.device < 10, "load"] = 0
        usual.loc[usual.device >= 90, "load"] *= 1000
        tiny = pd.DataFrame({"device": np.repeat(np.arange(100, 600), 3), "load": rng.normal(size=1500)})
        frame = pd.concat([usual, tiny], ignore_index=True)
        return frame.assign(load=frame.load + 500 * frame.device)

    first, second = batch(), batch()
    model = fitted(tmp_path, first, by="device")
    for frame in (first, second):
        is_flagged = model.predict(frame) == -1
        shares = [is_flagged[frame.device.between(*ends)].mean() for ends in ((0, 9), (90, 99), (100, 600))]
        assert shares[0] == 0 and max(shares) < 0.04


def test_anomalies_do_not_inflate_their_groups_spread(tmp_path, rng):
    frame = fleet(rng, 50, 100)
    frame.loc[:7, "load"] += [1e6] * 7 + [12]
    assert ranks(fitted(tmp_path, frame, by="device").anomaly_score(frame))[:8].max() == 8


def test_a_column_that_the_key_decides(tmp_path, rng):
    route = rng.integers(0, 30, 3000)
    frame = pd.DataFrame({"route": route, "distance": 100.1 * route, "delay": rng.normal(size=3000)})
    model = fitted(tmp_path, frame, by="route")
    assert (model.predict(frame) == -1).sum() == 30
    assert (model.predict(frame.assign(distance=frame.distance + 100.1)) == -1).all()


def test_parts_of_a_time_are_in_the_columns_zone(tmp_path, rng):
    ts = pd.date_range("2024-03-01", periods=24 * 60, freq="h", tz="America/New_York")  # across a change of clocks
    frame = pd.DataFrame(
        {"ts": ts, "load": 100.0 * (ts.hour == 9) + 50 * (ts.day_of_week == 6) + rng.normal(size=len(ts))}
    )
    model = fitted(tmp_path, frame, by=["hour(ts)", "weekday(ts)"])
    expected = model.anomaly_score(frame)
    assert model.anomaly_score(frame.assign(ts=ts.tz_convert("UTC"))).equals(expected)
    assert model.anomaly_score(frame.assign(ts=ts.tz_convert("UTC").astype(str))).equals(expected)
    (row,) = model.score_rows([{"ts": "2024-05-06T09:30:00", "load": 0}])
    assert row["reasons"][0].endswith(" for hour(ts) = 9, weekday(ts) = Monday)")


def test_the_model_does_not_depend_on_how_the_work_is_divided(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(group_sample, "_SAMPLE_CELLS", 5000)  # so that slots are halved as groups appear
    table = pa.table(fleet(rng, 60, 200).assign(shift=rng.integers(0, 2, 12_000)))

    def saved(folder, **options):
        return model_file.encode(gpuanom.fit(folder, by=["device", "shift"], **options).to_state())

    whole = saved(write(tmp_path / "one", [table]), threads=1)
    monkeypatch.setattr(group_pass, "_FEWEST_TASKS", 7)
    assert saved(write(tmp_path / "many", [table[:5000], table[5000:]], row_group_size=700)) == whole


def test_a_partition_key_can_be_the_group(tmp_path, rng):
    tables = [pa.table({"load": np.append(rng.normal(level, 1, 500), 50)}) for level in (0, 100)]
    lake = write(tmp_path / "in", tables, ["site=a/x", "site=b/x"])
    reasons = gpuanom.score(lake, tmp_path / "out", by="site").top["reasons"].to_pylist()[:2]
    assert sorted(reason[-13:] for reason in reasons) == ["for site = a)", "for site = b)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "serial"}, "different in nearly every row"),
        ({"by": ["device", "serial"]}, "more than 500 groups of device, serial"),
        ({"by": "devise"}, "Did you mean 'device'"),
        ({"by": "hour(load)"}, "not times"),
        ({"by": "hour(device)"}, r"cannot take hour\(device\)"),
        ({"by": "minute(ts)"}, "parts of a time are hour, weekday, month"),
        ({"by": "device", "exclude": ["load", "heat"], "categorical": "ts"}, "no number column"),
    ],
    ids=str,
)
def test_bad_keys_are_refused_before_the_pass(options, message, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(group_sample, "MOST_GROUPS", 500 if "500" in message else 10_000)
    monkeypatch.setattr(group_pass, "_sample_pieces", None)
    frame = fleet(rng, 10, 100).assign(serial=np.arange(1000), ts=pd.Timestamp("2024-01-01"))
    with pytest.raises(InputError, match=message):
        fitted(tmp_path, frame, **options)


@needs_real_data
def test_a_weekly_baseline_finds_the_odd_half_hours():
    rides = pd.read_parquet(NAB_TAXI)
    scores = gpuanom.fit(NAB_TAXI, by=["hour(timestamp)", "weekday(timestamp)"], exclude="label").anomaly_score(rides)
    assert roc_auc_score(rides["label"], scores) >= 0.73 and average_precision_score(rides["label"], scores) >= 0.40


@pytest.mark.parametrize(("size", "most"), [(2, 0.02), (3, 0.04), (10, 0.015)])
def test_small_groups_do_not_flood_later_rows(tmp_path, rng, size, most):
    def batch():
        devices = np.arange(12_000) // size
        return pd.DataFrame({"device": devices, "load": 100 * np.sin(devices) + rng.normal(size=12_000)})

    assert 0.004 < (fitted(tmp_path, batch(), by="device").predict(batch()) == -1).mean() < most


def test_a_column_that_the_key_nearly_decides_has_no_tiny_fence(tmp_path, rng):
    route = rng.integers(0, 100, 9000)
    distance = 100 + 17 * route + (route == 5) * rng.integers(0, 2, 9000)
    frame = pd.DataFrame({"route": route, "distance": distance, "delay": rng.normal(size=9000)})
    frame.loc[np.flatnonzero(route != 5)[0], "delay"] = 12
    scores = fitted(tmp_path, frame, by="route").anomaly_score(frame)
    assert frame.delay[scores.idxmax()] == 12 and scores[route == 5].median() < 2.5


def test_a_groups_constant_may_come_back_as_float32(tmp_path, rng):
    frame = fleet(rng, 10, 200).assign(rate=np.repeat(np.arange(1, 11) / 10, 200))
    assert (fitted(tmp_path, frame, by="device").predict(frame.astype({"rate": "f4"})) == -1).mean() < 0.02


def test_many_sentinels_do_not_hide_a_groups_anomalies(tmp_path, rng):
    frame = fleet(rng, 100, 100)
    frame.loc[:14, "load"], frame.loc[15, "load"] = -9999, frame.load[15] + 100
    assert ranks(fitted(tmp_path, frame, by="device").anomaly_score(frame))[:16].max() == 16


def test_a_mostly_zero_column_is_judged_by_each_groups_own_amounts(tmp_path, rng):
    frame = fleet(rng, 30, 400)
    frame["tip"] = (rng.random(len(frame)) < 0.05) * rng.normal(10, 1, len(frame)) * np.where(frame.index < 400, 1e3, 1)
    assert (ranks(fitted(tmp_path, frame, by="device").anomaly_score(frame))[:400] <= 20).sum() <= 5


@pytest.mark.parametrize(
    ("fitted_keys", "later_keys"),
    [
        (["01", "02", "11"], [1, 2, 11]),
        (["True", "False", None], [True, False, None]),
        ([0.1, 7.0, 2.5], ["0.1", "7.0", "2.5"]),
        (pa.array([1, 2, 3], pa.date32()), ["1970-01-02", "1970-01-03T00:00:00.000", "1970-01-04"]),
        (["1970-01-02", "1970-01-03", "1970-01-04"], pa.array([1, 2, 3], pa.date32())),
    ],
)
def test_keys_match_their_text(rng, fitted_keys, later_keys):
    groups = rng.integers(0, 3, 600)
    load = 100 * groups + rng.normal(size=600)
    first, later = (pa.table({"key": pa.array(keys).take(groups), "load": load}) for keys in (fitted_keys, later_keys))
    model = gpuanom.fit(first, by="key")
    assert model.anomaly_score(later).equals(model.anomaly_score(first))


def test_a_frame_is_scored_as_it_was_fitted_with_its_index_and_number_labels(rng):
    frame = fleet(rng, 5, 100).set_index("device").set_axis([0, 1], axis=1)
    model, plain = gpuanom.fit(frame, by="device"), frame.rename(columns=str).reset_index()
    scores = model.anomaly_score(frame)
    assert scores.index.equals(frame.index) and scores.tolist() == model.anomaly_score(plain).tolist()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_values_in_small_groups_get_finite_scores(rng):
    for trial in range(150):
        count = rng.choice([40, 400])
        pool = rng.choice([0, 1, np.nan, np.inf, -np.inf, 1e308, -1e308, 1e-310, 7.5], rng.integers(2, 5))
        frame = pd.DataFrame({"g": rng.integers(0, count // rng.choice([2, 3, 8]), count), "h": np.arange(count) % 2})
        frame["a"], frame["b"] = rng.choice(pool, count), rng.normal(size=count)
        model = gpuanom.fit(frame, by=["g", "h"][: 1 + trial % 2], columns=["a", "b"], params={"n_estimators": 5})
        assert np.isfinite(model.groups.table).all() and np.isfinite(model.anomaly_score(frame)).all(), pool
        assert np.isfinite(model.explain(frame).to_numpy()).all(), pool


@pytest.mark.parametrize("size", [2, 50])
def test_a_gross_error_in_a_group_of_two_is_flagged(rng, size):
    groups = np.append(np.arange(32) // 2, 16 + np.arange(2000) // size)
    frame = pd.DataFrame({"device": groups, "load": rng.normal(100, 30, 1016)[groups] + rng.normal(size=2032)})
    frame.loc[:29, "load"] = np.tile([1e9, 100], 15)
    frame.loc[30:31, "load"] = 20_000, 20_120  # a large device, whose values still count for its baseline
    model = gpuanom.fit(frame, by="device", contamination=0.012)
    assert model.predict(frame[:30]).tolist() == [-1, 1] * 15
    assert model.groups.table[model.groups.groups_of(pa.table(frame[30:31]).to_batches()), 0, 0] > 1000
