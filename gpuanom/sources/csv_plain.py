"""CSV files of nothing but plain numbers, in which there is no dialect to find and no value to doubt.

DuckDB and the check of each column take several times as long over such a file as Arrow's parser does.
"""

import re
from contextlib import closing, suppress
from functools import partial, reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuanom.core.threads import pipelined, thread_count
from gpuanom.sources.csv_column import MOST_LABELS, CsvColumn
from gpuanom.sources.csv_memory import KeptNumbers
from gpuanom.sources.csv_reader import CsvReader
from gpuanom.sources.csv_values import MISSING, fully_matches

_HEAD_BYTES, _BLOCK_BYTES, _FIRST_LOOK_BYTES = 1 << 18, 1 << 22, 1 << 12
_NAME = re.compile(r'("?)([^\W\d](?:[\w .()%/\[\]-]*[\w.)%\]])?)\1')
_NOT_A_NAME = re.compile(r"column\d+|inf|infinity|nan.*", re.IGNORECASE)
# A leading zero or a very long number may be a code.
_NUMBER = r"(-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d\d?)?)?"
_TYPES = [pa.null(), pa.int64(), pa.float64()]  # each holds the values of those before it


def plain_columns(reader: CsvReader, kept: KeptNumbers) -> tuple[dict[str, CsvColumn], int] | None:
    """The file's columns and its number of rows, or None unless it is a header and rows of numbers between commas."""
    with closing(reader.whole_lines(_HEAD_BYTES, _BLOCK_BYTES)) as blocks:
        header, _, rows = next(blocks, b"").partition(b"\n")
        names, line_end = _names(header.removesuffix(b"\r")), r"\r\n" if header.endswith(b"\r") else r"\n"
        if len(names) < 2 or not _are_numbers(rows[:_FIRST_LOOK_BYTES].rpartition(b",")[0], line_end):
            return None
        columns, n_rows, table = [_Numbers() for _ in names], 0, None
        with closing(pipelined(partial(_parsed, names, line_end), chain([rows], blocks), thread_count())) as tables:
            for table in tables:
                if table is None:
                    break
                n_rows += len(table)
                for column, numbers in zip(columns, table.columns, strict=True):
                    column.add(numbers.combine_chunks(), kept)
    if table is None or any(column.type == pa.null() for column in columns):
        kept.withdraw(sum(column.n_offered for column in columns))
        return None
    found = {}
    for index, (name, own) in enumerate(zip(names, columns, strict=True)):
        found[name] = CsvColumn.of_plain_numbers(f"c{index}", own.type, own.different, own.n_blank)
        if own.parts:
            kept.keep(reader.file, name, [part.cast(own.type, safe=False) for part in own.parts], own.type)
    return found, n_rows


class _Numbers:
    """One column's numbers so far."""

    def __init__(self) -> None:
        self.type, self.n_blank, self.n_offered = pa.null(), 0, 0
        self.different: list[float] = []  # the first few
        self.parts: list[pa.Array] | None = []  # for as long as there is room

    def add(self, numbers: pa.Array, kept: KeptNumbers) -> None:
        self.type, self.n_blank = max(self.type, numbers.type, key=_TYPES.index), self.n_blank + numbers.null_count
        for part in numbers[:16], numbers:
            if len(self.different) <= MOST_LABELS:
                new = part.unique().drop_null()[: MOST_LABELS + 1].to_pylist()
                self.different = list(dict.fromkeys(self.different + new))
        if self.parts is not None:
            self.n_offered += len(numbers)
            self.parts.append(numbers)
            self.parts = self.parts if kept.has_room_for(numbers) else None


def _names(header: bytes) -> list[str]:
    """No names, unless DuckDB would take every one as it stands."""
    found = list(map(_NAME.fullmatch, header.decode("utf-8-sig", "replace").split(",")))
    names = [own[2] for own in found if own and own[2] not in MISSING and not _NOT_A_NAME.fullmatch(own[2])]
    return names if len({name.casefold() for name in names}) == len(found) else []


def _are_numbers(text: bytes, line_end: str) -> bool:
    return bool(fully_matches(pa.array([text]), f"({_NUMBER}(,|{line_end}))*{_NUMBER}").true_count)


def _parsed(names: list[str], line_end: str, rows: bytes) -> pa.Table | None:
    if not _are_numbers(rows, line_end):
        return None
    with suppress(pa.ArrowInvalid):  # DuckDB will name the line that has too few or too many values.
        table = pyarrow.csv.read_csv(
            pa.BufferReader(rows),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(rows) + 1, column_names=names),
            pyarrow.csv.ParseOptions(ignore_empty_lines=False),
        )
        if {*table.schema.types} <= {*_TYPES} and not _has_empty_row(table):
            return table
    return None


def _has_empty_row(table: pa.Table) -> bool:
    columns = table.columns
    return all(own.null_count for own in columns) and bool(reduce(pc.and_, map(pc.is_null, columns)).to_numpy().any())
