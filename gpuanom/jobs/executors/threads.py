"""Running a job's tasks on this process's threads, and choosing between that and a cluster."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.util import find_spec
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from gpuanom.core.stopping import raise_if_stopped, stoppable_map
from gpuanom.core.storage import Location
from gpuanom.core.threads import parallel_map, thread_count, thread_limit
from gpuanom.device import gpu_count
from gpuanom.errors import InputError
from gpuanom.inputs import MatrixRows, Rows

if TYPE_CHECKING:
    from distributed import Client


_FEWEST_CLUSTER_ROWS = 10_000_000  # Starting a worker on every GPU takes several seconds.
_BACKGROUND_THREADS = 8  # They only wait for storage, and a disk commits several files at once.
_heartbeat: ContextVar[Callable[[int], None]] = ContextVar("heartbeat", default=lambda rows: None)
_background: ContextVar[Callable[[Callable[[], None]], None]] = ContextVar("background", default=lambda step: step())
_requested_threads: ContextVar[int | None] = ContextVar("requested_threads", default=None)


def heartbeat(rows: int) -> None:
    """Report a long task's progress, and raise if the job has stopped."""
    raise_if_stopped()
    _heartbeat.get()(rows)


def in_background(step: Callable[[], None]) -> None:
    """Run a task's last step, which waits for storage, without holding up a core. `Executor.run` waits for it."""
    _background.get()(step)


@contextmanager
def limited_threads(threads: int | None, params: Mapping[str, object] | None = None) -> Iterator[None]:
    """Apply a job's `threads`, or else the `n_jobs` in its `params`, to gpuanom, Arrow, BLAS and Dask workers."""
    name, wanted = ("`threads`", threads) if threads is not None else ("n_jobs", (params or {}).get("n_jobs"))
    if wanted is None:
        yield
        return
    if not isinstance(wanted, Integral) or isinstance(wanted, bool) or wanted == 0:
        raise InputError(f"{name} must be a positive whole number, or -1 for all cores, not {wanted!r}.")
    from threadpoolctl import threadpool_limits

    count, arrow_threads = int(wanted), pa.cpu_count()
    token = _requested_threads.set(count)
    try:
        with thread_limit(count), threadpool_limits(thread_count()):
            pa.set_cpu_count(min(arrow_threads, thread_count()))
            yield
    finally:
        pa.set_cpu_count(arrow_threads)
        _requested_threads.reset(token)


class Executor:
    """Runs tasks on this process's threads."""

    def describe(self) -> str:
        return f"{thread_count()} threads"

    def require_access(self, *locations: Location) -> None:
        """Raise unless every worker can reach these locations."""

    def fitting_device(self, device: str) -> str:
        """The device that this process fits on, in a job that asks for `device`."""
        return device

    def scoring_device(self, device: str) -> str:
        """The device that tasks ask for, in a job that asks for `device`."""
        return device

    def spreading(self, matrix: np.ndarray) -> Rows:
        """Wrap `matrix`, so that a detector that is fitted on it shares its own queries among the workers."""
        return MatrixRows(matrix)

    def run[S, T, R](
        self,
        task: Callable[[S, T], R],
        shared: S,
        items: Sequence[T],
        on_result: Callable[[int, R], None],
        on_rows: Callable[[int, int], None] = lambda index, rows: None,
    ) -> None:
        """Call `on_result(index, task(shared, items[index]))` for each item, in any order, one call at a time."""
        lock, stopped = threading.Lock(), threading.Event()
        last_steps: list[Future[None]] = []

        def start_last_step(step: Callable[[], None]) -> None:
            last_steps.append(future := background.submit(step))
            future.add_done_callback(lambda done: stopped.set() if done.exception() else None)

        def run_one(index: int) -> None:
            def beat(rows: int) -> None:
                with lock:
                    on_rows(index, rows)

            heartbeat_token, background_token = _heartbeat.set(beat), _background.set(start_last_step)
            try:
                if not stopped.is_set():
                    result = task(shared, items[index])
                    with lock:
                        on_result(index, result)
            except CancelledError:
                pass  # Whatever stopped the job has the error to show.
            except BaseException:
                stopped.set()
                raise
            finally:
                _heartbeat.reset(heartbeat_token)
                _background.reset(background_token)

        with ThreadPoolExecutor(_BACKGROUND_THREADS) as background:
            stoppable_map(partial(parallel_map, run_one), [range(len(items))], 1, stopped)
        for future in last_steps:
            future.result()

    def map[S, T, R](self, task: Callable[[S, T], R], shared: S, items: Sequence[T]) -> list[R]:
        results: dict[int, R] = {}
        self.run(task, shared, items, results.__setitem__)
        return [results[index] for index in range(len(items))]


@contextmanager
def open_executor(client: "Client | None", cluster: str | None, device: str, n_rows: int) -> Iterator[Executor]:
    """The executor for the caller's client, the named cluster, or this process's threads."""
    if client is not None and cluster is not None:
        raise InputError("Pass either `client` or `cluster`, not both.")
    if cluster == "auto":
        cluster = "cuda" if device != "cpu" and _repays_a_gpu_cluster(n_rows) else None
    if client is None and cluster in (None, "none"):
        yield Executor()
        return
    from gpuanom.jobs.executors.dask import open_cluster

    with open_cluster(client, cluster, device, _requested_threads.get()) as executor:
        yield executor


def _repays_a_gpu_cluster(n_rows: int) -> bool:
    if n_rows < _FEWEST_CLUSTER_ROWS or gpu_count() < 2:
        return False
    if not (has_dask_cuda := find_spec("dask_cuda") is not None):
        warnings.warn("Using several GPUs needs dask-cuda, from the cuda12 or cuda13 extra.", stacklevel=5)
    return has_dask_cuda
