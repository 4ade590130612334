"""Table jobs on real worker processes."""

import os
import signal
import subprocess
import threading
import time

import psutil
import pytest
from distributed import Client, LocalCluster, get_task_stream

import gpuanom
from gpuanom.core import threads
from gpuanom.errors import ClusterError, InputError
from gpuanom.inputs.dask import tasks, worker
from gpuanom.jobs.executors import dask as executor
from gpuanom.jobs.progress import Progress
from tests.cluster.conftest import PRIVATE
from tests.conftest import needs_gpu
from tests.jobs.lakes import COMMAND, FAST, files_in, job, trips, write

FILES = 60


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return write(
        tmp_path_factory.mktemp("in"), [trips(500, n) for n in range(FILES)], [f"k={n}/a" for n in range(FILES)]
    )


@pytest.fixture(scope="module")
def expected(lake, tmp_path_factory):
    out = tmp_path_factory.mktemp("local")
    job(lake, out)
    return files_in(out)


class After(Progress):
    """Does something once a few units are done."""

    def __init__(self, action):
        self.action, self.rows = action, 0

    def advance(self, rows):
        self.rows += rows
        if self.rows == 2500:
            self.action()


def start(lake, out, cluster):
    flags = "--param", "n_estimators=10", "--no-report", "--cluster", cluster
    return subprocess.Popen(
        [*COMMAND, "score", lake, "-o", out, *flags], stderr=subprocess.PIPE, text=True, process_group=0
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_cluster_writes_what_threads_write(lake, expected, client, tmp_path):
    progress = After(lambda: None)
    with get_task_stream(client) as stream:
        job(lake, tmp_path, client=client, progress=progress)
    assert files_in(tmp_path) == expected and progress.rows == FILES * 500
    assert len({task["worker"] for task in stream.data if "score_unit" in str(task["key"])}) == 2
    assert client.status == "running"


def test_the_client_reads_no_more_than_a_few_first_rows(lake, client, tmp_path, monkeypatch):
    read, real = [], gpuanom.sources.reading.Reader._read
    monkeypatch.setattr(gpuanom.sources.reading.Reader, "_read", lambda *args: read.append(args) or real(*args))
    job(lake, tmp_path, client=client)
    assert sum(piece.n_rows for _, piece, _ in read) <= 1000


def test_a_neighbour_detector_with_a_filter(lake, client, tmp_path):
    options = {"detector": "lof", "params": {}, "where": "seats > 2 and k < 9"}
    assert job(lake, tmp_path / "a", client=client, **options) == job(lake, tmp_path / "b", **options)


def test_every_task_run_twice_does_no_harm(lake, expected, client, tmp_path, monkeypatch):
    real = executor.ClusterExecutor.run

    def doubled(self, task, shared, items, on_result, *_):
        twice = [item for item in items for _ in range(2)]
        real(self, task, shared, twice, lambda index, result: index % 2 or on_result(index // 2, result))

    monkeypatch.setattr(executor.ClusterExecutor, "run", doubled)
    job(lake, tmp_path, client=client)
    assert files_in(tmp_path) == expected


@pytest.mark.parametrize("victims", [1, 2])
def test_killing_workers(victims, lake, expected, client, tmp_path):
    pids = list(client.run(os.getpid).values())[:victims]
    job(lake, tmp_path, client=client, progress=After(lambda: [os.kill(pid, signal.SIGKILL) for pid in pids]))
    assert files_in(tmp_path) == expected and not any(map(psutil.pid_exists, pids))


def test_adding_a_worker(lake, expected, cluster, client, tmp_path):
    def add_one():
        cluster.scale(3)
        client.wait_for_workers(3)
        time.sleep(tasks.POLL_SECONDS)

    result = gpuanom.score(lake, tmp_path, client=client, progress=After(add_one), **FAST)
    assert files_in(tmp_path) == expected and "3 workers" in result.manifest["executor"]


def test_killing_the_client_and_running_again(lake, expected, cluster, tmp_path):
    first = start(lake, tmp_path, cluster.scheduler_address)
    wait_until(lambda: len(list(tmp_path.glob("_gpuanom/*/tallies/*.tally"))) > 2)
    first.kill()
    first.communicate()
    assert not (tmp_path / "scores").exists()
    assert gpuanom.score(lake, tmp_path, cluster=cluster.scheduler_address, **FAST).manifest["units"]["resumed"] > 2
    assert files_in(tmp_path) == expected


def test_a_bad_worker_gives_one_clear_message(lake, client, tmp_path):
    address = next(iter(client.nthreads()))
    for damage, repair, message in [
        ("import gpuanom.version as v; v.kept, v.__version__ = v.__version__, '0.0'",
         "import gpuanom.version as v; v.__version__ = v.kept", "has gpuanom 0.0"),
        ("import sys; sys.kept, sys.modules['gpuanom.version'] = sys.modules['gpuanom.version'], None",
         "import sys; sys.modules['gpuanom.version'] = sys.kept", "has no working gpuanom"),
        ("import fsspec; fs = fsspec.get_filesystem_class('file'); fs.kept = fs.info; fs.info = lambda *_: open('/-')",
         "import fsspec; fs = fsspec.get_filesystem_class('file'); fs.info = fs.kept", "cannot reach .*k=0/a"),
    ]:  # fmt: skip
        client.run(lambda code=damage: exec(code, {}), workers=[address])
        with pytest.raises(ClusterError, match=f"The worker {address} {message}"):
            job(lake, tmp_path / "out", client=client)
        client.run(lambda code=repair: exec(code, {}), workers=[address])
    assert not (tmp_path / "out").exists()


def test_a_workers_error_keeps_its_message(client, tmp_path):
    model = gpuanom.fit(write(tmp_path / "in", [trips()]))
    with open(tmp_path / "in" / "part-0.parquet", "r+b") as file:
        file.write(b"PAR1" + b"\xff" * 40)
    with pytest.raises(InputError, match=r"part-0\.parquet cannot be read"):
        job(tmp_path / "in", tmp_path / "out", model=model, client=client)


def test_our_own_cluster_is_private_and_closes_on_ctrl_c(lake, expected, tmp_path):
    command = start(lake, tmp_path, "local")
    wait_until(lambda: any(tmp_path.glob("_gpuanom/job.json")))
    family = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
    listening = {link.laddr.ip for process in family for link in process.net_connections() if link.status == "LISTEN"}
    os.killpg(command.pid, signal.SIGINT)  # as a terminal does
    said = command.communicate()[1]
    assert "Traceback" not in said and "INFO" not in said and command.returncode == 130
    assert listening == {"127.0.0.1"} and len(family) > 2
    wait_until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family))
    job(lake, tmp_path)
    assert files_in(tmp_path) == expected


@pytest.mark.parametrize(("limit", "cores"), [(None, 2), (1, 1)])
def test_a_worker_with_one_dask_thread_uses_its_share_of_the_cores(limit, cores, monkeypatch):
    monkeypatch.setattr(threads, "core_count", lambda: 2)
    monkeypatch.setattr(worker, "core_count", lambda: 2)

    def thread_of(shared, item):
        time.sleep(0.05)
        return threading.get_ident()

    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **PRIVATE) as cluster, Client(cluster) as client:
        assert len(set(executor.ClusterExecutor(client, threads=limit).map(thread_of, None, range(8)))) == cores


def test_only_a_few_tasks_are_submitted_ahead(client):
    ahead = []

    def count_tasks(index, result):
        ahead.append(sum("gpuanom-max" in str(key) for key in list(client.futures)))

    executor.ClusterExecutor(client).run(max, 0, range(60 * os.cpu_count()), count_tasks)
    assert 0 < max(ahead) <= 4 * sum(client.nthreads().values())


@needs_gpu
def test_dask_cuda(lake, expected, tmp_path):
    pytest.importorskip("dask_cuda")
    assert gpuanom.score(lake, tmp_path, cluster="cuda", device="cuda", **FAST).manifest["devices"] == ["cuda"]
    assert files_in(tmp_path) == expected
