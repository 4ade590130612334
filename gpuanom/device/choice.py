"""Choosing between the CPU and a GPU."""

import ctypes
import logging
import math
import threading
from functools import cache

from gpuanom.device.base import CPU, Device
from gpuanom.device.kernels import Gpu
from gpuanom.errors import DeviceError, InputError

DEVICES = ("auto", "cpu", "cuda")
# Below this much work on one core, the CPU is done before a copy to the GPU and back.
_WORTH_A_GPU_SECONDS = 2e-4

_opening = threading.Lock()
logger = logging.getLogger("gpuanom")


@cache
def gpu_count() -> int:
    """GPUs that the driver shows to this process. Asking creates no CUDA context and needs no CuPy."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    no_device, stub_library = 100, 34
    if status not in (0, no_device, stub_library):
        logger.warning("The NVIDIA driver is installed but fails with CUDA error %d, so no GPU is used.", status)
    return count.value


@cache
def _gpu(index: int) -> Gpu:
    from gpuanom.device.cuda import CudaGpu

    return CudaGpu(index)


def open_gpu() -> Gpu:
    """CuPy's current GPU, or a `DeviceError` that says what is missing."""
    if not gpu_count():
        raise DeviceError("device='cuda' needs an NVIDIA GPU and its driver, and this process sees none.")
    try:
        import cupy

        with _opening:  # or each of a job's threads would get a Gpu, and device copies, of its own
            return _gpu(cupy.cuda.runtime.getDevice())
    except ImportError as error:
        raise DeviceError(f"The GPU needs CuPy: install gpuanom's cuda12 or cuda13 extra ({error}).") from error
    except Exception as error:
        raise DeviceError(f"CuPy cannot use the GPU: {error}") from error


@cache
def _gpu_works() -> bool:
    if not gpu_count():
        return False
    try:
        open_gpu()
    except DeviceError as error:
        logger.warning("A GPU is present but unusable, so the CPU does the work. %s", error)
        return False
    return True


def choose_device(requested: str, core_seconds: float = math.inf) -> Device:
    """The device for work that would keep one CPU core busy for about `core_seconds`."""
    if requested not in DEVICES:
        raise InputError(f"device must be one of {', '.join(DEVICES)}, not {requested!r}.")
    if requested == "cuda" or (requested == "auto" and core_seconds > _WORTH_A_GPU_SECONDS and _gpu_works()):
        return open_gpu()
    return CPU
