"""Keeping float32 denormals through array steps on a GPU. Kernels use kernels/widened.cuh."""

from types import ModuleType

import numpy as np

from gpuanom.core.typing import Array


def without_denormals(X: Array, xp: ModuleType) -> Array:
    """The same values, as float64 if any is a float32 denormal, which a GPU's arithmetic would take for zero."""
    if xp is np or X.dtype != np.float32:
        return X
    bits = X.view("i4")
    sizes = bits & 0x7FFFFFFF
    is_denormal = (sizes > 0) & (sizes < 1 << 23)
    if not is_denormal.any():
        return X
    return xp.where(is_denormal, xp.where(bits < 0, -sizes, sizes).astype("f8") * 2.0**-149, X.astype("f8"))
