"""Where work runs: the CPU's thread pool, or a GPU with its kernels, streams and pinned memory."""

from gpuanom.device.base import CPU, Device, on_gpu, pooled, to_host
from gpuanom.device.choice import DEVICES, choose_device
from gpuanom.device.driver import gpu_count
from gpuanom.device.kernels import Gpu

__all__ = ["CPU", "DEVICES", "Device", "Gpu", "choose_device", "gpu_count", "on_gpu", "pooled", "to_host"]
