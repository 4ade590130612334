"""gpuanom on Dask clusters of this machine, which listen on loopback only."""

import gc
import os
import time
from typing import Any

import numpy as np
import pandas as pd
import psutil

from bench import estimators, jobs
from bench.case import Rival, Scratch, Workload
from bench.data import in_container, rows_of, training_rows
from bench.peers.forests import sklearn_forest
from gpuanom.core.threads import core_count
from gpuanom.evaluation.timing import Run, require_planted_found

_BLOCK_ROWS, _FORGETTING_SECONDS = 1_000_000, 10


def _pin(core: int) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {core})


def _client(work: Workload, scratch: Scratch) -> Any:
    """One worker with every core, or `pinned` workers with one core each."""
    from distributed import Client, LocalCluster

    pinned, local = work.param("pinned", 0), {"host": "127.0.0.1", "dashboard_address": None}
    if work.device == "cuda":
        from dask_cuda import LocalCUDACluster

        cluster = LocalCUDACluster(n_workers=1, **local)
    else:
        cluster = LocalCluster(n_workers=pinned or 1, threads_per_worker=1 if pinned else core_count(), **local)
    client = scratch.resources.enter_context(Client(scratch.resources.enter_context(cluster)))
    if pinned:
        cores = sorted(os.sched_getaffinity(0))
        # From both ends, which are not two threads of one core however the system numbers them.
        for worker, place in zip(client.nthreads(), np.linspace(0, len(cores) - 1, pinned), strict=True):
            client.run(_pin, cores[int(place)], workers=[worker])
    return client


def job(work: Workload, scratch: Scratch) -> Run:
    return jobs.score(work, scratch, _client(work, scratch))


def _collection(work: Workload, scratch: Scratch) -> Any:
    """The workload's rows, already on the worker."""
    import dask.array as da
    import dask.dataframe as dd

    client = _client(work, scratch)
    count = min(work.rows, max(core_count(), work.rows // _BLOCK_ROWS))
    blocks = [in_container(block, work.interface) for block in np.array_split(rows_of(work), count)]
    futures = client.scatter(blocks, hash=False)
    scratch.resources.callback(client.cancel, futures)  # holds the blocks, which a derived collection may not
    if work.interface == "dask-frame":
        return dd.from_delayed(futures, blocks[0].iloc[:0], verify_meta=False)
    arrays = [da.from_delayed(future, block.shape, block.dtype) for future, block in zip(futures, blocks, strict=True)]
    return da.concatenate(arrays)


def _holds_results(dask_scheduler: Any) -> bool:
    """Scattered blocks and the model are meant to stay."""
    tasks = dask_scheduler.tasks.values()
    return any(task.run_spec is not None and task.prefix.name != "gpuanom-model" for task in tasks)


def _await_forgetting() -> None:
    """The same graph has the same keys, so a call made too soon would be handed the last call's results."""
    from distributed import get_client

    gc.collect()
    deadline = time.monotonic() + _FORGETTING_SECONDS
    while get_client().run_on_scheduler(_holds_results):
        if time.monotonic() > deadline:
            raise TimeoutError("The scheduler still holds the last call's results.")
        time.sleep(0.01)


def score(work: Workload, scratch: Scratch) -> Run:
    model, X = estimators.fitted_detector(work), _collection(work, scratch)
    return Run(
        lambda: model.score_samples(X).compute(),
        lambda result: estimators.check_score_samples(work, model, result),
        work.rows,
        _await_forgetting,
    )


def fit(work: Workload, scratch: Scratch) -> Run:
    X = _collection(work, scratch)
    return Run(
        lambda: estimators.new_detector(work).fit(X), estimators.fit(work, scratch).check, work.rows, _await_forgetting
    )


def _sklearn_block(block: Any, forest: Any) -> Any:
    scores = -forest.score_samples(np.asarray(block))
    return pd.Series(scores, block.index) if isinstance(block, pd.DataFrame) else scores


def _sklearn_blocks(work: Workload, scratch: Scratch) -> Run:
    """The forest is one node of the graph, so that it travels once a call."""
    from dask import delayed

    X, forest = _collection(work, scratch), delayed(sklearn_forest(work, training_rows(work)), traverse=False)

    def call() -> Any:
        if work.interface == "dask-frame":
            return X.map_partitions(_sklearn_block, forest, meta=(None, "f8")).compute()
        return X.map_blocks(_sklearn_block, forest, drop_axis=1, meta=np.empty(0)).compute()

    return Run(call, lambda result: require_planted_found(result, work.rows), work.rows, _await_forgetting)


MAP_BLOCKS = Rival("map_blocks + scikit-learn", _sklearn_blocks, needs=("sklearn",), most_rows=500_000 * core_count())
