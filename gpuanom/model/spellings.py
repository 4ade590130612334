"""Refusing a number that arrives in place of fitted text that it cannot spell, as 7 cannot spell 007 or 7.0."""

import base64
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_number, is_text, stored_type
from gpuanom.model.fields import Field, as_text, matches, read_fields
from gpuanom.model.fitted_types import WHOLE_FLOAT
from gpuanom.model.keys import keys_of

_METADATA = b"gpuanom.spellings"
_NUMERAL, _WHOLE = r"^\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?\s*$", r"^[-+]?\d{1,40}$"
# From these on, a float does not hold every whole number.
_INEXACT = {pa.float32(): 2.0**24, pa.float64(): 2.0**53}
_ROUNDED_FROM = 1e11  # Spreadsheets write a longer number as 1.23457E+11.
_PADDED = r"^0\d+$"
_STRAY_SHARE = 0.01  # Respelled values in so few of a file's rows are taken for anomalies.


class Spellings(NamedTuple):
    """What a category's or key's fitted text would lose if it were stored as numbers."""

    label: Field
    keys: np.ndarray  # of the numbers that would lose their spelling
    unseen_keys: np.ndarray  # those of them whose usual spelling was not fitted as well
    largest_whole: float
    text_keys: np.ndarray | None = None  # of the fitted texts that spell those numbers

    def require_kept(self, chunk: pa.RecordBatch) -> None:
        (values,) = read_fields(chunk, [self.label])
        if not is_number(kind := stored_type(values.type)):
            return
        if len(self.keys):
            self._refuse(values, np.isin(keys_of(values), self.keys))
        if self.largest_whole >= (limit := _INEXACT.get(kind, np.inf)):
            is_rounded = np.abs(values.cast(kind).to_numpy(zero_copy_only=False)) >= limit
            if is_rounded.any():
                raise InputError(
                    f"Column {self.label.name!r} holds {values[is_rounded.argmax()]}, a float that may stand for any "
                    "of several whole numbers. Store the column as integers or text; pandas needs the type Int64 to "
                    "hold a missing integer."
                )

    def require_kept_in_folders(self, names: pa.Array) -> None:
        """A folder's name has no type. Unlike one odd text among a file's rows, a 7 there is no anomaly."""
        self._refuse(names, self._are_respelled(names))

    def require_kept_in_file(self, batches: Iterable[pa.Array], file: object) -> None:
        """For a file without types, whose text a program may have rewritten as numbers."""
        examples, n_respelled, n_rows = pa.array([], pa.large_string()), 0, 0
        for values in batches if self.text_keys is not None else ():
            texts, counts = pc.value_counts(as_text(values).fill_null("")).flatten()
            if (
                matches(texts, _PADDED).true_count
                or self._are_fitted(texts.filter(pc.invert(matches(texts, WHOLE_FLOAT)))).any()
            ):
                return  # No program writes a number that way.
            are_respelled = self._are_respelled(texts)
            examples = examples if len(examples) else texts.filter(are_respelled)
            n_respelled, n_rows = n_respelled + counts.to_numpy()[are_respelled].sum(), n_rows + len(values)
        if n_respelled > max(1, _STRAY_SHARE * n_rows):
            self._refuse(examples, np.ones(len(examples), bool), f"{file}: ")

    def _are_fitted(self, texts: pa.Array) -> np.ndarray:
        """Which texts are among the fitted unusual spellings. Without a record of those, any may be."""
        return np.ones(len(texts), bool) if self.text_keys is None else np.isin(keys_of(texts), self.text_keys)

    def _are_respelled(self, texts: pa.Array) -> np.ndarray:
        """Which texts were not fitted, but spell or round the same number as one that was."""
        are_respelled = np.isin(keys_of(texts), self.unseen_keys)
        are_numerals = matches(texts, _NUMERAL).fill_null(False).to_numpy(zero_copy_only=False)
        numerals = texts.filter(are_numerals)
        keys = _as_numbers(numerals)[0]
        are_rounded = matches(numerals, r"e\+\d\d$").to_numpy(zero_copy_only=False) & (
            self.largest_whole >= _ROUNDED_FROM
        )
        are_alike = np.isin(keys, self.keys) & (keys != keys_of(numerals))
        are_respelled[are_numerals] |= (are_alike | are_rounded) & ~self._are_fitted(numerals)
        return are_respelled

    def _refuse(self, values: pa.Array, is_unclear: np.ndarray, place: str = "") -> None:
        if is_unclear.any():
            raise InputError(
                f"{place}Column {self.label.name!r} holds {values[is_unclear.argmax()]}, which may stand for text that "
                "the model was fitted on, as 7 may for 007 or 7.0. Store the column as the same text, or fit on "
                "numbers."
            )


def with_spellings(column: pa.Field, labels: Iterable[Field], sample: Sequence[pa.RecordBatch]) -> pa.Field:
    """`column` with the spellings of the labels in it, if they have any, in its metadata."""
    entries = [
        (own.label, _encoded(own.keys), _encoded(own.unseen_keys), own.largest_whole, _encoded(own.text_keys))
        for own in (_spellings(label, sample) for label in labels)
        if len(own.keys) or own.largest_whole >= min(_INEXACT.values())
    ]
    return column.with_metadata((column.metadata or {}) | {_METADATA: json.dumps(entries)}) if entries else column


def spellings_in(schema: pa.Schema) -> list[Spellings]:
    return [
        Spellings(Field.from_json(label), _decoded(keys), _decoded(unseen_keys), largest, *map(_decoded, text_keys))
        for column in schema
        for label, keys, unseen_keys, largest, *text_keys in _entries(column)
    ]


def _entries(column: pa.Field) -> list[list[Any]]:
    """What `with_spellings` wrote. Earlier models have only the numbers' keys, or lack the texts' keys."""
    metadata = column.metadata or {}
    if keys := metadata.get(b"gpuanom.respelled"):
        return [[Field(column.name, (column.name,)), keys, "", 0]]
    return json.loads(metadata.get(_METADATA, "[]"))


def _encoded(keys: ArrayLike | None) -> str:
    return base64.b64encode(np.asarray(keys, "<u8").tobytes()).decode()


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _spellings(label: Field, sample: Sequence[pa.RecordBatch]) -> Spellings:
    chunks = [read_fields(chunk, [label])[0] for chunk in sample]
    texts = pa.chunked_array([as_text(own) for own in chunks if is_text(own.type)], pa.large_string()).unique()
    numerals = texts.filter(matches(texts, _NUMERAL))
    own_keys, (keys, largest_whole) = keys_of(numerals), _as_numbers(numerals)
    keys, text_keys = np.unique(keys[keys != own_keys]), np.unique(own_keys[keys != own_keys])
    for own in chunks if len(keys) else ():
        if is_number(own.type):  # Those that were fitted as numbers too are values in their own right.
            keys = np.setdiff1d(keys, keys_of(own))
    for own in chunks:
        if pa.types.is_integer(kind := stored_type(own.type)) or pa.types.is_decimal(kind):
            bounds = pc.min_max(own.cast(kind)).as_py().values()
            largest_whole = max(largest_whole, *(abs(float(bound or 0)) for bound in bounds))
    return Spellings(label, keys, np.setdiff1d(keys, own_keys), largest_whole, text_keys)


def _as_numbers(numerals: pa.Array) -> tuple[np.ndarray, float]:
    """The keys of the numbers that these texts spell, and the size of the largest whole one."""
    trimmed = pc.utf8_trim_whitespace(numerals)
    doubles = trimmed.cast(pa.float64())
    wholes = np.abs(doubles.to_numpy(), where=np.asarray(matches(trimmed, _WHOLE)), out=np.zeros(len(doubles)))
    keys, is_long = keys_of(doubles), wholes >= _INEXACT[pa.float64()]
    keys[is_long] = _integer_keys(list(map(int, trimmed.filter(is_long).to_pylist())))
    return keys, float(wholes.max(initial=0))


def _integer_keys(numbers: list[int]) -> np.ndarray:
    """As unsigned integers where they fit, and otherwise as decimals, which have the keys of their text."""
    unsigned = pa.array([number if 0 <= number < 2**64 else None for number in numbers], pa.uint64())
    return np.where(np.asarray(unsigned.is_valid()), keys_of(unsigned), keys_of(pa.array(map(str, numbers), "string")))
