"""Choosing between the CPU and a GPU."""

import logging
import math
import os
import threading

from gpuanom.core.threads import thread_count
from gpuanom.device.base import CPU, Device
from gpuanom.device.driver import gpu_count, why_no_gpu
from gpuanom.device.kernels import Gpu
from gpuanom.errors import DeviceError, InputError

DEVICES = ("auto", "cpu", "cuda")
# An estimate of the time to import CuPy, create a CUDA context and load the kernels.
_START_UP_SECONDS = 1.0
# With less work than this for one core, the CPU finishes before a copy to an open GPU and back.
_ROUND_TRIP_CORE_SECONDS = 5e-5

logger = logging.getLogger("gpuanom")


class _Process:
    """What one process knows of its GPUs."""

    def __init__(self) -> None:
        self.gpus: dict[int, Gpu] = {}
        self.has_failed = False
        self.lock = threading.Lock()


# A forked child starts afresh, but keeps its parent's entry: freeing those GPUs' streams would be a CUDA call.
_processes = [_Process()]
os.register_at_fork(after_in_child=lambda: _processes.append(_Process()))


def open_gpu() -> Gpu:
    """CuPy's current GPU, or a `DeviceError` that says what is missing."""
    if not gpu_count():
        raise DeviceError(f"`device` is 'cuda', but there is no GPU to use. {why_no_gpu()}")
    try:
        import cupy

        from gpuanom.device.cuda import CudaGpu

        process, index = _processes[-1], cupy.cuda.runtime.getDevice()
        with process.lock:  # otherwise each of a job's threads would get its own Gpu, and its own copy of the model
            if index not in process.gpus:
                process.gpus[index] = CudaGpu(index)
        return process.gpus[index]
    except ImportError as error:
        raise DeviceError(f"The GPU needs CuPy: install gpuanom's cuda12 or cuda13 extra ({error}).") from error
    except Exception as error:
        raise DeviceError(f"CuPy cannot use the GPU: {error}") from error


def choose_device(requested: str, core_seconds: float = math.inf) -> Device:
    """The device for work that would keep one CPU core busy for about `core_seconds`.

    Under "auto", a GPU is opened only for work that would take the CPU's threads longer than the start-up. Smaller
    work leaves CUDA untouched, unless a GPU is open already.
    """
    if requested not in DEVICES:
        raise InputError(f"`device` must be one of {', '.join(DEVICES)}, not {requested!r}.")
    if requested != "auto":
        return open_gpu() if requested == "cuda" else CPU
    process = _processes[-1]
    least_work = _ROUND_TRIP_CORE_SECONDS if process.gpus else _START_UP_SECONDS * thread_count()
    if core_seconds <= least_work or process.has_failed or not gpu_count():
        return CPU
    try:
        return open_gpu()
    except DeviceError as error:
        process.has_failed = True
        logger.warning("A GPU is present but unusable, so the CPU does the work. %s", error)
        return CPU
