from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuanom.errors import InputError
from gpuanom.sources.dataset import open_dataset
from gpuanom.sources.reading import Reader
from tests.jobs.lakes import job, thirds, trips, write

N = 120
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "row": np.arange(N),
        "x": np.where(RNG.random(N) < 0.2, np.nan, np.sort(RNG.integers(0, 10, N))),
        "small f": (np.arange(N) % 10 / 10).astype("f4"),
        "word": np.sort(RNG.choice(["a=b", "and", "é"], N)),
        "at": pd.date_range("2023-01-01", periods=N, freq="h", tz="Europe/Paris", unit="ns"),
        "flag": np.arange(N) < 5,
    }
)
FRAME["name"] = ["O'Brien", "OBrien", "C:\\temp"] * (N // 3)
FRAME["big"] = [Decimal(2**60 + row) for row in range(N)]
FRAME["day"] = FRAME["at"].dt.date


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    table = pa.Table.from_pandas(FRAME).set_column(1, "x", pa.array(FRAME.x.to_numpy()))  # NaN, not null
    first, second, third = thirds(table)
    names = ["m=01/a", "m=02/a", "m=__HIVE_DEFAULT_PARTITION__/a"]
    return write(
        tmp_path_factory.mktemp("lake"), [first, second.rename_columns({"x": "X"}), third], names, row_group_size=8
    )


def kept(lake, where):
    try:
        dataset = open_dataset(lake, where=where)
    except InputError as error:
        assert "No row matches" in str(error)
        return []
    return [
        row
        for batch in Reader.of(dataset, ["row"]).batches(dataset.row_groups)
        for row in batch.features[0].to_pylist()
    ]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("m = 02", FRAME.row // 40 == 1),
        ("m = '02'", FRAME.row // 40 == 1),
        ("m is null OR Row < 3", (FRAME.row >= 80) | (FRAME.row < 3)),
        ("m <> 1", FRAME.row // 40 == 1),
        ("2 < x <= 4.5", FRAME.x.between(3, 4)),
        ("x IS NOT NULL and not flag", FRAME.x.notna() & ~FRAME.flag),
        ("x not in (1, 2)", FRAME.x.notna() & ~FRAME.x.isin([1, 2])),
        ("`small f` = 0.1", FRAME.row % 10 == 1),
        ("row > 100.05 or row < 1e-05", (FRAME.row > 100) | (FRAME.row == 0)),
        ("word in ['a=b', \"é\"]", FRAME.word != "and"),
        ("word = 'and'", FRAME.word == "and"),
        ("at >= '2023-01-03'", FRAME.row >= 48),
        ("at < '2023-01-01T02:00:00Z'", FRAME.row < 3),
        ("day = '2023-01-02'", FRAME.row // 24 == 1),
        ("flag = true", FRAME.flag),
        ("name = 'O''Brien'", FRAME.row % 3 == 0),
        ("name != 'C:\\temp'", FRAME.row % 3 != 2),
        (f"big = {2**60 + 1} or big < 0.5", FRAME.row == 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_conditions(lake, where, expected):
    assert kept(lake, where) == FRAME.row[expected].tolist()


def comparison(name, test, value):
    column = FRAME[name].astype("Float64")
    return f"{name} {test} {value}", getattr(column, {"<": "lt", ">=": "ge", "==": "eq", "!=": "ne"}[test])(value)


CONDITIONS = st.recursive(
    st.builds(comparison, st.sampled_from(["x", "row"]), st.sampled_from(["<", ">=", "==", "!="]), st.integers(0, 10)),
    lambda inner: (
        st.builds(lambda a: (f"not ({a[0]})", ~a[1]), inner)
        | st.builds(lambda a, b: (f"({a[0]}) and ({b[0]})", a[1] & b[1]), inner, inner)
        | st.builds(lambda a, b: (f"({a[0]}) or ({b[0]})", a[1] | b[1]), inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(CONDITIONS)
def test_pruning_never_loses_a_row(lake, condition):
    assert kept(lake, condition[0]) == FRAME.row[condition[1].fillna(False)].tolist()


def test_partitions_and_row_groups_are_pruned(lake):
    assert open_dataset(lake, where="m = 2").file_rows == [None, 40, None]
    for where in ("row = 50", "at = '2023-01-02 03:00'", "8 <= row < 16"):
        assert len(open_dataset(lake, where=where).row_groups) == 1


def test_a_filtered_job_equals_one_on_the_filtered_table_and_keeps_positions(tmp_path):
    table = trips()
    mask = table["seats"].to_numpy() > 3
    filtered = job(write(tmp_path / "all", [table], row_group_size=100), tmp_path / "a", where="seats > 3")
    assert (
        filtered["anomaly_score"]
        == job(write(tmp_path / "some", [table.filter(mask)]), tmp_path / "b")["anomaly_score"]
    )
    assert filtered["source_row"].to_pylist() == np.flatnonzero(mask).tolist()


@pytest.mark.parametrize(
    ("key", "values", "where"),
    [
        ("t", pd.to_datetime(["2020-01-01", "2020-01-02"]), "t > '2020-01-01'"),
        ("t", pd.to_datetime(["2020-01-01", "2020-01-02"]).date, "t != '2020-01-01'"),
        ("t", pd.to_datetime(["2020-01-01", "2020-01-02"], utc=True), "t = '2020-01-02'"),
        ("b", [False, True], "b = true"),
    ],
)
def test_partition_keys_compare_as_what_they_spell(key, values, where, tmp_path):
    pd.DataFrame({"row": [0, 1], key: values}).to_parquet(tmp_path, partition_cols=[key])
    assert kept(tmp_path, where) == [1]
