"""Against an S3-protocol server on loopback."""

import json
import socket
import time
import uuid

import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.core.storage import Location
from gpuanom.errors import InputError, OutputError
from gpuanom.jobs import score, unit
from gpuanom.jobs.lock import LOCK_NAME
from tests.jobs.lakes import FAST, files_in, job, run, thirds, trips, write

moto = pytest.importorskip("moto.server")


@pytest.fixture(scope="module")
def storage():
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "key", "secret": "very-secret"}
    server.stop()


@pytest.fixture
def bucket(storage, tmp_path, monkeypatch):
    monkeypatch.setattr(unit, "FEWEST_UNIT_ROWS", 1)
    root = Location.of(f"s3://b{uuid.uuid4().hex}", storage)
    root.fs.mkdir(root.path)
    write(tmp_path / "in", thirds(trips()), ["k=1/a é", "k=1/b", "k=2/[c]"])
    for name, data in (files_in(tmp_path / "in") | {"_SUCCESS": b"", "k=1/": b""}).items():
        root.fs.pipe_file(f"{root.path}/in/{name}", data)
    return root


def fetched(folder):
    names = (path[len(folder.path) + 1 :] for path in folder.fs.find(folder.path))
    return {name: (folder / name).read() for name in names if name != "manifest.json"}


def test_a_job_fails_resumes_and_is_replaced(bucket, storage, tmp_path, monkeypatch):
    def remote_job(**options):
        return gpuanom.score(f"{bucket}/in", f"{bucket}/out", storage_options=storage, **FAST | options)

    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(score, "top_rows", lambda *_: 1 / 0)
        remote_job()
    assert not (bucket / "out" / "_SUCCESS").exists()
    assert remote_job().manifest["units"] == {"all": 3, "resumed": 3}
    job(tmp_path / "in", tmp_path / "local")
    assert fetched(bucket / "out") == files_in(tmp_path / "local")
    assert b"very-secret" not in (bucket / "out" / "manifest.json").read()
    with pytest.raises(OutputError, match="finished job"):
        remote_job()
    (bucket / "out" / "notes").write(b"mine")
    assert remote_job(overwrite=True, where="k = 1").rows == 600
    assert len(pq.read_table((bucket / "out" / "scores").path, filesystem=bucket.fs)) == 600
    assert (bucket / "out" / "notes").read() == b"mine"


def test_a_live_claim_is_respected_and_a_dead_one_is_not(bucket, storage):
    def job_after_claim(**holder):
        (bucket / "out" / LOCK_NAME).write(
            json.dumps({"host": "other", "pid": 1, "renewed": time.time()} | holder).encode()
        )
        return gpuanom.score(f"{bucket}/in/*/b", f"{bucket}/out", storage_options=storage, overwrite=True, **FAST)

    with pytest.raises(OutputError, match="Another gpuanom job"):
        job_after_claim()
    assert job_after_claim(renewed=0).rows == job_after_claim(host=socket.gethostname(), pid=2**30).rows == 300


def test_the_command_with_a_remote_model_and_input(bucket, storage, tmp_path):
    flags = [f"--storage-option={name}={value}" for name, value in storage.items()]
    gpuanom.fit(tmp_path / "in").save(f"{bucket}/m", storage)
    assert "900 rows" in run("score", f"{bucket}/in", "--model", f"{bucket}/m", "-o", tmp_path / "out", *flags).stdout
    with pytest.raises(InputError, match="does not exist"):
        gpuanom.fit(f"{bucket}/absent", storage_options=storage)
