"""The strangest rows, whole."""

from bisect import bisect_right
from itertools import groupby

import numpy as np
import pyarrow as pa

from gpuanom.jobs.columns import feature_names
from gpuanom.jobs.executors.threads import Executor
from gpuanom.jobs.sample import take_whole_rows
from gpuanom.jobs.tally import Tally
from gpuanom.jobs.writing import output_names
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset
from gpuanom.sources.reading import Reader
from gpuanom.sources.schema import as_type


def top_rows(dataset: Dataset, model: TableModel, tally: Tally, executor: Executor) -> pa.Table:
    """By rank. Features come from the scoring pass; other columns are fetched for these rows alone."""
    columns = {
        name: pa.array(values, from_pandas=True).cast(dataset.columns[name].type)
        for name, values in zip(feature_names(dataset, model), tally.top_values.T, strict=False)
        if name in dataset.columns and _survives_a_double(dataset.columns[name].type, values)
    }
    columns |= _fetch(dataset, [name for name in dataset.columns if name not in columns], tally.top_places, executor)
    files, positions = tally.top_places.T
    ours = {
        "rank": np.arange(1, len(files) + 1),
        "anomaly_score": tally.top_scores,
        "is_anomaly": tally.top_scores > model.threshold,
        "source_file": pa.array([dataset.listing.files[index].name for index in files], pa.string()),
        "source_row": positions,
    }
    names = list(dataset.columns)
    return pa.table(ours | {output: columns[name] for output, name in zip(output_names(names), names, strict=True)})


def _survives_a_double(kind: pa.DataType, values: np.ndarray) -> bool:
    if pa.types.is_floating(kind):
        return not np.isnan(values).any()  # which may have been a null
    return (pa.types.is_integer(kind) or kind == pa.bool_()) and not (np.abs(values) >= 2**53).any()


def _fetch(dataset: Dataset, names: list[str], places: np.ndarray, executor: Executor) -> dict[str, pa.ChunkedArray]:
    if not (names and len(places)):
        return {name: pa.chunked_array([], dataset.columns[name].type) for name in names}
    groups, order = dataset.row_groups, np.lexsort(places.T[::-1])

    def group_of(place: list[int]) -> int:
        return bisect_right(groups, place, key=lambda group: [group.file_index, group.first_row]) - 1

    wanted = [
        (groups[index], np.array([row for _, row in own])) for index, own in groupby(places[order].tolist(), group_of)
    ]
    chunks = take_whole_rows(Reader.of(dataset, names, filtered=False), wanted, executor)
    columns = [_in_one_type(own, dataset.columns[name].type) for name, own in zip(names, chunks, strict=True)]
    ranked = pa.table(columns, names).take(np.argsort(order))
    return dict(zip(names, ranked.columns, strict=True))


def _in_one_type(arrays: list[pa.Array], kind: pa.DataType) -> pa.ChunkedArray:
    try:
        return pa.chunked_array([as_type(array, kind) for array in arrays])
    except pa.ArrowException:  # Text holds anything, and a column that nobody asked for must not fail the job.
        return pa.chunked_array([as_type(array, pa.string()) for array in arrays])
