"""Whatever the input's folders are called, every reader gets back what the job wrote."""

import dask.dataframe as dd
import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import gpuanom
from tests.jobs.lakes import trips, write

READERS = {
    "pandas": pd.read_parquet,
    "polars": lambda path: pl.read_parquet(path).to_pandas(),
    "duckdb": lambda path: duckdb.sql(f"from '{path}/**/*.parquet'").df(),
    "dask": lambda path: dd.read_parquet(path).compute(scheduler="sync"),
}
# The input's two folders, the values that readers must find for each, and the output's two folders.
LAKES = [
    ("y=2022/z=a%2Fb y=2023/z=7", {"y": ["2022", "2023"], "z": ["a/b", "7"]}, "y=2022/z=a%2Fb y=2023/z=7"),
    ("d=2023-01-31 d=2023-02-01", {"d": ["2023-01-31", "2023-02-01"]}, "d=2023-01-31 d=2023-02-01"),
    ("_raw .b/_c", {}, "raw b/c"),
    ("a/b/c [d]*", {}, "a/b/c -d--"),
    (". part-000000.parquet", {}, ". part-000000-parquet"),
    ("is_anomaly=a is_anomaly=b", {"input_is_anomaly": ["a", "b"]}, "is_anomaly-a is_anomaly-b"),
    ("Source_Row=1 Source_Row=2", {"input_Source_Row": ["1", "2"]}, "Source_Row-1 Source_Row-2"),
    ("_k=1 _k=2", {"_k": ["1", "2"]}, "k-1 k-2"),
    ("k=1 k=2/j=x", {"k": ["1", "2"], "j": [None, "x"]}, "k=1 k=2/j-x"),
    ("k=1/deep k=2", {"k": ["1", "2"]}, "k=1/deep k=2"),
    ("a=1/b=2 b=3/a=4", {"a": ["1", "4"], "b": ["2", "3"]}, "a-1/b-2 b-3/a-4"),
    ("k=a k=__HIVE_DEFAULT_PARTITION__", {"k": ["a", None]}, "k-a k-__HIVE_DEFAULT_PARTITION__"),
    ("k=a k=NULL", {"k": ["a", "NULL"]}, "k-a k-NULL"),
    ("k=007 k=7", {"k": ["007", "7"]}, "k-007 k-7"),
    (
        "zip=01234/v=1.10 zip=98765/v=1.2",
        {"zip": ["01234", "98765"], "v": ["1.10", "1.2"]},
        "zip-01234/v-1.10 zip-98765/v-1.2",
    ),
    ("driver=ann driver=bo", {"driver": ["ann", "bo"]}, "driver=ann driver=bo"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gpuanom.fit(write(tmp_path_factory.mktemp("in"), [trips().drop("driver")]), params={"n_estimators": 10})


@pytest.mark.parametrize(("folders", "keys", "output_folders"), LAKES, ids=[lake[0] for lake in LAKES])
def test_readers_find_what_was_written(folders, keys, output_folders, model, tmp_path):
    names = [f"{folder}/{n}.parquet" for n, folder in enumerate(folders.split())]
    tables = [table.filter(table["driver"].to_numpy() == name) for table, name in [(trips(), "ann"), (trips(), "bo")]]
    lake = write(tmp_path / "in", tables, names)
    result = gpuanom.score(
        [lake / name for name in names] + [write(lake, [tables[0][:0]]) / "part-0.parquet"],
        tmp_path / "out", model=model, keep=["driver", "fare"], report=False,
    )  # fmt: skip
    parts = sorted((tmp_path / "out" / "scores").rglob("part-*.parquet"), key=lambda path: path.name)
    assert {str(part.parent.relative_to(result.scores)) for part in parts} == set(output_folders.split())
    written = pd.concat(pq.ParquetFile(part).read().to_pandas() for part in parts)
    written = written.sort_values(["source_file", "source_row"])
    for reader, read in READERS.items():
        found = read(result.scores).sort_values(["source_file", "source_row"])
        assert set(found) == {*written, *keys}, reader
        for column in set(written) - set(keys):
            assert found[column].tolist() == written[column].tolist(), (reader, column)
        for key, values in keys.items():
            texts = [None if pd.isna(v) else str(v).removesuffix(" 00:00:00") for v in found[key]]
            assert texts == [values[int(name[-9])] for name in found.source_file], (reader, key)


def test_a_key_above_the_input_can_be_kept(model, tmp_path):
    lake = write(tmp_path / "in", [trips()], ["zip=01234/month=07/a.parquet"])
    result = gpuanom.score(lake / "zip=01234", tmp_path / "out", model=model, keep="zip", where="month = 7")
    for reader, read in READERS.items():
        found = read(result.scores)
        assert set(found["zip"]) == {"01234"} and set(map(int, found["month"])) == {7}, reader
