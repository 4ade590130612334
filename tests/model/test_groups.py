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
