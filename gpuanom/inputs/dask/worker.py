"""The functions that run on a Dask worker."""

import os
import pickle
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from distributed import Worker, get_worker

from gpuanom.core.storage import Location
from gpuanom.core.threads import core_count, parallel_map, thread_limit
from gpuanom.device import choose_device, to_host
from gpuanom.inputs.rows import RangeFunction

_core_shares: dict[str, int] = {}  # By address, since several workers can share a process.


class Cores(NamedTuple):
    host: str
    allowed: list[int]  # The cores that the process may run on.
    quota: int  # How many of them it may use at once.


def cores() -> Cores:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(core_count())
    return Cores(socket.gethostname(), sorted(allowed), core_count())


def set_core_share(shares: dict[str, int], dask_worker: Worker) -> None:
    _core_shares[dask_worker.address] = shares[dask_worker.address]


def threads_per_task(most_per_worker: int | None = None) -> int | None:
    """This worker's share of its host's cores, divided among its Dask threads. None under a local scheduler."""
    try:
        worker = get_worker()
    except ValueError:
        return None
    share = _core_shares.get(worker.address, core_count())
    if most_per_worker is not None and most_per_worker > 0:
        share = min(share, most_per_worker)
    return max(1, share // worker.state.nthreads)


def ignore_interrupts() -> None:
    """A terminal also sends Ctrl-C to the workers that gpuanom started. They should wait to be closed instead."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def unreachable(locations: list[Location]) -> str | None:
    """Describe the first location that this worker cannot reach, if there is one."""
    for location in locations:
        try:
            location.fs.info(location.path)
        except Exception as error:  # Each file system has its own errors.
            return f"{location} ({type(error).__name__})"
    return None


def run_items[S, T, R](pickled_items: bytes, function: Callable[[S, T], R], shared: S, threads: int | None) -> list[R]:
    """Run one Dask task. Its items run side by side, which is how a worker with one Dask thread uses many cores."""
    with thread_limit(threads_per_task(threads)):
        return parallel_map(partial(function, shared), pickle.loads(pickled_items))


def run_range(shared: tuple[RangeFunction, object, str], span: tuple[int, int]) -> tuple[np.ndarray, ...]:
    function, payload, requested = shared
    device = choose_device(requested)
    with device.own_stream():
        return tuple(map(to_host, function(payload, *span, device)))
