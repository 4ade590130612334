"""The NVIDIA driver, asked directly: this needs no CuPy and creates no CUDA context."""

import ctypes
import logging
import os
from collections.abc import Callable
from functools import cache

from gpuanom.core.threads import inherit_in_threads

_SUCCESS, _NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 0, 3, 34, 100

logger = logging.getLogger("gpuanom")


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@cache
def _count_and_problem() -> tuple[int, str]:
    driver, count = _driver(), ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) if driver else _NO_DEVICE
    if status in (_SUCCESS, _STUB_LIBRARY, _NO_DEVICE):
        return count.value, "This process sees no NVIDIA GPU with a driver."
    problem = f"The NVIDIA driver is installed but fails with CUDA error {status}."
    if status == _NOT_INITIALIZED:
        problem += " A process cannot use CUDA if it was forked after its parent did: use the 'spawn' start method."
    logger.warning("No GPU is used. %s", problem)
    return 0, problem


os.register_at_fork(after_in_child=_count_and_problem.cache_clear)


def gpu_count() -> int:
    """The number of GPUs that this process can use. Asking initialises CUDA, which later forks then cannot use."""
    return _count_and_problem()[0]


def why_no_gpu() -> str:
    """A sentence that says why `gpu_count` is 0."""
    return _count_and_problem()[1]


@inherit_in_threads
def _current_gpu() -> Callable[[], object]:
    """CUDA keeps the current GPU per thread, and a new thread starts on GPU 0. This does not initialise CUDA."""
    driver, context = _driver(), ctypes.c_void_p()
    if driver is None or driver.cuCtxGetCurrent(ctypes.byref(context)) != _SUCCESS:
        return lambda: None
    return lambda: driver.cuCtxSetCurrent(context)
