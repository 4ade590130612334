"""Jobs, failures, leases and credentials, against an S3 server on loopback."""

import json
import socket
import time
import traceback
import uuid
from contextlib import ExitStack, nullcontext
from urllib.parse import unquote

import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.core.storage import Location
from gpuanom.errors import GpuanomError, InputError, OutputError
from gpuanom.jobs import score, unit
from gpuanom.jobs.lock import LEASE_SECONDS, LOCK_NAME, locked
from gpuanom.sources.dataset import open_dataset
from gpuanom.sources.reading import Reader
from tests.jobs.lakes import FAST, files_in, job, run, thirds, trips, write
from tests.sources.reading import column, names
from tests.sources.servers import NO_RETRIES, SECRET, running_s3


@pytest.fixture(scope="module")
def server():
    with running_s3() as s3:
        yield s3


@pytest.fixture
def storage(server):
    server.fault = lambda method, url: None
    return server.options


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
    assert SECRET.encode() not in (bucket / "out" / "manifest.json").read()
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


def failing(server, fault, method, text):
    """Make requests fail if they have this method, and this text in their URL."""
    server.fault = lambda own, url: fault if own == method and text in unquote(url) else None


@pytest.mark.parametrize("below", ["*/*", "*/**", "*"])
def test_a_failed_listing_names_the_folder(below, bucket, storage, server):
    assert len(names(f"{bucket}/in/{below}", storage)) == 3
    failing(server, 500, "GET", "prefix=in/k=2/")
    with pytest.raises(InputError, match=f"Cannot list {bucket}/in/k=2: InternalError"):
        names(f"{bucket}/in/{below}", storage | NO_RETRIES)


def test_keys_with_double_slashes_are_read(bucket, storage):
    (bucket / "in/k=1//b").write((bucket / "in/k=1/b").read())
    assert column(f"{bucket}/in", "k", storage_options=storage) == [1] * 900 + [2] * 300


def test_a_table_is_recognised_from_inside(bucket, storage):
    (bucket / "in" / "_delta_log" / "0.json").write(b"{}")
    for path in ("", "/in/k=1", "/in/*/b"):
        with pytest.raises(InputError, match=f"Delta table {bucket}/in,"):
            names(f"{bucket}{path}", storage)


def test_credentials_for_the_input_folder_alone_are_enough(bucket, storage, server):
    server.fault = lambda method, url: None if "in/k=1/" in unquote(url) and "*" not in unquote(url) else 403
    assert names(f"{bucket}/in/k=1", storage) == names(f"{bucket}/in/k=1/*", storage) == ["a é", "b"]


@pytest.mark.parametrize(
    ("fault", "method", "message"),
    [(403, "HEAD", "access is denied"), (403, "GET", "access is denied"), ("drop", "GET", "Connection was closed")],
)
def test_a_failed_read_gives_its_cause(fault, method, message, bucket, storage, server, monkeypatch):
    monkeypatch.setattr(type(bucket.fs), "retries", 1)
    failing(server, fault, method, "/in/k=1/b")
    with pytest.raises(InputError, match=f"Cannot (read|list) {bucket}/in/k=1/b: {message}"):
        column(f"{bucket}/in/k=1/b", "fare", storage_options=storage | NO_RETRIES)


@pytest.mark.parametrize("fault", [403, 500, "drop"])
def test_a_failed_write_gives_its_cause_and_the_job_resumes(fault, bucket, storage, server, monkeypatch):
    monkeypatch.setattr(type(bucket.fs), "retries", 1)
    failing(server, fault, "PUT", "/out/scores/")
    arguments = {"inputs": f"{bucket}/in/k=2", "output": f"{bucket}/out", "storage_options": storage | NO_RETRIES}
    with pytest.raises(OutputError, match=f"Cannot write {bucket}/out/scores/"):
        gpuanom.score(**arguments, **FAST)
    server.fault = lambda method, url: None
    assert gpuanom.score(**arguments, **FAST).rows == 300


def test_a_mistyped_option_is_named(bucket, storage):
    with pytest.raises(InputError, match="`storage_options` has the option 'region'"):
        names(f"{bucket}/in", storage | {"region": "us-east-1"})


def test_an_object_that_changes_is_named(bucket, storage):
    dataset = open_dataset(f"{bucket}/in/k=1/b", storage)
    (bucket / "in/k=1/b").write((bucket / "in/k=1/a é").read())
    with pytest.raises(InputError, match="k=1/b changed while the job was running"):
        list(Reader.of(dataset, ["fare"]).batches(dataset.row_groups))


def test_a_lost_reply_does_not_lose_the_lease(bucket, storage, server):
    folder = Location.of(f"{bucket}/out", storage | NO_RETRIES)
    failing(server, "lose the reply", "PUT", LOCK_NAME)
    with locked(folder) as lease:
        lease.require_held()
        with pytest.raises(OutputError, match="Another gpuanom job"), locked(folder):
            pass
    assert not (folder / LOCK_NAME).exists()


def test_a_job_that_lost_its_lease_leaves_the_new_one_alone(bucket, monkeypatch):
    with ExitStack() as first_job, ExitStack() as second_job:
        first = first_job.enter_context(locked(bucket))
        with monkeypatch.context() as stalled:
            stalled.setattr(time, "time", lambda now=time.time: now() + 2 * LEASE_SECONDS)
            second = second_job.enter_context(locked(bucket))
            for check in (first.stop_if_lost, first.require_held):
                with pytest.raises(OutputError, match="lost its lease"):
                    check()
        first_job.close()
        second.require_held()


def test_a_job_whose_lease_is_taken_does_not_publish(bucket, storage, monkeypatch):
    def rival_takes_over(*arguments, top_rows=score.top_rows):
        (bucket / "out" / LOCK_NAME).write(json.dumps({"host": "other", "pid": 1, "renewed": time.time()}).encode())
        return top_rows(*arguments)

    monkeypatch.setattr(score, "top_rows", rival_takes_over)
    with pytest.raises(OutputError, match="lost its lease"):
        gpuanom.score(f"{bucket}/in/k=2", f"{bucket}/out", storage_options=storage, **FAST)
    assert {"_SUCCESS", "manifest.json", "top.parquet", LOCK_NAME} & set((bucket / "out").files_below()) == {LOCK_NAME}


@pytest.mark.parametrize("step", ["taking over", "renewing", "releasing"])
def test_a_rival_that_writes_between_our_read_and_our_write_wins(step, bucket, server):
    file, claim = bucket / LOCK_NAME, {"owner": "rival", "host": "other", "pid": 1, "renewed": time.time()}

    def rival_writes_first(method, url):
        if method in ("PUT", "DELETE"):
            server.fault = lambda method, url: None
            file.write(json.dumps(claim).encode())

    if step == "taking over":
        file.write(json.dumps(claim | {"renewed": 0}).encode())
        server.fault = rival_writes_first
    with nullcontext() if step == "releasing" else pytest.raises(OutputError, match="Another"), locked(bucket) as lease:
        server.fault = rival_writes_first
        if step == "renewing":
            lease.require_held()
    assert json.loads(file.read()) == claim


@pytest.mark.parametrize("form", ["{scheme}{rest}?Signature={secret}&Expires=1", "{scheme}me:{secret}@{rest}"])
def test_no_credential_reaches_an_output_or_an_error(form, bucket, server, tmp_path, monkeypatch):
    monkeypatch.setattr("fsspec.implementations.http._RETRY_MAX_WAIT", 0)  # The pauses would take half a minute.
    bucket.fs.chmod(f"{bucket.path}/in/k=1/b", "public-read")
    url = form.format(scheme="http://", rest=f"{server.url[7:]}/{bucket.path}/in/k=1/b", secret=SECRET)
    result = gpuanom.score(url, tmp_path / "out", **FAST | {"report": True})
    assert result.top["source_file"].unique().to_pylist() == ["b"]
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert len(written) > 5 and not any(SECRET.encode() in data for data in written)
    for fault, message in ((403, "access is denied"), (500, "500"), ("drop", "Cannot read")):
        server.fault = lambda method, url, fault=fault: fault
        for call in (gpuanom.fit, gpuanom.load):
            with pytest.raises(GpuanomError, match=message) as caught:
                call(url)
            assert SECRET not in "".join(traceback.format_exception(caught.value))
            assert caught.value.__context__ is None


def test_inspect_shows_a_signed_address_without_its_signature(bucket, server):
    bucket.fs.chmod(f"{bucket.path}/in/k=1/b", "public-read")
    shown = run("inspect", f"{server.url}/{bucket.path}/in/k=1/b?Signature={SECRET}")
    assert "  b: 300 rows" in shown.stdout and SECRET not in shown.stdout + shown.stderr


def test_credentials_in_an_s3_url_are_refused_without_being_shown(bucket, storage):
    with pytest.raises(InputError, match=f"^{bucket}/in cannot take credentials"):
        names(f"s3://key:a/{SECRET}@{bucket.path}/in", storage)


@pytest.mark.parametrize("loses_lease", [True, False])
@pytest.mark.parametrize("name", ["scores/k=1/part-000000.parquet", "top.parquet", "top.csv", "manifest.json"])
def test_a_file_that_appears_during_an_upload_is_replaced_only_by_the_leases_holder(name, loses_lease, bucket, server):
    part, lease, seen = bucket / "out" / name, bucket / "out" / LOCK_NAME, []

    def another_job_writes_first(method, url):
        if method == "PUT" and name.split("/")[-1] in url and not seen:
            seen.append(url)
            part.write(b"another job's")
            if loses_lease:
                lease.write(json.dumps(json.loads(lease.read()) | {"owner": "another job"}).encode())

    server.fault = another_job_writes_first
    with pytest.raises(OutputError, match="lost its lease") if loses_lease else nullcontext():
        gpuanom.score(f"{bucket}/in", f"{bucket}/out", storage_options=server.options, **FAST)
    assert (part.read() == b"another job's") == loses_lease
