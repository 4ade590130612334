"""Files from different writers score as one table does."""

import datetime
import re
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom.errors import InputError
from gpuanom.inputs.uuids import uuids_as_bytes, uuids_as_text
from tests.jobs.lakes import FAST, changed, job, write

N = 1200
RNG = np.random.default_rng(0)
KINDS = RNG.integers(0, 4, N)
LOAD = 20 * KINDS + RNG.normal(size=N)
TIMES = pa.array(pd.date_range("2024-01-01", periods=N, freq="h", tz="America/New_York", unit="us"))
TIMED = pa.table({"ts": TIMES, "load": np.arange(N) % 24 + RNG.normal(size=N)})
DAYS = pa.array([datetime.date(2024, 1, 1 + kind) for kind in KINDS])
NOONS = pc.add(DAYS.cast(pa.timestamp("ms")), datetime.timedelta(hours=12))
IDS = pa.array([uuid.UUID(int=0xABCDEF * (int(kind) + 1) << 70) for kind in KINDS], pa.uuid())
ID_TEXTS = pa.array([str(own) for own in IDS.to_pylist()])
WORDS = pa.array(np.where(np.arange(N) == 5, "tripped", np.array(["ok", "idle"])[KINDS % 2]))


def halves(first, second):
    return [first[: N // 2], second[N // 2 :]]


def in_zone(zone):
    return changed(TIMED, ts=TIMES.cast(pa.timestamp("us", zone)))


def without_keys(reasons):
    return [re.sub(r"key = [^;]*", "", own) for own in reasons]


def as_struct(**fields):
    return pa.table({"s": pa.StructArray.from_arrays(list(fields.values()), list(fields))})


@pytest.fixture
def scored(tmp_path):
    """A job's output for some tables, each in a file of its own."""
    folders = (tmp_path / str(index) for index in range(100))

    def run(tables, size=None, **options):
        folder = next(folders)
        return job(write(folder / "in", tables, row_group_size=size), folder / "out", **options)

    return run


@pytest.mark.parametrize("zones", [("America/New_York", "UTC"), ("UTC", "America/New_York")])
@pytest.mark.parametrize(
    "options",
    [{"by": "hour(ts)"}, {"where": "ts >= '2024-02-01' and ts < '2024-02-03'"}, {"where": "ts < '2024-01-03'"}],
)
def test_times_in_utc_take_the_zone_of_the_other_files(zones, options, scored):
    size = 4 if "where" in options else None  # The five hours between the zones then span whole row groups.
    got = scored(halves(*map(in_zone, zones)), size, keep="ts", **options)
    assert got == scored(halves(TIMED, TIMED), keep="ts", **options)


def test_times_inside_a_struct_take_it_too(scored):
    local, utc = (as_struct(ts=own["ts"].chunk(0), load=own["load"].chunk(0)) for own in (TIMED, in_zone("UTC")))
    assert scored(halves(local, utc), by="hour(s.ts)") == scored(halves(local, local), by="hour(s.ts)")


def test_several_local_zones_keep_their_clocks_and_leave_utc_unclear(scored):
    clocks = pc.local_timestamp(TIMES)
    tokyo = changed(TIMED, ts=pc.assume_timezone(clocks, "Asia/Tokyo"))
    assert scored(halves(TIMED, tokyo), by="hour(ts)") == scored(halves(TIMED, TIMED), by="hour(ts)")
    three = [TIMED, tokyo, in_zone("UTC")]
    for options in ({"by": "hour(ts)"}, {"where": "ts > '2024-01-05'"}):
        with pytest.raises(InputError, match=r"'ts' is in UTC in some files.*America/New_York and Asia/Tokyo"):
            scored(three, **options)
    assert len(scored(three, where="ts > '2023-01-01 00:00:00Z'")) == 3 * N


@pytest.mark.parametrize("fitted", [[None], ["Asia/Tokyo"], ["UTC"], ["+09:00"], [None, "Asia/Tokyo", "UTC"]])
def test_other_files_do_not_change_a_saved_models_scores(fitted, scored, tmp_path):
    model = gpuanom.fit(write(tmp_path / "fitted", list(map(in_zone, fitted))), by="hour(ts)")
    beside = scored([in_zone("UTC"), in_zone("Asia/Tokyo")], model=model)
    assert beside["anomaly_score"][:N] == model.anomaly_score(in_zone("UTC"))
    assert model.groups.keys[0].zone == fitted[len(fitted) // 2]


def test_reasons_read_a_time_without_a_zone_as_scoring_does(tmp_path):
    model, local = gpuanom.fit(TIMED, by="hour(ts)"), changed(TIMED, ts=pc.local_timestamp(TIMES))
    mixed, plain = (
        gpuanom.score(write(tmp_path / name, tables), tmp_path / f"{name} out", model=model).top
        for name, tables in {"mixed": halves(local, in_zone("UTC")), "plain": halves(TIMED, TIMED)}.items()
    )
    assert mixed.select(["reasons", "hint"]) == plain.select(["reasons", "hint"])


def test_where_does_not_go_by_two_clocks_under_a_model_without_a_zone(scored):
    model, tables = gpuanom.fit(in_zone(None), by="hour(ts)"), [TIMED, in_zone("UTC")]
    with pytest.raises(InputError, match="local time in `where` is not certain"):
        scored(tables, model=model, where="ts < '2024-01-02'")
    assert len(scored(tables, model=model, where="ts < '2024-01-02 00:00:00-05:00'")) == 2 * 24


def test_bytes_beside_another_type_do_not_stop_a_job(tmp_path):
    tables = [pa.table({"load": LOAD, "extra": own}) for own in (DAYS, pa.repeat(b"\xff", N))]
    top = gpuanom.score(write(tmp_path / "in", tables), tmp_path / "out", **FAST).top
    assert {"0xff", "2024-01-01"} <= set(top["extra"].to_pylist())


@pytest.mark.parametrize("rows", [0, 5])
def test_a_file_without_times_has_no_say_in_the_zone(rows, scored):
    empty = changed(TIMED[:rows], ts=pa.nulls(rows, pa.timestamp("us", "Asia/Tokyo")))
    assert len(scored([in_zone("UTC"), empty], where="ts < '2024-01-02'")) == 24 - 5  # from 05:00


@pytest.mark.parametrize("options", [{"by": "hour(ts)"}, {"columns": ["ts", "load"]}])
def test_times_without_a_zone_beside_utc_are_in_utc(options, scored):
    utc = in_zone("UTC")
    assert scored(halves(in_zone(None), utc), keep="ts", **options) == scored(halves(utc, utc), keep="ts", **options)


def test_sparks_timestamps_are_instants(tmp_path):
    table = TIMED.append_column("s", as_struct(ts=TIMES)["s"])
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.version": "4.0.0"})
    for key in ("hour(ts)", "hour(s.ts)"):
        model = gpuanom.fit(table, by=key)
        scores = job(tmp_path / "a.parquet", tmp_path / key, model=model, keep="ts")
        assert scores["anomaly_score"] == model.anomaly_score(table) and scores["ts"] == in_zone("UTC")["ts"]


SAME_LABELS = {
    "dates and midnights": (DAYS, DAYS.cast(pa.timestamp("ms"))),
    "dates and text": (DAYS, DAYS.cast(pa.string())),
    "text and midnights": (DAYS.cast(pa.string()), DAYS.cast(pa.timestamp("ns"))),
    "text and JSON's midnights": (DAYS.cast(pa.string()), pa.array([f"{day}T00:00:00.000" for day in DAYS])),
    "integers and pandas' text": (pa.array(KINDS), pa.array(KINDS.astype(float).astype(str))),
    "dates and midnights in UTC": (DAYS, DAYS.cast(pa.timestamp("ms", "UTC"))),
    "dates and local midnights": (DAYS, pc.assume_timezone(DAYS.cast(pa.timestamp("ms")), "Asia/Tokyo")),
    "ISO text and times": (pa.array([f"{own.as_py():%FT%T}.0" for own in NOONS]), NOONS),
    "letters and booleans": (pa.array(np.where(KINDS < 2, "t", "f")), pa.array(KINDS < 2)),
    "bands of integers and of floats": tuple(
        pa.array([f"({own(k)}, {own(k + 1)}]" for k in KINDS]) for own in (int, float)
    ),
    "text and Polars' UUIDs": (ID_TEXTS, IDS.storage.cast(pa.large_binary())),
    "Polars' UUIDs and text": (IDS.storage.cast(pa.large_binary()), ID_TEXTS),
    "UUIDs and text": (IDS, ID_TEXTS),
    "UUIDs and Polars' UUIDs": (IDS, IDS.storage.cast(pa.large_binary())),
    "text and UUIDs": (ID_TEXTS, IDS),
    "capitals and UUIDs": (pc.ascii_upper(ID_TEXTS), IDS),
}


@pytest.mark.parametrize("option", ["by", "categorical"])
@pytest.mark.parametrize("name", SAME_LABELS)
def test_a_label_is_the_same_in_either_type(name, option, scored, tmp_path):
    first, second = (pa.table({"key": own, "load": LOAD}) for own in SAME_LABELS[name])
    model = gpuanom.fit(first, **{option: "key"}, params=FAST["params"])
    expected = model.anomaly_score(first)
    assert model.anomaly_score(second) == expected
    assert scored(halves(first, second), keep="key", **{option: "key"})["anomaly_score"] == expected
    top = pq.read_table(tmp_path / "0" / "out" / "top.parquet")
    rows = top["source_row"].to_numpy() + N // 2 * (top["source_file"].to_numpy() == "part-1.parquet")
    reasons = ["; ".join(map(str, own)) for own in model.reasons(first.take(rows).to_batches()[0])]
    assert without_keys(top["reasons"].to_pylist()) == without_keys(reasons)
    assert [row["anomaly_score"] for row in model.score_rows(second[:5].to_pylist())] == expected[:5].to_pylist()


def test_the_verdict_quotes_a_value_that_is_new(tmp_path):
    model, new = gpuanom.fit(pa.table({"key": ID_TEXTS, "load": LOAD})), uuid.UUID(int=5)
    keys = pa.concat_arrays([IDS[:-200], pa.array([new] * 200, pa.uuid())])
    later = pa.table({"key": keys, "load": np.append(1e9, LOAD[1:])})  # The top row has a fitted key.
    assert any(str(new) in check["message"] for check in gpuanom.score(later, tmp_path, model=model).checks)


def test_where_finds_a_uuid(scored):
    found = scored([pa.table({"key": IDS, "load": LOAD})], where=f"key = '{str(ID_TEXTS[0]).upper()}'")
    assert found["source_row"].to_pylist() == np.flatnonzero(KINDS[0] == KINDS).tolist()


@given(st.lists(st.none() | st.uuids(), max_size=8), st.integers(0, 3))
def test_uuids_are_spelled_as_python_spells_them(values, start):
    texts = uuids_as_text(pa.array([own and own.bytes for own in values], pa.uuid())[start:])
    assert texts.to_pylist() == [own and str(own) for own in values[start:]]
    stored = uuids_as_bytes(pa.concat_arrays([texts, pa.array(["other"], texts.type)]))
    assert stored.to_pylist() == [own and own.bytes for own in values[start:]] + [b"other"]


@pytest.mark.parametrize("kind", [pa.int64(), pa.decimal128(38)])
@pytest.mark.parametrize("option", ["by", "categorical"])
def test_a_float_cannot_stand_for_a_long_integer_key(kind, option, tmp_path):
    ids = pa.array(2**60 + KINDS)
    exact, rounded = (pa.table({"device": ids.cast(own, safe=False), "load": LOAD}) for own in (kind, pa.float64()))
    model = gpuanom.fit(exact, **{option: "device"})
    with pytest.raises(InputError, match=r"'device' holds .* a float that may stand for"):
        model.predict(rounded)
    with pytest.raises(InputError, match=r"'device' holds .* a float that may stand for"):
        gpuanom.fit(write(tmp_path, [exact, rounded]), **{option: "device"})


def test_a_float_that_holds_an_integer_key_exactly_matches_it(tmp_path):
    frame = pd.DataFrame({"device": 123_456_789_012 + KINDS, "load": LOAD})
    model = gpuanom.fit(frame, by="device")
    frame.astype(float).to_csv(tmp_path / "a.csv", index=False)
    scores = job(tmp_path / "a.csv", tmp_path / "out", model=model)["anomaly_score"]
    assert scores.to_pylist() == model.anomaly_score(frame).tolist()


@pytest.mark.parametrize("empty", [pa.nulls(N, pa.float64()), pa.repeat(np.nan, N), pa.nulls(N, pa.int32())])
@pytest.mark.parametrize("make", [lambda **columns: pa.table(columns), as_struct])
def test_an_empty_column_of_any_type_is_missing_text(make, empty, scored):
    full, blank = make(load=LOAD, status=WORDS), make(load=LOAD, status=pa.nulls(N, pa.string()))
    got = scored(halves(full, make(load=LOAD, status=empty)), keep="all")
    assert got == scored(halves(full, blank), keep="all") and got["is_anomaly"][5].as_py()


def test_a_structs_field_may_change_case(scored):
    lower, upper = as_struct(load=LOAD, status=WORDS), as_struct(Status=WORDS, LOAD=LOAD)
    assert scored(halves(lower, upper), keep="all") == scored(halves(lower, lower), keep="all")


def test_a_field_that_a_file_lacks_is_treated_as_a_column_is(scored, tmp_path):
    older = as_struct(load=LOAD)
    assert scored(halves(older, as_struct(load=LOAD, status=WORDS))) == scored(halves(older, older))
    with pytest.raises(InputError, match=r"part-0.parquet has no column 's\.heat'"):
        scored(halves(older, as_struct(load=LOAD, heat=LOAD)))
    with pytest.raises(InputError, match=r"part-1.parquet: Column 's\.load' holds the text"):
        scored(halves(older, as_struct(load=WORDS)))


def test_pandas_bands_are_categories(tmp_path):
    frame = pd.DataFrame({"band": pd.cut(LOAD, 4), "load": LOAD})
    result = gpuanom.score(frame, tmp_path, by="band", keep="all", **FAST)
    scores = pq.read_table(result.scores)
    assert scores["band"].to_pylist() == frame.band.astype(str).tolist()
    assert scores["anomaly_score"].to_pylist() == result.model.anomaly_score(frame).tolist()
    for option in ("by", "categorical"):
        with pytest.raises(InputError, match="band"):
            gpuanom.fit(frame.astype({"band": "interval"}), **{option: "band"})
