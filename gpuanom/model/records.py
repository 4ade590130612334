"""Rows that arrive as dictionaries of JSON-like values, as a web service receives them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from gpuanom.core.names import match_name
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_number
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


def alike(records: Sequence[Record], names: Sequence[str]) -> Iterable[Sequence[int]]:
    """The indices of records whose values have the same types.

    Arrow infers one type for a whole list, which would let one row change how another is read.
    """
    if len(records) == 1:
        return [[0]]
    runs = defaultdict[tuple[object, ...], list[int]](list)
    for index, values in enumerate(values_of(records, names)):
        runs[tuple(map(_form, values))].append(index)
    return runs.values()


def _form(value: Any) -> object:
    if type(value) is int and abs(value) >= 2**53:  # too long to share an array with floats, or with other integers
        return int, value.bit_length(), value < 0
    if type(value) in (float, int, type(None)):
        return float
    if isinstance(value, Mapping):
        return tuple((name, _form(own)) for name, own in value.items())
    if isinstance(value, list | tuple):
        return frozenset(map(_form, value))
    return type(value), str(getattr(value, "tzinfo", ""))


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
    try:
        return pa.record_batch([_array(own, kinds.get(name)) for name, own in zip(names, columns, strict=True)], names)
    except UnicodeError as error:
        raise InputError(f"A row holds text that is not valid Unicode: {error}") from None


def _array(values: Sequence[Any], fitted: pa.DataType | None) -> pa.Array:
    if fitted is not None and pa.types.is_nested(fitted):
        with suppress(pa.ArrowException):
            return pa.array(values, fitted)
    try:
        array = pa.array(values, from_pandas=True)  # for which NaN and NaT are missing
    except (pa.ArrowException, OverflowError):  # such as integers that are too long for 64 bits
        array = pa.array(map(_as_text, values), pa.string())
    return array.cast(fitted, safe=False) if fitted == pa.float32() and is_number(array.type) else array


def _as_text(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # which is the spelling that matches a whole number
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "NaT", "<NA>")
    return None if is_missing else str(value)
