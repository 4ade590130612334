"""A messy lake scores as its clean twin does, or the job stops and names the cause."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.errors import InputError
from tests.data import SHARED, TAXI, needs_real_data
from tests.jobs.lakes import changed, job, thirds, trips, write

TABLE = trips()
A, B, C = thirds(TABLE)


def cast(table, **types):
    return changed(table, **{name: table[name].cast(kind).combine_chunks() for name, kind in types.items()})


def litter(folder):
    write(folder, [A, B, C, TABLE.select(["driver"]).slice(0, 0)])
    write(folder, [A, A], ["_temporary/0/part.parquet", ".hidden.parquet"])
    for name, text in [
        ("_SUCCESS", ""),
        (".part-0.crc", "x"),
        ("a.crc", "x"),
        ("empty.parquet", ""),
        ("README.md", "x"),
    ]:
        (folder / name).write_text(text)


def linked(folder):
    write(folder, [A], ["a/0.parquet"])
    write(folder.parent / "elsewhere", [B, C])
    (folder / "b").symlink_to(folder.parent / "elsewhere")
    (folder / "b" / "loop").symlink_to(folder)


def with_index(table, name):
    frame = table.to_pandas()
    return pa.Table.from_pandas(frame.set_index(frame.index.to_numpy() * 7 % 11).rename_axis(name))


def decimals(table):
    return changed(table, fare=pa.array([Decimal(f"{v:.2f}") for v in table["fare"].to_pylist()], pa.decimal128(9, 2)))


def encoded(folder, encoding, columns):
    table = cast(TABLE, seats="int32")
    write(folder, [table], use_dictionary=False, column_encoding=dict.fromkeys(columns, encoding))


TWINS = {
    "litter": litter,
    "links": linked,
    "names": lambda f: write(f, [A, B, C], ["000000_0", "día 1/a [1].pq", "día 1/b%20*"]),
    "int and double": lambda f: write(f, [cast(A, seats="int64"), B, cast(C, seats="uint8")]),
    "order": lambda f: write(f, [A.select([3, 2, 1, 0]), B.select([1, 0, 2, 3]), C]),
    "case": lambda f: write(f, [A.rename_columns({"fare": "Fare", "seats": "SEATS"}), B, C]),
    "pandas index": lambda f: write(f, [with_index(A, None), B, with_index(C, "row")]),
    "narrow types": lambda f: write(f, [cast(A, distance="float32", seats="float16"), cast(B, seats="uint64"), C]),
    "decimals": lambda f: write(f, [decimals(A), B, decimals(C)]),
    "decimals as integers": lambda f: write(f, [decimals(TABLE)], store_decimal_as_integer=True),
    "dictionary": lambda f: write(f, [changed(A, seats=A["seats"].combine_chunks().dictionary_encode()), B, C]),
    "tiny row groups": lambda f: write(f, [TABLE], row_group_size=7),
    "tiny v2 pages": lambda f: write(f, [TABLE], data_page_version="2.0", data_page_size=64, write_batch_size=9),
    "byte stream split": lambda f: encoded(f, "BYTE_STREAM_SPLIT", ["fare", "seats"]),
    "delta": lambda f: encoded(f, "DELTA_BINARY_PACKED", ["seats"]),
    **{c: lambda f, c=c: write(f, [TABLE], compression=c) for c in ("none", "gzip", "brotli", "lz4", "zstd")},
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return job(write(folder / "in", [TABLE]), folder / "out")["anomaly_score"].to_pylist()


@pytest.mark.parametrize("twin", TWINS)
def test_twins(twin, clean, tmp_path):
    TWINS[twin](tmp_path / "in")
    assert job(tmp_path / "in", tmp_path / "out", keep="all")["anomaly_score"].to_pylist() == clean
    assert len(pq.read_table(tmp_path / "out" / "top.parquet")) == 200


@pytest.mark.parametrize("kind", [pa.null(), pa.int32(), pa.string()], ids=str)
def test_a_column_that_is_all_null_in_the_first_file(kind, tmp_path):
    nan = changed(A, fare=pa.array(np.full(len(A), np.nan)))
    expected = job(write(tmp_path / "clean", [nan, B, C]), tmp_path / "a")
    got = job(write(tmp_path / "in", [changed(A, fare=pa.nulls(len(A), kind)), B, C]), tmp_path / "b")
    assert got == expected and got["missing_count"].to_pylist() == [1] * 300 + [0] * 600


def test_durations_in_any_unit(tmp_path):
    def waits(table, unit):
        return table.append_column("wait", table["seats"].cast("int64").cast(pa.duration("s")).cast(pa.duration(unit)))

    mixed = job(write(tmp_path / "mixed", [waits(A, "s"), waits(B, "ns"), waits(C, "ms")]), tmp_path / "a")
    assert mixed == job(write(tmp_path / "same", [waits(t, "us") for t in (A, B, C)]), tmp_path / "b")


def truncated(path):
    path.write_bytes(path.read_bytes()[:-20])


FAULTS = {
    "missing": (lambda p: pq.write_table(B.drop_columns("fare"), p), "has no column 'fare'"),
    "text": (
        lambda p: pq.write_table(changed(B, fare=B["driver"].chunk(0)), p),
        "Column 'fare' holds the text '[a-z]+', not a number",
    ),
    "twice": (lambda p: pq.write_table(B.append_column("fare", B["fare"]), p), "two columns named 'fare'"),
    "truncated": (truncated, "truncated"),
    "feather": (lambda p: B.to_pandas().to_feather(p), "Feather"),
    "other": (lambda p: p.write_text("a,b\n1,2\n"), "another format, not Parquet"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("with_model", [False, True])
def test_a_bad_file_stops_the_job_before_it_starts(fault, with_model, tmp_path):
    options = {"model": gpuanom.fit(write(tmp_path / "in", [A, B, C]))} if with_model else {}
    damage, message = FAULTS[fault]
    damage(write(tmp_path / "in", [A, B, C]) / "part-1.parquet")
    with pytest.raises(InputError, match=f"part-1.parquet.*{message}"):
        job(tmp_path / "in", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_damaged_page_is_named(tmp_path):
    model = gpuanom.fit(write(tmp_path / "in", [A, B, C], write_page_checksum=True, compression="none"))
    data = bytearray((tmp_path / "in" / "part-2.parquet").read_bytes())
    data[200] ^= 1
    (tmp_path / "in" / "part-2.parquet").write_bytes(data)
    with pytest.raises(InputError, match=r"part-2\.parquet cannot be read"):
        job(tmp_path / "in", tmp_path / "out", model=model)
    assert not (tmp_path / "out" / "scores").exists()


def test_another_format_in_the_folder(tmp_path):
    (write(tmp_path / "in", [A]) / "more.csv").write_text("a,b\n")
    with pytest.raises(InputError, match="a CSV file"):
        job(tmp_path / "in", tmp_path / "out")
    assert len(job(tmp_path / "in" / "*.parquet", tmp_path / "out")) == len(A)


def test_columns_that_differ_only_by_case_in_one_file_stay_apart(tmp_path):
    write(tmp_path / "in", [A.append_column("Fare", A["distance"]).append_column("a.b", A["seats"])])
    assert gpuanom.fit(tmp_path / "in").features == ["a.b", "distance", "Fare", "fare", "seats", "driver"]
    with pytest.raises(InputError, match="could be any of"):
        gpuanom.fit(tmp_path / "in", columns=["FARE"])


@needs_real_data
@pytest.mark.parametrize("path", sorted(SHARED.glob("parquet-testing/*.parquet")), ids=lambda path: path.name)
def test_other_writers_files_are_scored_or_refused_with_their_cause(path, tmp_path):
    try:
        scores = job(path, tmp_path / "out", keep="all", report=True)
    except InputError as error:
        assert path.name in str(error) and ("no column to score" in str(error) or "no rows" in str(error))
    else:
        assert scores["source_row"].to_pylist() == list(range(pq.read_metadata(path).num_rows))


@needs_real_data
def test_the_taxi_trip_of_120099_miles_is_in_the_top_ten(tmp_path, device):
    result = gpuanom.score(TAXI, tmp_path, device=device)
    assert result.rows == 68_211 and result.manifest["devices"] == [device]
    assert 120098.84 in result.top["trip_distance"].to_pylist()[:10]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.scalar(2**60 + 1), pa.scalar(1.0)),
        (pa.scalar(-1), pa.scalar(2**63 + 5, pa.uint64())),
        (pa.scalar(10**12), pa.scalar(Decimal("1.5"))),
        (pa.scalar(10**16, pa.timestamp("us")), pa.scalar(1, pa.timestamp("ns"))),
        (pa.scalar([1]), pa.scalar("x")),
    ],
    ids=str,
)
def test_an_unscored_column_of_clashing_types_does_not_fail_the_job(first, second, tmp_path):
    write(tmp_path / "in", [t.append_column("k_id", pa.repeat(v, len(t))) for t, v in ((A, first), (B, second))])
    assert len(job(tmp_path / "in", tmp_path / "out")) == 600
    assert len(pq.read_table(tmp_path / "out" / "top.parquet")["k_id"].drop_null().unique()) == 2


def test_text_that_is_an_all_null_double_in_one_file_is_text(tmp_path):
    write(tmp_path / "in", [changed(A, driver=pa.nulls(len(A), pa.float64())), B, cast(C, driver=pa.string_view())])
    scores = job(tmp_path / "in", tmp_path / "out", keep="driver", where="fare > 0")
    clean = write(tmp_path / "clean", [changed(A, driver=pa.nulls(len(A), pa.string())), B, C])
    assert scores["anomaly_score"] == job(clean, tmp_path / "expected")["anomaly_score"]
    assert scores["driver"].to_pylist() == [None] * 300 + TABLE["driver"].to_pylist()[300:]
