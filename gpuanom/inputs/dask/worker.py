"""What runs on a Dask worker."""

import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from distributed import get_worker, secede

from gpuanom.core.storage import Location
from gpuanom.core.threads import core_count, thread_limit
from gpuanom.device import choose_device, to_host
from gpuanom.inputs.rows import RangeFunction

_changed = threading.Condition()
_busy: dict[str, int] = {}  # by worker, since several can share a process


def cores() -> tuple[str, list[int], int]:
    """This host, the cores that this process may run on, and how many of them its quota allows."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(core_count())
    return socket.gethostname(), sorted(allowed), core_count()


def ignore_interrupts() -> None:
    """A terminal sends Ctrl-C to the workers that we started too. They should wait to be closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def unreachable(locations: list[Location]) -> str | None:
    for location in locations:
        try:
            location.fs.info(location.path)
        except Exception as error:  # each file system has errors of its own
            return f"{location} ({type(error).__name__})"
    return None


def run_task(item: bytes, task: Callable[[Any, Any], Any], shared: Any, slots: int, threads: int) -> Any:
    """Run a task once one of the worker's `slots` cores is free.

    A GPU worker has one Dask thread but many cores to decode with. The task waits for a core on that thread,
    and then gives the thread up, so that the next task can start beside it.
    """
    worker = get_worker()
    with _changed:
        _changed.wait_for(lambda: _busy.get(worker.address, 0) < slots)
        _busy[worker.address] = _busy.get(worker.address, 0) + 1
    try:
        if slots > worker.state.nthreads:
            secede()
        with thread_limit(threads):
            return task(shared, pickle.loads(item))
    finally:
        with _changed:
            _busy[worker.address] -= 1
            _changed.notify_all()


def run_range(shared: tuple[RangeFunction, Any, str], span: tuple[int, int]) -> tuple[Any, ...]:
    function, payload, requested = shared
    device = choose_device(requested)
    with device.own_stream():
        return tuple(map(to_host, function(payload, *span, device)))


def threads_for_a_block() -> int | None:
    try:
        return max(1, core_count() // get_worker().state.nthreads)
    except ValueError:  # a local scheduler, whose threads share our one pool
        return None
