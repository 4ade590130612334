"""CSV that is safe to open in a spreadsheet."""

import re
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuanom.core.text import visible
from gpuanom.inputs.text import as_texts

# Spreadsheets skip blanks before a formula, and East Asian ones take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_MAYBE_UNSAFE = r"^[ =+\-@]|[^ -~]"  # a quick test on bytes, which most columns pass whole
_AS_THEY_ARE = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean


def write_csv(table: pa.Table, target: IO[bytes] | pa.NativeFile) -> None:
    columns = [_cells(column) for column in table.columns]
    pyarrow.csv.write_csv(pa.table(columns, names=[_safe_text(name) for name in table.column_names]), target)


def _cells(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if any(test(column.type) for test in _AS_THEY_ARE):
        return column
    if (
        column.type == pa.string()
        and not pc.any(pc.match_substring_regex(column.cast(pa.binary()), _MAYBE_UNSAFE)).as_py()
    ):
        return column
    texts = as_texts(column)
    if pa.types.is_duration(column.type):
        return pa.array(texts, pa.string()).cast(pa.float64())
    return pa.array([text and _safe_text(text) for text in texts], pa.large_string())


def _safe_text(text: str) -> str:
    text = text if text.isprintable() else visible(text, but="\t\r\n")
    return f"'{text}" if _FORMULA.match(text) else text
