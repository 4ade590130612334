"""CSV and TSV files as a source."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Self, cast

import pyarrow as pa

from gpuanom.core.text import plural
from gpuanom.errors import InputError
from gpuanom.sources.conditions import Comparison
from gpuanom.sources.csv_column import CsvColumn
from gpuanom.sources.csv_file import CsvFile
from gpuanom.sources.csv_memory import KeptNumbers
from gpuanom.sources.csv_reader import CsvReaders
from gpuanom.sources.listing import Listing, Request, SourceFile
from gpuanom.sources.source import Needs, Piece, RowGroup, Rows, Source

_CSV_NAME = re.compile(r"\.(csv|tsv|tab|psv|txt)(\.(gz|zst|bz2|xz))?( \(\d+\))?$", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d.*)?)?")
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_LOCAL_DATE = re.compile(r"(\d\d?[-/]\d\d?[-/]\d{2,4}|\d\d?\.\d\d?\.\d{4})( .*)?")


class CsvSource(Source):
    """A file is one row group, since nothing says where a row starts without reading all that comes before it."""

    reads_to_describe, stores_types = True, False

    def __init__(self) -> None:
        self._readers, self._kept = CsvReaders(), KeptNumbers()

    @classmethod
    def open(cls, request: Request) -> tuple[Self, Listing] | None:
        files = request.listing.files
        if not any(_CSV_NAME.search(file.name) for file in files):
            return None
        if other := next((file for file in files if not _CSV_NAME.search(file.name)), None):
            text = next(file for file in files if _CSV_NAME.search(file.name))
            raise InputError(
                f"{text.location} is a CSV file, but {other.name} is not. A job reads one format, so choose the "
                "files with a glob such as 'FOLDER/**/*.csv' or 'FOLDER/**/*.parquet'."
            )
        return cls(), request.listing

    def prepare(self, file: SourceFile) -> SourceFile:
        return CsvFile.scan(file, self._readers, self._kept)

    def reconcile(self, files: list[SourceFile], needs: Needs) -> list[SourceFile]:
        scanned, held_as_text = cast(list[CsvFile], files), {name.casefold() for name in needs.text}
        if gappy := [file for file in scanned if file.n_empty]:
            rows = plural(sum(file.n_empty for file in gappy), "row")
            others = f" and {plural(len(gappy) - 1, 'other file')}" * (len(gappy) > 1)
            warnings.warn(f"Skipped {rows} with no values in {gappy[0].location}{others}.", stacklevel=5)
        kinds: dict[str, set[pa.DataType]] = defaultdict(set)
        zones: dict[str, set[str]] = defaultdict(set)
        for file in scanned:
            for name, column in file.columns.items():
                kinds[name.casefold()].add(column.type)
                zones[name.casefold()] |= column.zones
                if column.holds_codes:
                    held_as_text.add(name.casefold())
        clocks = {key for key in map(str.casefold, needs.clocks) if _are_local_clocks(zones[key])}

        def agreed(key: str, column: CsvColumn) -> CsvColumn:
            # Many different numbers are no labels. They stay numbers, so that a job refuses the other file's text.
            if key in held_as_text or (pa.string() in kinds[key] and not column.has_many_numbers):
                return column._replace(reading=None)
            if key in clocks:  # A timestamp has one zone, so only text keeps each time's own.
                return column.as_written_times()
            if column.reading and column.zones:
                zone = min(zones[key]) if len(zones[key]) == 1 else "UTC"
                return column._replace(reading=column.reading._replace(type=pa.timestamp("us", zone)))
            return column

        return [
            replace(file, columns={name: agreed(name.casefold(), own) for name, own in file.columns.items()})
            for file in scanned
        ]

    def require_comparable(self, file: SourceFile, name: str, comparison: Comparison) -> None:
        assert isinstance(file, CsvFile)
        column, value = file.columns[name], comparison.value
        if column.type != pa.string() or not isinstance(value, str) or "like" in comparison.test:
            return
        if column.reading and not (comparison.test in ("less", "greater_equal") and _ISO_DAY.fullmatch(value)):
            raise InputError(
                f"{file.location}: the times in the column {name!r} are read as text, to keep each one's local clock, "
                f"so `where` can only choose whole days, as in {name} >= '2024-03-10' and {name} < '2024-03-11'."
            )
        if not column.non_iso_text:
            return
        is_ordered = comparison.test not in ("equal", "not_equal")
        if _ISO_DATE.fullmatch(value) or (is_ordered and _LOCAL_DATE.fullmatch(value)):
            raise InputError(
                f"{file.location}: `where` compares the column {name!r} with the date {value!r}, but the column is "
                f"read as text, because it is not certain which date a value such as {column.non_iso_text[:40]!r} "
                "means. Write the file's dates as YYYY-MM-DD, or match their text with = or like."
            )

    def empty_rows(self, file: SourceFile) -> int:
        return cast(CsvFile, file).n_empty

    def describe(self, file: SourceFile) -> tuple[pa.Schema, list[RowGroup]]:
        assert isinstance(file, CsvFile)
        return file.schema, [RowGroup(0, file.n_rows)]

    def read(
        self, piece: Piece, columns: Sequence[str], *, batch_rows: int, categories: Collection[str], use_threads: bool
    ) -> Iterator[Rows]:
        assert isinstance(piece.file, CsvFile)
        return piece.file.read(columns, batch_rows, self._readers, self._kept)


def _are_local_clocks(offsets: set[str]) -> bool:
    """Whether these are several offsets that all seem local. Zero beside a distant one stands for UTC."""
    return len(offsets) > 1 and ("+00:00" not in offsets or offsets <= {"-01:00", "+00:00", "+01:00"})
