"""Pipelines that a user might write, and the decoder's ceiling."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from bench.case import Rival, Scratch, Workload
from bench.jobs import output_folder
from bench.lakes import Lake, lake_of, require_scored, table_model
from bench.peers.forests import Scorer, sklearn_forest, threaded, tuned_nvforest
from gpuanom.core.threads import core_count
from gpuanom.evaluation.timing import Run, finite_scores, require

_TIMED_GROUPS = 20 * core_count()

Share = tuple[Path, int | None, int]  # a file, one of its row groups or all, and the first row


def _shares(lake: Lake) -> list[Share]:
    """One file per thread, or one row group per thread if there is only one file."""
    if len(lake.files) > 1:
        return [(file, None, 0) for file in lake.files]
    footer = pq.read_metadata(lake.files[0])
    starts = np.cumsum([0] + [footer.row_group(group).num_rows for group in range(footer.num_row_groups)])
    return [(lake.files[0], group, start) for group, start in enumerate(starts[:-1])]


def _on_threads(function: Callable[[Any], Any], shares: list[Any]) -> list[Any]:
    with ThreadPoolExecutor(core_count()) as pool:
        return list(pool.map(function, shares))


def _sklearn(forest: Any, sample: np.ndarray, is_alone: bool) -> Scorer:
    return lambda X: -(threaded(forest.score_samples, X) if is_alone else forest.score_samples(X))


def _nvforest(forest: Any, sample: np.ndarray, is_alone: bool) -> Scorer:
    score, _ = tuned_nvforest(forest, sample)
    return lambda X: np.abs(score(X).get().ravel())


def _pandas(scorer: Callable[[Any, np.ndarray, bool], Scorer], work: Workload, scratch: Scratch) -> Run:
    lake, (output, clear) = lake_of(work, scratch), output_folder(scratch)
    shares, columns = _shares(lake), list(lake.columns or table_model(lake, work.detector, work.device).features)

    def matrix(frame: pd.DataFrame) -> np.ndarray:
        return frame.to_numpy() if lake.columns else frame.to_numpy("f8", na_value=np.nan)

    def score_share(share: Share) -> None:
        file, group, start = share
        if group is None:
            X = matrix(pd.read_parquet(file, columns=columns))
        else:
            X = matrix(pq.ParquetFile(file).read_row_group(group, columns).to_pandas())
        scores = score(X).astype("f8", copy=False)
        result = {
            "source_file": pd.Categorical.from_codes(np.zeros(len(X), "i1"), [file.name]),
            "source_row": np.arange(start, start + len(X)),
            "anomaly_score": scores,
            "is_anomaly": scores > threshold,
            "missing_count": np.isnan(X).sum(axis=1, dtype="i4"),
        }
        pd.DataFrame(result, copy=False).to_parquet(output / f"{file.stem}-{start:012}.parquet")

    def reset() -> None:
        clear()
        output.mkdir()

    sample = matrix(next(pq.ParquetFile(lake.files[0]).iter_batches(1 << 20, columns=columns)).to_pandas())
    score = scorer(sklearn_forest(work, sample[:10_000]), sample, len(shares) == 1)
    threshold = np.quantile(score(sample[:10_000]), 0.99)
    return Run(
        lambda: _on_threads(score_share, shares),
        lambda result: require_scored(lake, output),
        lake.rows,
        reset,
        warm_up=scorer is _nvforest,
    )


def _pandas_on_csv(work: Workload, scratch: Scratch) -> Run:
    """Holds the whole table in memory, and writes only the scores."""
    lake, (output, clear) = lake_of(work, scratch), output_folder(scratch)

    def call() -> None:
        parts = _on_threads(pd.read_csv, list(lake.files))
        X, rows = pd.concat(parts).to_numpy("f4"), np.concatenate([part.index for part in parts])
        scores = -threaded(sklearn_forest(work, X[: 1 << 18]).score_samples, X)
        output.mkdir()
        pd.DataFrame({"source_row": rows, "anomaly_score": scores}).to_parquet(output / "scores.parquet")

    return Run(call, lambda result: require_scored(lake, output), lake.rows, clear)


def _forest_per_group(work: Workload, scratch: Scratch) -> Run:
    """Fits and scores a few of the groups on all cores, since the time is in proportion to their number."""
    from joblib import Parallel, delayed

    lake, by = lake_of(work, scratch), work.param("by", None)
    frame = pd.read_parquet(lake.path)
    frame = frame[frame[by].isin(frame[by].unique()[:_TIMED_GROUPS])]

    def call() -> list[np.ndarray]:
        groups = (group[list(lake.columns or ())].to_numpy() for _, group in frame.groupby(by))
        return Parallel(core_count())(delayed(_fit_and_score)(work, X) for X in groups)

    return Run(call, lambda parts: finite_scores(np.concatenate(parts), len(frame)), len(frame))


def _fit_and_score(work: Workload, X: np.ndarray) -> np.ndarray:
    return -sklearn_forest(work, X).score_samples(X)


def _decode(work: Workload, scratch: Scratch) -> Run:
    lake = lake_of(work, scratch)
    shares, columns = _shares(lake), list(lake.columns or table_model(lake, work.detector, work.device).features)

    def decode(share: Share) -> int:
        file, group, _ = share
        groups = None if group is None else [group]
        batches = pq.ParquetFile(file, memory_map=True).iter_batches(1 << 16, groups, columns, len(shares) == 1)
        return sum(map(len, batches))

    return Run(
        lambda: sum(_on_threads(decode, shares)),
        lambda rows: require(rows == lake.rows, f"{rows:,} of {lake.rows:,} rows decoded"),
        lake.rows,
    )


SKLEARN = Rival(
    "pandas + scikit-learn", partial(_pandas, _sklearn), needs=("sklearn",), most_rows=250_000 * core_count()
)
NVFOREST = Rival(
    "pandas + nvForest", partial(_pandas, _nvforest), needs=("nvforest",), most_rows=4_000_000 * core_count()
)
READ_CSV = Rival("pandas.read_csv + scikit-learn", _pandas_on_csv, needs=("sklearn",))
GROUPBY = Rival("pandas groupby + scikit-learn", _forest_per_group, needs=("sklearn",))
DECODE = Rival("Parquet decode", _decode, target=None, most_rows=8_000_000 * core_count())
