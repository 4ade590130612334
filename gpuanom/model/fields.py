"""The values that a model reads from a table: a column, a field of a struct, or one position of a list."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.core.names import match_name
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_moment, is_number, is_text, plain_numbers, stored_type
from gpuanom.model.keys import per_value

# Commas count as thousands separators only where they cannot be decimal commas, as in 1,234.5 and 1,234,567.
NUMBER_PATTERN = r"^\s*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|\d{1,3}(,\d{3})+(\.\d+|,\d{3})|inf|infinity)\s*$"
BLANK_PATTERN = r"^\s*(na|n/a|#n/a|nan|null|none|-|\?|)\s*$"


class Field(NamedTuple):
    name: str  # as users see it, such as payment.amount or embedding[3]
    path: tuple[str, ...]  # the column, then the names of struct fields
    position: tuple[int, ...] = ()  # for a value in a list: its index, and the list's length

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "Field":
        name, path, position = saved
        return cls(str(name), tuple(map(str, path)), tuple(map(int, position)))


def leaves(schema: pa.Schema | pa.StructType, parent: tuple[str, ...] = ()) -> Iterator[tuple[Field, pa.DataType]]:
    """The columns and their types, with each struct replaced by its fields."""
    for child in schema:
        path = (*parent, child.name)
        if pa.types.is_struct(child.type) and child.type.num_fields:
            yield from leaves(child.type, path)
        else:
            yield Field(".".join(path), path), stored_type(child.type)


def columns_of(fields: Iterable[Field]) -> list[str]:
    return list(dict.fromkeys(field.path[0] for field in fields))


def is_number_list(kind: pa.DataType) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(kind) for test in tests) and is_number(kind.value_type)


def read_fields(chunk: pa.RecordBatch, fields: Sequence[Field]) -> list[pa.Array]:
    lists: dict[tuple[str, ...], np.ndarray] = {}
    arrays = []
    for field in fields:
        values = chunk.column(field.path[0])
        for name in field.path[1:]:
            values = _struct_field(values, name, field)
        if field.position:
            if field.path not in lists:
                lists[field.path] = _list_columns(values, field)
            values = pa.array(lists[field.path][field.position[0]])
        arrays.append(values)
    return arrays


def _struct_field(values: pa.Array, name: str, field: Field) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values))
    if not pa.types.is_struct(values.type):
        raise InputError(f"The model scores {field.name!r}, but {field.path[0]!r} holds {values.type}, not a struct.")
    return pc.struct_field(values, [match_name(name, values.type.names, f"The model's field {field.name!r}")])


def _list_columns(lists: pa.Array, field: Field) -> np.ndarray:
    """One row for each position in the lists. A null list is missing at every position."""
    width, name = field.position[1], ".".join(field.path)
    if lists.null_count == len(lists):
        return np.full((width, len(lists)), np.nan, np.float32)
    if not is_number_list(lists.type):
        raise InputError(f"Column {name!r} holds {lists.type}, not lists of numbers.")
    if other := set(pc.list_value_length(lists).unique().to_pylist()) - {width, None}:
        raise InputError(f"Column {name!r} must hold lists of one length, {width}, but has one of {min(other)}.")
    values = plain_numbers(lists.flatten()).to_numpy(zero_copy_only=False)
    out = np.full((width, len(lists)), np.nan, np.promote_types(values.dtype, np.float32))
    out[:, lists.is_valid().to_numpy(zero_copy_only=False)] = values.reshape(-1, width).T
    return out


def as_numbers(values: pa.Array, name: str, allow_other_text: bool) -> pa.Array:
    """`values` in a type that `fill_matrix` takes. Text is parsed; if allowed, what is no number counts as missing."""
    if is_number(values.type) or is_moment(values.type):
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values))
    if not is_text(values.type):
        raise InputError(f"Column {name!r} holds {values.type}, not numbers.")
    numbers = per_value(values, _parse_numbers)
    if not allow_other_text and (is_nan := np.isnan(numbers)).any():
        others = as_text(values.filter(pa.array(is_nan)))
        if len(others := others.filter(pc.invert(matches(others, BLANK_PATTERN)))):
            text = others[0].as_buffer().to_pybytes()[:40].decode(errors="replace")
            raise InputError(f"Column {name!r} holds the text {text!r}, not a number.")
    return pa.array(numbers)


def as_text(values: pa.Array) -> pa.Array:
    plain = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    return plain.cast(pa.large_string(), safe=False)


def matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, pattern, ignore_case=True)


def _parse_numbers(values: pa.Array) -> np.ndarray:
    texts = as_text(values)
    try:
        numbers = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        texts = pc.ascii_trim_whitespace(pc.if_else(matches(texts, NUMBER_PATTERN), texts, None))
        numbers = pc.replace_substring(texts, ",", "").cast(pa.float64())
    return np.array(numbers.to_numpy(zero_copy_only=False))
