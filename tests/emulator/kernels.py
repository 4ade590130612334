"""CuPy's RawModule: a kernel's own source, compiled by g++ against cuda.h and run on the CPU."""

import ctypes
import functools
import importlib.util
import platform
import re
import subprocess

import numpy as np

from tests.emulator import FOLDER, build
from tests.emulator.arrays import ndarray
from tests.emulator.nvrtc import compile_to_ptx

_COMPILER = ["g++", "-O1", "-std=c++17", "-fno-strict-aliasing", "-fno-threadsafe-statics", "-fno-exceptions"]
# Like NVRTC, fuse a product into the sum that follows it.
_COMPILER += ["-ffp-contract=fast", "-fexpensive-optimizations", *["-mfma"] * (platform.machine() == "x86_64")]
# A misaligned vector load is a fault on a GPU, so it must be one here.
_COMPILER += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
_FAULTS = {1: "wrote past its shared memory", 2: "has threads waiting at different barriers"}


@functools.cache
def _precompiled_header():
    """Parsing the header and the maths library would take as long as compiling a small kernel."""
    version = subprocess.check_output(["g++", "--version"], text=True)  # No other compiler can read the result.
    source = f"{(FOLDER / 'cuda.h').read_text()}/* {version} */"
    return build(source, [*_COMPILER, "-xc++-header", "/dev/stdin"], "cuda.h.gch").with_suffix("")


@functools.cache
def _library(source, name):
    # A GPU flushes only float32 denormals, but a CPU has one switch for both types.
    flushes = re.search(r"^#define \w+ float$", source, re.MULTILINE) is not None
    text = re.sub(r"extern __shared__ ([\w ]+?) (\w+)\[\];", r"\1* \2 = (\1*)emulated::shared;", source)
    text = f"""{text}
        static void** arguments;
        extern "C" int launch(int blocks, int threads, int shared, void** given) {{
          arguments = given;
          return emulated::launch(blocks, threads, shared, {flushes:d}, [] {{ emulated::call({name}, arguments); }});
        }}"""
    command = [
        *_COMPILER,
        "-shared",
        "-include",
        _precompiled_header(),
        "-xc++",
        "/dev/stdin",
        "-nodefaultlibs",
        "-lm",
        "-lc",
    ]
    path = build(
        text, command, "kernel.so", lambda: importlib.util.find_spec("cuda") and compile_to_ptx(source, optimize=False)
    )
    return ctypes.PyDLL(str(path))  # holds the GIL, since the emulator's state is global


class RawModule:
    def __init__(self, *, code, options=()):
        self._source = code

    def get_function(self, name):
        return _RawKernel(self._source, name)


class _RawKernel:
    shared_size_bytes, max_dynamic_shared_size_bytes = 0, 48 << 10

    def __init__(self, source, name):
        self._name, self._library = name, _library(source, name)
        (signature,) = re.findall(rf"__global__[^;{{]*?\b{name}\(([^)]*)\)", source)
        self._is_read_only = ["const" in parameter.split() for parameter in signature.split(",")]

    def __call__(self, grid, block, arguments, shared_mem=0):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31 and 0 < threads <= 1024 and shared_mem <= self.max_dynamic_shared_size_bytes
        values = []
        for argument, is_read_only in zip(arguments, self._is_read_only, strict=True):
            if isinstance(argument, ndarray):
                (argument._memory.read if is_read_only else argument._memory.write)()
            elif not isinstance(argument, np.generic):
                raise TypeError(f"{self._name} was given a {type(argument)}")
            values.append(np.array(argument.data.ptr if isinstance(argument, ndarray) else argument))
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        status = self._library.launch(blocks, threads, shared_mem, pointers)
        assert not status, f"{self._name} {_FAULTS[status]}"
