"""Running a job's tasks on a Dask cluster."""

import logging
import pickle
import queue
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
from distributed import Client, Future, KilledWorker, LocalCluster

from gpuanom.core.storage import Location
from gpuanom.core.typing import Array
from gpuanom.device import Device, gpu_count
from gpuanom.errors import ClusterError, GpuanomError, InputError
from gpuanom.inputs import MatrixRows, Rows
from gpuanom.inputs.dask import worker
from gpuanom.inputs.dask.shipping import ship
from gpuanom.inputs.rows import RangeFunction
from gpuanom.jobs.executors.threads import Executor
from gpuanom.version import __version__

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

WORKER_WAIT_SECONDS = 300
_POLL_SECONDS = 0.5
_RANGE_ROWS = 1024


class ClusterExecutor(Executor):
    """Keeps each worker a little more than busy, so the graph is small and a new worker gets work at once."""

    def __init__(self, client: Client, device: str = "auto") -> None:
        self._client, self._device = client, device
        self._locations: list[Location] = []
        self._cores: dict[str, tuple[str, list[int], int]] = {}  # of each worker that has passed its checks
        self._slots: dict[str, int] = {}

    def describe(self) -> str:
        return f"Dask, {len(self._slots)} workers, {sum(self._slots.values())} threads"

    def require_access(self, *locations: Location) -> None:
        _require_gpuanom("The scheduler", self._client.run_on_scheduler(_version_probe()))
        self._locations, self._cores = list(locations), {}
        self._refresh()

    def fitting_device(self, device: str) -> str:
        return "cpu" if self._device == "cpu" else "auto"  # the client need not have a GPU

    def scoring_device(self, device: str) -> str:
        return self._device

    def spreading(self, matrix: np.ndarray) -> Rows:
        return _SpreadRows(matrix, self)

    def spread(self, function: RangeFunction, payload: Any, count: int, device: Device) -> tuple[Array, ...]:
        self._refresh()
        step = _RANGE_ROWS * -(-count // (_RANGE_ROWS * 4 * sum(self._slots.values())))
        spans = [(start, min(start + step, count)) for start in range(0, count, step)]
        parts = self.map(worker.run_range, (function, payload, self._device), spans)
        return tuple(device.put(np.concatenate(arrays)) for arrays in zip(*parts, strict=True))

    def run(
        self,
        task: Callable[[S, T], R],
        shared: S,
        items: Sequence[T],
        on_result: Callable[[int, R], None],
        on_rows: Callable[[int, int], None] = lambda index, rows: None,
    ) -> None:
        name, shipped = f"gpuanom-{task.__name__.strip('_')}-{uuid.uuid4().hex}", ship(self._client, shared)
        flying: dict[Future, tuple[int, str]] = {}
        finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        submitted, refreshed = 0, -np.inf
        try:
            while flying or submitted < len(items):
                if time.monotonic() > refreshed + _POLL_SECONDS:
                    self._refresh()
                    refreshed = time.monotonic()
                for address, count in self._vacancies(flying, len(items) - submitted).items():
                    indices, slots = range(submitted, submitted + count), self._slots[address]
                    futures = self._client.map(
                        worker.run_task,
                        [pickle.dumps(items[index]) for index in indices],  # which spares the scheduler unpacking them
                        key=[f"{name}-{index}" for index in indices],
                        workers=[address],
                        allow_other_workers=True,
                        task=task,
                        shared=shipped,
                        slots=slots,
                        threads=max(1, slots // -(-len(items) // len(self._slots))),
                    )
                    for future, index in zip(futures, indices, strict=True):
                        flying[future] = index, address
                        future.add_done_callback(finished.put)
                    submitted += count
                done = _drain(finished)
                for future, result in zip(done, self._gather(done), strict=True):
                    on_result(flying.pop(future)[0], result)
                    future.release()
        finally:
            if self._client.status == "running":
                self._client.cancel([*flying, shipped])

    def _vacancies(self, flying: dict[Future, tuple[int, str]], most: int) -> Counter[str]:
        """How many of the next `most` tasks each worker should get: the emptiest first."""
        load, extra = Counter(address for _, address in flying.values()), Counter[str]()
        for _ in range(most):
            address = min(self._slots, key=lambda address: load[address] / self._slots[address])
            if load[address] > 1.5 * self._slots[address]:
                break
            load[address] += 1
            extra[address] += 1
        return extra

    def _gather(self, done: list[Future]) -> list[Any]:
        try:
            return self._client.gather(done)
        except (GpuanomError, OSError):
            self._refresh()  # a worker that has just joined may be the cause
            raise
        except KilledWorker as error:
            raise ClusterError(f"Workers keep dying on one task; the same command resumes. {error}") from error

    def _refresh(self) -> None:
        """Check each new worker, and divide every host's cores among the workers that may use them."""
        try:
            if not self._client.nthreads():
                logging.getLogger("gpuanom").warning("The cluster has no workers; waiting for one.")
                self._client.wait_for_workers(1, WORKER_WAIT_SECONDS)
            threads = self._client.nthreads()
        except (OSError, RuntimeError) as error:
            raise ClusterError(f"The cluster has no workers or is gone; the same command resumes. {error}") from error
        if new := [address for address in threads if address not in self._cores]:
            self._admit(new)
        live = {address: self._cores[address] for address in threads if address in self._cores}
        if not live:  # they died during their checks
            time.sleep(_POLL_SECONDS)
            return self._refresh()
        users = Counter((host, core) for host, allowed, _ in live.values() for core in allowed)
        self._slots = {
            address: max(threads[address], round(quota * np.mean([1 / users[host, core] for core in allowed])))
            for address, (host, allowed, quota) in live.items()
        }

    def _admit(self, addresses: list[str]) -> None:
        def ask(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
            return self._client.run(function, *arguments, workers=addresses, on_error="ignore")

        for address, version in ask(_version_probe()).items():
            _require_gpuanom(f"The worker {address}", version)
        for address, problem in ask(worker.unreachable, self._locations).items():
            if problem:
                raise ClusterError(
                    f"The worker {address} cannot reach {problem}. Workers read and write storage themselves, so each "
                    "needs the input and the output under the same paths, or the same credentials."
                )
        self._cores |= ask(worker.cores)


class _SpreadRows(MatrixRows):
    def __init__(self, matrix: np.ndarray, executor: ClusterExecutor) -> None:
        super().__init__(matrix)
        self._executor = executor

    def spread(self, function: RangeFunction, payload: Any, count: int, device: Device) -> tuple[Array, ...]:
        return self._executor.spread(function, payload, count, device)


def _drain(finished: "queue.SimpleQueue[Future]") -> list[Future]:
    try:
        return [finished.get(timeout=_POLL_SECONDS), *(finished.get() for _ in range(finished.qsize()))]
    except queue.Empty:
        return []


def _version_probe() -> Callable[[], str]:
    """A nested function travels as code, so it runs where gpuanom is missing."""

    def version() -> str:
        try:
            from gpuanom.jobs.unit import score_unit  # noqa: F401  # all that a task will import
            from gpuanom.version import __version__
        except ImportError as error:
            return f"no working gpuanom ({error})"
        return f"gpuanom {__version__}"

    return version


def _require_gpuanom(who: str, found: str) -> None:
    if found != f"gpuanom {__version__}":
        raise ClusterError(f"{who} has {found}. Install gpuanom {__version__} there, as on this machine.")


@contextmanager
def open_cluster(client: Client | None, cluster: str | None, device: str) -> Iterator[ClusterExecutor]:
    """What this starts, it closes, however the block ends. The caller's client stays open."""
    with ExitStack() as stack:
        if client is None:
            target = stack.enter_context(_start(cluster)) if cluster in ("local", "cuda") else cluster
            if ":" not in str(cluster) and target is cluster:
                raise InputError(f"--cluster must be local, cuda, none or a scheduler's address, not {cluster!r}.")
            try:
                client = stack.enter_context(Client(target, set_as_default=False))
            except (OSError, ValueError) as error:
                raise ClusterError(f"Cannot reach a Dask scheduler at {cluster}: {error}") from error
            if target is not cluster:
                client.run(worker.ignore_interrupts)
        yield ClusterExecutor(client, "cpu" if (cluster, device) == ("local", "auto") else device)


def _start(kind: str | None) -> Any:
    # Dask runs whatever reaches its ports, and by default serves its dashboard on every interface.
    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options: dict[str, Any] = private | {"scheduler_kwargs": {"dashboard": False}, "silence_logs": logging.CRITICAL}
    if kind == "local":
        return LocalCluster(**options)
    if not gpu_count():
        raise ClusterError("--cluster cuda needs an NVIDIA GPU and its driver, and this process sees none.")
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise ClusterError(
            f"Using several GPUs needs dask-cuda ({error}). Install the cuda12 or cuda13 extra, or pass --cluster none."
        ) from error
    return LocalCUDACluster(**options)
