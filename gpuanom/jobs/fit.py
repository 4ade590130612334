"""Fitting a table model on a sample of a dataset."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpuanom.errors import InputError
from gpuanom.jobs.columns import needs_of, read_sample
from gpuanom.jobs.executors.threads import Executor, limited_threads, open_executor
from gpuanom.jobs.groups import sample_groups
from gpuanom.model.options import FitOptions
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dask_frames import DaskFrameSource, is_dask_frame
from gpuanom.sources.dataset import Dataset, open_dataset
from gpuanom.sources.listing import Inputs

if TYPE_CHECKING:
    from distributed import Client


def fit(
    inputs: Inputs,
    *,
    detector: str | Sequence[str] = "iforest",
    params: Mapping[str, Any] | None = None,
    columns: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    categorical: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    contamination: float | str = 0.01,
    seed: int = 0,
    reference_rows: int | str | None = None,
    pca: int | None = None,
    where: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    client: "Client | None" = None,
    cluster: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> TableModel:
    """Fit a table model on a sample of a table's rows.

    Parameters
    ----------
    inputs : path or URL, a list of them, or a data frame
        Parquet or CSV files, folders or globs; a Delta or Iceberg table; or a pandas, Polars, Arrow, cuDF or Dask
        frame.
    detector : {"iforest", "eif", "lof", "kde", "glosh", "knn"} or a list of them, default="iforest"
        What scores the number columns. With several, the one that a row surprises most counts.
    params : dict, optional
        The detector's own parameters, such as ``{"n_estimators": 500}``.
    columns : list of str, optional
        Names or globs of the columns to score, in place of the default choice.
    exclude : list of str, optional
        Names or globs of columns not to score.
    categorical : list of str, optional
        Names or globs of columns to score as categories, such as numeric codes. Text is scored that way by default.
    by : list of str, optional
        Judge each row's numbers against those of its group. A key is a column, or ``hour(ts)``, ``weekday(ts)`` or
        ``month(ts)`` for a time column ``ts``. A small group borrows from the group that lacks the last key.
    contamination : float or "auto", default=0.01
        The share of the sample that the threshold flags. With 0, only rows stranger than all of it are flagged.
        "auto" takes the share that the detector itself would flag.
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
    threads : int, optional
        The number of cores to use. By default, all of them.
    client : distributed.Client, optional
        A Dask client whose workers do the reading.
    cluster : {"local", "cuda", "auto"} or a scheduler's address, optional
        A Dask cluster to start or join for this call. A script that starts one needs a `__main__` guard.
        "auto" is "cuda" for ten million rows or more on several GPUs, and otherwise no cluster.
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
    with limited_threads(threads, options.params):
        if is_dask_frame(inputs):
            return _fit_dask_frame(inputs, where, options, device, client, cluster)
        dataset = open_dataset(inputs, storage_options, where, may_resume=False, needs=needs_of(options))
        with open_executor(client, cluster, device, dataset.n_rows) as executor:
            executor.require_access(dataset.row_groups[0].file.location)
            return fit_dataset(dataset, options, executor.fitting_device(device), executor)


def _fit_dask_frame(
    frame: Inputs, where: str | None, options: FitOptions, device: str, client: "Client | None", cluster: str | None
) -> TableModel:
    import dask

    from gpuanom.jobs.executors.partitions import PartitionExecutor

    if cluster not in (None, "none"):
        raise InputError("A Dask frame is computed by its own scheduler. Pass `client` in place of `cluster`.")
    with dask.config.set({} if client is None else {"scheduler": client}):
        dataset = open_dataset(frame, where=where, may_resume=False)
        assert isinstance(dataset.source, DaskFrameSource)
        return fit_dataset(dataset, options, device, PartitionExecutor(dataset.source))


def fit_dataset(dataset: Dataset, options: FitOptions, device: str, executor: Executor) -> TableModel:
    sample = read_sample(dataset, options, executor)
    groups = sample_groups(dataset, sample, options.seed, executor)
    return TableModel.fit(sample.chunks, sample.columns, sample.roles, groups, options, device, executor.spreading)
