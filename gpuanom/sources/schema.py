"""One schema for files that disagree about their columns' spelling, order and types."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from gpuanom.inputs.arrow import is_number, plain_numbers, stored_type
from gpuanom.inputs.periods import period_frequency, period_starts
from gpuanom.inputs.uuids import uuids_as_text
from gpuanom.inputs.views import type_without_views, without_views
from gpuanom.sources.projection import stored_index

_DIGITS_OF_A_DOUBLE = 15
DOUBT = b"gpuanom.doubt"  # in a field's metadata: why a column that looks like numbers is given as text
IN_UTC = b"gpuanom.in_utc"  # in a field's metadata: its times have no zone, but their writer meant UTC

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
        kinds |= {own.name: pa.timestamp(own.type.unit, "UTC") for own in schema if IN_UTC in (own.metadata or ())}
        converted = frozenset(stored.name for stored in schema if kinds[stored.name] != stored.type)
        doubts = {stored.name: stored.metadata[DOUBT].decode() for stored in schema if DOUBT in (stored.metadata or ())}
        return cls(pa.schema(kinds), pandas_index(schema), periods, converted, doubts)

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


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType  # holds every file's values
    is_number: bool  # whether it holds numbers in at least one file
    is_pandas_index: bool = False
    is_partition: bool = False
    is_mixed: bool = False  # whether files disagree about its type


def pandas_index(schema: pa.Schema) -> frozenset[str]:
    try:
        entries = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
    except (KeyError, ValueError):
        return frozenset()
    return frozenset(entry for entry in entries if isinstance(entry, str))  # a range index is not stored


def unify(layouts: Counter[Layout]) -> dict[str, Column]:
    """The dataset's columns, in the order and spelling of the most files. Fills in each layout's `spelling`."""
    # Names that differ only by case are one column, unless some file holds both.
    clashes = {
        folded
        for layout in layouts
        for folded, count in Counter(name.casefold() for name in layout.schema.names).items()
        if count > 1
    }
    holders: dict[str, list[tuple[Layout, pa.Field]]] = defaultdict(list)
    for layout, _ in layouts.most_common():
        for stored in layout.schema:
            holders[stored.name if stored.name.casefold() in clashes else stored.name.casefold()].append(
                (layout, stored)
            )
    columns = {}
    for found in holders.values():
        name, kinds = found[0][1].name, {stored.type for _, stored in found} - {pa.null()}
        for layout, stored in found:
            layout.spelling[name] = stored.name
        is_index = all(stored.name in layout.pandas_index for layout, stored in found)
        columns[name] = Column(name, common_type(kinds), any(map(is_number, kinds)), is_index, is_mixed=len(kinds) > 1)
    return columns


def common_type(kinds: set[pa.DataType]) -> pa.DataType:
    """A type that holds the values of all these types."""
    kinds = {stored_type(kind) for kind in kinds}
    if len(kinds) <= 1:
        return kinds.pop() if kinds else pa.null()
    if all(map(pa.types.is_struct, kinds)):
        by_name = defaultdict[str, set[pa.DataType]](set)
        for kind in sorted(kinds, key=str):
            for own in kind:
                by_name[own.name] |= {own.type} - {pa.null()}
        return pa.struct({name: common_type(own) for name, own in by_name.items()})
    if any(map(pa.types.is_timestamp, kinds)):  # pandas turns dates into midnights
        kinds = {pa.timestamp("s") if pa.types.is_date(kind) else kind for kind in kinds}
    try:
        schemas = [pa.schema({"": kind}) for kind in sorted(kinds, key=str)]
        common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.float64() if all(map(is_number, kinds)) else pa.string()
    if "decimal" not in str(common) and any("decimal" in str(kind) for kind in kinds):
        # Arrow would turn the decimals into floats, even float32. `as_type` checks that each one survives a double.
        return pa.string() if pa.types.is_nested(common) else pa.float64()
    # Arrow's choice of precision can be too small for an integer.
    return pa.decimal128(38, common.scale) if pa.types.is_decimal128(common) else common


def partition_columns(partitions: Iterable[dict[str, str | None]], as_text: Collection[str]) -> dict[str, Column]:
    """The keys in `as_text` stay text even if the folders at hand all spell numbers."""
    values: dict[str, set[str | None]] = defaultdict(set)
    for partition in partitions:
        for key, value in partition.items():
            values[key].add(value)
    kinds = {key: _partition_type(pa.array(list(texts), pa.string())) for key, texts in values.items()}
    labels = set(map(str.casefold, as_text))
    kinds |= {key: pa.string() for key, kind in kinds.items() if is_number(kind) and key.casefold() in labels}
    return {key: Column(key, kind, is_number(kind), is_partition=True) for key, kind in kinds.items()}


def _partition_type(texts: pa.Array) -> pa.DataType:
    """The first type that changes no value. `01234` and `1.10` stay text, since as numbers they would lose a zero."""
    for kind in (pa.int64(), pa.float64(), pa.bool_(), pa.date32(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            values = texts.cast(kind)
        except pa.ArrowInvalid:
            continue
        if len(values.unique()) == len(texts) and (pa.types.is_temporal(kind) or _are_spelled_alike(values, texts)):
            return kind
    return pa.string()


def _are_spelled_alike(values: pa.Array, texts: pa.Array) -> bool:
    """Whether each text is how Python or Arrow writes its value, such as `2.0` or `2`, and `True` or `true`."""
    spellings = zip(texts.to_pylist(), map(str, values.to_pylist()), values.cast(pa.string()).to_pylist(), strict=True)
    return all(text in usual for text, *usual in spellings)


def as_type(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """One file's values in the dataset's type for their column."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_struct(kind):
        found = dict(zip(values.type.names, values.flatten(), strict=True))
        children = [as_type(found.get(own.name, pa.nulls(len(values))), own.type) for own in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=values.is_null())
    if values.type == pa.uuid():
        return uuids_as_text(values).cast(kind)
    if kind == pa.string() and pa.types.is_nested(values.type):
        return pa.array([None if value is None else str(value) for value in values.to_pylist()], kind)
    if pa.types.is_floating(kind) and pa.types.is_decimal(values.type):
        doubles = plain_numbers(values)
        if values.type.precision > _DIGITS_OF_A_DOUBLE and doubles.cast(pa.string()).cast(values.type) != values:
            raise pa.ArrowInvalid("a decimal has more digits than a double holds")
        return doubles
    return (plain_numbers(values) if pa.types.is_floating(kind) else values).cast(kind)
