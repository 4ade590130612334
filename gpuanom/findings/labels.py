"""The words that identify a top row to a person, such as "pump_id = P-017, ts = 2024-03-02 04:10:00"."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gpuanom.core.text import shortened
from gpuanom.inputs.text import as_texts
from gpuanom.model.fields import leaves, read_fields
from gpuanom.model.identifiers import identifying_fields
from gpuanom.model.roles import is_scored

_MOST_KEPT, _LONGEST_VALUE = 6, 40


def input_columns(top: pa.Table, manifest: Mapping[str, Any]) -> pa.RecordBatch:
    """The input's columns in a table of top rows, without the prefix that a name such as `rank` was given there."""
    own = top.select(range(top.column_names.index("source_row") + 1, top.num_columns))
    known = {part for name in manifest["columns"] for part in (name, name.partition(".")[0])}
    renamed = known.difference(own.column_names)

    def original(name: str) -> str:
        if name in renamed or not name.startswith("input_"):
            return name
        return original(name.removeprefix("input_"))

    names = [name if name in known or original(name) not in renamed else original(name) for name in own.column_names]
    return pa.record_batch([column.combine_chunks() for column in own.columns], names)


def row_labels(top: pa.Table, manifest: Mapping[str, Any]) -> list[str]:
    """For each row, the values of the job's `keep` columns, or else of its identifiers and time; "" if it has none.

    `top` holds any rows of a job's top rows, with all of their columns.
    """
    rows, roles = input_columns(top, manifest), manifest["columns"]
    fields = identifying_fields(rows.schema, roles, manifest["model"].get("by", []))
    if kept := [field for field, _ in leaves(rows.schema) if field.path[0] in manifest["identity"]["keep"]]:
        kept.sort(key=lambda field: (field not in fields, is_scored(roles.get(field.name, ""))))
        fields = kept[:_MOST_KEPT]
    columns = [as_texts(pa.chunked_array([values])) for values in read_fields(rows, fields)]
    return [
        ", ".join(
            f"{field.name} = {shortened(text, _LONGEST_VALUE)}"
            for field, texts in zip(fields, columns, strict=True)
            if (text := texts[row]) is not None
        )
        for row in range(len(top))
    ]
