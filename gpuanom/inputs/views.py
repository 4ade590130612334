"""Replaces Arrow's view types, at any depth, with ordinary types, because Arrow cannot filter most views.

A dictionary inside a nested column is replaced too, because Arrow cannot always join two of them.
"""

import pyarrow as pa

from gpuanom.inputs.arrow import stored_type


def type_without_views(kind: pa.DataType) -> pa.DataType:
    def plain(field: pa.Field) -> pa.Field:
        return field.with_type(stored_type(type_without_views(field.type)))

    if isinstance(kind, pa.BaseExtensionType):
        storage = type_without_views(kind.storage_type)
        return kind if storage == kind.storage_type else storage
    if pa.types.is_struct(kind):
        return pa.struct(map(plain, kind))
    if pa.types.is_map(kind):
        return pa.map_(plain(kind.key_field), plain(kind.item_field), kind.keys_sorted)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_field), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_list_view(kind):
        return pa.list_(plain(kind.value_field))
    if pa.types.is_large_list(kind) or pa.types.is_large_list_view(kind):
        return pa.large_list(plain(kind.value_field))
    return kind if pa.types.is_dictionary(kind) else stored_type(kind)


def without_views(values: pa.Array) -> pa.Array:
    if (kind := type_without_views(values.type)) == values.type:
        return values
    if "list_view<" in str(values.type):  # Arrow's cast of a list view gives invalid offsets
        return pa.array(values.to_pylist(), kind)
    return values.cast(kind)


def in_one_chunk(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    if pa.types.is_dictionary(column.type):  # The chunks' categories together may not fit their index type.
        column = column.cast(pa.dictionary(pa.int32(), column.type.value_type))
    elif pa.types.is_nested(column.type):
        column = pa.chunked_array(map(without_views, column.chunks), type_without_views(column.type))
    return column.combine_chunks()
