"""Fitting on Dask arrays and frames, and scoring them lazily."""

import copy
import hashlib
import pickle
import uuid
from typing import Any

import dask
import dask.array as da
import narwhals as nw
import numpy as np
from dask.delayed import Delayed

from gpuanom.core.threads import thread_limit
from gpuanom.core.typing import Array
from gpuanom.device import CPU, Device, gpu_count, on_gpu
from gpuanom.errors import InputError
from gpuanom.inputs import Rows, as_rows
from gpuanom.inputs.dask.shipping import current_client, ship
from gpuanom.inputs.dask.tasks import Workers
from gpuanom.inputs.dask.worker import threads_per_task
from gpuanom.inputs.frames import feature_names, like_frame
from gpuanom.inputs.rows import RangeFunction, working_dtype

# A smaller model is embedded in the graph, which then runs under any scheduler.
_MOST_EMBEDDED_BYTES = 1 << 21


def _whole_rows(X: Any) -> Any:
    """Rechunk `X` so that no row is split between blocks."""
    if getattr(X, "ndim", None) != 2 or np.isnan(X.shape[1]) or not X.shape[1]:
        raise InputError("X must be a Dask frame, or a 2D Dask array with a known number of columns.")
    return X.rechunk({1: -1}) if isinstance(X, da.Array) else X


def _names(X: Any) -> list[str] | None:
    return None if isinstance(X, da.Array) else feature_names(list(X.columns))


def blocks_of(X: Any) -> list[Delayed]:
    return list(X.to_delayed().ravel() if isinstance(X, da.Array) else X.to_delayed())


class DaskRows(Rows):
    """A collection's rows by their global position. Only the rows asked for reach the client."""

    def __init__(self, X: Any) -> None:
        X = _whole_rows(X)
        self._blocks = blocks_of(X)
        if isinstance(X, da.Array) and not np.isnan(X.shape[0]):
            self._lengths = np.array(X.chunks[0])
        else:
            self._lengths = np.array(dask.compute(*map(dask.delayed(_length), self._blocks)))
        self.shape, self.names = (int(self._lengths.sum()), X.shape[1]), _names(X)
        self.dtype = _working_dtype(X)

    def take(self, positions: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(positions, return_inverse=True)
        starts = np.cumsum(self._lengths) - self._lengths
        parts = np.split(distinct, np.searchsorted(distinct, starts[1:]))
        tasks = [
            dask.delayed(_take)(block, None if len(part) == length else part - start)
            for block, part, start, length in zip(self._blocks, parts, starts, self._lengths, strict=True)
            if len(part)
        ]
        return np.concatenate(dask.compute(*tasks), dtype=self.dtype)[inverse]

    def read(self, start: int, stop: int, device: Device) -> Array:
        return device.put(self.take(np.arange(start, stop)))

    def spread(self, function: RangeFunction, payload: object, count: int, device: Device) -> tuple[Array, ...]:
        if (client := current_client()) is None:
            return super().spread(function, payload, count, device)
        # If this process has a GPU and the fit did not choose it, the workers should not choose theirs.
        worker_device = "cpu" if device is CPU and gpu_count() else "auto"
        return Workers(client).spread(function, payload, count, device, worker_device)


def _working_dtype(X: Any) -> np.dtype:
    """That of the same rows in memory. Dask's example of a category is text, whatever the real ones are."""
    if isinstance(X, da.Array):
        return working_dtype(X.dtype)
    return np.dtype("f8") if any(kind == "category" for kind in X.dtypes) else as_rows(X._meta).dtype


def _length(block: Any) -> int:
    return block.shape[0]


def _take(block: Any, positions: np.ndarray | None) -> np.ndarray:
    rows = as_rows(block)
    return rows.read(0, len(rows), CPU) if positions is None else rows.take(positions)


def apply_lazily(model: Any, X: Any, method: str, features: list[str] | None = None) -> Any:
    """Call a model's public `method` on each block. The result has the same partitions and index as `X`.

    `features` are the columns of an explanation, if they are not those of `X`.
    """
    X = _whole_rows(X)
    if hasattr(model, "check_columns"):  # A table model has already picked its columns by name.
        model.check_columns(X.shape[1], _names(X))
    dtype = np.int64 if method == "predict" else np.float64
    shape = (0, len(features) if features else X.shape[1]) if method == "explain" else (0,)
    if isinstance(X, da.Array):
        meta = np.empty_like(X._meta, dtype, shape=shape) if on_gpu(X._meta) else np.empty(shape, dtype)
        arguments = X, "ij", _as_one_key(model), None, method, None
        return da.blockwise(_apply_to_block, "ij"[: len(shape)], *arguments, concatenate=True, meta=meta, token=method)
    meta = like_frame(nw.from_native(X._meta), np.empty(shape, dtype), method, features)
    return X.map_partitions(_apply_to_block, _as_one_key(model), method, meta=meta, enforce_metadata=False)


def _apply_to_block(block: Any, model: object, method: str) -> Any:
    with thread_limit(threads_per_task()):
        return getattr(model.model if isinstance(model, _Snapshot) else model, method)(block)


def _as_one_key(model: object) -> Delayed:
    """The model as it is now, so that a later refit does not change results that are still lazy."""
    if (client := current_client()) and len(pickled := pickle.dumps(model, 5)) > _MOST_EMBEDDED_BYTES:
        return dask.delayed(ship(client, pickled, hashlib.sha256(pickled).hexdigest()))  # Equal models share a key.
    return dask.delayed(_Snapshot(model), name=f"gpuanom-model-{uuid.uuid4().hex}", traverse=False)


class _Snapshot:
    """Hides a copy of the model from Dask, which would hash it and look inside it."""

    def __init__(self, model: object) -> None:
        self.model, self._token = copy.copy(model), uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token
