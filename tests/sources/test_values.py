"""Values come out as they were written, whatever their type and however the files are partitioned."""

import subprocess
import sys
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_text
from tests.jobs.lakes import FAST, job, trips, write
from tests.sources.reading import batches, column

ONE_ROW = pa.table({"x": [1.0]})


def partitioned(folder, texts):
    return write(folder, [ONE_ROW] * len(texts), [f"{index}/k={text}/a" for index, text in enumerate(texts)])


@pytest.mark.parametrize(
    "values",
    [
        ["01234", "98765"],
        ["1.10", "1.2"],
        ["1e3", "2"],
        ["0x10", "7"],
        ["+1", "-0"],
        ["1", "1.0"],
        ["12345678901234567890123", "1"],
        ["9007199254740993", "0.5"],
        [-1, 20],
        [0.5, 2.0],
        [True, False],
    ],
    ids=str,
)
def test_partition_values_do_not_change(values, tmp_path):
    assert repr(column(partitioned(tmp_path, values), "k")) == repr(values)


@pytest.mark.parametrize(
    ("where", "expected"),
    [("k = '02'", ["02"]), ("k = 2", ["02"]), ("k > 1", ["02", "10"]), ("k in (1, 10) and x = 1", ["01", "10"])],
)
def test_a_padded_key_compares_as_text_or_as_a_number(where, expected, tmp_path):
    assert column(partitioned(tmp_path, ["01", "02", "10"]), "k", where=where) == expected


def test_a_version_is_not_equal_to_a_shorter_one(tmp_path):
    with pytest.raises(InputError, match="No row matches"):
        column(partitioned(tmp_path, ["1.10", "1.2"]), "k", where="k = '1.1'")


@pytest.mark.parametrize("below", ["", "*.pq", "a.pq"])
def test_one_partition_folder_keeps_its_keys(below, tmp_path):
    folder = write(tmp_path / "run=7" / "lake" / "year=2024" / "zip=01234", [trips(50)], ["a.pq"])
    result = gpuanom.score(folder / below, tmp_path / "out", where="zip = '01234'", keep="year", **FAST)
    assert result.top.select(["source_file", "year", "zip"]).to_pylist()[0] == {
        "source_file": "a.pq",
        "year": 2024,
        "zip": "01234",
    }
    assert "run" not in result.top.column_names
    assert pq.read_table(result.scores)["year"].to_pylist() == [2024] * 50


@pytest.mark.parametrize("other", [pa.float16(), pa.float32(), pa.float64()], ids=str)
def test_a_decimal_keeps_its_digits_beside_floats(other, tmp_path):
    def beside_floats(text):
        prices = pa.array([Decimal(text)], pa.decimal128(30, 2)), pa.array([1.0]).cast(other)
        return column(write(tmp_path, [pa.table({"price": values}) for values in prices]), "price")

    assert beside_floats("1234567.89") == [1234567.89, 1.0]
    with pytest.raises(InputError, match=r"part-0.*'price'.*does not fit"):
        beside_floats("12345678901234567.89")


@pytest.mark.filterwarnings("ignore:.*(BDay|PeriodDtype):FutureWarning")
@pytest.mark.parametrize("frequency", ["Y", "Y-MAR", "Q", "Q-JAN", "2M", "W", "W-MON", "W-SAT", "B", "D", "min", "ns"])
def test_a_period_is_the_time_at_which_it_starts(frequency, tmp_path):
    periods = pd.PeriodIndex(["1961-02-03", None, "2024-11-29 10:20"], freq=frequency)
    pd.DataFrame({"p": periods}).to_parquet(tmp_path / "a")
    assert column(tmp_path, "p") == [None if pd.isna(start) else start for start in periods.to_timestamp()]
    assert len(column(tmp_path, "p", where="p > '2000-01-01'")) == 1


def test_a_period_is_the_same_where_pandas_has_not_registered_it(tmp_path):
    pd.DataFrame({"p": pd.PeriodIndex(["2024-03"], freq="M")}).to_parquet(tmp_path / "a")
    code = f"from tests.sources.reading import column; print(*column({str(tmp_path)!r}, 'p'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2024-03-01 00:00:00\n"


TEXT = pa.string_view()
ODD_COLUMNS = {
    "list": pa.array([["a"], None, ["b", None]], pa.list_(TEXT)),
    "list_view": pa.array([["a"], None, []], pa.list_view(TEXT)),
    "numbers": pa.array([[1], [2, 3], None], pa.large_list_view(pa.int8())),
    "fixed": pa.array([["a"], ["b"], ["c"]], pa.list_(TEXT, 1)),
    "struct": pa.array([{"a": [b"x"]}, None, {"a": None}], pa.struct({"a": pa.list_(pa.binary_view())})),
    "map": pa.array([[("a", "b")], None, []], pa.map_(TEXT, TEXT)),
    "json": pa.array(["1", None, "{}"], pa.json_(TEXT)),
    "coded": pa.array([{"a": "x"}, None, {"a": "y"}], pa.struct({"a": pa.dictionary(pa.int32(), pa.string())})),
}


def test_view_types_and_nested_dictionaries_are_filtered_kept_and_shown(tmp_path):
    write(tmp_path / "in", [pa.table({"x": [1.0, 2.0, 4.0]} | ODD_COLUMNS)])
    with pq.ParquetWriter(tmp_path / "in" / "two groups", pq.read_schema(tmp_path / "in" / "part-0.parquet")) as writer:
        for _ in range(2):
            writer.write_table(pq.read_table(tmp_path / "in" / "part-0.parquet"))
    scores = job(tmp_path / "in", tmp_path / "out", columns=["x"], keep="all", where="x > 0", report=True)
    top = pq.read_table(tmp_path / "out" / "top.parquet").sort_by([("source_file", "ascending"), ("x", "ascending")])
    for name, values in ODD_COLUMNS.items():
        assert scores[name].to_pylist() == values.to_pylist() * 3
        assert top[name].to_pylist()[:3] == values.to_pylist()


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), TEXT], ids=str)
@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_stored_dictionaries_are_read_as_such_and_other_features_untouched(kind, encoding, tmp_path):
    table = pa.table({"s": [{"a": "x", "b": 1}] * 3, "t": pa.array(["b", None, "a"], kind), "v": [[1.0], [], None]})
    options = {"use_dictionary": False, "column_encoding": {"t": encoding}} if encoding else {}
    [batch] = batches(write(tmp_path, [table], **options), ["s", "t", "v"])
    assert [values.to_pylist() for values in batch.features.columns] == [values.to_pylist() for values in table.columns]
    struct, text, vector = (values.type for values in batch.features.columns)
    assert pa.types.is_dictionary(text) == (not encoding) and is_text(text)
    assert (struct, vector) == (table["s"].type, table["v"].type)


def test_a_128_bit_integer_column_is_named(tmp_path):
    pl.DataFrame({"x": [1.0]}).with_columns(wide=pl.lit(1, pl.Int128), d=pl.lit(1, pl.Decimal(38, 0))).write_parquet(
        tmp_path / "a"
    )
    with pytest.raises(InputError, match="128-bit integers in column 'wide', which"):
        column(tmp_path, "x")
