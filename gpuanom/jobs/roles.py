"""Which columns are scored, and why the others are not."""

import re
from itertools import islice

import numpy as np
import pyarrow as pa

from gpuanom.core.names import as_names, matching
from gpuanom.device import CPU
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_moment
from gpuanom.model.columns import Columns
from gpuanom.model.options import FitOptions
from gpuanom.sources.dataset import Dataset
from gpuanom.sources.reading import Reader
from gpuanom.sources.schema import Column

FEATURE = "scored"

_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: \d+")
_ID_WORD = re.compile(r"(.*[\W_])?(id|uuid|guid)|id[\W_].*", re.IGNORECASE)
_ID_CAMEL = re.compile(r".*[a-z0-9](ID|Id)")
_COUNTER_ROWS = range(20, 1000)  # the fewest that show a counter, and the most that are looked at


def choose_roles(dataset: Dataset, options: FitOptions) -> dict[str, str]:
    """For each column, `FEATURE` or the reason that it is not one."""
    columns, exclude = as_names(options.columns), as_names(options.exclude) or ()
    roles = {name: _default_role(column) for name, column in dataset.columns.items()}
    if columns is not None:
        chosen = matching(columns, list(dataset.columns), "`columns`")
        roles = {name: FEATURE if name in chosen else "not among the chosen columns" for name in roles}
    roles |= dict.fromkeys(matching(exclude, list(dataset.columns), "`exclude`"), "excluded")
    if columns is None:
        roles |= dict.fromkeys(_row_counters(dataset, features_of(roles)), "counts the rows")
    dataset.require_numbers(require_features(roles, dataset))
    return roles


def features_of(roles: dict[str, str]) -> list[str]:
    """In order of name, so that the order of columns in the files cannot change a model."""
    return sorted((name for name, role in roles.items() if role == FEATURE), key=lambda name: (name.casefold(), name))


def require_features(roles: dict[str, str], dataset: Dataset) -> list[str]:
    if not (features := features_of(roles)):
        reasons = "; ".join(f"{name}: {role}" for name, role in islice(roles.items(), 12))
        raise InputError(f"{dataset.listing.inputs[0]} has no column to score ({reasons}). Name some with `columns`.")
    return features


def without_empty_columns(
    sample: list[pa.RecordBatch], roles: dict[str, str], options: FitOptions, dataset: Dataset
) -> dict[str, str]:
    features = features_of(roles)
    is_empty = np.isnan(Columns(features).encode(sample, CPU).numbers).all(axis=0)
    if options.columns is None or is_empty.all():
        roles = roles | {name: "holds no values" for name, empty in zip(features, is_empty, strict=True) if empty}
        require_features(roles, dataset)
    return roles


def _default_role(column: Column) -> str:
    if column.is_partition:
        return "a partition key"
    if column.is_pandas_index or _INDEX_NAME.fullmatch(column.name):
        return "a pandas index"
    if column.type == pa.null():
        return "holds no values"
    if not column.is_number:
        return "a date or time" if is_moment(column.type) else "nested" if pa.types.is_nested(column.type) else "text"
    return (
        "named like an identifier" if _ID_WORD.fullmatch(column.name) or _ID_CAMEL.fullmatch(column.name) else FEATURE
    )


def _row_counters(dataset: Dataset, names: list[str]) -> list[str]:
    """Columns of whole numbers that rise by one a row over the first rows of the table."""
    dataset.require_numbers(names)
    reader, steps = Reader.of(dataset, names, filtered=False), 0
    counting = np.ones(len(names), bool)
    for piece in dataset.row_groups[: _COUNTER_ROWS.stop] if names else ():
        X = (
            Columns(names)
            .encode([reader.chunk(next(reader.batches([piece])))], CPU)
            .numbers[: _COUNTER_ROWS.stop - steps]
        )
        with np.errstate(invalid="ignore", over="ignore"):
            counting &= (np.diff(X, axis=0) == 1).all(axis=0) & (X[0] % 1 == 0)
        steps += len(X) - 1
        if not counting.any() or steps >= _COUNTER_ROWS.stop - 1:
            break
    return [name for name, counts in zip(names, counting, strict=True) if counts and steps >= _COUNTER_ROWS.start]
