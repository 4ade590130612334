"""The one thread pool. Loops are serial `nogil` functions; all CPU parallelism comes from here."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache

import joblib

# Reads some state of the calling thread, and returns a function that gives it to another thread.
ThreadState = Callable[[], Callable[[], object]]

_MOST_IN_FLIGHT = 4
_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_inherited: list[ThreadState] = []


@cache
def core_count() -> int:
    """Cores that this process may use, given its affinity and its container's quota."""
    return int(joblib.cpu_count())


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), thread_name_prefix="gpuanom")


os.register_at_fork(after_in_child=_pool.cache_clear)


def inherit_in_threads(state: ThreadState) -> ThreadState:
    """Register thread-local state, such as the current GPU, that helper threads must take from their caller."""
    _inherited.append(state)
    return state


def in_callers_context[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`function` for a helper thread, where it will see this thread's context variables and its current GPU."""
    context, setters = copy_context(), [state() for state in _inherited]

    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        for set_state in setters:
            set_state()
        return context.copy().run(function, *arguments, **keywords)

    return call


def thread_count() -> int:
    """Threads that the current call may use."""
    return _limit.get() or core_count()


@contextmanager
def thread_limit(n_jobs: int | None) -> Iterator[None]:
    """Lower `thread_count` inside the block. Negative values count back from all cores, as in joblib."""
    if n_jobs is None:
        n_jobs = -1
    wanted = n_jobs if n_jobs > 0 else core_count() + 1 + n_jobs
    token = _limit.set(max(1, min(wanted, thread_count())))
    try:
        yield
    finally:
        _limit.reset(token)


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`[function(item) for item in items]` on `thread_count()` threads.

    The caller works too and never waits for a queued helper, so nested calls cannot deadlock.
    """
    todo = list(items)
    threads = min(thread_count(), len(todo))
    if threads <= 1:
        return [function(item) for item in todo]
    share = thread_count() // threads
    queue = enumerate(todo)
    results: dict[int, R] = {}
    failed = threading.Event()

    def drain() -> None:
        with thread_limit(share):
            try:
                for index, item in queue:
                    if failed.is_set():
                        return
                    results[index] = function(item)
            except BaseException:
                failed.set()
                raise

    helpers = [_pool().submit(in_callers_context(drain)) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in errors:
        if error is not None:
            raise error
    return [results[index] for index in range(len(todo))]


def parallel_ranges[R](function: Callable[[int, int], R], count: int, step: int) -> list[R]:
    """Call `function(start, stop)` over `range(count)` in pieces of `step`."""
    return parallel_map(lambda start: function(start, min(start + step, count)), range(0, count, step))


def pipelined[T, R](function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R]:
    """Lazy, ordered `map` that works on a few items at once. Each call may use `threads` threads."""
    if threads <= 1:
        yield from map(function, items)
        return

    def limited(item: T) -> R:
        with thread_limit(threads):
            return function(item)

    depth = min(threads, _MOST_IN_FLIGHT)
    with ThreadPoolExecutor(depth) as pool:
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(in_callers_context(limited), item))
                if len(pending) > depth:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def prefetched[T](items: Iterable[T]) -> Iterator[T]:
    """Produce the next item on another thread while the caller uses this one."""
    source = iter(items)
    produce = in_callers_context(lambda: next(source, None))
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(produce)
        while (item := coming.result()) is not None:
            coming = pool.submit(produce)
            yield item
