from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuanom
from gpuanom.errors import InputError, NoRowsError
from gpuanom.sources.dataset import open_dataset
from gpuanom.sources.reading import Reader
from gpuanom.sources.where import parse_where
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
        ("x == None", FRAME.x.isna()),
        ("x != None and row < 1_0", FRAME.x.notna() & (FRAME.row < 10)),
        ("(x > 3) is not true", ~(FRAME.x > 3)),
        ("9 > row >= +3 and -1 < row", FRAME.row.between(3, 8)),
        ("day < '2023-01-02 00:00:01' and day >= date '2023-01-02'", FRAME.row // 24 == 1),
        ("`small f` < 1e300 and `small f` > 1e-300", FRAME.row % 10 > 0),
        ("name like 'C:\\%' or name = \"O'Brien\"", FRAME.row % 3 != 1),
        ("name = 'O''Brien'", FRAME.row % 3 == 0),
        ("name != 'C:\\temp'", FRAME.row % 3 != 2),
        (f"big = {2**60 + 1} or big < 0.5", FRAME.row == 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_conditions(lake, where, expected):
    assert kept(lake, where) == FRAME.row[expected].tolist()


ROWS = np.arange(N)
NULLS = ROWS % 7 == 3
WORDS = ["", "a", "a%", "a_c", "abc", "Abc", "a\nc", "a\\c", "a.c", "b", "é", "éa"]
NUMBERS = ["0", "1", "2", "-3", "2.5", "-0.5", "127", "128", "-129", "300.0"]
DAYS = ["1969-12-31", "1970-01-01", "1970-01-05", "2020-02-29"]
# For each column, its values and the literals to compare it with.
COLUMNS = {
    "small": (pa.array(ROWS // 8 - 5, pa.int8(), mask=NULLS), NUMBERS),
    "real": (pa.array(ROWS / 4 - 5, mask=ROWS // 8 == 2), [*NUMBERS, "1e1"]),
    "single": (pa.array((ROWS // 3 / 10).astype("f4"), mask=NULLS), ["0.1", "0.7", "2", "-1"]),
    "huge": (
        pa.array(ROWS.astype("u8") + np.uint64(2**63 - 9), mask=NULLS),
        ["-1", "0", *(str(2**63 + step) for step in (-1, 0, 1, 50)), str(2**64 - 1), str(2**64)],
    ),
    "amount": (
        pa.array([None if n % 7 == 3 else 1 + Decimal(n) / 10**18 for n in range(N)], pa.decimal128(30, 18)),
        ["1", "1.000000000000000007", "1.0000000000000000075", "1.000000000000000100", "-1.000000000000000007", "2"],
    ),
    "flag": (pa.array(ROWS > 50, mask=NULLS), ["true", "false"]),
    "word": (pa.array(np.repeat(sorted(WORDS), N // len(WORDS)), mask=NULLS), [f"'{word}'" for word in WORDS]),
    "day": (pa.array((ROWS // 4 - 9).astype("i4"), pa.date32(), mask=NULLS), [f"'{day}'" for day in DAYS]),
    "nano": (
        pa.array(ROWS - 20, pa.timestamp("ns"), mask=NULLS),
        ["'1970-01-01'", "'1970-01-01 00:00:00.000000007'", "'1969-12-31 23:59:59.99999999'"],
    ),
    "milli": (
        pa.array(ROWS * 250, pa.timestamp("ms"), mask=NULLS),
        ["'1970-01-01 00:00:02.5'", "timestamp '1970-01-01 00:00:02.5001'", "timestamp '9999-12-31 00:00:00'"],
    ),
    "clock": (
        pa.array(ROWS * 600_000_000 + ROWS % 2, pa.time64("us"), mask=NULLS),
        ["'06:00'", "'00:10:00.000001'", "time '12:30:00'"],
    ),
}
PATTERNS = ["'a%'", "'%c'", "'a_c'", "'_'", "'%'", "''", "'a.c'", "'a\\%'", "'a!%' escape '!'", "'%!_%' escape '!'"]


@st.composite
def comparisons(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    name = pick(*COLUMNS, "k")
    literals = NUMBERS if name == "k" else COLUMNS[name][1]
    a, b, negation = pick(*literals), pick(*literals, "null"), pick("", "not")
    test = pick("=", "<>", "<", "<=", ">", ">=")
    forms = [f"{name} {test} {a}", f"{b} {test} {name}", f"{name} {negation} between {a} and {b}"]
    forms += [f"{name} {negation} in ({a}, {b})", f"{name} is {negation} null"]
    forms += [
        f"word {negation} {pick('like', 'ilike')} {pick(*PATTERNS)}",
        f"flag is {negation} {pick('true', 'false')}",
    ]
    return pick(*forms)


CONDITIONS = st.recursive(
    comparisons(),
    lambda inner: (
        st.builds("not ({})".format, inner)
        | st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or", "and not"]), inner)
        | st.builds("({}) is {}".format, inner, st.sampled_from(["true", "not true", "false", "null", "not null"]))
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def typed_lake(tmp_path_factory):
    table = pa.table({"row": ROWS} | {name: values for name, (values, _) in COLUMNS.items()})
    names = ["k=1/a", "k=2/a", "k=__HIVE_DEFAULT_PARTITION__/a"]
    database = duckdb.connect(config={"threads": 1})
    database.register("whole", table.append_column("k", pa.array(ROWS // 40 + 1, mask=ROWS >= 80)))
    database.execute("create table t as from whole")
    return write(tmp_path_factory.mktemp("typed"), thirds(table), names, row_group_size=8), database


@settings(max_examples=250)
@given(CONDITIONS)
def test_the_rows_are_duckdbs_with_pruning_on(typed_lake, condition):
    lake, database = typed_lake
    expected = database.execute(f'select "row" from t where {condition} order by 1').fetchall()
    assert kept(lake, condition) == [row for (row,) in expected]


@pytest.mark.parametrize(
    ("where", "values", "expected"),
    [
        ("c = 7", ["06", "07", None], [1]),
        ("c <= 6", ["06", "10", "7"], [0]),
        ("c = '1.1'", ["1.10", "1.1"], [1]),
        ("c = 1.1", ["1.10", "1.1", "1.2"], [0, 1]),
        ("""c = 'a''"b' or c = "\'\'" """, ["a'\"b", "a'b", "''", "'"], [0, 2]),
        ("c = true", ["False", "True"], [1]),
        ("c > 1.5", pa.array([1500, 1501], pa.duration("ms")), [1]),
        ("c = 0.5", pa.array([0.5, np.nan], pa.float16()), [0]),
        ("c is null", pa.array([0.5, np.nan], pa.float16()), [1]),
        ("c < 'inf'", [1.0, np.inf], [0]),
        ("c > 1.005", pa.array([Decimal("1.00"), Decimal("1.01")], pa.decimal32(5, 2)), [1]),
        ("c = '1970-01-01 02:00:00.000000001+02'", pa.array([0, 1], pa.timestamp("ns", "Asia/Tokyo")), [1]),
        ("c = '00:00:00.000000001'", pa.array([0, 1], pa.time64("ns")), [1]),
        ("c like 'a%'", pa.array(["b", "ab", None]).dictionary_encode(), [1]),
        ("c like 'a %'", pa.array(["b", "a b"], pa.string_view()), [1]),
    ],
)
def test_other_types(where, values, expected):
    mask = parse_where(where).mask({"c": pa.array(values)}.get)
    assert mask.null_count == 0 and np.flatnonzero(mask).tolist() == expected


def test_text_bounds_do_not_prune_numbers(tmp_path):
    pq.write_table(pa.table({"row": [0, 1, 2], "month": ["10", "2", "9"]}), tmp_path / "a")
    assert kept(tmp_path, "month <= 6") == [1]


@pytest.mark.parametrize(
    "name", ["order", "end", "select", "case", "date", "time", "escape", "if", "current_date", "é"]
)
def test_sql_words_can_name_columns(name):
    for where in (f"{name} = 1", f"{name} in (1, 3)", f"not {name} between 2 and 3 and 0 < {name}"):
        assert parse_where(where).mask({name: pa.array([1, 2])}.get).to_pylist() == [True, False]


@pytest.mark.parametrize(
    "where",
    ["", "row >", "row = x", "row + 1 > 2", "f(row) = 1", "row in ()", "row in (select 1)", "row = 1; row = 2",
     "name = 'open", "row = 1 row", "row = 1 order by x", "t.row = 1", "row > 1e999999999", "1 = 1", "row is 3",
     "row like 'a'", "name > 3", "at > 5", "day = 'soon'", "(" * 2000 + "row = 1" + ")" * 2000],
    ids=lambda where: where[:20],
)  # fmt: skip
def test_what_cannot_be_understood_is_refused(where, lake):
    with pytest.raises(InputError, match=r"Cannot read `where`|`where` can"):
        dataset = open_dataset(lake, where=where)
        list(Reader.of(dataset, ["row"]).batches(dataset.row_groups))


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


@pytest.mark.parametrize(
    ("where", "rows"), [("date >= '2024-01-01 12:00'", 36), ("date > '2024-01-02 05:00'", 18), (None, 48)]
)
def test_a_stored_column_overrides_a_folder_of_its_name(tmp_path, where, rows):
    times = pd.date_range("2024-01-01", periods=48, freq="h")
    for day, own in pd.DataFrame({"date": times, "x": np.arange(48.0) % 7}).groupby(times.date):
        (folder := tmp_path / f"in/date={day}").mkdir(parents=True)
        own.to_parquet(folder / "a.parquet", index=False)
    result = gpuanom.score(tmp_path / "in", tmp_path / "out", where=where, report=False)
    assert list(pd.read_parquet(result.scores)["date"]) == list(times[-rows:])


def test_a_saved_model_refuses_a_where_that_keeps_no_row_and_finds_a_last_one(tmp_path):
    table = pa.table({"load": np.arange(400.0), "site": ["a", "z"] * 199 + ["a", "m"]})
    lake, model = write(tmp_path / "in", [table], row_group_size=10), gpuanom.fit(table)
    with pytest.raises(NoRowsError, match="matches `where`"):
        job(lake, tmp_path / "out", model=model, where="site = 'k'")
    assert not (tmp_path / "out").exists()
    assert job(lake, tmp_path / "out", model=model, where="site = 'm'")["source_row"].to_pylist() == [399]
