"""A CSV file's columns and rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from gpuanom.sources.csv_column import ColumnCheck, CsvColumn, count_values
from gpuanom.sources.csv_reader import CsvReader, CsvReaders, Dialect, text_size
from gpuanom.sources.csv_values import MISSING, are_blank
from gpuanom.sources.listing import SourceFile
from gpuanom.sources.schema import DOUBT
from gpuanom.sources.source import BATCH_BYTES, Rows


@dataclass(frozen=True, slots=True)
class CsvFile(SourceFile):
    columns: dict[str, CsvColumn]
    n_rows: int
    n_empty: int  # rows of nothing but delimiters, which `n_rows` leaves out
    options: dict[str, object]
    is_spaced: bool  # whether a space follows each delimiter
    row_bytes: int  # the sum of each column's longest value
    text_bytes: int

    @classmethod
    def scan(cls, file: SourceFile, readers: CsvReaders) -> Self:
        with readers.open(file, text_bytes := text_size(file)) as reader:
            dialect = reader.dialect(MISSING)
            checks = [ColumnCheck(f"c{index}", name, dialect) for index, name in enumerate(dialect.types)]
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

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            pa.field(name, own.type, metadata={DOUBT: own.doubt} if own.doubt else None)
            for name, own in self.columns.items()
        )

    def read(self, columns: Sequence[str], batch_rows: int, readers: CsvReaders) -> Iterator[Rows]:
        # Only DuckDB's parser can tell NA from "NA", so it is given the markers that the numbers and dates use.
        markers = sorted({text for own in self.columns.values() if own.reading for text in own.markers})
        markers += [f" {text}" for text in markers if self.is_spaced]
        options = self.options | {"nullstr": markers or [""]}
        wanted, position = {name: self.columns[name] for name in columns}, 0
        what = [self._sql(own, bool(markers)) for own in wanted.values()]
        what += [own.raw for own in self.columns.values()] if self.n_empty else []
        batch_rows = max(1, min(batch_rows, BATCH_BYTES // max(self.row_bytes, 1)))
        with readers.open(self, self.text_bytes) as reader:
            for records in reader.batches(", ".join(what) or "0", options, batch_rows):
                if self.location.is_local or not position:  # each remote check is a request
                    self.require_unchanged()
                kept = np.arange(len(records))
                if self.n_empty:  # With markers, a null is one of them, and so its row is not empty.
                    kept = kept[~are_blank(records.columns[len(wanted) :], len(records), null_is_blank=not markers)]
                if len(kept):
                    arrays = (records if len(kept) == len(records) else records.take(kept)).columns
                    typed = {name: own.typed(array) for (name, own), array in zip(wanted.items(), arrays, strict=False)}
                    yield Rows(position + kept, pa.record_batch(typed))
                position += len(records)
        self.require_unchanged()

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
    options = dialect.options | {"nullstr": firsts, "allow_quoted_nulls": False}
    rows = reader.select(", ".join(check.raw for check in numbers), options).limit(100).fetchall()
    kept = [any(row[index] == first for row in rows) for index, first in enumerate(firsts)]
    return 2 * sum(kept) > len(kept)  # a single one may be a label, such as "7"
