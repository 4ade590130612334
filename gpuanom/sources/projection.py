"""Finds a table's columns in a data file that was written before some were renamed, added, dropped or widened.

In the table's schema, a field's metadata may hold its `FIELD_ID`, and the `STORED_NAMES` that files may have for it.
"""

import json
from collections.abc import Callable, Sequence

import pyarrow as pa

FIELD_ID, STORED_NAMES = b"PARQUET:field_id", b"gpuanom.stored_names"


def stored_index(wanted: pa.Field, stored: Sequence[pa.Field]) -> int | None:
    """Which of a file's fields is `wanted`. An ID decides if both have one, since a name may have been reused."""
    metadata, ids = wanted.metadata or {}, [(field.metadata or {}).get(FIELD_ID) for field in stored]
    if FIELD_ID in metadata and any(ids):
        return ids.index(metadata[FIELD_ID]) if metadata[FIELD_ID] in ids else None
    names = json.loads(metadata[STORED_NAMES]) if STORED_NAMES in metadata else [wanted.name]
    exact = (index for index, field in enumerate(stored) if field.name in names)
    folded = (index for index, field in enumerate(stored) if field.name.casefold() in map(str.casefold, names))
    return next(exact, next(folded, None))


def with_fields(kind: pa.DataType, change: Callable[[pa.Field], pa.Field]) -> pa.DataType:
    """`kind` with `change` applied to the fields of every struct in it."""
    if pa.types.is_struct(kind):
        return pa.struct(change(field.with_type(with_fields(field.type, change))) for field in kind)
    if pa.types.is_map(kind):
        return pa.map_(with_fields(kind.key_type, change), with_fields(kind.item_type, change))
    if pa.types.is_nested(kind):
        return pa.list_(with_fields(kind.value_type, change))
    return {pa.large_string().id: pa.string(), pa.large_binary().id: pa.binary()}.get(kind.id, kind)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type as users see it, without the table's metadata."""
    return with_fields(kind, lambda field: pa.field(field.name, field.type))


def conformed(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """A file's values as `plain_type(kind)`."""
    if not (pa.types.is_nested(kind) and pa.types.is_nested(values.type)):
        return values.cast(plain_type(kind))
    mask = values.is_null()
    if pa.types.is_struct(kind):
        indices = [stored_index(field, list(values.type)) for field in kind]
        children = [
            pa.nulls(len(values), plain_type(field.type)) if at is None else conformed(values.field(at), field.type)
            for field, at in zip(kind, indices, strict=True)
        ]
        return pa.StructArray.from_arrays(children, fields=list(plain_type(kind)), mask=mask)
    if pa.types.is_fixed_size_list(values.type):
        values = values.cast(pa.list_(values.type.value_field))
    offsets = pa.array(values.offsets.to_numpy(), pa.int32())  # Arrow takes no slice of offsets beside a mask
    if pa.types.is_map(kind):
        keys, items = conformed(values.keys, kind.key_type), conformed(values.items, kind.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, mask=mask)
    return pa.ListArray.from_arrays(offsets, conformed(values.values, kind.value_type), mask=mask)
