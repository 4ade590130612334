"""Small CSV files of nothing but plain numbers, in which there is no dialect to find and no value to doubt.

DuckDB and the check of each column take ten times as long over such a file as Arrow's parser does.
"""

import re
from contextlib import suppress
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuanom.sources.csv_reader import CsvReader
from gpuanom.sources.csv_values import MISSING, fully_matches

MOST_PLAIN_BYTES = 1 << 25  # The whole text is held at once, by every thread.

_HEAD_BYTES, _FIRST_LOOK_BYTES = 1 << 18, 1 << 12
_NAME = re.compile(r'("?)([^\W\d](?:[\w .()%/\[\]-]*[\w.)%\]])?)\1')
_NOT_A_NAME = re.compile(r"column\d+|inf|infinity|nan.*", re.IGNORECASE)
# A leading zero or a very long number may be a code.
_NUMBER = r"(-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d\d?)?)?"


def plain_numbers(reader: CsvReader, text_bytes: int) -> pa.Table | None:
    """The file's int64 and float64 columns, or None unless it is a header and full rows of numbers between commas."""
    if text_bytes > MOST_PLAIN_BYTES:
        return None
    header, _, rows = reader.first_bytes(_HEAD_BYTES).partition(b"\n")
    names, line_end = _names(header.removesuffix(b"\r")), r"\r\n" if header.endswith(b"\r") else r"\n"
    if len(names) < 2 or not rows or not _are_numbers(rows[:_FIRST_LOOK_BYTES].rpartition(b",")[0], line_end):
        return None
    if text_bytes > _HEAD_BYTES:
        rows = reader.first_bytes(text_bytes)[len(header) + 1 :]
    if len(header) + 1 + len(rows) != text_bytes or not _are_numbers(rows, line_end):
        return None
    with suppress(pa.ArrowInvalid):  # DuckDB will name the line that has too few or too many values.
        table = pyarrow.csv.read_csv(
            pa.BufferReader(rows),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(rows) + 1, column_names=names),
            pyarrow.csv.ParseOptions(ignore_empty_lines=False),
        )
        if {*table.schema.types} <= {pa.int64(), pa.float64()} and not _has_empty_row(table):
            return table
    return None


def _names(header: bytes) -> list[str]:
    """No names, unless DuckDB would take every one as it stands."""
    found = list(map(_NAME.fullmatch, header.decode("utf-8-sig", "replace").split(",")))
    names = [own[2] for own in found if own and own[2] not in MISSING and not _NOT_A_NAME.fullmatch(own[2])]
    return names if len({name.casefold() for name in names}) == len(found) else []


def _are_numbers(text: bytes, line_end: str) -> bool:
    return bool(fully_matches(pa.array([text]), f"({_NUMBER}(,|{line_end}))*{_NUMBER}").true_count)


def _has_empty_row(table: pa.Table) -> bool:
    columns = table.columns
    return all(own.null_count for own in columns) and bool(reduce(pc.and_, map(pc.is_null, columns)).to_numpy().any())
