"""A cache of values that are derived once for each device, such as a model's copy on a GPU."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from gpuanom.device.base import Device


class DeviceCache:
    """Builds each value once, whichever threads ask for it. It pickles and copies as an empty cache."""

    def __init__(self) -> None:
        self.values: dict[tuple[Device, Hashable], Any] = {}
        self._lock = threading.RLock()

    def __call__[T](self, device: Device, key: Hashable, build: Callable[[], T]) -> T:
        if (device, key) not in self.values:
            with self._lock:
                if (device, key) not in self.values:
                    value = build()
                    device.synchronize()  # other threads will use it from other streams
                    self.values[device, key] = value
        return self.values[device, key]

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceCache, ()
