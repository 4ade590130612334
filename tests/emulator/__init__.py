"""An emulated GPU, so that a machine without one still runs all of the product's CUDA code.

| part | stands in for |
|---|---|
| driver.c and nvml.c | the NVIDIA driver, under the real numba-cuda and dask-cuda |
| site/ and arrays.py | CuPy, refusing what CuPy refuses |
| streams.py | streams and memory, raising `GpuFault` where a real GPU would silently race |
| kernels.py and cuda.h | the GPU itself: each kernel's own source runs on the CPU |
| cudf.py | cuDF, for the tests that ask for it |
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


def build(source, command, name, check=lambda: None):
    """Give `source` to the compiler on stdin, unless an earlier run has. `check` runs before a new build."""
    result = BUILDS / hashlib.sha256(repr((source, command)).encode()).hexdigest()[:24] / name
    if not result.exists():
        check()
        result.parent.mkdir(parents=True, exist_ok=True)
        partial = result.with_name(uuid.uuid4().hex)
        subprocess.run([*command, "-fPIC", "-w", "-o", partial], input=source, text=True, check=True)
        partial.replace(result)
    return result


def install():
    """Make the emulated GPU present in this process and in those that it starts."""
    library_folders = []
    for file, name in (("driver.c", "libcuda.so.1"), ("nvml.c", "libnvidia-ml.so.1")):
        library = build(
            (FOLDER / file).read_text(), ["gcc", "-shared", f"-Wl,-soname,{name}", "-xc", "/dev/stdin"], name
        )
        ctypes.CDLL(str(library))  # from now on this process finds it by its bare name
        library_folders.append(library.parent)
    sys.path.insert(0, str(FOLDER / "site"))
    for variable, folders in (("LD_LIBRARY_PATH", library_folders), ("PYTHONPATH", [FOLDER / "site", ROOT])):
        os.environ[variable] = os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(variable)])))


def visible_driver():
    """Which driver this process would load: "real", "emulated" or None."""
    try:
        return "emulated" if hasattr(ctypes.CDLL("libcuda.so.1"), "emulated_has_context") else "real"
    except OSError:
        return None
