"""An emulated GPU, so that a machine without one still runs all of the product's CUDA code.

| part | stands in for |
|---|---|
| driver.c | the NVIDIA driver, under the real numba-cuda |
| site/ and arrays.py | CuPy, refusing what CuPy refuses |
| streams.py | streams and memory, raising `GpuFault` where a real GPU would silently race |
| kernels.py and cuda.h | the GPU itself: each kernel's own source runs on the CPU |
| growth.py | the tree-growing kernel, which numba-cuda compiles and launches |

`python -m tests.emulator COMMAND...` runs any command with the emulated GPU present.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
BUILDS = ROOT / ".pytest_cache" / "emulator"


def build_library(source, command, name, check=lambda: None):
    """Compile `source` into a shared library, unless an earlier run has. `check` runs before a new build."""
    library = BUILDS / hashlib.sha256(repr((source, command)).encode()).hexdigest()[:24] / name
    if not library.exists():
        check()
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_name(uuid.uuid4().hex)
        subprocess.run([*command, "-shared", "-fPIC", "-w", "-", "-o", partial], input=source, text=True, check=True)
        partial.replace(library)
    return library


def install():
    """Make the emulated GPU present in this process and in those that it starts."""
    command = ["gcc", "-Wl,-soname,libcuda.so.1", "-xc"]
    driver = build_library((FOLDER / "driver.c").read_text(), command, "libcuda.so.1")
    ctypes.CDLL(str(driver))  # from now on the loader finds it by its bare name
    sys.path.insert(0, str(FOLDER / "site"))
    for variable, folders in (("LD_LIBRARY_PATH", [driver.parent]), ("PYTHONPATH", [FOLDER / "site", ROOT])):
        os.environ[variable] = os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(variable)])))


def visible_driver():
    """Which driver this process would load: "real", "emulated" or None."""
    try:
        return "emulated" if hasattr(ctypes.CDLL("libcuda.so.1"), "emulated_has_context") else "real"
    except OSError:
        return None
