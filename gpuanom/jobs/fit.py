"""Fitting a table model on a sample of a dataset."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gpuanom.jobs.executors.threads import Executor, open_executor
from gpuanom.jobs.roles import choose_roles, features_of, without_empty_columns
from gpuanom.jobs.sample import sample_rows
from gpuanom.model.columns import Columns
from gpuanom.model.options import FitOptions
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset, open_dataset
from gpuanom.sources.listing import Inputs
from gpuanom.sources.reading import Reader

if TYPE_CHECKING:
    from distributed import Client


def fit(
    inputs: Inputs,
    *,
    detector: str = "iforest",
    params: Mapping[str, Any] | None = None,
    columns: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    contamination: float | str = 0.01,
    seed: int = 0,
    reference_rows: int | str | None = None,
    pca: int | None = None,
    where: str | None = None,
    device: str = "auto",
    client: "Client | None" = None,
    cluster: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> TableModel:
    """Fit a table model on a sample of a table's rows.

    Parameters
    ----------
    inputs : path or URL, or a list of them
        Parquet files, folders or globs.
    detector : {"iforest", "eif", "lof", "kde", "glosh", "knn"}, default="iforest"
        What scores the number columns.
    params : dict, optional
        The detector's own parameters, such as ``{"n_estimators": 500}``.
    columns : list of str, optional
        Names or globs of the columns to score, in place of the default choice.
    exclude : list of str, optional
        Names or globs of columns not to score.
    contamination : float or "auto", default=0.01
        The share of the sample that the threshold flags. "auto" takes the share that the detector itself would flag.
    seed : int, default=0
        Decides the sample and the trees.
    reference_rows : int or "all", default=262144
        How many rows a neighbour detector compares with.
    pca : int, optional
        Give a neighbour detector this many principal components in place of the columns.
    where : str, optional
        A condition that picks the rows, such as ``"year = 2023 and fare > 0"``.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where the model is fitted and computes its scores.
    client : distributed.Client, optional
        A Dask client whose workers do the reading.
    cluster : {"local", "cuda"} or a scheduler's address, optional
        A Dask cluster to start or join for this call. A script that starts one needs a `__main__` guard.
    storage_options : dict, optional
        Passed to fsspec, to reach URLs.

    Returns
    -------
    TableModel
        The fitted model, which scores frames, saves itself, and can be given to `score`.

    Examples
    --------
    >>> import gpuanom, pandas as pd
    >>> pd.DataFrame({"fare": [7.5, 9.0, 8.25, 12.0] * 50, "trip_id": range(200)}).to_parquet("trips.parquet")
    >>> gpuanom.fit("trips.parquet", where="fare > 0").features
    ['fare']
    """
    options = FitOptions.of(locals())
    dataset = open_dataset(inputs, storage_options, where)
    with open_executor(client, cluster, device) as executor:
        executor.require_access(dataset.row_groups[0].file.location)
        return fit_dataset(dataset, options, executor.fitting_device(device), executor)


def fit_dataset(dataset: Dataset, options: FitOptions, device: str, executor: Executor) -> TableModel:
    roles = choose_roles(dataset, options)
    features = features_of(roles)
    sample, _ = sample_rows(
        dataset, Reader.of(dataset, features), options.sample_size(len(features)), options.seed, executor
    )
    return fit_sample(sample, without_empty_columns(sample, roles, options, dataset), options, device, executor)


def fit_sample(
    sample: list[pa.RecordBatch], roles: dict[str, str], options: FitOptions, device: str, executor: Executor
) -> TableModel:
    return TableModel.fit(sample, Columns(features_of(roles)), roles, options, device, executor.spreading)
