"""A file's columns, in the types that the rest of a job sees."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from gpuanom.inputs.arrow import stored_type
from gpuanom.inputs.periods import period_frequency, period_starts
from gpuanom.inputs.views import type_without_views, without_views
from gpuanom.sources.projection import stored_index

DOUBT = b"gpuanom.doubt"  # in a field's metadata: why a column that looks like numbers is given as text
IN_UTC = b"gpuanom.in_utc"  # in any field's metadata: the paths of the file's times whose writer meant UTC, in JSON

type Path = tuple[str, ...]  # a column, then the names of struct fields


@dataclass(eq=False)
class Layout:
    """The columns that some of a dataset's files have in common."""

    schema: pa.Schema  # with the types that `plain` gives
    pandas_index: frozenset[str]
    periods: dict[str, str]  # the frequency of each pandas Period column
    converted: frozenset[str]  # the columns that `plain` changes
    doubts: dict[str, str]
    spelling: dict[str, str] = field(default_factory=dict)  # from the dataset's name for a column to these files' name

    @classmethod
    def of(cls, schema: pa.Schema) -> "Layout":
        periods = {stored.name: frequency for stored in schema if (frequency := period_frequency(stored))}
        kinds = {stored.name: type_without_views(stored.type) for stored in schema}
        kinds |= {name: period_starts(pa.array([], pa.int64()), frequency).type for name, frequency in periods.items()}
        converted = frozenset(stored.name for stored in schema if kinds[stored.name] != stored.type)
        doubts = {stored.name: stored.metadata[DOUBT].decode() for stored in schema if DOUBT in (stored.metadata or ())}
        layout = cls(pa.schema(kinds), pandas_index(schema), periods, converted, doubts)
        marks = [own.metadata[IN_UTC] for own in schema if IN_UTC in (own.metadata or ())]
        if instants := {tuple(path) for mark in marks for path in json.loads(mark)}:
            layout.change_fields(lambda path, own: in_zone(own, "UTC") if path in instants else own)
        return layout

    @cached_property
    def variable_width(self) -> dict[str, pa.DataType]:
        """The columns whose values can be of any length, such as text and lists."""
        kinds = zip(self.schema.names, self.schema.types, strict=True)
        return {name: kind for name, kind in kinds if not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind))}

    def plain(self, stored_name: str, values: pa.Array) -> pa.Array:
        """A column as a source read it, with periods as timestamps, without views, and after `change_fields`."""
        if stored_name not in self.converted:
            return values
        frequency = self.periods.get(stored_name)
        values = period_starts(values, frequency) if frequency else without_views(values)
        return _relabelled(values, self.schema.field(stored_name).type)

    def fields(self) -> Iterator[tuple[Path, pa.Field]]:
        """The columns, and the fields of their structs."""
        return _fields_in(self.schema, ())

    def change_fields(self, change: Callable[[Path, pa.Field], pa.Field]) -> None:
        """`change` may rename a struct's field, give times another zone, or give an empty field the null type."""

        def changed(own: pa.Field, parent: Path) -> pa.Field:
            path = (*parent, own.name)
            if pa.types.is_struct(own.type):
                own = own.with_type(pa.struct([changed(child, path) for child in own.type]))
            return change(path, own)

        schema = pa.schema([changed(own, ()) for own in self.schema])
        self.converted |= {new.name for new, old in zip(schema, self.schema, strict=True) if new.type != old.type}
        self.schema = schema

    def type_of(self, name: str, *inner: str) -> pa.DataType | None:
        """The type of a column, or of a field in its struct. None if these files lack it."""
        kind = self.schema.field(self.spelling[name]).type if name in self.spelling else None
        for wanted in inner:
            if kind is None or not pa.types.is_struct(kind):
                return None if kind is None else pa.null()  # Reading it shows whether it is empty.
            at = stored_index(pa.field(wanted, pa.null()), list(kind))
            kind = None if at is None else kind[at].type
        return kind


def in_zone(times: pa.Field, zone: str) -> pa.Field:
    return times.with_type(pa.timestamp(stored_type(times.type).unit, zone))


def _fields_in(fields: pa.Schema | pa.StructType, parent: Path) -> Iterator[tuple[Path, pa.Field]]:
    for own in fields:
        yield (path := (*parent, own.name)), own
        if pa.types.is_struct(own.type):
            yield from _fields_in(own.type, path)


def _relabelled(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if values.type == kind:
        return values
    if kind == pa.null():
        return pa.nulls(len(values))
    if pa.types.is_struct(kind):
        children = [_relabelled(values.field(index), own.type) for index, own in enumerate(kind)]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=values.is_null())
    return values.cast(kind) if pa.types.is_timestamp(kind) else values


def pandas_index(schema: pa.Schema) -> frozenset[str]:
    try:
        entries = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
    except (KeyError, ValueError):
        return frozenset()
    return frozenset(entry for entry in entries if isinstance(entry, str))  # a range index is not stored
