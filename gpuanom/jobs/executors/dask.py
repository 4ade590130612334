"""Running a job's tasks on a Dask cluster."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
from distributed import Client, LocalCluster
from distributed.deploy.utils import nprocesses_nthreads

from gpuanom.core.storage import Location
from gpuanom.core.threads import thread_count
from gpuanom.core.typing import Array
from gpuanom.device import Device, gpu_count
from gpuanom.errors import ClusterError, InputError
from gpuanom.inputs import MatrixRows, Rows
from gpuanom.inputs.dask import worker
from gpuanom.inputs.dask.tasks import Workers
from gpuanom.inputs.rows import RangeFunction
from gpuanom.jobs.executors.threads import Executor
from gpuanom.version import __version__


class ClusterExecutor(Executor):
    """Runs tasks on a client's workers, and checks that each worker is able to run them."""

    def __init__(self, client: Client, device: str = "auto", threads: int | None = None) -> None:
        self._client, self._device = client, device
        self._locations: list[Location] = []
        self._workers = Workers(client, threads, self._check_workers)

    def describe(self) -> str:
        shares = self._workers.core_shares
        return f"Dask, {len(shares)} workers, {sum(shares.values())} threads"

    def require_access(self, *locations: Location) -> None:
        _require_gpuanom("The scheduler", self._client.run_on_scheduler(_version_probe()))
        self._locations = list(locations)
        if checked_before := list(self._workers.dask_threads):
            self._check_workers(checked_before)
        self._workers.refresh()

    def fitting_device(self, device: str) -> str:
        return "cpu" if self._device == "cpu" else "auto"  # The client does not need a GPU.

    def scoring_device(self, device: str) -> str:
        return self._device

    def spreading(self, matrix: np.ndarray) -> Rows:
        return _SpreadRows(matrix, self._workers, self._device)

    def run[S, T, R](
        self,
        task: Callable[[S, T], R],
        shared: S,
        items: Sequence[T],
        on_result: Callable[[int, R], None],
        on_rows: Callable[[int, int], None] = lambda index, rows: None,
    ) -> None:
        with closing(self._workers.results(task, shared, items)) as results:
            for index, result in results:
                on_result(index, result)

    def _check_workers(self, addresses: list[str]) -> None:
        for address, version in self._client.run(_version_probe(), workers=addresses, on_error="ignore").items():
            _require_gpuanom(f"The worker {address}", version)
        problems = self._client.run(worker.unreachable, self._locations, workers=addresses, on_error="ignore")
        for address, problem in problems.items():
            if problem:
                raise ClusterError(
                    f"The worker {address} cannot reach {problem}. Workers read and write storage themselves, so each "
                    "needs the input and the output under the same paths, or the same credentials."
                )


class _SpreadRows(MatrixRows):
    def __init__(self, matrix: np.ndarray, workers: Workers, worker_device: str) -> None:
        super().__init__(matrix)
        self._workers, self._worker_device = workers, worker_device

    def spread(self, function: RangeFunction, payload: object, count: int, device: Device) -> tuple[Array, ...]:
        return self._workers.spread(function, payload, count, device, self._worker_device)


def _version_probe() -> Callable[[], str]:
    """Dask sends a nested function as code, so this one also runs where gpuanom is missing."""

    def version() -> str:
        try:
            from gpuanom.jobs.unit import score_unit  # noqa: F401  # It imports all that a task needs.
            from gpuanom.version import __version__
        except ImportError as error:
            return f"no working gpuanom ({error})"
        return f"gpuanom {__version__}"

    return version


def _require_gpuanom(who: str, found: str) -> None:
    if found != f"gpuanom {__version__}":
        raise ClusterError(f"{who} has {found}. Install gpuanom {__version__} there, as on this machine.")


@contextmanager
def open_cluster(
    client: Client | None, cluster: str | None, device: str, threads: int | None = None
) -> Iterator[ClusterExecutor]:
    """Whatever this starts is closed however the block ends. The caller's own client stays open."""
    with ExitStack() as stack:
        if client is None:
            target = stack.enter_context(_start(cluster)) if cluster in ("local", "cuda") else cluster
            if ":" not in str(cluster) and target is cluster:
                raise InputError(f"`cluster` must be local, cuda, none or a scheduler's address, not {cluster!r}.")
            try:
                client = stack.enter_context(Client(target, set_as_default=False))
            except (OSError, ValueError) as error:
                raise ClusterError(f"Cannot reach a Dask scheduler at {cluster}: {error}") from error
            if target is not cluster:
                client.run(worker.ignore_interrupts)
                threads = max(1, thread_count() // len(client.nthreads())) if threads else None  # They share this host.
        yield ClusterExecutor(client, "cpu" if (cluster, device) == ("local", "auto") else device, threads)


def _start(kind: str | None) -> LocalCluster:
    # Dask runs any code that reaches its ports, and by default it serves its dashboard on every interface.
    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options: dict[str, Any] = private | {"scheduler_kwargs": {"dashboard": False}, "silence_logs": logging.CRITICAL}
    if kind == "local":
        processes, threads = nprocesses_nthreads(thread_count())
        return LocalCluster(n_workers=processes, threads_per_worker=threads, **options)
    if not gpu_count():
        raise ClusterError('`cluster="cuda"` needs an NVIDIA GPU and its driver, and this process sees none.')
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise ClusterError(
            f"Using several GPUs needs dask-cuda ({error}). "
            'Install the cuda12 or cuda13 extra, or pass `cluster="none"`.'
        ) from error
    return LocalCUDACluster(**options)
