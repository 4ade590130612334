"""Refusing a number that arrives in place of fitted text that it cannot spell, as 7 cannot spell 007 or 7.0."""

import base64
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_number, is_text, plain_numbers, stored_type
from gpuanom.model.fields import Field, as_text, matches, read_fields
from gpuanom.model.keys import keys_of

_RESPELLED = b"gpuanom.respelled"
_NUMERAL, _WHOLE = r"^\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?\s*$", r"^[-+]?\d+$"
_INEXACT = 2.0**53  # From here on, a double does not hold every whole number.


class Spellings(NamedTuple):
    """What a category's or key's fitted text would lose if it were stored as numbers."""

    label: Field
    keys: np.ndarray  # of the numbers that would lose their spelling
    has_long_numbers: bool  # whether some would lose digits as floats

    def require_kept(self, chunk: pa.RecordBatch) -> None:
        (values,) = read_fields(chunk, [self.label])
        if not is_number(values.type):
            return
        is_unclear = np.isin(keys_of(values), self.keys)
        if self.has_long_numbers and pa.types.is_floating(stored_type(values.type)):
            is_unclear |= np.abs(plain_numbers(values).to_numpy(zero_copy_only=False)) >= _INEXACT
        if is_unclear.any():
            raise InputError(
                f"Column {self.label.name!r} holds {values[is_unclear.argmax()]}, which may stand for text that the "
                "model was fitted on, as 7 may for 007 or 7.0. Store the column as the same text, or fit on numbers."
            )


def with_spellings(column: pa.Field, labels: Iterable[Field], sample: Sequence[pa.RecordBatch]) -> pa.Field:
    """`column` with the spellings of the labels in it, if they have any, in its metadata."""
    found = (_spellings(label, sample) for label in labels)
    entries = [
        (own.label, base64.b64encode(own.keys.astype("<u8").tobytes()).decode(), own.has_long_numbers)
        for own in found
        if len(own.keys) or own.has_long_numbers
    ]
    return column.with_metadata({_RESPELLED: json.dumps(entries)}) if entries else column


def spellings_in(schema: pa.Schema) -> list[Spellings]:
    return [
        Spellings(Field.from_json(label), np.frombuffer(base64.b64decode(keys), "<u8"), has_long_numbers)
        for column in schema
        for label, keys, has_long_numbers in json.loads((column.metadata or {}).get(_RESPELLED, "[]"))
    ]


def _spellings(label: Field, sample: Sequence[pa.RecordBatch]) -> Spellings:
    chunks = [read_fields(chunk, [label])[0] for chunk in sample]
    texts = pa.chunked_array([as_text(own) for own in chunks if is_text(own.type)], pa.large_string()).unique()
    numerals = texts.filter(matches(texts, _NUMERAL))
    trimmed = pc.utf8_trim_whitespace(numerals)
    doubles, is_whole = trimmed.cast(pa.float64()), matches(trimmed, _WHOLE).to_numpy(zero_copy_only=False)
    is_long = is_whole & (np.abs(doubles.to_numpy()) >= _INEXACT)
    exact = pc.replace_substring_regex(trimmed, r"^\+?(-?)0*(\d)", r"\1\2")
    keys = np.where(is_long, keys_of(exact), keys_of(doubles))
    keys = np.unique(keys[keys != keys_of(numerals)])
    for own in chunks if len(keys) else ():
        if is_number(own.type):  # Those that were fitted as numbers too are values in their own right.
            keys = np.setdiff1d(keys, keys_of(own))
    return Spellings(label, keys, bool(is_long.any()))
