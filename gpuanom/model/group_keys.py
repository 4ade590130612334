"""What `by` names: the values that put a row in its group."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.core.names import match_name
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_moment, is_nested, is_text, stored_type
from gpuanom.inputs.text import as_texts
from gpuanom.model.clocks import has_lost_its_clock, on_clock, utc_share
from gpuanom.model.fields import Field, as_text, leaves, read_fields
from gpuanom.model.keys import combine_keys, keys_of

WHOLE_TABLE_KEY = 1
TIME_KEY = re.compile(r"\s*(\w+)\(\s*(.+?)\s*\)\s*")

_TIME_PARTS = {"hour": pc.hour, "weekday": pc.day_of_week, "month": pc.month}
_WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


class GroupKey(NamedTuple):
    field: Field
    time_part: str | None = None
    zone: str | None = None  # of the fitted column, so that the same instant is always in the same group
    utc_share: float | None = None  # if the fitted column was text, the share of it whose offset was zero

    @property
    def name(self) -> str:
        return f"{self.time_part}({self.field.name})" if self.time_part else self.field.name

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "GroupKey":
        return cls(Field.from_json(saved[0]), *saved[1:])

    def values(self, chunk: pa.RecordBatch) -> pa.Array:
        (values,) = read_fields(chunk, [self.field])
        if is_nested(values.type):
            raise InputError(f"`by` cannot group by {self.name}, which holds {values.type}.")
        if not self.time_part or values.null_count == len(values):
            return values
        moments = self.moments(values.cast(stored_type(values.type)))
        try:
            return _TIME_PARTS[self.time_part](moments)
        except pa.ArrowException as error:
            raise InputError(f"`by` cannot take {self.name} of the {values.type} in that column: {error}") from error

    def moments(self, values: pa.Array) -> pa.Array:
        """The times on the clock that groups go by."""
        try:
            if self.utc_share is not None and has_lost_its_clock(values, self.utc_share):
                raise InputError(
                    "the fitted times were on a local clock, and these are in UTC, which has lost that clock. "
                    "Write them as the fitted ones were written"
                )
            return on_clock(values, self.zone)
        except (pa.ArrowException, InputError) as error:
            is_date = re.search(r"'\d\d?[-/.]\d\d?[-/.]\d\d", str(error))
            advice = " Write dates as YYYY-MM-DD, since one such as 03/05/24 could be any of several days."
            raise InputError(f"`by` cannot take {self.name}: {error}.{advice if is_date else ''}") from error

    def settled(self, sample: Sequence[pa.RecordBatch]) -> "GroupKey":
        """This key, knowing what the sample shows of a clock that is text, or that has a zone in only some files."""
        columns = [read_fields(chunk, [self.field])[0] for chunk in sample if self.time_part]
        texts = [as_text(own) for own in columns if is_text(own.type)]
        if texts:
            return self._replace(utc_share=utc_share(texts))
        zones = {getattr(stored_type(own.type), "tz", None) for own in columns} - {None}
        return self._replace(zone=zones.pop()) if len(zones) == 1 and not self.zone else self


def parse_keys(texts: Sequence[str], schema: pa.Schema) -> tuple[GroupKey, ...]:
    found = {field.name: (field, kind) for field, kind in leaves(schema)}
    keys = []
    for text in texts:
        call = None if text in found else TIME_KEY.fullmatch(text)
        field, kind = found[match_name(call[2] if call else text, list(found), "`by`")]
        part = call[1].lower() if call else None
        if part and part not in _TIME_PARTS:
            raise InputError(f"`by` names {text!r}, but the parts of a time are {', '.join(_TIME_PARTS)}.")
        if part and not (is_moment(kind) or is_text(kind)):
            raise InputError(f"`by` names {text!r}, but {field.name!r} holds {kind}, not times.")
        keys.append(GroupKey(field, part, getattr(kind, "tz", None) if part else None))
    return tuple(dict.fromkeys(keys))


def nested_keys(values: Sequence[pa.Array]) -> list[np.ndarray]:
    """Each row's group under no key, under the first, under the first two, and so on."""
    keys = [np.full(len(values[0]), WHOLE_TABLE_KEY, np.uint64)]
    for own in values:
        keys.append(combine_keys(keys[-1], keys_of(own)))
    return keys


def group_labels(keys: Sequence[GroupKey], values: Sequence[pa.Array]) -> pa.Array:
    """Such as "origin = LGA, hour(ts) = 7", for each row."""
    parts = []
    for key, own in zip(keys, values, strict=True):
        plain = pa.chunked_array([own.cast(stored_type(own.type))])
        if key.time_part == "weekday" and own.null_count < len(own):
            texts = pa.array(_WEEKDAYS).take(own)
        else:
            texts = pa.array(as_texts(plain), pa.string())
        label = pc.binary_join_element_wise(f"{key.name} = ", pc.utf8_slice_codeunits(texts, 0, 80), "")
        parts.append(pc.if_else(plain.is_null(nan_is_null=True).combine_chunks(), f"{key.name} missing", label))
    return pc.binary_join_element_wise(*parts, ", ").cast(pa.large_string())
