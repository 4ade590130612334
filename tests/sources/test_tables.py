"""A Delta or Iceberg table gives the scores of its live rows in a clean Parquet file."""

import datetime
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.transforms import DayTransform
from pyiceberg.types import DoubleType, LongType

import gpuanom
from gpuanom.errors import InputError
from gpuanom.sources.dataset import open_dataset
from tests.jobs.lakes import FAST, changed, files_in, job, thirds, trips, write
from tests.sources import lakehouse as lake
from tests.sources.reading import column

TABLE = trips()
# A whole row group, the edges of others, and the last row of a file.
DELETED = [[0, 5, *range(99, 201)], [], [7, 299]]
LIVE = TABLE.take(np.delete(np.arange(900), [300 * at + row for at, rows in enumerate(DELETED) for row in rows]))
VECTORS, MAPPING = {"delta.enableDeletionVectors": "true"}, {"delta.columnMapping.mode": "name"}


def delta_with_deletes(folder):
    root, properties = folder / "my é table", WriterProperties(max_row_group_size=100)
    for part in thirds(TABLE):
        write_deltalake(root, part, mode="append", configuration=VECTORS, writer_properties=properties)
    for added, positions in zip(lake.delta_actions(root, "add"), DELETED, strict=True):
        if positions:
            lake.add_deletion_vector(root, added, positions)
    return root


def iceberg_with_deletes(folder, kind=FileFormat.PARQUET, **options):
    table = lake.iceberg_table(folder, TABLE.schema, **options)
    for part in thirds(TABLE):
        table.append(part)
    first, _, last = (file.file_path for file in lake.iceberg_files(table))
    lake.add_delete_file(table, {first: DELETED[0][:9], last: DELETED[2]}, kind)
    lake.add_delete_file(table, {first: DELETED[0][5:]}, kind)
    return folder / "db" / "t"


WITH_DELETES = {
    "delta": delta_with_deletes,
    "iceberg": iceberg_with_deletes,
    "puffin": lambda folder: iceberg_with_deletes(folder, FileFormat.PUFFIN),
}


@pytest.mark.parametrize("kind", WITH_DELETES)
def test_deleted_rows_are_left_out_of_the_model_and_the_scores(tmp_path, kind):
    root, options = WITH_DELETES[kind](tmp_path), {"by": "driver", "where": "seats > 1", "keep": "fare"}
    got = job(root, tmp_path / "got", **options)
    expected = job(write(tmp_path / "clean", [LIVE]), tmp_path / "expected", **options)
    order = [("anomaly_score", "ascending"), ("fare", "ascending")]
    assert got.select(["anomaly_score", "fare"]).sort_by(order) == expected.select(["anomaly_score", "fare"]).sort_by(
        order
    )
    files = {name: pq.read_table(root / name) for name in set(got["source_file"].to_pylist())}
    for row in got.to_pylist() + pq.read_table(tmp_path / "got" / "top.parquet").to_pylist():
        assert files[row["source_file"]]["fare"][row["source_row"]].as_py() == row["fare"]


def test_a_delta_table_is_read_as_deltalake_reads_it_after_changes(tmp_path):
    write_deltalake(tmp_path, TABLE, partition_by="driver")
    table = DeltaTable(tmp_path)
    table.delete("fare < 20")
    table.update({"fare": "fare + 100"}, predicate="seats = 2")
    table.create_checkpoint()
    write_deltalake(tmp_path, TABLE.append_column("tip", TABLE["seats"]), mode="append", schema_mode="merge")
    expected = DeltaTable(tmp_path).to_pyarrow_table()
    names = expected.column_names
    assert sorted(zip(*(column(tmp_path, name) for name in names), strict=True), key=str) == sorted(
        (tuple(row.values()) for row in expected.to_pylist()), key=str
    )


NESTED = pa.table(
    {"a": [1.0, 2.0], "b": [3.0, 4.0], "s": [{"u": 1, "v": 2}, None], "l": [None, [{"u": 5}]], "k": [1, 1]}
)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_are_found_under_their_new_names(tmp_path, mode):
    write_deltalake(tmp_path, NESTED, partition_by="k", configuration={"delta.columnMapping.mode": mode})
    lake.rename_delta_columns(tmp_path, {"a": "b", "b": "a", "u": "w", "k": "key"})
    assert column(tmp_path, "a", where="a > 3 and key = 1") == [4]
    assert column(tmp_path, "s") == [{"w": 1, "v": 2}, None]
    assert column(tmp_path, "l") == [None, [{"w": 5}]]
    assert column(tmp_path / "key=1", "b") == [1, 2]  # no such folder exists


def test_iceberg_columns_are_found_by_their_ids(tmp_path):
    first = changed(NESTED, a=NESTED["a"].cast("float32"))
    table, root = lake.iceberg_table(tmp_path, first.schema), tmp_path / "db" / "t"
    table.append(first)
    table.add_files([str(write(tmp_path / "imported", [first]) / "part-0.parquet")])  # which has no IDs
    with table.update_schema() as update:
        update.update_column("a", DoubleType()).rename_column("s.u", "w").delete_column("b")
    with table.update_schema() as update:
        update.rename_column("a", "c").add_column("b", DoubleType()).add_column(("s", "x"), LongType())
    table.append(pa.Table.from_pylist([{"c": 0.1, "b": 9.0}], table.schema().as_arrow()))
    assert column(root, "c") == [1, 2, 1, 2, 0.1]
    assert column(root, "b")[::4] == [None, 9]  # not the values of the column that was dropped
    assert column(root, "s") == [{"w": 1, "v": 2, "x": None}, None] * 2 + [None]


KEYS = {
    "text": ["01", "a/b %é", None],
    "number": [-1, 2, None],
    "day": [datetime.date(2024, 1, 31), datetime.date(1960, 1, 1), None],
    "moment": [
        datetime.datetime(2024, 1, 31, 1, 2, 3, 4, datetime.UTC),
        datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        None,
    ],
    "flag": [True, False, None],
}
KEYED = pa.table({"x": [0.0, 1.0, 2.0]} | KEYS)


def partitioned(kind, folder, table, keys):
    """The table's root, and the folder of its data."""
    if kind == "delta":
        write_deltalake(folder / "t", table, partition_by=keys)
        return folder / "t", folder / "t"
    iceberg = lake.iceberg_table(folder, table.schema)
    with iceberg.update_spec() as update:
        for key in keys:
            update.add_identity(key)
    iceberg.append(table)
    return folder / "db" / "t", folder / "db" / "t" / "data"


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_partition_values_come_from_the_log_and_prune(tmp_path, kind):
    root, data = partitioned(kind, tmp_path, KEYED, list(KEYS))
    order = np.argsort(column(root, "x"))
    for key, values in KEYS.items():
        assert [column(root, key)[at] for at in order] == values
    assert column(data / "text=01", "x") == column(data / "text=0*", "x") == [0]
    assert column([data / "text=01", data / "text=a%2Fb%20%25%C3%A9" / "number=2"], "x") == [0, 1]
    shutil.rmtree(data / "text=01")
    assert column(root, "x", where="day < '2000-01-01'") == [1]
    with pytest.raises(InputError, match="is missing, perhaps after a vacuum"):
        open_dataset(root)


def test_a_plus_in_an_iceberg_folder_is_a_space(tmp_path):
    _, data = partitioned("iceberg", tmp_path, pa.table({"c": ["a b", "a+b"], "x": [0, 1]}), ["c"])
    assert [column(data / folder, "x") for folder in ("c=a+b", "c=a%2Bb")] == [[0], [1]]


def test_hidden_and_changed_iceberg_partitions(tmp_path, monkeypatch):
    # pyiceberg computes a day in an optional compiled package.
    monkeypatch.setattr(
        DayTransform, "pyarrow_transform", lambda *_: lambda moments: moments.cast("date32").cast("int32")
    )
    table, root = lake.iceberg_table(tmp_path, KEYED.schema), tmp_path / "db" / "t"
    table.append(KEYED.slice(0, 1))
    with table.update_spec() as update:
        update.add_identity("number").add_field("moment", DayTransform(), "date")
    table.append(KEYED.slice(0, 2))
    table.delete("x = 7")
    assert sorted(column(root, "number")) == [-1, -1, 2]
    assert column(root / "data" / "number=2", "x") == [1]
    assert open_dataset(root, where="moment < '2021-01-01'").file_rows.count(None) == 1


def test_an_iceberg_table_is_read_where_it_is_and_from_a_named_state(tmp_path):
    table = lake.iceberg_table(tmp_path, TABLE.schema)
    table.append(TABLE)
    before = Path(table.metadata_location).name
    table.delete("fare < 50")
    root = (tmp_path / "db" / "t").rename(tmp_path / "moved")
    assert column(root, "fare") == [fare for fare in TABLE["fare"].to_pylist() if fare >= 50]
    assert column(root / "metadata" / before, "fare") == TABLE["fare"].to_pylist()
    shutil.copy(root / "metadata" / before, root / "metadata" / "00002-abc.metadata.json")
    with pytest.raises(InputError, match="Only its catalog knows"):
        open_dataset(root)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"content": DataFileContent.EQUALITY_DELETES}, "equality deletes"), ({"kind": FileFormat.ORC}, "ORC files")],
)
def test_other_iceberg_features_are_refused_by_name(tmp_path, options, message):
    table = lake.iceberg_table(tmp_path, TABLE.schema)
    table.append(TABLE)
    lake.add_delete_file(table, {lake.iceberg_files(table)[0].file_path: [1]}, **options)
    with pytest.raises(InputError, match=f"uses {message}"):
        open_dataset(tmp_path / "db" / "t")


@pytest.mark.parametrize("feature", ["somethingNew", "catalogManaged"])
def test_other_delta_features_are_refused_by_name(tmp_path, feature):
    write_deltalake(tmp_path, TABLE)
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    lake.delta_commit(tmp_path, {"protocol": versions | {"readerFeatures": [feature], "writerFeatures": [feature]}})
    with pytest.raises(InputError, match=f"(?i){feature[:7]}.?{feature[7:]}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("pattern", ["deletion_vector*", "*-deletes.parquet", "snap-*.avro"])
def test_a_table_that_lacks_a_file_of_its_log_is_refused(tmp_path, pattern):
    root = WITH_DELETES["delta" if "vector" in pattern else "iceberg"](tmp_path)
    for path in root.rglob(pattern):
        path.unlink()
    with pytest.raises(InputError, match=r"Cannot read the .* table's log"):
        open_dataset(root)


def changing_table(kind, folder):
    """A table's root, and a function that commits changes to it."""
    if kind == "delta":
        root = folder / "t"
        write_deltalake(root, TABLE, configuration=VECTORS)
        return root, lambda: lake.add_deletion_vector(root, lake.delta_actions(root, "add")[0], [3])
    table = lake.iceberg_table(folder, TABLE.schema)
    table.append(TABLE)

    def change():
        table.delete("fare < 50")
        table.update_schema().rename_column("fare", "price").commit()

    return folder / "db" / "t", change


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_snapshot_can_be_read_after_new_commits(tmp_path, kind):
    root, change = changing_table(kind, tmp_path)
    snapshot = open_dataset(root).listing.snapshot
    change()
    assert open_dataset(root).n_rows < 900
    assert column(root, "fare", snapshot=snapshot) == TABLE["fare"].to_pylist()


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_job_resumes_on_the_snapshot_that_it_began_with(tmp_path, monkeypatch, kind):
    root, change = changing_table(kind, tmp_path)
    before = gpuanom.score(root, tmp_path / "before", **FAST).manifest["snapshot"]
    for out in "resumed", "replaced":
        with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
            failing.setattr("gpuanom.jobs.score.top_rows", lambda *_: 1 / 0)
            job(root, tmp_path / out)
    change()
    resumed = gpuanom.score(root, tmp_path / "resumed", **FAST).manifest
    assert (resumed["snapshot"], resumed["units"]["resumed"]) == (before, 1)
    assert files_in(tmp_path / "resumed") == files_in(tmp_path / "before")
    assert gpuanom.score(root, tmp_path / "replaced", overwrite=True, **FAST).rows < 900


def test_a_parquet_job_imports_no_other_formats_library(tmp_path):
    code = (
        "import sys; from gpuanom.sources.dataset import open_dataset; open_dataset(sys.argv[1]);"
        "print(sorted({'deltalake', 'pyiceberg', 'duckdb', 'dask'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, write(tmp_path, [TABLE])], text=True) == "[]\n"
