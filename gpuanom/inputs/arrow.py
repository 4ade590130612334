"""Copies Arrow columns of any numeric type into one Fortran-ordered matrix, in one pass and without the GIL."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numba import types
from numba.extending import intrinsic, register_jitable

from gpuanom.core.compiling import loop
from gpuanom.inputs.rows import working_dtype

# For each Arrow type that is copied as it is, an empty array of the same type.
_PLAIN = {
    pa.from_numpy_dtype(np.dtype(name)).id: np.empty(0, name)
    for name in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
}
_NUMBER_TESTS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_duration,
    pa.types.is_boolean,
)
UTC_NAMES = "UTC", "Etc/UTC", "GMT", "Etc/GMT"
_VIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_TEXT_IDS = {pa.string().id, pa.large_string().id}
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def stored_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values, whether they are stored plainly, in a dictionary or as views."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return _VIEWED.get(kind.id, kind)


def is_text(kind: pa.DataType) -> bool:
    return stored_type(kind).id in _TEXT_IDS


def is_nested(kind: pa.DataType) -> bool:
    """Whether each value has several parts, also inside an extension type such as pandas' intervals."""
    return bool(pa.types.is_nested(getattr(kind := stored_type(kind), "storage_type", kind)))


def is_number(kind: pa.DataType) -> bool:
    """Whether a column is a quantity: an integer, float, decimal, duration or boolean, or all null."""
    return kind.id in _PLAIN or kind == pa.null() or any(test(stored_type(kind)) for test in _NUMBER_TESTS)


def is_moment(kind: pa.DataType) -> bool:
    """Whether a column is a timestamp, date or time of day, which can be read as seconds."""
    return any(test(stored_type(kind)) for test in (pa.types.is_timestamp, pa.types.is_date, pa.types.is_time))


def matrix_dtype(kinds: Sequence[pa.DataType]) -> np.dtype:
    """The narrowest float type that holds columns of these types."""
    return working_dtype(*(_PLAIN[kind.id].dtype if kind.id in _PLAIN else np.dtype("f8") for kind in kinds))


def plain_numbers(column: pa.Array) -> pa.Array:
    """`column` as plain integers or floats. Times become seconds, whatever unit they were written in."""
    kind = column.type
    if kind.id in _PLAIN:
        return column
    if pa.types.is_dictionary(kind):
        return plain_numbers(column.dictionary).take(column.indices)
    if pa.types.is_decimal(kind):
        return _decimal_as_float(column)
    if pa.types.is_date(kind):
        return plain_numbers(column.cast(pa.timestamp("s")))
    if pa.types.is_temporal(kind):
        ticks = column.view(pa.int64() if kind.bit_width == 64 else pa.int32())
        whole, part = np.divmod(ticks.fill_null(0).to_numpy().astype("i8"), int(_TICKS_PER_SECOND[kind.unit]))
        return _with_nulls_of(column, whole + part / _TICKS_PER_SECOND[kind.unit])
    return column.cast(pa.float32())


def _with_nulls_of(column: pa.Array, values: np.ndarray) -> pa.Array:
    return pa.array(values, mask=column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None)


def _decimal_as_float(column: pa.Array) -> pa.Array:
    """The nearest double to each value. Arrow's own cast can be one unit off, so 0.35 would not equal 0.35."""
    kind = column.type
    if kind.bit_width == 128 and 0 <= kind.scale <= 22:
        words = np.frombuffer(column.buffers()[1], "i8")[2 * column.offset :][: 2 * len(column)]
        low, high = words[::2], words[1::2]
        if ((high == low >> 63) & (low > -(2**53)) & (low < 2**53)).all():
            return _with_nulls_of(column, low / 10.0**kind.scale)
    return column.cast(pa.string()).cast(pa.float64())


def fill_matrix(
    columns: Sequence[pa.Array], out: np.ndarray, start: int = 0, missing: np.ndarray | None = None
) -> None:
    """Copy `columns` into the rows of `out` from `start` on, with NaN for null.

    If `missing` is given, each row's number of NaNs is added to it.
    """
    plain = [plain_numbers(column) for column in columns]  # keeps converted buffers alive during the copy
    layouts = defaultdict[int, list[int]](list)  # by type, so that only the types in use are compiled
    for index, column in enumerate(plain):
        validity, values = column.buffers()
        addresses = values.address if values else 0, validity.address if column.null_count else 0
        layouts[column.type.id] += index, column.offset, *addresses
    counts = np.empty(0, np.int32) if missing is None else missing
    for kind, layout in layouts.items():
        _fill(np.array(layout, np.int64).reshape(-1, 4), _PLAIN[kind], len(plain[0]), out.T, start, counts)


@intrinsic
def _pointer(context: Any, address: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.dtype)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(address, dtype), build


@loop
def _fill(
    layout: np.ndarray, example: np.ndarray, count: int, by_column: np.ndarray, start: int, missing: np.ndarray
) -> None:
    """Copy columns whose values have the type of `example`."""
    for at in range(len(layout)):
        index, offset, address, validity = layout[at, 0], layout[at, 1], layout[at, 2], layout[at, 3]
        values, out = _pointer(address, example.dtype), by_column[index, start : start + count]
        has_nan = False
        for row in range(count):
            out[row] = value = values[offset + row]
            has_nan |= value != value
        if validity:
            _blank_nulls(_pointer(validity, np.uint8), offset, out)
        if len(missing) and (validity or has_nan):
            counts = missing[start : start + count]
            for row in range(count):
                counts[row] += out[row] != out[row]


@register_jitable
def _blank_nulls(validity: Any, offset: int, out: np.ndarray) -> None:
    for byte in range(offset // 8, (offset + len(out) + 7) // 8):
        nulls = np.int64(validity[byte]) ^ 255
        while nulls:
            lowest = nulls & -nulls
            bit = (lowest & 0xF0 != 0) * 4 + (lowest & 0xCC != 0) * 2 + (lowest & 0xAA != 0)
            row = 8 * byte + bit - offset
            if 0 <= row < len(out):
                out[row] = np.nan
            nulls ^= lowest
