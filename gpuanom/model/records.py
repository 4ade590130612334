"""Rows that arrive as dictionaries of JSON-like values, as a web service receives them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from gpuanom.core.names import match_name
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_moment, is_number, is_text
from gpuanom.model.columns import Columns

Record = Mapping[str, Any]

_PLAIN_NUMBERS = {float, int, bool, type(None)}


class ScoredRow(TypedDict):
    anomaly_score: float | None
    is_anomaly: bool
    reasons: list[str]


def as_records(rows: Any) -> list[Record]:
    records: list[Any] = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, Mapping | str) else [None]
    if not all(isinstance(record, Mapping) for record in records):
        raise InputError("score_rows takes a list of dictionaries, one for each row.")
    return records


def values_of(records: Sequence[Record], names: Sequence[str]) -> list[list[Any]]:
    """For each record, its values under these names, which it may spell in any case."""
    try:
        return [[record[name] for name in names] for record in records]
    except KeyError:
        return [[record[match_name(name, list(record), "The model")] for name in names] for record in records]


def plain_matrix(records: Sequence[Record], columns: Columns) -> np.ndarray | None:
    """The number features without a detour through Arrow, which would cost more than scoring one row.

    It is None unless each is a column of its own that holds plain numbers.
    """
    if columns.is_single is None:
        return None
    rows = values_of(records, columns.features[: len(columns.numbers)])
    if not {type(value) for row in rows for value in row} <= _PLAIN_NUMBERS:
        return None
    try:
        X = np.array(rows, np.float64, order="F")
    except OverflowError:  # JSON allows integers of any length
        return None
    # JSON's 0.1 stands for the float32 that a float32 column would hold.
    with np.errstate(over="ignore"):
        np.copyto(X, X.astype(np.float32), where=columns.is_single)
    return X


def record_chunk(records: Sequence[Record], names: Sequence[str], schema: pa.Schema) -> pa.RecordBatch:
    """These columns of the records, where it matters in the types that `schema` gives them."""
    kinds = dict(zip(schema.names, schema.types, strict=True))
    columns = zip(*values_of(records, names), strict=True)
    return pa.record_batch([_array(own, kinds.get(name)) for name, own in zip(names, columns, strict=True)], names)


def _array(values: Sequence[Any], fitted: pa.DataType | None) -> pa.Array:
    if fitted is not None and pa.types.is_nested(fitted):
        with suppress(pa.ArrowException):
            return pa.array(values, fitted)
    try:
        array = pa.array(values, from_pandas=True)  # for which NaN and NaT are missing
    except (pa.ArrowException, OverflowError):  # such as numbers in some rows and text in others
        array = pa.array(map(_as_text, values), pa.string())
    if fitted is not None and is_moment(fitted) and is_text(array.type):
        # A time without an offset is on the column's own clock, and a group key can read either form from text.
        with suppress(pa.ArrowException):
            return array.cast(fitted)
    return array.cast(fitted, safe=False) if fitted == pa.float32() and is_number(array.type) else array


def _as_text(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # which is the spelling that matches a whole number
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "NaT", "<NA>")
    return None if is_missing else str(value)
