"""CSV and TSV files as a source."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Self

import pyarrow as pa

from gpuanom.errors import InputError
from gpuanom.sources.csv_file import CsvFile
from gpuanom.sources.listing import Listing, Request, SourceFile
from gpuanom.sources.source import Piece, RowGroup, Rows, Source

_CSV_NAME = re.compile(r"\.(csv|tsv|tab|psv|txt)(\.(gz|zst|bz2|xz))?( \(\d+\))?$", re.IGNORECASE)


class CsvSource(Source):
    """A file is one row group, since nothing says where a row starts without reading all that comes before it."""

    reads_to_describe = True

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
        return CsvFile.scan(file)

    def describe(self, file: SourceFile) -> tuple[pa.Schema, list[RowGroup]]:
        assert isinstance(file, CsvFile)
        return file.schema, [RowGroup(0, file.n_rows)]

    def read(
        self, piece: Piece, columns: Sequence[str], *, batch_rows: int, categories: Collection[str], use_threads: bool
    ) -> Iterator[Rows]:
        assert isinstance(piece.file, CsvFile)
        return piece.file.read(columns, batch_rows)
