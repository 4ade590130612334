"""A CSV file's columns and rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from gpuanom.sources.csv_column import ColumnCheck, CsvColumn, count_values
from gpuanom.sources.csv_memory import KeptNumbers
from gpuanom.sources.csv_plain import plain_columns
from gpuanom.sources.csv_reader import CsvReader, CsvReaders, Dialect, text_size
from gpuanom.sources.csv_values import MISSING, are_blank
from gpuanom.sources.layout import DOUBT
from gpuanom.sources.listing import SourceFile
from gpuanom.sources.source import BATCH_BYTES, Rows


@dataclass(frozen=True, slots=True)
class CsvFile(SourceFile):
    columns: dict[str, CsvColumn]
    n_rows: int
    n_empty: int  # rows of nothing but delimiters, which `n_rows` leaves out
    options: dict[str, object]
    is_spaced: bool  # whether a space follows each delimiter
    row_bytes: int  # about the sum of each column's longest value
    text_bytes: int

    @classmethod
    def scan(cls, file: SourceFile, readers: CsvReaders, kept: KeptNumbers) -> Self:
        with readers.open(file, text_bytes := text_size(file)) as reader:
            if plain := plain_columns(reader, kept):
                return cls._of_plain_numbers(reader, *plain, text_bytes)
            dialect = reader.dialect(MISSING)
            checks = [ColumnCheck(f"c{index}", name, dialect, kept) for index, name in enumerate(dialect.types)]
            if has_semicolons := dialect.options["delim"] == ";":
                for check in checks:
                    check.add_separator_readings()
            n_lines, n_empty = count_values(reader, dialect, checks)
            if not has_semicolons and any(check.is_unclear for check in checks):  # most files are spared this pass
                for check in checks:
                    check.add_separator_readings()
                count_values(reader, dialect, checks)
            fits = [check.fitting for check in checks]
            has_commas = any(own[:1] == ["comma"] and "point" not in own for own in fits)
            has_points = any("point" in own and "comma" not in own for own in fits)
            columns = {check.name: check.result(reader, has_commas, has_points) for check in checks}
            typed = [check for check in checks if check.found.values and columns[check.name].reading]
            options = dialect.options | {"allow_quoted_nulls": _quotes_more_than_text(reader, dialect, typed)}
        file.require_unchanged()
        following = [check for check in typed if check is not checks[0]] or checks[1:]
        is_spaced = bool(following) and all(check.found.is_spaced and check.found.longest for check in following)
        row_bytes = sum(check.found.longest for check in checks)
        found = columns, n_lines - n_empty, n_empty, options, is_spaced, row_bytes, text_bytes
        return cls(file.location, file.name, file.size, file.version, file.folder, *found)

    @classmethod
    def _of_plain_numbers(cls, reader: CsvReader, columns: dict[str, CsvColumn], n_rows: int, text_bytes: int) -> Self:
        (file := reader.file).require_unchanged()
        options = reader.options(len(columns)) | {"allow_quoted_nulls": False}
        found = columns, n_rows, 0, options, False, 2 * text_bytes // n_rows, text_bytes
        return cls(file.location, file.name, file.size, file.version, file.folder, *found)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            pa.field(name, own.type, metadata={DOUBT: own.doubt} if own.doubt else None)
            for name, own in self.columns.items()
        )

    def read(self, columns: Sequence[str], batch_rows: int, readers: CsvReaders, kept: KeptNumbers) -> Iterator[Rows]:
        # Only parsing shows which rows are empty, and another file or a saved model may make text of numbers.
        known = {} if self.n_empty else kept.of(self)
        numbers = {
            name: known[name] for name in columns if name in known and known[name].type == self.columns[name].type
        }
        unparsed = [name for name in columns if name not in numbers]
        batch_rows = max(1, min(batch_rows, BATCH_BYTES // max(self.row_bytes, 1)))
        for index, (positions, typed) in enumerate(self._parse(unparsed, batch_rows, readers)):
            if self.location.is_local or not index:  # each remote check is a request
                self.require_unchanged()
            typed |= {name: own.slice(positions[0], len(positions)) for name, own in numbers.items()}
            yield Rows(positions, pa.record_batch({name: typed[name] for name in columns}))
        self.require_unchanged()

    def _parse(
        self, columns: Sequence[str], batch_rows: int, readers: CsvReaders
    ) -> Iterator[tuple[np.ndarray, dict[str, pa.Array]]]:
        """For each batch, the positions and the columns of its rows that are not empty."""
        if not (columns or self.n_empty):
            for start in range(0, self.n_rows, batch_rows):
                yield np.arange(start, min(start + batch_rows, self.n_rows)), {}
            return
        # Only DuckDB's parser can tell NA from "NA", so it is given the markers that the numbers and dates use.
        markers = sorted({text for own in self.columns.values() if own.reading for text in own.markers})
        markers += [f" {text}" for text in markers if self.is_spaced]
        options, position = self.options | {"nullstr": [""]}, 0
        if markers or len(self.columns) == 1:  # With one column, a blank line would otherwise count as a row.
            # With these markers, a strict read refuses a delimiter at the end of a row, which the check accepted.
            # A lenient one would drop backslashes outside quotes, if they are the file's escapes.
            options |= {"nullstr": markers or ["\x1f"], "strict_mode": self.options["escape"] != '"'}
        what = [self._sql(self.columns[name], bool(markers)) for name in columns]
        what += [own.raw for own in self.columns.values()] if self.n_empty else []
        with readers.open(self, self.text_bytes) as reader:
            for records in reader.batches(", ".join(what), options, batch_rows):
                filled = np.arange(len(records))
                if self.n_empty:  # With markers, a null is one of them, and so its row is not empty.
                    filled = filled[~are_blank(records.columns[len(columns) :], len(records), not markers)]
                if len(filled):
                    arrays = (records if len(filled) == len(records) else records.take(filled)).columns
                    texts = zip(columns, arrays, strict=False)
                    yield position + filled, {name: self.columns[name].typed(own) for name, own in texts}
                position += len(records)

    def _sql(self, column: CsvColumn, has_markers: bool) -> str:
        if column.reading:
            return column.reading.sql
        sql = f"ltrim(nullif({column.raw}, ' '))" if self.is_spaced else column.raw
        # With markers, the parser gives empty text with or without quotes, and the check has counted which it is.
        is_blank_missing = self.options["allow_quoted_nulls"] or column.n_blank > self.n_empty
        return f"nullif({sql}, '')" if has_markers and is_blank_missing else sql


def _quotes_more_than_text(reader: CsvReader, dialect: Dialect, typed: list[ColumnCheck]) -> bool:
    """Whether numbers or missing numbers have quotes too, so that quotes do not show that a value is text."""
    if any(check.found.has_quoted_blank for check in typed):
        return True
    numbers = [check for check in typed if "float" in check.fitting][:5]
    if not (numbers and reader.has_quotes):
        return False
    # When a column's first number is made a marker, the parser keeps it only if it has quotes.
    firsts = [check.found.first for check in numbers]
    options = dialect.options | {"nullstr": ["", *firsts], "allow_quoted_nulls": False}
    rows = reader.select(", ".join(check.raw for check in numbers), options).limit(100).fetchall()
    kept = [any(row[index] == first for row in rows) for index, first in enumerate(firsts)]
    return 2 * sum(kept) > len(kept)  # a single one may be a label, such as "7"
