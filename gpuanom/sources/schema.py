"""One schema for files that disagree about their columns' spelling, order and types."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import pyarrow as pa

from gpuanom.inputs.arrow import is_number, plain_numbers, stored_type
from gpuanom.inputs.uuids import BINARY_TYPES, as_uuids, uuids_as_text
from gpuanom.sources.layout import Layout

_DIGITS_OF_A_DOUBLE = 15


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType  # holds every file's values
    is_number: bool  # whether it holds numbers in at least one file
    is_pandas_index: bool = False
    is_partition: bool = False
    is_mixed: bool = False  # whether files disagree about its type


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
    if kinds - {*BINARY_TYPES} == {pa.uuid()}:
        return pa.uuid()
    if any(map(pa.types.is_timestamp, kinds)):  # pandas turns dates into midnights
        kinds = {pa.timestamp("s") if pa.types.is_date(kind) else kind for kind in kinds}
    if {getattr(kind, "tz", "") for kind in kinds} == {None, "UTC"}:  # That zone changes no value.
        kinds = {pa.timestamp(kind.unit, "UTC") for kind in kinds}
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
    if kind == pa.uuid():
        return as_uuids(values)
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
