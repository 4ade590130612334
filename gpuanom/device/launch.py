"""Running an innermost loop, which exists as a Numba function and as a CUDA kernel of the same name."""

from collections.abc import Callable
from typing import Any

from gpuanom.core.threads import parallel_ranges, thread_count
from gpuanom.device import Device, Gpu

_THREADS = 128


def launch(
    device: Device,
    loop: Callable[..., None],
    count: int,
    *arguments: Any,
    file: str | None = None,
    macros: dict[str, Any] | None = None,
    block: tuple[int, int] = (_THREADS, _THREADS),
    grain: int = 8192,
    **constants: int,
) -> None:
    """`loop(start, stop, *arguments, *constants)` on the thread pool, or the kernel on `(count, *arguments)`.

    The kernel gets `constants` and `macros` at compile time. `block` is the number of threads and the number of
    items per block. `grain` is the fewest items that are worth a CPU thread.
    """
    if isinstance(device, Gpu):
        defines = (macros or {}) | {name.upper(): value for name, value in constants.items()}
        layer = loop.__module__.split(".")[1]  # kernels/ has a folder for each layer that has kernels
        kernel = device.kernel(f"{layer}/{file or loop.__name__}.cu", loop.__name__, **defines)
        kernel(-(-count // block[1]), block[0], count, *arguments)
    elif count <= grain:
        loop(0, count, *arguments, *constants.values())
    else:
        step = max(grain, count // (16 * thread_count()))
        parallel_ranges(lambda start, stop: loop(start, stop, *arguments, *constants.values()), count, step)
