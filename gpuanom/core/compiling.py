"""How the package's CPU loops are compiled."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from numba import njit
from numba.core import event

# For a loop that allocates nothing. Without reference counting and checks for division by zero, it compiles sooner,
# and taking a view of an array costs nothing.
loop = njit(nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)


def on_first_compilation(notify: Callable[[], object]) -> AbstractContextManager[object]:
    """Call `notify` once if, inside the block, any thread compiles a loop that is not in Numba's cache."""
    first = threading.Lock()

    class Listener(event.Listener):
        def on_start(self, compilation: event.Event) -> None:
            if first.acquire(blocking=False):
                notify()

        def on_end(self, compilation: event.Event) -> None:
            pass

    return event.install_listener("numba:compile", Listener())
