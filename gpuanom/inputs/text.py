"""Writes Arrow values as text for people to read."""

import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from gpuanom.core.text import number
from gpuanom.inputs.arrow import is_moment, plain_numbers

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def writer_for(kind: pa.DataType) -> Callable[[float, int], str]:
    """A function that writes a scored value, which is a double, in the units of a column of this type."""
    if pa.types.is_boolean(kind):
        return lambda value, digits: {"0": "false", "1": "true"}.get(text := number(value, digits), text)
    if pa.types.is_duration(kind):
        return lambda value, digits: f"{number(value, digits)} s"
    if is_moment(kind):
        day, time = "%Y-%m-%d", "%H:%M:%S"
        layout = day if pa.types.is_date(kind) else time if pa.types.is_time(kind) else f"{day} {time}"
        return lambda value, digits: _moment(value, layout + " UTC" * bool(getattr(kind, "tz", None)))
    return number


def _moment(seconds: float, layout: str) -> str:
    try:
        return (_EPOCH + timedelta(seconds=seconds)).strftime(layout)
    except OverflowError:
        return f"{number(seconds)} s after 1970"


def as_texts(column: pa.ChunkedArray) -> list[str | None]:
    """Any column as text: JSON for nested values, seconds for durations, hexadecimal for bytes that are not UTF-8."""
    if column.type == pa.uuid():
        return [value and str(value) for value in column.to_pylist()]
    if isinstance(column.type, pa.BaseExtensionType):
        return as_texts(pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type))
    if pa.types.is_duration(column.type):
        column = pa.chunked_array(map(plain_numbers, column.chunks), pa.float64())
    if pa.types.is_timestamp(column.type):
        column = _in_coarsest_unit(column)
    try:
        return list(column.cast(pa.large_string()).to_pylist())
    except (pa.ArrowException, UnicodeDecodeError):
        return [_as_text(value) for value in column]


def _in_coarsest_unit(moments: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without this, whole seconds would be written with nine zeros after them."""
    for unit in ("s", "ms", "us"):
        try:
            return moments.cast(pa.timestamp(unit, moments.type.tz))
        except pa.ArrowInvalid:
            continue
    return moments


def _as_text(scalar: pa.Scalar) -> str | None:
    try:
        value = scalar.as_buffer().to_pybytes() if scalar.is_valid and hasattr(scalar, "as_buffer") else scalar.as_py()
    except (ValueError, OverflowError, KeyError):  # a date or a time zone that Python does not have
        return str(scalar.value) if pa.types.is_temporal(scalar.type) else "(see top.parquet)"
    if isinstance(value, list | dict):
        return json.dumps(value, default=_plain, ensure_ascii=False)
    return None if value is None else _plain(value)


def _plain(value: object) -> str:
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return f"0x{value.hex()}"
