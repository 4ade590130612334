"""The same values give the same scores, whatever type a later file or request gives them."""

import datetime
import json
import pickle
import re
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.errors import InputError
from gpuanom.model.keys import keys_of
from tests.jobs.lakes import FAST, job, write


def readings(start, stop, zone="America/New_York"):
    times = pd.Series(pd.date_range(start, stop, freq="5min", tz=zone, inclusive="left"))
    return pd.DataFrame({"ts": times, "load": 10.0 * times.dt.hour + np.random.default_rng(0).normal(size=len(times))})


def scores_of(source, model, folder, **options):
    result = gpuanom.score(source, folder / "out", model=model, overwrite=True, report=False, **options)
    return pd.read_parquet(result.scores)["anomaly_score"].to_numpy()


def as_csv(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


@pytest.mark.parametrize(
    ("zone", "start", "stop"),
    [
        ("America/New_York", "2024-02-01", "2024-02-20"),
        ("America/New_York", "2024-03-01", "2024-04-05"),
        ("Europe/London", "2024-03-01", "2024-04-05"),
    ],
)
def test_csv_times_keep_their_hour_through_daylight_saving(tmp_path, zone, start, stop):
    fitted = readings(start, stop, zone)
    from_csv = gpuanom.fit(as_csv(fitted, tmp_path / "fitted.csv"), by="hour(ts)")
    clean = gpuanom.fit(fitted, by="hour(ts)")
    naive = gpuanom.fit(fitted.assign(ts=fitted["ts"].dt.tz_localize(None)), by="hour(ts)")
    for later in (readings("2024-03-09", "2024-04-02", zone), readings("2024-07-01", "2024-07-02", zone)):
        expected, file = clean.anomaly_score(later), as_csv(later, tmp_path / "later.csv")
        assert (expected > clean.threshold).mean() < 0.05
        for model in (from_csv, clean, naive):
            np.testing.assert_allclose(scores_of(file, model, tmp_path), expected, 1e-6)
        np.testing.assert_allclose(from_csv.anomaly_score(later), expected, 1e-6)
    if start == "2024-03-01":
        with pytest.raises(InputError, match="in UTC"):
            from_csv.anomaly_score(later.assign(ts=later["ts"].dt.tz_convert("UTC")))


def test_times_from_a_distant_zone_or_in_utc_are_converted_to_the_fitted_offset(tmp_path):
    frame = readings("2024-02-01", "2024-02-10", "Europe/Berlin")
    model = gpuanom.fit(as_csv(frame, tmp_path / "a.csv"), by="hour(ts)")
    in_utc = frame["ts"].dt.tz_convert("UTC")
    for times in (
        in_utc,
        *map(in_utc.dt.tz_convert, ("Asia/Tokyo", "Etc/UTC")),
        in_utc.dt.tz_convert("Asia/Tokyo").map(pd.Timestamp.isoformat),
    ):
        np.testing.assert_array_equal(model.anomaly_score(frame.assign(ts=times)), model.anomaly_score(frame))


@pytest.mark.parametrize(("fitted", "later"), [("Europe/Berlin", "UTC"), ("UTC", "Europe/Berlin")])
def test_an_offset_of_zero_beside_one_of_an_hour_is_ambiguous(tmp_path, fitted, later):
    model = gpuanom.fit(as_csv(readings("2024-02-01", "2024-02-05", fitted), tmp_path / "a.csv"), by="hour(ts)")
    frame = readings("2024-02-05", "2024-02-06", later)
    with pytest.raises(InputError, match=r"b\.csv.*daylight saving or a change to or from UTC"):
        scores_of(as_csv(frame, tmp_path / "b.csv"), model, tmp_path)
    with pytest.raises(InputError, match="daylight saving"):
        model.score_rows([{"ts": frame["ts"][0].isoformat(), "load": 1}])


def test_london_times_that_end_in_z_in_winter_are_never_an_hour_off(tmp_path):
    def saved(name, start, stop):
        file = as_csv(readings(start, stop, "Europe/London"), tmp_path / name)
        file.write_text(file.read_text().replace("+00:00", "Z"))
        return file

    winter, summer = saved("w.csv", "2024-02-01", "2024-02-05"), saved("s.csv", "2024-07-01", "2024-07-05")
    for fitted, later in ((winter, summer), (summer, winter)):
        model = gpuanom.fit(fitted, by="hour(ts)")
        with pytest.raises(InputError, match="daylight saving"):
            scores_of(later, model, tmp_path)
        with pytest.raises(InputError, match="daylight saving"):
            model.score_rows(pd.read_csv(later)[:1].to_dict("records"))
    model = gpuanom.fit([winter, summer], by="hour(ts)")
    for later in (winter, summer):
        assert (scores_of(later, model, tmp_path) > model.threshold).mean() < 0.03


def test_a_model_of_local_clocks_refuses_utc_and_reads_other_times_as_times(tmp_path):
    model = gpuanom.fit(as_csv(readings("2024-03-01", "2024-03-20"), tmp_path / "a.csv"), by="hour(ts)")
    frame = readings("2024-04-01", "2024-04-03")
    in_utc = frame.assign(ts=frame["ts"].dt.tz_convert("UTC"))
    for layout in ("%Y-%m-%dT%H:%M:%SZ", None):
        with pytest.raises(InputError, match="in UTC"):
            scores_of(as_csv(in_utc, tmp_path / "b.csv", date_format=layout), model, tmp_path)
    for ts in (in_utc["ts"][0], in_utc["ts"][0].isoformat()):
        with pytest.raises(InputError, match="in UTC"):
            model.score_rows([{"ts": ts, "load": 1}])
    naive = as_csv(frame, tmp_path / "b.csv", date_format="%Y-%m-%dT%H:%M:%S")
    scores = scores_of(naive, model, tmp_path, where="ts < '2024-04-01 12:00'")
    np.testing.assert_allclose(scores, model.anomaly_score(frame[:144]))


def test_a_file_in_utc_beside_a_local_one_is_on_the_same_clock(tmp_path):
    frame, folder = readings("2024-02-01", "2024-02-11"), tmp_path / "in"
    folder.mkdir()
    in_utc = frame.assign(ts=frame["ts"].dt.tz_convert("UTC"))
    as_csv(frame[:2000], folder / "a.csv")
    as_csv(in_utc[2000:], folder / "b.csv", date_format="%Y-%m-%dT%H:%M:%SZ")
    expected = gpuanom.fit(in_utc, by="hour(ts)").anomaly_score(in_utc)
    np.testing.assert_allclose(scores_of(folder, None, tmp_path, by="hour(ts)"), expected, 1e-6)


def test_markers_and_distant_years_among_times_with_several_offsets(tmp_path):
    file = as_csv(readings("2024-03-08", "2024-03-13"), tmp_path / "a.csv")
    odd = [
        "NaT",
        "\\N",
        "9999-12-31 23:59:59-05:00",
        "0001-01-01 00:00:00-05:00",
        "2024-03-09 01:00:00.123456789-05:00",
    ]
    file.write_text(file.read_text() + "".join(f"{text},5\n" for text in odd))
    assert len(scores_of(file, None, tmp_path, by="hour(ts)")) == (5 * 24 - 1) * 12 + len(odd)


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([1e-5, 1e22, -0.0, np.inf, 1234567.125, 1234567.1]),
        pa.array([0.1, 1e-5, 12.34], pa.float32()),
        pa.array([datetime.time(6), datetime.time(18, 30)]),
    ],
)
def test_a_keys_text_finds_its_group_even_beside_junk(rng, keys):
    groups = rng.integers(0, len(keys), 2000)
    model = gpuanom.fit(pa.table({"key": keys.take(groups), "load": 50 * groups + rng.normal(size=2000)}), by="key")
    loads = 50.0 * np.arange(len(keys))
    expected = model.anomaly_score(pa.table({"key": keys, "load": loads})).to_pylist()
    rows = [{"key": str(key), "load": load} for key, load in zip(keys.to_pylist(), loads.tolist(), strict=True)]
    for others in ([], [{"key": "junk", "load": 0}]):
        assert [row["anomaly_score"] for row in model.score_rows(rows + others)][: len(keys)] == expected
    assert max(expected) < model.threshold


def test_where_picks_whole_local_days_of_times_with_several_offsets(tmp_path):
    file = as_csv(readings("2024-03-08", "2024-03-13"), tmp_path / "a.csv")
    model = gpuanom.fit(file, by="hour(ts)")
    assert len(scores_of(file, model, tmp_path, where="ts >= '2024-03-10' and ts < '2024-03-11'")) == 23 * 12
    with pytest.raises(InputError, match="whole days"):
        scores_of(file, model, tmp_path, where="ts >= '2024-03-10T05:00:00Z'")


@pytest.mark.parametrize("layout", ["%d/%m/%y", "%d.%m.%y", "%d-%m-%y", "%m/%d/%y", "%m/%d/%Y"])
def test_dates_that_fit_several_orders_are_never_guessed(tmp_path, layout):
    days = pd.DataFrame({"day": pd.date_range("2024-03-01", "2024-03-12").repeat(20), "sales": np.arange(240.0) % 7})
    file = as_csv(days, tmp_path / "a.csv", date_format=layout)
    with pytest.raises(InputError, match="not certain which date"):
        gpuanom.fit(file, where="day >= '2024-03-05'")
    with pytest.raises(InputError, match=r"weekday\(day\).*YYYY-MM-DD"):
        gpuanom.fit(file, by="weekday(day)")


def test_dates_that_fit_one_order_are_read(tmp_path):
    days = pd.DataFrame({"day": pd.date_range("2024-03-01", "2024-03-30").repeat(10), "sales": np.arange(300.0) % 7})
    for layout in ("%m/%d/%y", "%d/%m/%Y"):
        file = as_csv(days, tmp_path / "a.csv", date_format=layout)
        assert gpuanom.fit(file, where="day >= '2024-03-15'").sample_rows == 160


def test_equal_numbers_have_one_key_and_other_spellings_do_not():
    texts = ["0.1", "-2.5", "7", "1234.567", None]
    numbers = [None if text is None else float(text) for text in texts]
    forms = [pa.array(numbers, kind) for kind in (pa.float32(), pa.float64())]
    forms += [forms[0].cast(pa.float64()), pa.array([text and Decimal(text) for text in texts])]
    for form in forms:
        np.testing.assert_array_equal(keys_of(form), keys_of(pa.array(texts)))
    assert len(set(keys_of(pa.array(["1.1", "1.10", "v1", "v1.0", "1", "1.0", ""])))) == 7
    assert len(set(keys_of(pa.array([0.1, np.nextafter(0.1, 1), np.inf, -np.inf, 2.0**63, -(2.0**63), np.nan])))) == 7


@pytest.mark.parametrize("option", ["by", "categorical"])
def test_a_float32_key_matches_the_same_table_as_csv(tmp_path, rng, option):
    dose = rng.choice(np.float32([0.1, 0.2, 0.3]), 2000)
    frame = pd.DataFrame({"dose": dose, "level": 1000 * dose + rng.normal(size=2000)})
    model = gpuanom.fit(frame, **{option: "dose"})
    np.testing.assert_allclose(
        scores_of(as_csv(frame, tmp_path / "a.csv"), model, tmp_path), model.anomaly_score(frame)
    )


@pytest.mark.parametrize("options", [{}, {"by": "ok"}, {"categorical": "ok"}])
def test_postgresql_booleans_match_real_ones(tmp_path, rng, options):
    frame = pd.DataFrame({"ok": rng.random(1000) < 0.7, "load": rng.normal(size=1000)})
    letters, model = frame.assign(ok=frame["ok"].map({True: "t", False: "f"})), gpuanom.fit(frame, **options)
    scores = scores_of(as_csv(letters, tmp_path / "a.csv"), model, tmp_path)
    np.testing.assert_allclose(scores, model.anomaly_score(frame))
    from_letters = pickle.loads(pickle.dumps(gpuanom.fit(tmp_path / "a.csv", **options)))
    np.testing.assert_array_equal(from_letters.anomaly_score(frame), from_letters.anomaly_score(letters))


@pytest.mark.parametrize("options", [{}, {"by": "pump.state.ok"}, {"categorical": "pump.state.ok"}])
@pytest.mark.parametrize("fitted", [("t", "f"), (True, False)])
def test_postgresql_booleans_in_a_struct_match_real_ones(rng, options, fitted):
    def table(yes, no):
        pumps = [{"state": {"ok": value}, "code": "007"} for value in (yes, yes, no, None)] + [None]
        return pa.table({"pump": pumps * 200, "load": load})

    load = rng.normal(size=1000) + np.tile([0, 0, 50, 0, 0], 200)
    model = pickle.loads(pickle.dumps(gpuanom.fit(table(*fitted), **options)))
    assert model.anomaly_score(table(True, False)) == model.anomaly_score(table("t", "f"))


def test_a_file_without_values_does_not_hide_postgresql_booleans(tmp_path, rng):
    flags, load = rng.random(1000) < 0.7, rng.normal(size=1000)
    letters = pa.table({"ok": np.where(flags, "t", "f"), "load": load})
    pq.write_table(letters, tmp_path / "a.parquet")
    pq.write_table(pa.table({"ok": pa.nulls(5), "load": load[:5]}), tmp_path / "b.parquet")
    model = gpuanom.fit(tmp_path, categorical="ok")
    assert model.anomaly_score(pa.table({"ok": flags, "load": load})) == model.anomaly_score(letters)


@pytest.mark.parametrize("option", ["by", "categorical"])
@pytest.mark.parametrize("label", ["7.0", "007", "1.10", "+7", "1e3", "1e100", " 7", "12345678901234567890"])
def test_a_number_in_place_of_a_label_that_it_cannot_spell_is_refused(rng, option, label):
    frame = pd.DataFrame({"code": rng.choice([label, "12", "2.5"], 900), "load": rng.normal(size=900)})
    model = pickle.loads(pickle.dumps(gpuanom.fit(frame, **{option: "code"})))
    numbers, usual = frame.astype({"code": float}), frame["code"] != label
    with pytest.raises(InputError, match=re.escape(f"'code' holds {float(label)}")):
        model.anomaly_score(numbers)
    cause = "a float that may stand for any of several whole numbers" if len(label) == 20 else "may stand for text"
    with pytest.raises(InputError, match=cause):
        model.score_rows([{"code": float(label), "load": 0}])
    np.testing.assert_array_equal(model.anomaly_score(numbers[usual]), model.anomaly_score(frame[usual]))


@pytest.mark.parametrize("label", ["007", "09007199254740993"])
def test_an_integer_in_place_of_a_padded_label_in_a_struct_is_refused(rng, label):
    def table(*codes):
        return pa.table({"pump": [{"code": code} for code in codes] * 300, "load": np.arange(600.0) % 17})

    model = gpuanom.fit(table(label, "9007199254740992"), categorical="pump.code")
    with pytest.raises(InputError, match=f"'pump.code' holds {int(label)}"):
        model.anomaly_score(table(int(label), 2**53))
    assert model.anomaly_score(table(2**53, 2**53)) == model.anomaly_score(table(*["9007199254740992"] * 2))


@pytest.mark.parametrize("option", ["by", "categorical"])
def test_a_model_scores_its_own_rows_when_one_file_spells_a_label_that_another_stores_as_a_number(tmp_path, option):
    tables = [pa.table({"code": codes * 300, "load": np.arange(600.0) % 17}) for codes in (["1.0", "2.0"], [1.0, 2.0])]
    assert len(job(write(tmp_path / "in", tables), tmp_path / "out", **{option: "code"})) == 1200


@pytest.mark.parametrize("option", ["by", "categorical"])
@pytest.mark.parametrize("versions", [("1.1", "1.10"), ("1.0", "beta")])
def test_one_partition_whose_key_looks_like_a_number_scores_as_it_does_in_the_whole(tmp_path, rng, option, versions):
    tables = [pa.table({"load": rng.normal(shift, size=600)}) for shift in (0, 50)]
    lake = write(tmp_path / "in", tables, [f"v={version}/part.parquet" for version in versions])
    model = gpuanom.fit(lake, params=FAST["params"], **{option: "v"})
    alone = scores_of(lake / f"v={versions[0]}", model, tmp_path)
    np.testing.assert_array_equal(alone, scores_of(lake, model, tmp_path, where=f"v = '{versions[0]}'"))


@pytest.mark.parametrize("ordered", [False, True])
def test_files_and_chunks_whose_categories_together_outgrow_their_index_type(tmp_path, rng, ordered):
    kinds = [pd.Categorical([f"k{60 * file + row % 100}" for row in range(500)], ordered=ordered) for file in range(2)]
    tables = [pa.table({"kind": kind, "load": rng.normal(size=500)}) for kind in kinds]
    lake = write(tmp_path / "in", tables)
    kept = job(lake, tmp_path / "kept", keep="all")
    assert kept["kind"].to_pylist() == [*kinds[0], *kinds[1]]
    assert kept["anomaly_score"] == job(lake, tmp_path / "plain")["anomaly_score"]
    chunked, model = pa.concat_tables(tables), gpuanom.load(tmp_path / "kept" / "model.safetensors")
    assert kept["anomaly_score"] == job(chunked, tmp_path / "frame", model=model)["anomaly_score"]
    assert kept["anomaly_score"] == model.anomaly_score(chunked)


@pytest.mark.parametrize("option", ["by", "categorical"])
def test_folders_that_have_lost_their_zeros_are_refused(tmp_path, rng, option):
    tables = [pa.table({"load": rng.normal(shift, size=600)}) for shift in (0, 50)]
    old, new = (write(tmp_path / f"in{pad}", tables, [f"k={pad}{k}/a.parquet" for k in (7, 8)]) for pad in ("00", ""))
    with pytest.raises(InputError, match="'k' holds 7, which may stand for text"):
        scores_of(new, gpuanom.fit(old, params=FAST["params"], **{option: "k"}), tmp_path)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("option", ["by", "categorical"])
@pytest.mark.parametrize("dtype", [int, float])
def test_a_csv_file_that_has_lost_its_zeros_is_refused(tmp_path, rng, option, dtype):
    frame = pd.DataFrame({"code": ["12", "007", "008"] * 200, "load": rng.normal(size=600)})
    model = pickle.loads(pickle.dumps(gpuanom.fit(frame, params=FAST["params"], **{option: "code"})))
    with pytest.raises(InputError, match=r"a\.csv: Column 'code' holds 7(\.0)?, which may stand for text"):
        scores_of(as_csv(frame.astype({"code": dtype}), tmp_path / "a.csv"), model, tmp_path)
    stray = frame.assign(code=["7", *frame["code"][1:]])
    for own in (stray, frame[frame["code"] == "12"]):
        scores = scores_of(as_csv(own, tmp_path / "a.csv"), model, tmp_path)
        np.testing.assert_allclose(scores, model.anomaly_score(own))


def labelled(codes, rng, **columns):
    return pd.DataFrame({"code": np.resize(np.array(codes, object), 600), "load": rng.normal(size=600)} | columns)


@pytest.mark.parametrize(
    ("fitted", "later"),
    [
        (["1.0", "1.10", "2.0"], ["1.0", "1.1", "2.0"]),
        (["007", "12.0"], ["7.0", "12.0"]),
        (["007", "A1"], ["7", "A1"]),
        (["12345678901234567", "12"], ["1.2345678901234568e+16", "12.0"]),
        (["123456789012", "12"], ["1.23457E+11", "12"]),
    ],
)
def test_other_signs_of_a_rewritten_csv_file(tmp_path, rng, fitted, later):
    model = gpuanom.fit(labelled(fitted, rng), categorical="code")
    assert len(scores_of(as_csv(labelled(fitted, rng), tmp_path / "a.csv"), model, tmp_path)) == 600
    with pytest.raises(InputError, match="may stand for text"):
        scores_of(as_csv(labelled(later, rng), tmp_path / "a.csv"), model, tmp_path)


@pytest.mark.parametrize("later", [["A1"] * 299 + ["7"], ["010", "7"]])
def test_a_stray_number_or_one_beside_kept_zeros_is_an_unseen_label(tmp_path, rng, later):
    model, frame = gpuanom.fit(labelled(["007", "A1"], rng), categorical="code"), labelled(later, rng)
    scores = scores_of(as_csv(frame, tmp_path / "a.csv"), model, tmp_path)
    assert (scores[frame["code"] == "7"] > model.threshold).all()


def test_rows_that_where_leaves_out_may_have_lost_their_zeros(tmp_path, rng):
    (folder := tmp_path / "in").mkdir()
    for day, codes in enumerate((["007", "008"], ["7", "8"])):
        as_csv(labelled(codes, rng, day=day), folder / f"{day}.csv")
    model = gpuanom.fit(folder, categorical="code", where="day = 0")
    assert len(scores_of(folder, model, tmp_path, where="day = 0")) == 600


@pytest.mark.parametrize("option", ["by", "categorical"])
@pytest.mark.parametrize("fitted", [["01", "02", None], ["1", "2", "x"]])
def test_integers_that_were_written_as_floats_match_their_fitted_text(tmp_path, rng, option, fitted):
    model, later = gpuanom.fit(labelled(fitted, rng), **{option: "code"}), labelled([1.0, 2.0, None], rng)
    scores = scores_of(as_csv(later, tmp_path / "a.csv"), model, tmp_path)
    np.testing.assert_allclose(scores, model.anomaly_score(later.astype({"code": float})))


@pytest.mark.parametrize("form", ["only the keys", "no keys of texts"])
def test_earlier_forms_of_spellings_still_refuse_numbers(rng, form):
    frame = pd.DataFrame({"code": ["007", "008"] * 300, "load": rng.normal(size=600)})
    model = gpuanom.fit(frame, categorical="code")
    code, load = model.columns.schema
    (entry,) = json.loads(code.metadata[b"gpuanom.spellings"])
    earlier = {"only the keys": {"gpuanom.respelled": entry[1]}}.get(
        form, {"gpuanom.spellings": json.dumps([entry[:4]])}
    )
    old = replace(model, columns=replace(model.columns, schema=pa.schema([code.with_metadata(earlier), load])))
    assert old.anomaly_score(frame).equals(model.anomaly_score(frame))
    with pytest.raises(InputError, match="'code' holds 7"):
        old.anomaly_score(frame.astype({"code": int}))


@pytest.mark.parametrize("option", ["by", "categorical"])
@pytest.mark.parametrize("fitted", [("t", "f"), ("true", "FALSE"), (True, False)])
def test_every_spelling_of_booleans_matches_every_other(tmp_path, rng, option, fitted):
    def frame(yes, no):
        return pd.DataFrame({"ok": [yes, yes, no] * 200, "load": load})

    load = rng.normal(size=600) + np.tile([0, 0, 50], 200)
    model = pickle.loads(pickle.dumps(gpuanom.fit(frame(*fitted), params=FAST["params"], **{option: "ok"})))
    expected = model.anomaly_score(frame(*fitted))
    for later in (frame("t", "f"), frame("True", "false"), frame(True, False)):
        assert model.anomaly_score(later).equals(expected)
        assert model.anomaly_score(later.astype({"ok": "category"})).equals(expected)
        np.testing.assert_allclose(scores_of(as_csv(later, tmp_path / "a.csv"), model, tmp_path), expected)


def test_padded_and_signed_text_matches_a_fitted_integer(rng):
    frame = pd.DataFrame({"code": [7, 8] * 300, "load": rng.normal(size=600)})
    model = gpuanom.fit(frame, categorical="code")
    assert model.anomaly_score(frame.assign(code=[" 7", "+8"] * 300)).equals(model.anomaly_score(frame))


@pytest.mark.parametrize(("number", "dtype"), [(2**24 + 1, "f4"), (2**53 + 1, "f8"), (2**64 - 1, "u8")])
def test_a_long_label_is_refused_in_a_type_that_changes_it(rng, number, dtype):
    frame = pd.DataFrame({"code": [str(number), "12"] * 300, "load": rng.normal(size=600)})
    model = gpuanom.fit(frame, categorical="code")
    cause = "may stand for text" if dtype == "u8" else "a float that may stand for any of several whole numbers"
    with pytest.raises(InputError, match=cause):
        model.anomaly_score(frame.assign(code=np.array([number, 12] * 300, dtype)))


def test_any_spelling_matches_a_fitted_integer(rng):
    model = gpuanom.fit(pd.DataFrame({"code": [7, 8] * 300, "load": rng.normal(size=600)}), categorical="code")
    scores = model.anomaly_score(pd.DataFrame({"code": ["7", "007", "7.0", "+7", "7.5"], "load": 0.0}))
    assert scores[:4].nunique() == 1 and scores[4] > model.threshold > scores[0]


@pytest.mark.parametrize("option", ["by", "categorical"])
@pytest.mark.parametrize(
    ("values", "texts"),
    [([7, 8], ["007", "8.0"]), ([datetime.date(2024, 1, day) for day in (1, 2)], ["2024-01-01", "2024-01-02"])],
)
def test_text_in_a_struct_matches_the_values_that_were_fitted(rng, option, values, texts):
    def table(codes, name="code"):
        pumps = [{"site": {name: code}, "size": "big"} for code in codes] + [{"site": None, "size": "big"}, None]
        return pa.table({"pump": pumps * 200, "load": load})

    load = rng.normal(size=800) + np.tile([0, 50, 0, 0], 200)
    model = gpuanom.fit(table(values), **{option: "pump.site.code"})
    expected = model.anomaly_score(table(values))
    assert model.anomaly_score(table(texts)) == model.anomaly_score(table(texts, "CODE")) == expected
    assert [row["anomaly_score"] for row in model.score_rows(table(texts)[:4].to_pylist())] == expected[:4].to_pylist()


def test_a_huge_integer_in_another_row_does_not_hide_a_respelled_label(rng):
    model = gpuanom.fit(pd.DataFrame({"code": ["007", "008"] * 300, "load": rng.normal(size=600)}), categorical="code")
    with pytest.raises(InputError, match="'code' holds 7"):
        model.score_rows([{"code": 7, "load": 0}, {"code": 10**30, "load": 0}])


def test_nested_categories_that_together_outgrow_their_index_type(tmp_path, rng):
    def table(file):
        kinds = pa.array(pd.Categorical([f"k{file}-{row % 100}" for row in range(500)]))
        nested = {
            "pump": pa.StructArray.from_arrays([kinds], ["kind"]),
            "tags": pa.ListArray.from_arrays(range(501), kinds),
        }
        return pa.table(nested | {"load": rng.normal(size=500)})

    tables = [table(0), table(1)]
    kept, chunked = job(write(tmp_path / "in", tables), tmp_path / "kept", keep="all"), pa.concat_tables(tables)
    assert kept.select(["pump", "tags"]).to_pylist() == chunked.select(["pump", "tags"]).to_pylist()
    model = gpuanom.load(tmp_path / "kept" / "model.safetensors")
    assert "pump.kind" in model.features and kept["anomaly_score"] == model.anomaly_score(chunked)
    assert kept["anomaly_score"] == job(chunked, tmp_path / "frame", model=model)["anomaly_score"]


def test_one_row_does_not_change_how_another_is_read(rng):
    frame = readings("2024-03-01", "2024-03-09")
    days = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)]
    frame = frame.assign(dose=rng.choice([0.5, 1.5], len(frame)), lot=rng.choice(days, len(frame)))
    model = gpuanom.fit(frame, by="hour(ts)", categorical=["dose", "lot"])
    usual = {"ts": datetime.datetime(2024, 3, 5, 10), "load": 100, "dose": 1.5, "lot": days[0]}
    times = datetime.datetime(2024, 3, 5, 15, tzinfo=datetime.UTC), "2024-03-05T10:00:00", "2024-03-05T15:00:00Z"
    same = [usual, *(usual | {"ts": time} for time in times), usual | {"dose": "1.50", "lot": "2024-01-01"}]
    rows = [*same, usual | {"dose": "n/a", "lot": "unknown"}, usual | {"dose": True, "ts": None}]
    together = model.score_rows(rows)
    assert together == [model.score_rows([row])[0] for row in rows]
    assert together[: len(same)] == [together[0]] * len(same) and not together[0]["is_anomaly"]
    with pytest.raises(InputError, match="Unicode"):
        model.score_rows([usual | {"lot": "\ud800"}])


def test_keys_are_part_of_the_model_format():
    """Saved models hold these hashes. Changing one needs a new format version, or old categories become unseen."""
    values = [7, 0.1, "1.0", datetime.date(2024, 1, 2)]
    assert [keys_of(pa.array([value]))[0] for value in values] == [
        9648886400068060533,
        10504896131746088366,
        16382232718720263269,
        13494792611949197478,
    ]
