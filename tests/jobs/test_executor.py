"""Running a job's tasks on this process's threads."""

import os
import signal
import threading
import time

import pytest

from gpuanom.core.threads import thread_count, thread_limit
from gpuanom.jobs.executors.threads import Executor, heartbeat


def test_no_task_runs_on_the_thread_that_ctrl_c_interrupts():
    with thread_limit(1):
        seen = Executor().map(lambda shared, item: (threading.get_ident(), thread_count()), None, range(4))
    assert all(thread != threading.get_ident() and count == 1 for thread, count in seen)


def test_ctrl_c_stops_a_task_at_its_next_heartbeat_and_starts_no_other():
    pytest.importorskip("polars")  # Its handler of Ctrl-C keeps a wait without a timeout from being interrupted.
    started, finished = [], []

    def task(shared, item):
        started.append(item)
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)
        for _ in range(1000):
            heartbeat(0)
            time.sleep(0.01)
        finished.append(item)

    with thread_limit(1), pytest.raises(KeyboardInterrupt):
        Executor().map(task, None, range(3))
    assert (started, finished) == ([0], [])
