"""Giving a later table's columns the types that they had when the model was fitted."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.core.names import match_name
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_moment, is_number, is_text, stored_type
from gpuanom.inputs.uuids import BINARY_TYPES, UUID_PATTERN, uuids_as_bytes, uuids_as_text
from gpuanom.model.fields import Field, as_text, leaves, matches, read_fields
from gpuanom.model.group_keys import GroupKey
from gpuanom.model.keys import spelling_of

_LETTERS = {"t": "true", "f": "false"}  # as PostgreSQL writes booleans
_WORDS = {own: letter for letter, word in _LETTERS.items() for own in (word, word.title(), word.upper())}
# By the mark of fitted text that spells booleans: its own spellings, and what to put in place of the others.
_BOOLEAN_TEXTS = {b"gpuanom.t_and_f": (_LETTERS, _WORDS), b"gpuanom.true_and_false": (_WORDS, _LETTERS)}
_HOLDS_WHOLES, _HOLDS_TIMES, _HOLDS_BANDS = b"gpuanom.whole_numbers", b"gpuanom.times", b"gpuanom.bands"
_HOLDS_UUIDS, _HOLDS_UPPER_UUIDS = b"gpuanom.uuids", b"gpuanom.upper_uuids"
_ISO_TIME = r"^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?)?$"
WHOLE_FLOAT = r"^(-?\d+)\.0$"  # as pandas writes integers beside a missing value
_LIKE_A_VALUE = r"^([-+.\d][-+.:\d tze]*|[-+]?inf(inity)?|nan|t|f)$"


def fitted_field(
    field: pa.Field, labels: Collection[Field], sample: Sequence[pa.RecordBatch], parent: tuple[str, ...] = ()
) -> pa.Field:
    """A column as the model records it. Text that spells values of another type is marked, as it may become them."""
    path = (*parent, field.name)
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct([fitted_field(child, labels, sample, path) for child in field.type]))
    chunks = (read_fields(chunk, [label])[0] for label in labels if label.path == path for chunk in sample)
    filled = [own for own in chunks if own.null_count < len(own)]
    return field.with_metadata({mark: ""}) if filled and (mark := _mark(stored_type(field.type), filled)) else field


def _mark(kind: pa.DataType, filled: list[pa.Array]) -> bytes | None:
    if kind in BINARY_TYPES:
        return _HOLDS_UUIDS if any(map(_are_uuid_bytes, filled)) else None
    if not is_text(kind):
        return None
    texts = pa.chunked_array([as_text(own) for own in filled if is_text(own.type)], pa.large_string()).unique()
    others = {own.type for own in filled if not is_text(own.type)}
    for mark, (spellings, _) in _BOOLEAN_TEXTS.items():
        if len(texts) and others <= {pa.bool_()} and not pc.is_in(texts, pa.array([*spellings, None])).false_count:
            return mark
    has_wholes = matches(texts, r"^-?\d+$").true_count and not matches(texts, WHOLE_FLOAT).true_count
    if has_wholes or any(map(is_number, others)):
        return _HOLDS_WHOLES
    if matches(texts, _ISO_TIME).true_count or any(map(pa.types.is_date, others)):
        return _HOLDS_TIMES
    if len(uuids := texts.filter(matches(texts, UUID_PATTERN))):
        return _HOLDS_UUIDS if pc.ascii_lower(uuids).equals(uuids) else _HOLDS_UPPER_UUIDS
    return _HOLDS_BANDS if matches(texts, r"^[(\[][-+.\deinf]+, [-+.\deinf]+[)\]]$").true_count else None


def _are_uuid_bytes(values: pa.Array) -> bool:
    return (
        values.type in BINARY_TYPES
        and not pc.not_equal(pc.binary_length(values.cast(pa.large_binary())), 16).true_count
    )


def _recorded_field(schema: pa.Schema, path: tuple[str, ...]) -> pa.Field:
    """What `fitted_field` gave for a column or a field of a struct, under the name that users see."""
    field = schema.field(path[0])
    for name in path[1:]:
        field = field.type.field(name)
    return field.with_name(".".join(path))


class FittedTypes(NamedTuple):
    """CSV, JSON, Dask and folder names turn dates, decimals and booleans into text, or back. This undoes that.

    The fitted rows go through it too, since their files may disagree with each other.
    """

    fields: Mapping[tuple[str, ...], pa.Field]  # by path: a column, then the names of struct fields
    clocks: Collection[str] = ()  # If their text does not all convert, it is left for the group's key to read.

    @classmethod
    def of(
        cls, schema: pa.Schema, numbers: Sequence[Field], categories: Sequence[Field], keys: Sequence[GroupKey]
    ) -> Self:
        """For the fields that would mean something else as text. A number feature parses its own."""
        labels = {own.path for own in (*categories, *(key.field for key in keys))}
        scored = {own.path for own in numbers}
        fields = {
            leaf.path: _recorded_field(schema, leaf.path)
            for leaf, kind in leaves(schema)
            if (leaf.path in labels or (leaf.path in scored and (kind == pa.bool_() or is_moment(kind))))
            and not pa.types.is_nested(kind)
        }
        return cls(fields, [key.field.name for key in keys if key.time_part])

    def applied(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        for (name, *inner), field in self.fields.items():
            if (index := chunk.schema.get_field_index(name)) >= 0:
                values = chunk.column(index)
                if (converted := _converted_at(inner, values, field, field.name in self.clocks)) is not values:
                    chunk = chunk.set_column(index, name, converted)
        return chunk


def _converted_at(path: list[str], values: pa.Array, field: pa.Field, is_clock: bool) -> pa.Array:
    if not path:
        return _converted(values, field, is_clock)
    if not pa.types.is_struct(values.type) or values.null_count == len(values):
        return values
    names, children = values.type.names, values.flatten()
    index = names.index(match_name(path[0], names, f"The model's field {field.name!r}"))
    if (converted := _converted_at(path[1:], children[index], field, is_clock)) is children[index]:
        return values
    children[index] = converted
    return pa.StructArray.from_arrays(children, names, mask=values.is_null())


def _converted(values: pa.Array, field: pa.Field, is_clock: bool) -> pa.Array:
    kind, given = stored_type(field.type), stored_type(values.type)
    if is_text(kind) and getattr(given, "tz", None) == "UTC" and not is_clock:
        raise InputError(
            f"Column {field.name!r} held text when the model was fitted, and now holds times in UTC, which have lost "
            "their local clock. Fit and score on the same kind of file."
        )
    marks = field.metadata or ()
    for mark, (_, replacements) in _BOOLEAN_TEXTS.items():
        if mark in marks and (given == pa.bool_() or is_text(given)):
            return _respelled(values, partial(_replaced, replacements=replacements))
    if is_text(given) and _HOLDS_WHOLES in marks:
        return _respelled(values, _without_zero_fractions)
    if is_text(given) and _HOLDS_BANDS in marks:  # pandas gives (0.0, 18.0] for (0, 18] beside a missing value.
        return _respelled(values, lambda texts: pc.replace_substring_regex(texts, r"\.0([,)\]])", r"\1"))
    if _HOLDS_TIMES in marks and not is_clock and (is_text(given) or pa.types.is_timestamp(given)):
        return _respelled(values if is_text(given) else pc.local_timestamp(values.cast(given)), _shortest_times)
    if pa.types.is_date(kind) and getattr(given, "tz", None) and not is_clock:
        return pc.local_timestamp(values.cast(given))
    holds_uuids = kind == pa.uuid() or _HOLDS_UUIDS in marks or _HOLDS_UPPER_UUIDS in marks
    if is_text(kind) and (given == pa.uuid() or (holds_uuids and _are_uuid_bytes(values))):
        texts = uuids_as_text(values)
        return pc.ascii_upper(texts) if _HOLDS_UPPER_UUIDS in marks else texts
    if is_text(given) and holds_uuids and not is_text(kind):
        return _respelled(values, uuids_as_bytes)
    if is_text(kind) and pa.types.is_date(given):
        return values.cast(given).cast(kind)
    if is_text(given) and not is_text(kind) and not (is_clock and pa.types.is_timestamp(kind)):
        try:
            return _parsed(values.cast(given), kind)
        except pa.ArrowException:
            return values if is_clock else _parsed_where_possible(values, kind)
    return values


def _respelled(values: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        return pa.DictionaryArray.from_arrays(values.indices, change(as_text(values.dictionary)))
    return change(as_text(values))


def _without_zero_fractions(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, WHOLE_FLOAT, r"\1") if pc.ends_with(texts, ".0").true_count else texts


def _shortest_times(texts: pa.Array) -> pa.Array:
    """ISO times with a space for the T, and without a midnight or the zeros that end a fraction."""
    if not pc.match_substring(texts, ":").true_count:
        return texts
    encoded = texts.dictionary_encode()
    shortest = pc.replace_substring_regex(encoded.dictionary, _ISO_TIME, r"\1 \2\3")
    return pc.replace_substring_regex(shortest, r"^(\d{4}-\d\d-\d\d) (00:00:00)?$", r"\1").take(encoded.indices)


def _replaced(values: pa.Array, replacements: dict[str, str]) -> pa.Array:
    """`values` as text, with these replacements of whole values."""
    old, new = (pa.array(own, pa.large_string()) for own in zip(*replacements.items(), strict=True))
    return pc.coalesce(new.take(pc.index_in(as_text(values), old)), as_text(values))


def _parsed(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    if kind == pa.bool_():
        texts = _replaced(texts, _LETTERS)
    if pa.types.is_time(kind):  # which Arrow parses only after a date
        dated = pc.binary_join_element_wise("1970-01-01", texts.cast(pa.string()), " ")
        return dated.cast(pa.timestamp("ns")).cast(kind)
    return (texts.cast(pa.timestamp("ms")) if pa.types.is_date(kind) else texts).cast(kind)  # JSON adds a midnight


def _parsed_where_possible(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """Text that has the same keys as the values that it spells. Text of another form keeps its own meaning."""
    encoded = as_text(texts).dictionary_encode()
    spellings = pc.ascii_trim_whitespace(encoded.dictionary)
    candidates, parsed = np.flatnonzero(matches(spellings, _LIKE_A_VALUE)), encoded.dictionary.to_pylist()
    for at in candidates if is_number(kind) or is_moment(kind) else ():
        for own_kind in (kind, pa.float64()) if pa.types.is_integer(kind) else (kind,):  # 7.0 is no integer to Arrow
            with suppress(pa.ArrowException):
                parsed[at] = spelling_of(_parsed(spellings.slice(at, 1), own_kind))
                break
    return pa.array(parsed, spellings.type).take(encoded.indices)
