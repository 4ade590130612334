"""What the emulated driver does with numba-cuda's launch of the tree-growing kernel.

numba-cuda really types, compiles and launches the kernel. Its machine code cannot run here, so the same source
runs as compiled for the CPU, on the parameters that numba-cuda passed to the driver.
"""

import ctypes
import itertools
import traceback

import numpy as np

from tests.emulator.arrays import exported
from tests.emulator.streams import Stream, driver

_LAUNCH_FAILED = 719
_RULES_ARRAYS = [("f4", 2), ("f8", 1)]
_WORKSPACE_ARRAYS = [("u8", 1), ("i8", 2), ("i4", 3), ("i4", 3), ("f4", 3), ("f8", 2)]
_WORKSPACE_ARRAYS += [("i4", 2), ("f4", 2), ("i4", 3), ("u2", 3), ("i4", 1)]


def _grow(parameters):
    from gpuanom.forest import grow

    words = (parameters[index][0] for index in itertools.count())

    def next_array(dtype, ndim):
        """Numba passes an array as its owner, parent, size, item size and address, then its shape and strides."""
        _, _, size, itemsize, address, *layout = itertools.islice(words, 5 + 2 * ndim)
        assert itemsize == np.dtype(dtype).itemsize
        if not size:
            return np.empty(layout[:ndim], dtype)
        exported[address].write(Stream.null)
        buffer = (ctypes.c_char * (size * itemsize)).from_address(address)
        return np.ndarray(layout[:ndim], dtype, buffer, strides=layout[ndim:])

    rules = grow.Rules(*itertools.starmap(next_array, _RULES_ARRAYS), next(words), next(words))
    normals = next_array("f8", 1)
    workspace = grow.Workspace(*itertools.starmap(next_array, _WORKSPACE_ARRAYS))
    grow._grow_trees_on_cpu(rules, normals if len(normals) else None, workspace)


def _connect(variable, function, argument_type):
    @ctypes.CFUNCTYPE(ctypes.c_int, argument_type)
    def callback(argument):
        try:
            function(argument)
        except BaseException:
            traceback.print_exc()
            return _LAUNCH_FAILED
        return 0

    ctypes.c_void_p.in_dll(driver, variable).value = ctypes.cast(callback, ctypes.c_void_p).value
    return callback


CALLBACKS = [
    _connect("emulated_on_launch", _grow, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))),
    _connect("emulated_on_synchronize", lambda stream: Stream.null.synchronize(), ctypes.c_void_p),
]
