"""Reading any container as rows of numbers, and returning results in the same kind of container."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import check_array

from gpuanom.core.typing import Array
from gpuanom.device import on_gpu
from gpuanom.errors import InputError
from gpuanom.inputs.frames import as_frame, frame_rows
from gpuanom.inputs.rows import MatrixRows, Rows, SparseRows

__all__ = ["MatrixRows", "Rows", "as_rows", "is_dask"]


def is_dask(X: object) -> bool:
    return hasattr(X, "__dask_graph__")


def as_rows(X: Any) -> Rows:
    """`X` as `Rows`, without copying or scanning its values where that can be avoided."""
    if isinstance(X, Rows):
        return X
    if type(X) is np.ndarray and X.dtype.kind in "fiub" and X.ndim == 2 and X.shape[1]:
        return MatrixRows(X)
    if is_dask(X):
        from gpuanom.inputs.dask.collections import DaskRows

        return DaskRows(X)
    if type(X).__module__.partition(".")[0] == "torch":
        return _tensor_rows(X)
    frame = as_frame(X)
    if frame is not None:
        if not frame.columns:
            raise InputError("X has no columns.")
        return frame_rows(frame)
    if on_gpu(X):
        return MatrixRows(_device_matrix(X))
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype("f8"), np.nan)
    X = check_array(X, accept_sparse="csr", ensure_all_finite=False, ensure_min_samples=0, input_name="X")
    if X.dtype.kind not in "fiub":
        raise InputError(f"X holds {X.dtype}, not numbers.")
    return SparseRows(X) if scipy.sparse.issparse(X) else MatrixRows(X)


def _device_matrix(X: Array) -> Array:
    import cupy

    matrix = X if isinstance(X, cupy.ndarray) else cupy.asarray(X)  # asarray would move it to the current GPU
    if matrix.ndim != 2 or not matrix.shape[1] or matrix.dtype.kind not in "fiub":
        raise InputError(f"X must be a matrix of real numbers, not {matrix.dtype} of shape {matrix.shape}.")
    return matrix


def _tensor_rows(tensor: Any) -> Rows:
    import torch

    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if not tensor.is_cuda:
        rows = as_rows(tensor.numpy())
        return MatrixRows(tensor.numpy().reshape(rows.shape), lambda result, name: torch.from_numpy(result))
    import cupy

    # DLPack orders our work after whatever PyTorch's stream is still writing.
    with cupy.cuda.Device(tensor.device.index):
        matrix = _device_matrix(cupy.from_dlpack(tensor))
    return MatrixRows(matrix, lambda result, name: torch.from_dlpack(result))
