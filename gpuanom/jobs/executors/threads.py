"""Running a job's tasks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from gpuanom.core.storage import Location
from gpuanom.core.threads import core_count, parallel_map
from gpuanom.errors import InputError
from gpuanom.inputs import MatrixRows, Rows

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

_heartbeat: ContextVar[Callable[[int], None]] = ContextVar("heartbeat", default=lambda rows: None)


def heartbeat(rows: int) -> None:
    """A long task calls this as it goes: it shows progress, and raises if the job has stopped."""
    _heartbeat.get()(rows)


class Executor:
    """Runs tasks on this process's threads."""

    def describe(self) -> str:
        return f"{core_count()} threads"

    def require_access(self, *locations: Location) -> None:
        """Stop unless every worker can see these."""

    def fitting_device(self, device: str) -> str:
        """Where this process fits, in a job that asks for `device`."""
        return device

    def scoring_device(self, device: str) -> str:
        """What the tasks of a job that asks for `device` should ask for."""
        return device

    def spreading(self, matrix: np.ndarray) -> Rows:
        """`matrix`, such that a detector fitted on it shares its own queries among the workers."""
        return MatrixRows(matrix)

    def run(
        self,
        task: Callable[[S, T], R],
        shared: S,
        items: Sequence[T],
        on_result: Callable[[int, R], None],
        on_rows: Callable[[int, int], None] = lambda index, rows: None,
    ) -> None:
        """Call `on_result(index, task(shared, items[index]))` once an item: in any order, one call at a time."""
        lock, stopped = threading.Lock(), threading.Event()

        def run_one(index: int) -> None:
            def beat(rows: int) -> None:
                if stopped.is_set():
                    raise CancelledError
                with lock:
                    on_rows(index, rows)

            token = _heartbeat.set(beat)
            try:
                result = task(shared, items[index])
                with lock:
                    on_result(index, result)
            except CancelledError:
                pass  # the task that stopped the job has the error to show
            except BaseException:
                stopped.set()
                raise
            finally:
                _heartbeat.reset(token)

        parallel_map(run_one, range(len(items)))

    def map(self, task: Callable[[S, T], R], shared: S, items: Sequence[T]) -> list[R]:
        results: dict[int, R] = {}
        self.run(task, shared, items, results.__setitem__)
        return [results[index] for index in range(len(items))]


@contextmanager
def open_executor(client: Any, cluster: str | None, device: str) -> Iterator[Executor]:
    """The caller's client, the named cluster, or this process's threads."""
    if client is not None and cluster is not None:
        raise InputError("Give either a client or a cluster, not both.")
    if client is None and cluster in (None, "none"):
        yield Executor()
        return
    from gpuanom.jobs.executors.dask import open_cluster

    with open_cluster(client, cluster, device) as executor:
        yield executor
