"""Loading, compiling and launching the kernels in kernels/."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device.base import Device
from gpuanom.device.cache import DeviceCache

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the kernels inside the package; a checkout holds them beside it.
KERNEL_FOLDER = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

C_TYPES = {
    "bool": "?",
    "signed char": "i1",
    "unsigned char": "u1",
    "short": "i2",
    "unsigned short": "u2",
    "int": "i4",
    "unsigned": "u4",
    "long long": "i8",
    "unsigned long long": "u8",
    "float": "f4",
    "double": "f8",
}
_C_NAMES = {np.dtype(code): name for name, code in C_TYPES.items()}

# Called with blocks, threads per block, arguments and bytes of dynamic shared memory.
Launch = Callable[[int, int, tuple[Any, ...], int], None]


class Parameter(NamedTuple):
    name: str
    dtype: np.dtype
    is_pointer: bool


@cache
def _inlined(file: str) -> str:
    """A file with our headers pasted in, since CuPy's cache would not notice a changed header."""
    text = (KERNEL_FOLDER / file).read_text(encoding="utf-8")
    text = re.sub(r'^#include "(.+)"$', lambda match: _inlined(match[1]), text, flags=re.MULTILINE)
    guard = re.sub(r"\W", "_", file).upper()
    return f"#ifndef {guard}\n#define {guard}\n{text}\n#endif\n"


def _macro(value: int | np.dtype) -> str:
    return _C_NAMES[value] if isinstance(value, np.dtype) else str(int(value))


def _parameters(source: str, name: str, macros: dict[str, str]) -> list[Parameter]:
    (signature,) = re.findall(rf"__global__[^;{{]*?\b{name}\(([^)]*)\)", source)
    parameters = []
    for text in signature.split(","):
        *words, label = (word for word in re.findall(r"\w+", text) if word not in ("const", "__restrict__"))
        c_type = " ".join(words)
        parameters.append(Parameter(label, np.dtype(C_TYPES[macros.get(c_type, c_type)]), "*" in text))
    return parameters


class Kernel:
    """A compiled kernel that checks each argument against its C signature, which CuPy does not do."""

    def __init__(self, name: str, parameters: list[Parameter], launch: Launch, array_type: type) -> None:
        self._name, self._parameters, self._launch, self._array_type = name, parameters, launch, array_type

    def __call__(self, blocks: int, threads: int, *arguments: Any, shared: int = 0) -> None:
        checked = tuple(self._checked(*pair) for pair in zip(self._parameters, arguments, strict=True))
        if blocks:
            self._launch(int(blocks), int(threads), checked, int(shared))

    def _checked(self, parameter: Parameter, value: Any) -> Any:
        if not parameter.is_pointer:
            return parameter.dtype.type(value)
        where = f"{self._name}({parameter.name})"
        if not isinstance(value, self._array_type):
            raise TypeError(f"{where} needs an array on the device, not {type(value).__name__}")
        array: Any = value
        if array.dtype != parameter.dtype:
            raise TypeError(f"{where} needs {parameter.dtype}, not {array.dtype}")
        if not array.flags.c_contiguous:
            raise TypeError(f"{where} needs a C-contiguous array")
        return array


class Gpu(Device):
    """A device that runs the sources in kernels/."""

    name = "cuda"
    shared_bytes: int  # the most shared memory that one block may have
    multiprocessors: int
    compute_capability = 80

    def __init__(self) -> None:
        self._kernels = DeviceCache()

    @property
    def has_fast_doubles(self) -> bool:
        """Whether FP64 runs at half the FP32 rate (P100, V100, A100, H100, B200), not at 1/32 of it or less."""
        return self.compute_capability in (60, 70, 80, 90, 100)

    def kernel(self, file: str, name: str, **defines: int | np.dtype) -> Kernel:
        """Kernel `name` of kernels/`file`, compiled on first use. A define is an integer or a NumPy dtype."""

        def build() -> Kernel:
            macros = {macro: _macro(value) for macro, value in defines.items()}
            source = "".join(f"#define {macro} {value}\n" for macro, value in macros.items()) + _inlined(file)
            launch = self._compile(source, name)
            return Kernel(name, _parameters(source, name, macros), launch, self.xp.ndarray)

        return self._kernels(self, (file, name, *defines.items()), build)

    def address(self, array: Array) -> int:
        """Where `array` starts in device memory."""
        raise NotImplementedError

    def _compile(self, source: str, name: str) -> Launch:
        raise NotImplementedError
