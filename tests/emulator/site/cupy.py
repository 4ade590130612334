"""The part of CuPy's interface that gpuanom uses, on the emulated GPU."""

from types import SimpleNamespace

from tests.emulator import arrays, growth, kernels, streams  # noqa: F401  (growth connects itself to the driver)

__version__ = arrays.API["version"]
__getattr__ = arrays.function_named

RawModule = kernels.RawModule
_allocators = [streams.pool.malloc]

cuda = SimpleNamespace(
    Device=streams.Device,
    Stream=streams.Stream,
    get_current_stream=streams.current_stream,
    get_allocator=lambda: _allocators[-1],
    set_allocator=_allocators.append,
    runtime=SimpleNamespace(
        CUDARuntimeError=streams.CUDARuntimeError,
        deviceSynchronize=streams.synchronize_device,
        getDevice=streams.get_device,
        getDeviceProperties=lambda index: {"name": b"Emulated GPU", "totalGlobalMem": 16 << 30},
        memGetInfo=lambda: ((16 << 30) - streams.pool.used_bytes(), 16 << 30),
    ),
)


def get_default_memory_pool():
    return streams.pool


def get_default_pinned_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)
