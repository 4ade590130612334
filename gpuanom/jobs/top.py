"""The strangest rows, whole."""

from bisect import bisect_right
from itertools import groupby

import numpy as np
import pyarrow as pa

from gpuanom.findings.as_read import RowsAsRead
from gpuanom.inputs.text import as_texts
from gpuanom.jobs.columns import feature_names
from gpuanom.jobs.executors.threads import Executor
from gpuanom.jobs.sample import take_whole_rows
from gpuanom.jobs.tally import Tally
from gpuanom.jobs.writing import output_names
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset
from gpuanom.sources.reading import Reader
from gpuanom.sources.schema import as_type


def top_rows(dataset: Dataset, model: TableModel, tally: Tally, executor: Executor) -> tuple[pa.Table, RowsAsRead]:
    """By rank. Features come from the scoring pass; other columns are fetched for these rows alone."""
    columns = {
        name: pa.array(values, from_pandas=True).cast(dataset.columns[name].type)
        for name, values in zip(feature_names(dataset, model), tally.top_values.T, strict=False)
        if name in dataset.columns and _survives_a_double(dataset.columns[name].type, values)
    }
    files, positions = tally.top_places.T
    names, by_place = list(dataset.columns), np.lexsort((positions, files))
    fetched = _fetch(dataset, [name for name in names if name not in columns], tally.top_places[by_place], executor)
    order = np.argsort(by_place)
    columns |= {name: _in_one_type(own, dataset.columns[name].type).take(order) for name, own in fetched.items()}
    ours = {
        "rank": np.arange(1, len(files) + 1),
        "anomaly_score": tally.top_scores,
        "is_anomaly": tally.top_scores > model.threshold,
        "source_file": pa.array([dataset.listing.files[index].name for index in files], pa.string()),
        "source_row": positions,
    }
    table = pa.table(ours | {output: columns[name] for output, name in zip(output_names(names), names, strict=True)})
    rows = pa.record_batch([own.combine_chunks() for own in table.columns[len(ours) :]], names)
    inputs = (dataset.match(name, "The model") for name in model.inputs)
    mixed = {name: fetched[name] for name in inputs if dataset.columns[name].is_mixed and fetched.get(name)}
    return table, RowsAsRead.of(rows, mixed, order)


def _survives_a_double(kind: pa.DataType, values: np.ndarray) -> bool:
    if pa.types.is_floating(kind):
        return not np.isnan(values).any()  # which may have been a null
    return (pa.types.is_integer(kind) or kind == pa.bool_()) and not (np.abs(values) >= 2**53).any()


def _fetch(dataset: Dataset, names: list[str], places: np.ndarray, executor: Executor) -> dict[str, list[pa.Array]]:
    """The values at these ascending places, in their files' types."""
    if not (names and len(places)):
        return {name: [] for name in names}
    groups = dataset.row_groups

    def group_of(place: list[int]) -> int:
        return bisect_right(groups, place, key=lambda group: [group.file_index, group.first_row]) - 1

    wanted = [(groups[index], np.array([row for _, row in own])) for index, own in groupby(places.tolist(), group_of)]
    return dict(zip(names, take_whole_rows(Reader.of(dataset, names, filtered=False), wanted, executor), strict=True))


def _in_one_type(arrays: list[pa.Array], kind: pa.DataType) -> pa.ChunkedArray:
    try:
        return pa.chunked_array([as_type(array, kind) for array in arrays], kind)
    except pa.ArrowException:  # Text holds anything, and a column that nobody asked for must not fail the job.
        return pa.chunked_array([as_texts(pa.chunked_array([array])) for array in arrays], pa.string())
