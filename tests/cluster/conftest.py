import pytest
from distributed import Client, LocalCluster

PRIVATE = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1, "silence_logs": 50}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, **PRIVATE) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client
