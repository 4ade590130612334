"""Every source on object storage, against an S3 server on loopback, and on a Dask cluster."""

import gzip
import threading
import uuid

import dask.dataframe as dd
import pytest
from distributed import Client

import gpuanom
from gpuanom.core.storage import Location
from gpuanom.errors import InputError
from gpuanom.sources import parquet_file
from gpuanom.sources.dataset import open_dataset
from tests.jobs.lakes import FAST, files_in, job, write
from tests.sources.reading import column
from tests.sources.servers import NO_RETRIES, SECRET, running_s3
from tests.sources.test_csv import saved, text
from tests.sources.test_tables import LIVE, delta_with_deletes, iceberg_with_deletes

MAKERS = {
    "delta": delta_with_deletes,
    "iceberg": iceberg_with_deletes,
    "csv": lambda folder: saved(folder / "in", gzip.compress(text(LIVE).encode()), "a.csv.gz").parent,
}


@pytest.fixture(scope="module")
def server():
    with running_s3() as s3:
        yield s3


@pytest.fixture
def storage(server):
    server.fault = lambda method, url: None
    return server.options | NO_RETRIES | {"client_kwargs": {"region_name": "eu-west-1"}}


@pytest.fixture
def bucket(storage):
    root = Location.of(f"s3://b{uuid.uuid4().hex}", storage)
    root.fs.mkdir(root.path)
    return root


def uploaded(folder, bucket):
    for name, data in files_in(folder).items():
        (bucket / folder.name / name).write(data)
    return f"{bucket}/{folder.name}"


@pytest.mark.parametrize("kind", MAKERS)
def test_object_storage_gives_the_same_rows_or_one_line(tmp_path, kind, bucket, storage, server):
    url = uploaded(MAKERS[kind](tmp_path), bucket)
    assert column(url, "fare", storage_options=storage) == LIVE["fare"].to_pylist()
    server.fault = lambda method, path: 403 if method == "GET" and path.endswith((".json", ".gz")) else None
    with pytest.raises(InputError, match=r"denied|403") as refusal:
        open_dataset(url, storage)
    assert "\n" not in str(refusal.value) and SECRET not in str(refusal.value)


def test_an_iceberg_table_that_was_written_to_object_storage(tmp_path, bucket, storage, server):
    options = {"s3.endpoint": server.url, "s3.access-key-id": "key", "s3.secret-access-key": SECRET}
    options |= {"s3.region": "eu-west-1", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    iceberg_with_deletes(tmp_path, warehouse=str(bucket), **options)
    assert column(f"{bucket}/db/t", "fare", storage_options=storage) == LIVE["fare"].to_pylist()


def test_arrows_threads_never_touch_a_remote_file(tmp_path, bucket, storage, server, monkeypatch):
    """One that still held a Python object when the process exits would abort it."""
    url, threads, read = uploaded(write(tmp_path / "in", [LIVE]), bucket), set(), parquet_file.RemoteFile.read
    dataset, requests = open_dataset(url, storage), []
    monkeypatch.setattr(parquet_file.RemoteFile, "read", lambda *own: threads.add(threading.get_ident()) or read(*own))
    server.fault = lambda method, path: requests.append(method)
    pieces = dataset.source.read(
        dataset.row_groups[0], LIVE.column_names, batch_rows=1000, categories=(), use_threads=True
    )
    assert [fare for rows in pieces for fare in rows.columns["fare"].to_pylist()] == LIVE["fare"].to_pylist()
    assert threads == {threading.get_ident()}
    assert requests.count("GET") == 2  # the footer, and all the columns at once


def test_every_source_runs_on_a_cluster(tmp_path):
    expected = job(write(tmp_path / "clean", [LIVE]), tmp_path / "expected")["anomaly_score"].sort()
    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None, set_as_default=False) as client:
        for kind, make in (MAKERS | {"frame": lambda folder: LIVE}).items():
            (tmp_path / kind).mkdir()
            assert (
                job(make(tmp_path / kind), tmp_path / f"{kind}-out", client=client)["anomaly_score"].sort() == expected
            )
        options = {"params": FAST["params"], "by": "driver"}
        on_cluster = gpuanom.fit(dd.from_pandas(LIVE.to_pandas(), 3), client=client, **options)
    assert on_cluster.anomaly_score(LIVE) == gpuanom.fit(LIVE, **options).anomaly_score(LIVE)
