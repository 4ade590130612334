import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuanom.findings.places import FileCounts, Places
from gpuanom.findings.triage import Kind, TopRow, group_rows
from gpuanom.model.profile import Profile
from gpuanom.model.reasons import Feature, Reason
from tests.findings.helpers import Page, by_row, job, readings, write

NAMES = [f"day={day}/part-{part}.parquet" for day in range(20) for part in range(10)]


def places(flagged, rows=10_000, missing=0, names=NAMES, gappy_columns=1):
    counts = (np.broadcast_to(own, len(names)) for own in (rows, flagged, missing))
    return Places(FileCounts(names, *counts), gappy_columns)


def named(suspects):
    return {place.name for place in suspects.places}


def test_each_kind_of_row_gets_its_hint(tmp_path, rng):
    columns = readings(rng, 20_000) | {"odd": rng.normal(size=20_000), "even": rng.normal(size=20_000)}
    columns["temp"][:60] = -9999
    columns["speed"][60] = 5000
    columns["level"][70:80], columns["volts"][70:80] = rng.normal(7, 0.1, 10), rng.normal(428, 0.4, 10)
    columns["odd"][90], columns["even"][90] = -6.5, 6.5
    result = job(tmp_path, columns, detector="knn", params={"n_neighbors": 80}, contamination=0.004, top=100)
    rows = by_row(result)
    assert {rows[at]["pattern"] for at in range(60)} == {"repeated temp = -9999"}
    assert rows[0]["hint"].startswith("possible measurement error: temp is exactly -9999 in 60 top rows")
    assert (rows[60]["pattern"], rows[60]["hint"][:24]) == ("extreme speed", "extreme value: speed is ")
    assert {rows[at]["hint"] for at in range(70, 80)} == {
        "recurring pattern: 10 of the top 100 rows have high level and high volts"
    }
    assert rows[90]["pattern"] is None and rows[90]["hint"].startswith("isolated: ")
    assert {row["hint"] for at, row in rows.items() if at > 90 and not row["is_anomaly"]} == {"not flagged"}
    text = Page(result).check().text
    assert "60 rows Possible measurement errors" in text and "high level and high volts 10 rows" in text
    assert "odd = -6.5 " in text.partition("a look of its own.")[2]


def test_a_large_value_that_repeats_is_not_called_an_error(tmp_path, rng):
    columns = readings(rng)
    columns["speed"][:10], columns["volts"][10:20] = 5133876, 0
    rows = by_row(job(tmp_path, columns))
    assert rows[0]["hint"].startswith("extreme value: speed") and "exceptional" in rows[0]["hint"]
    assert rows[10]["hint"].startswith("possible measurement error: volts is exactly 0 in 10 top rows")


def test_a_zero_that_is_ordinary_in_other_groups_is_no_placeholder(tmp_path, rng):
    minutes = np.where(np.arange(2000) % 2, rng.normal(40, 1, 2000), rng.integers(0, 3, 2000))
    minutes[1:11:2] = 0
    assert (
        by_row(job(tmp_path, {"odd": np.arange(2000) % 2, "minute": minutes}, by="odd"))[1]["pattern"]
        == "extreme minute"
    )


def test_scattered_values_of_a_category_are_one_pattern_and_a_frequent_one_is_named(tmp_path):
    services = [f"port{at}" for at in range(20)] + ["ftp"] * 12 + ["http", "smtp"] * 2000
    rows = by_row(job(tmp_path, {"service": services}))
    assert [rows[at]["pattern"] for at in range(32)] == ["rare service"] * 20 + ["service = ftp"] * 12


def test_a_negative_is_only_doubted_where_negatives_are_rare(tmp_path, rng):
    columns = readings(rng)
    columns["speed"][1], columns["level"][2] = -12, -6
    result = job(tmp_path, columns, detector="knn")
    rows = by_row(result)
    assert "rank high: speed 0.025% Possible" in Page(result).text
    assert rows[1]["pattern"] == "negative speed"
    assert "measurement" not in rows[2]["hint"]


@pytest.mark.parametrize(
    ("sentinel", "kind"),
    [(own, np.float32) for own in (-9999, 9999.9, -999.25, 65535, -32768)]
    + [(own, np.float64) for own in (-999999999, 99999.999)],
)
def test_a_sentinel_too_common_for_the_fence_is_known_by_its_look(rng, sentinel, kind):
    values = rng.normal(size=1000)
    values[:200] = sentinel
    feature = Feature("x", pa.float64(), Profile.of(values.astype(kind)[:, None]), 0)
    rows = [TopRow([Reason.of_number(feature, float(kind(sentinel)), 1)], 0, True)] * 3
    (group,) = group_rows(rows, places(1))
    assert (group.kind, group.title) == (Kind.MEASUREMENT, f"repeated x = {sentinel}")


@pytest.mark.parametrize("detector", ["iforest", "lof"])
def test_clean_data_raises_no_alarm(tmp_path, rng, detector):
    for day in range(12):
        write(tmp_path / "in" / f"day={day}" / "a.parquet", readings(rng, 1000) | {"code": rng.poisson(0.1, 1000)})
    hints = job(tmp_path, detector=detector).top["hint"].to_pylist()
    assert not [hint for hint in hints if hint.startswith("possible")]


def test_a_partition_in_other_units_and_one_that_lost_a_column(tmp_path, rng):
    for day in range(20):
        columns = readings(rng, 100 if day == 7 else 1000)
        columns["volts"] *= 1000 if day == 7 else 1
        columns["level"] += np.nan if day == 3 else 0
        write(tmp_path / "in" / f"day={'__HIVE_DEFAULT_PARTITION__' if day == 3 else day}" / "a.parquet", columns)
    result = job(tmp_path)
    first = result.top.to_pylist()[0]
    assert first["pattern"] == "from day=7"
    assert first["hint"].startswith("possible processing artefact: 100% of the 100 rows of day=7 are flagged, against")
    assert "missing values per row in day=(null): 1, against 0 elsewhere" in Page(result).check().text


def test_gaps_in_a_file_only_account_for_rows_that_stand_out_by_a_gap():
    feature = Feature("x", pa.float64(), Profile.of(np.linspace(-1, 1, 100)[:, None]), 0)
    rows = [TopRow([Reason.of_number(feature, value, 1)], 1, True) for value in (np.nan, 500.0)]
    groups = group_rows(rows, places(100, missing=[0, 10_000], names=["a", "b"]))
    assert [group.title for group in groups] == ["from b", "extreme x"]


def test_a_group_that_fills_the_top_rows_is_pointed_out(tmp_path, rng):
    columns = readings(rng)
    columns["temp"][:30] = -9999
    assert "repeated temp = -9999, fills 20 of the top 20 rows" in Page(job(tmp_path, columns, top=20)).text
    assert "may hide others" not in Page(job(tmp_path, columns)).text


@pytest.mark.parametrize(
    ("spoiled", "expected"),
    [
        ([34], {"day=3/part-4.parquet"}),
        (range(30, 40), {"day=3"}),
        ([*range(30, 40), 77], {"day=3", "day=7/part-7.parquet"}),
        (range(60), {f"day={day}" for day in range(6)}),
    ],
)
def test_the_place_named_is_as_large_as_the_fault(rng, spoiled, expected):
    flagged = rng.binomial(10_000, 0.01, len(NAMES))
    flagged[list(spoiled)] = 9000
    suspects = places(flagged).with_many_flagged
    assert named(suspects) == expected
    assert np.flatnonzero(suspects.of_file >= 0).tolist() == list(spoiled)


def test_one_bad_file_of_two_stands_out():
    assert named(places([10, 900], names=["a", "b"]).with_many_flagged) == {"b"}


def test_a_lost_column_stands_out_where_gaps_are_common():
    missing = np.full(len(NAMES), 20_000)
    missing[5] += 10_000
    assert named(places(100, missing=missing, gappy_columns=6).with_many_missing) == {NAMES[5]}


@given(st.integers(0, 1000), st.sampled_from([1, 5, 50, 5000]), st.sampled_from([0.0001, 0.01, 0.2]))
def test_luck_alone_marks_no_place(seed, size, rate):
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 2 * size, len(NAMES))
    found = places(rng.binomial(rows, rate), rows, 6 * rng.binomial(rows, rate), gappy_columns=6)
    assert not found.with_many_flagged.places and not found.with_many_missing.places


@given(st.lists(st.tuples(st.lists(st.integers(0, 4), max_size=3, unique=True), st.booleans()), max_size=40))
def test_groups_divide_the_flagged_rows_and_describe_them(drawn):
    profile = Profile.of(np.linspace(-1, 1, 100)[:, None].repeat(5, axis=1))
    features = [Feature(f"x{at}", pa.float64(), profile, at) for at in range(5)]
    rows = [TopRow([Reason.of_number(features[at], 2.0, 1) for at in own], 0, flag) for own, flag in drawn]
    groups = group_rows(rows, places(1))
    assert sorted(at for group in groups for at in group.rows) == [
        at for at, (own, flag) in enumerate(drawn) if own and flag
    ]
    for group in groups:
        if group.kind is not Kind.ISOLATED:
            titled = {int(trait[-1]) for trait in group.title.split(" and ")}
            assert len(group.rows) >= 3 and all(drawn[at][0][0] in titled <= set(drawn[at][0]) for at in group.rows)
