"""A third device for the tests: the real launch code and kernel sources, run on the CPU through g++."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import numpy as np

from gpuanom.device import Gpu

HEADER = (Path(__file__).parent / "cuda.h").read_text()
BUILDS = Path(__file__).parents[2] / ".pytest_cache" / "emulator"
FLAGS = ["-O1", "-w", "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
# A misaligned vector load is a fault on a GPU, so it must be one here.
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
FAULTS = {1: "wrote past its shared memory", 2: "has threads waiting at different barriers"}


def compile_for_gpu(source):
    """Compile with NVRTC, which needs no driver, so that what g++ accepts is known to be CUDA too."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [b"--std=c++17", b"--gpu-architecture=compute_80"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()


@functools.cache
def build(source, name):
    text = re.sub(r"extern __shared__ ([\w ]+?) (\w+)\[\];", r"\1* \2 = (\1*)emulated::shared;", source)
    text = f"""{HEADER}{text}
        static void** arguments;
        extern "C" int launch(int blocks, int threads, int shared, void** given) {{
          arguments = given;
          return emulated::launch(blocks, threads, shared, [] {{ emulated::call({name}, arguments); }});
        }}"""
    library = BUILDS / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        if importlib.util.find_spec("cuda"):
            compile_for_gpu(source)
        BUILDS.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}.{id(text)}")
        subprocess.run(["g++", *FLAGS, "-xc++", "-", "-o", partial], input=text, text=True, check=True)
        partial.replace(library)
    return ctypes.PyDLL(str(library))  # holds the GIL: the emulator's state is global


class EmulatedGpu(Gpu):
    xp = np
    multiprocessors = 2

    def __init__(self, shared_bytes=232_448):
        super().__init__()
        self.shared_bytes = shared_bytes
        self.launched = []

    def address(self, array):
        return array.ctypes.data

    def _compile(self, source, name):
        library = build(source, name)

        def launch(blocks, threads, arguments, shared):
            assert threads <= 1024 and shared <= self.shared_bytes and blocks < 2**31
            self.launched.append(name)
            values = [np.array(a.ctypes.data if isinstance(a, np.ndarray) else a) for a in arguments]
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            status = library.launch(blocks, threads, shared, pointers)
            assert not status, f"{name} {FAULTS[status]}"

        return launch
