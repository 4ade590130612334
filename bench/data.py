"""A workload's rows in memory."""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bench.case import FORESTS, Workload
from gpuanom.evaluation.timing import clustered_rows

_FEWEST_TRAINING_ROWS, _NULL_SHARE = 10_000, 0.05


def generate(n_rows: int, n_columns: int, dtype: str, uniform: bool, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, 2])
    X = rng.random((n_rows, n_columns), np.float32) if uniform else clustered_rows(n_rows, n_columns, seed)
    if dtype == "nulls":
        X[rng.random(X.shape, np.float32) < _NULL_SHARE] = np.nan
        return X
    return (X * 100).astype(dtype) if dtype == "i4" else X.astype(dtype, copy=False)


_recent = lru_cache(3)(generate)


def rows_of(work: Workload) -> np.ndarray:
    """The first generated row is a planted anomaly, so a call on a single row is given a later one."""
    return _recent(max(work.rows, 2), work.columns, work.dtype, work.data == "uniform", 0)[-work.rows :]


def training_rows(work: Workload) -> np.ndarray:
    """What a model is fitted on: the workload's rows if the fit is what is timed, else others like them."""
    if work.operation == "fit":
        return rows_of(work)
    count = 2 * work.param("max_samples", 0) if work.detector in FORESTS else work.rows
    return _recent(max(count, _FEWEST_TRAINING_ROWS), work.columns, work.dtype, work.data == "uniform", 1)


def column_names(count: int) -> list[str]:
    return [f"x{index}" for index in range(count)]


def arrow_table(X: np.ndarray) -> pa.Table:
    """NaN becomes null."""
    columns = [pa.array(column, from_pandas=True) for column in np.asfortranarray(X).T]
    return pa.table(columns, column_names(X.shape[1]))


def in_container(X: np.ndarray, interface: str) -> Any:
    if interface == "cupy":
        import cupy

        return cupy.asarray(X)
    if interface in ("pandas", "dask-frame"):
        return pd.DataFrame(X, columns=column_names(X.shape[1]))
    return arrow_table(X) if interface == "arrow" else X


def spread_picks(n_rows: int, count: int) -> np.ndarray:
    """Positions from the first row to the last."""
    return np.unique(np.linspace(0, n_rows - 1, count).astype(np.int64))
