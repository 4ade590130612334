"""Long work that ends soon after Ctrl-C, or once its caller has met an error."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import wraps

from gpuanom.core.threads import in_callers_context

_stopped: ContextVar[threading.Event | None] = ContextVar("stopped", default=None)


def raise_if_stopped() -> None:
    """Long work calls this between its steps. It does nothing outside `stoppable_map`."""
    if (stopped := _stopped.get()) and stopped.is_set():
        raise CancelledError


def stoppable_map[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int, stopped: threading.Event | None = None
) -> list[R]:
    """`[function(item) for item in items]` on new threads. `stopped` is set once this call returns or raises.

    The calling thread only waits. If it worked too, Ctrl-C could leave a lock held, or be lost inside DuckDB.
    """
    stopped = stopped or threading.Event()

    @in_callers_context
    def call(item: T) -> R:
        _stopped.set(stopped)
        raise_if_stopped()
        return function(item)

    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(map(_result, [pool.submit(call, item) for item in items]))
        finally:
            stopped.set()


def stoppable[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`function`, run as the one call of a `stoppable_map`."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        return stoppable_map(lambda _: function(*arguments, **keywords), [None], 1)[0]

    return call


def _result[R](future: Future[R]) -> R:
    while not future.done():  # Once Polars is imported, Ctrl-C does not end a wait without a timeout.
        wait([future], timeout=0.1)
    return future.result()
