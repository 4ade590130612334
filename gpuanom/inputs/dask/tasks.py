"""Mapping a function over many items on a Dask cluster. Dask decides where and when each task runs."""

import logging
import pickle
import queue
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress

import numpy as np
from distributed import Client, Future, KilledWorker

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.errors import ClusterError, GpuanomError
from gpuanom.inputs.dask import worker
from gpuanom.inputs.dask.shipping import ship
from gpuanom.inputs.rows import RangeFunction

WORKER_WAIT_SECONDS = 300
POLL_SECONDS = 0.5
_COPY_WAIT_SECONDS = 10
# Submitted tasks per Dask thread. This bounds memory; Dask needs more than two to queue them for any free worker.
_PENDING_PER_THREAD = 4
_ITEMS_PER_CORE = 4  # In a task that uses several cores, so that few of them idle while its last item ends.
_RANGE_ROWS = 1024


class Workers:
    """A client's workers, which may come and go.

    `threads` limits the cores that each one uses, and `check` is given the addresses of new ones before their use.
    """

    def __init__(
        self, client: Client, threads: int | None = None, check: Callable[[list[str]], None] = lambda addresses: None
    ) -> None:
        self._client, self._threads, self._check = client, threads, check
        self._cores: dict[str, worker.Cores] = {}
        self.dask_threads: dict[str, int] = {}
        self.core_shares: dict[str, int] = {}

    def refresh(self) -> None:
        """Wait for a worker if there is none, check the new ones, and divide each host's cores among its workers."""
        while (threads := self._running()) != self.dask_threads:
            if new := [address for address in threads if address not in self._cores]:
                self._check(new)
                self._cores |= self._client.run(worker.cores, workers=new, on_error="ignore")
            live = {address: self._cores[address] for address in threads if address in self._cores}
            if not live:  # They died during their checks.
                time.sleep(POLL_SECONDS)
                continue
            shares = _core_shares(live)
            self._client.run(worker.set_core_share, shares, workers=list(live), on_error="ignore")
            self.dask_threads = {address: threads[address] for address in live}
            most = self._threads if self._threads and self._threads > 0 else max(shares.values())
            self.core_shares = {address: max(threads[address], min(shares[address], most)) for address in live}
            return

    def results[S, T, R](
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T]
    ) -> Generator[tuple[int, R], None, None]:
        """Yield `(index, function(shared, items[index]))` for each item, as the results arrive."""
        self.refresh()
        token, client = uuid.uuid4().hex, self._client
        name, shipped = f"gpuanom-{function.__name__.strip('_')}-{token}", ship(client, pickle.dumps(shared, 5), token)
        pending: dict[Future, int] = {}  # The index of each task's first item.
        finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        submitted, refreshed = 0, time.monotonic()
        try:
            self._copy_to_all(shipped)
            while pending or submitted < len(items):
                if time.monotonic() > refreshed + POLL_SECONDS:
                    self.refresh()
                    refreshed = time.monotonic()
                step = self._items_per_task(len(items) - submitted)
                room = _PENDING_PER_THREAD * sum(self.dask_threads.values()) - len(pending)
                if starts := range(submitted, min(len(items), submitted + room * step), step):
                    # Pickled items spare the scheduler from looking inside them.
                    pickled = [pickle.dumps(items[start : start + step]) for start in starts]
                    keys = [(name, start) for start in starts]
                    futures = client.map(
                        worker.run_items, pickled, key=keys, function=function, shared=shipped, threads=self._threads
                    )
                    for future, start in zip(futures, starts, strict=True):
                        pending[future] = start
                        future.add_done_callback(finished.put)
                    submitted = starts[-1] + step
                done = _drain(finished)
                for future, results in zip(done, self._gather(done), strict=True):
                    yield from enumerate(results, pending.pop(future))
                    future.release()
        finally:
            if client.status == "running":
                client.cancel([*pending, shipped])

    def spread(
        self, function: RangeFunction, payload: object, count: int, device: Device, worker_device: str = "auto"
    ) -> tuple[Array, ...]:
        """Compute `function(payload, 0, count, device)` in ranges on the workers."""
        self.refresh()
        step = _RANGE_ROWS * -(-count // (_RANGE_ROWS * _ITEMS_PER_CORE * sum(self.core_shares.values())))
        spans = [(start, min(start + step, count)) for start in range(0, count, step)]
        parts = dict(self.results(worker.run_range, (function, payload, worker_device), spans))
        ordered = (parts[index] for index in range(len(spans)))
        return tuple(device.put(np.concatenate(arrays)) for arrays in zip(*ordered, strict=True))

    def _running(self) -> dict[str, int]:
        """The number of Dask threads of each worker. There is at least one worker."""
        try:
            while not (threads := self._client.nthreads()):
                logging.getLogger("gpuanom").warning("The cluster has no workers; waiting for one.")
                self._client.wait_for_workers(1, WORKER_WAIT_SECONDS)
        except (OSError, RuntimeError) as error:
            raise ClusterError(f"The cluster has no workers, or is gone. A job can be resumed. {error}") from error
        return threads

    def _items_per_task(self, items_left: int) -> int:
        """Enough to fill the cores behind one Dask thread, but few enough to leave work for every thread."""
        cores = max(self.core_shares[address] // threads for address, threads in self.dask_threads.items())
        fair_share = -(-items_left // sum(self.dask_threads.values()))
        return 1 if cores == 1 else max(1, min(_ITEMS_PER_CORE * cores, fair_share))

    def _copy_to_all(self, shipped: Future) -> None:
        """Dask starts a task where its inputs are, so a short run would otherwise start on one worker alone."""
        copies = [
            self._client.submit(id, shipped, workers=[address], allow_other_workers=True, pure=False)
            for address in self.dask_threads
        ]
        with suppress(TimeoutError):  # A worker may be busy with somebody else's tasks.
            for copy in copies:
                copy.exception(_COPY_WAIT_SECONDS)  # This only waits. The tasks themselves report any error.

    def _gather(self, done: list[Future]) -> list[list]:
        try:
            return self._client.gather(done)
        except (GpuanomError, OSError, ImportError):
            self.refresh()  # The cause may be a worker that has just joined, and its check will say so.
            raise
        except KilledWorker as error:
            raise ClusterError(f"Workers keep dying on one task. A job can be resumed. {error}") from error


def _core_shares(workers: dict[str, worker.Cores]) -> dict[str, int]:
    """Divide each core equally among the workers that may run on it."""
    users = Counter((host, core) for host, allowed, _ in workers.values() for core in allowed)
    return {
        address: max(1, round(quota * sum(1 / users[host, core] for core in allowed) / len(allowed)))
        for address, (host, allowed, quota) in workers.items()
    }


def _drain(finished: "queue.SimpleQueue[Future]") -> list[Future]:
    try:
        return [finished.get(timeout=POLL_SECONDS), *(finished.get() for _ in range(finished.qsize()))]
    except queue.Empty:
        return []
