import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom.cli.summary import show_job
from gpuanom.core.text import number, percent
from gpuanom.device import CPU
from gpuanom.model.catalog import DETECTORS
from gpuanom.model.columns import Columns
from gpuanom.model.fields import Field
from gpuanom.model.profile import Profile
from gpuanom.model.reasons import Feature, Reason, leading_reasons, number_features
from tests.data import TAXI, needs_real_data
from tests.findings.helpers import by_row, job, readings, write


def feature(values, kind=None):
    return Feature("x", kind or pa.float64(), Profile.of(np.asarray(values, float)[:, None]), 0)


@pytest.mark.parametrize("detector", DETECTORS)
def test_the_spoiled_column_is_the_first_reason_and_infinities_rank_first(tmp_path, rng, detector):
    columns = readings(rng)
    columns["speed"][5], columns["volts"][6], columns["temp"][7], columns["level"][8] = 1234.5, 120, np.inf, -np.inf
    result = job(tmp_path, columns, detector=detector)
    rows = by_row(result)
    assert result.top["source_row"].to_pylist()[:2] == [7, 8]
    assert rows[7]["reasons"].startswith("temp = +inf (infinite, usually ")
    assert rows[8]["reasons"].startswith("level = -inf (infinite, usually ")
    assert rows[8]["pattern"] == "infinite level"
    assert rows[5]["reasons"].startswith("speed = 1234.5 (usually 2.")
    assert rows[6]["reasons"].startswith("volts = 120 (usually 38")
    assert max(row["reasons"].count(";") for row in rows.values()) <= 2


def test_rows_that_share_a_sentinel_are_explained_by_it(tmp_path, rng):
    columns = readings(rng)
    columns["temp"][:30] = -9999
    top = job(tmp_path, columns, detector="kde", top=20).top.to_pylist()
    assert all(row["reasons"].startswith("temp = -9999 ") for row in top if row["source_row"] < 30)
    assert any(row["source_row"] < 30 for row in top)


def test_the_terminal_shows_the_first_row_of_each_group(tmp_path, rng, capsys):
    columns = readings(rng)
    columns["temp"][:10], columns["speed"][10] = -9999, 400
    show_job(job(tmp_path, columns))
    printed = capsys.readouterr().out
    assert printed.count("temp = -9999 (usually ") == 1 and "possible measurement error; 9 more like it" in printed
    assert " 11. speed = 400 (usually " in printed


def test_a_client_without_a_gpu_explains_for_workers_with_one(tmp_path, rng):
    model, chunk = job(tmp_path, readings(rng, 500), detector="knn").model, pa.record_batch(readings(rng, 5))
    expected = str([list(map(str, row)) for row in model.reasons(chunk)])
    model.detector.set_params(algorithm="cuml")
    assert str([list(map(str, row)) for row in model.reasons(chunk)]) == expected


def test_reasons_name_the_columns_under_pca(tmp_path, rng):
    columns = readings(rng)
    columns["volts"][6] = 120
    assert by_row(job(tmp_path, columns, detector="knn", pca=3))[6]["reasons"].startswith("volts = 120 ")


def test_reasons_use_the_spelling_of_the_scored_table(tmp_path, rng):
    model = gpuanom.fit(write(tmp_path / "old.parquet", {"RANK": rng.normal(size=500), "b": rng.normal(size=500)}))
    top = job(tmp_path, {"B": [0.0, 0.1], "rank": [0.0, 77.0]}, model=model).top
    assert top["reasons"][0].as_py().startswith("rank = 77 ")
    assert (top["rank"].to_pylist(), top["input_rank"].to_pylist()) == ([1, 2], [77, 0])


def test_reasons_are_in_each_type_s_own_units(tmp_path, rng):
    count, start = 3000, 1_700_000_000
    seconds, waits, cents = (rng.integers(low, low + 1000, count) for low in (start, 1000, 100))
    seconds[1], waits[2], cents[3] = 86400, 7_200_000, 9_999_912
    columns = {
        "at": pa.array(seconds * 1000, pa.timestamp("ms", "Asia/Tokyo")),
        "wait": pa.array(waits, pa.duration("ms")),
        "price": pa.array([Decimal(int(value)) / 100 for value in cents], pa.decimal128(9, 2)),
        "failed": np.arange(count) % 100 == 4,
    }
    rows = by_row(job(tmp_path, columns, columns=list(columns)))
    assert rows[1]["reasons"].startswith("at = 1970-01-02 00:00:00 UTC (usually 2023-11-14 22:13:2")
    assert rows[1]["at"] == datetime.datetime(1970, 1, 2, tzinfo=datetime.UTC)
    assert rows[2]["reasons"].startswith("wait = 7200 s (usually 1 s to 2 s)")
    assert rows[3]["reasons"].startswith("price = 99999.12 (usually 1")
    assert rows[4]["reasons"].startswith("failed = true (1% of rows)")


def test_a_common_sentinel_is_not_called_usual(rng):
    values = rng.uniform(10, 30, 20_000)
    values[:100] = -9999
    assert feature(values).usual == "10 to 30"


def test_a_narrow_range_far_from_zero_keeps_its_digits():
    assert feature(np.linspace(40.70123, 40.70987, 100)).usual == "40.7012 to 40.7099"


def test_a_value_inside_the_usual_range_says_how_rare_it_is():
    column = feature([1.5] * 975 + [2.5] * 25 + [np.nan] * 1000)
    assert Reason.of_number(column, 2.5, 1).context == "top 2.5%, usually 1.5 to 2.5"
    assert Reason.of_number(column, 1.5, 1).context == "usually 1.5 to 2.5"


def test_a_code_is_neither_high_nor_low():
    column = feature([1] * 975 + [2] * 25)
    known, unknown = (Reason.of_number(column, value, 1) for value in (2.0, 50.0))
    assert (str(known), known.trait) == ("x = 2 (2.5% of rows)", "x = 2")
    assert (str(unknown), unknown.trait) == ("x = 50 (usually 1 to 2)", "high x")


def test_a_group_s_range_holds_only_values_that_the_column_can(rng):
    assert feature(rng.integers(0, 5000, 1000)).span(1725.99995, 1726.00002) == "1726"
    assert feature(rng.lognormal(size=1000)).span(-0.5, 2.25) == "0 to 2.25"
    assert feature(rng.integers(0, 11, 1000) / 10).span(0.2, 0.4) == "0.2 to 0.4"
    assert feature([0] * 9 + [0.25, 0.4] + [10] * 20 + [30] * 9).span(0.25, 0.4) == "0.25 to 0.4"
    assert feature([0, 1] * 50, pa.bool_()).span(-0.2, 2.6) == "false to true"


def test_a_value_has_the_digits_that_tell_it_from_its_range():
    reason = Reason.of_number(feature([0, 200_000]), 123456.4567891, 1)
    reason.compare(123456.269, 123456.3, 123456.331, (1, 1), "")
    assert (reason.text, feature([0, 1]).exactly(99999.999)) == ("123456.46", "99999.999")
    singles = [feature([0, 1], pa.float32()).exactly(float(np.float32(own))) for own in (300000.3, 99999.99, 0.1)]
    assert singles == ["300000.3", "99999.99", "0.1"]


def test_a_number_in_a_column_of_booleans_is_written_as_a_number():
    assert str(Reason.of_number(feature([0, 1] * 50, pa.bool_()), -9999.0, 1)) == "x = -9999 (usually false to true)"


def test_shares_count_the_fitted_rows_that_lack_every_feature(rng):
    is_empty, kinds = np.arange(1000) >= 700, np.where(np.arange(1000) < 4, "rare", "usual")
    table = pa.table({"x": pa.array(rng.normal(size=1000), mask=is_empty), "kind": pa.array(kinds, mask=is_empty)})
    rows = gpuanom.fit(table, contamination=0.1).score_rows([{"x": None, "kind": "usual"}, {"x": 0, "kind": "rare"}])
    assert [row["reasons"] for row in rows] == [
        ["x is missing (missing in 30% of rows)"],
        ["kind = rare (0.4% of rows)"],
    ]


@given(st.lists(st.floats(), min_size=1, max_size=30), st.floats())
def test_any_column_can_describe_any_value(values, value):
    reason = Reason.of_number(feature(values), value, 1)
    assert str(reason).startswith("x ") and "nan" not in str(reason)


@given(st.lists(st.floats(-5, 5), min_size=6, max_size=6))
def test_reasons_are_the_largest_positive_contributions(contributions):
    names, profile = [f"x{at}" for at in range(6)], Profile.of(np.eye(6))
    columns, chunk = Columns(tuple(Field(name, (name,)) for name in names)), pa.record_batch([[0.0]] * 6, names)
    features = number_features(columns, profile, chunk.schema, names)
    rows = columns.encode([chunk], CPU)
    (reasons,) = leading_reasons(np.array([contributions]), chunk, rows, columns, features, names)
    given_ = [contributions[reason.index] for reason in reasons]
    assert given_ == pytest.approx(sorted(contributions, reverse=True)[: len(reasons)], abs=1e-3)
    assert len(reasons) <= 3 and all(value > 0 for value in given_)
    assert reasons or max(contributions) < 1e-300


@given(st.floats(allow_nan=False, min_value=-1e308, max_value=1e308))
def test_a_written_number_reads_back(value):
    assert float(number(value)) == pytest.approx(value, rel=1e-5, abs=1e-320)


def test_numbers_keep_whole_digits():
    assert [number(value) for value in (120098.84, 2147483647, -0.0, 1e200)] == ["120099", "2147483647", "0", "1e+200"]
    assert [percent(share) for share in (0, 0.00123, 0.996, 1)] == ["0%", "0.12%", "99.6%", "100%"]


@needs_real_data
def test_the_taxi_table_s_longest_trip(tmp_path):
    first = gpuanom.score(TAXI, tmp_path / "out").top.to_pylist()[0]
    assert first["reasons"].startswith("trip_distance = 120098.84 (usually 0 to 2")
    assert first["hint"].startswith("extreme value: trip_distance")
