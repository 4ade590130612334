"""Opens one CSV file in DuckDB, which works out its dialect and parses it."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import fsspec
import pyarrow as pa

from gpuanom.core.stopping import raise_if_stopped
from gpuanom.errors import InputError
from gpuanom.sources.listing import SourceFile
from gpuanom.sources.source import BATCH_BYTES

if TYPE_CHECKING:
    import duckdb

# DuckDB itself has no bzip2 or xz. Each of these raises an error for a truncated file.
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
_URL = (
    "gpuanom://file"  # DuckDB never sees the real name, which it would take for a glob or a reason to use the network
)
_BLOCK_BYTES, _HEAD_BYTES, _MOST_BATCH_ROWS = 1 << 23, 1 << 16, 1 << 16
_MOST_TITLE_LINES = 20
_MADE_UP_NAME = re.compile(r"column\d+")

type Options = dict[str, object]  # of DuckDB's `read_csv`


class Dialect(NamedTuple):
    """What DuckDB found in the first rows of a file."""

    options: Options
    types: dict[str, str]  # by the column's name
    time_formats: dict[str, str | None]  # by type


class CsvReader:
    def __init__(self, file: SourceFile, connection: "duckdb.DuckDBPyConnection", storage: "_OneFile") -> None:
        self.file, self._connection, self._storage = file, connection, storage

    @property
    def has_quotes(self) -> bool:
        """Whether the text that has been read so far holds any below its first line."""
        return self._storage.seen.has_quotes

    @property
    def batch_rows(self) -> int:
        """A number of rows that fits in memory, to judge by the first lines."""
        return max(1, min(_MOST_BATCH_ROWS, BATCH_BYTES // self._storage.seen.line_bytes))

    def whole_lines(self, first_bytes: int, later_bytes: int) -> Generator[bytes]:
        """The text in blocks of about these sizes that end with a line. A block is empty if no line ends in it."""
        with closing(_Text(self.file, _Seen())) as text:
            rest, size = b"", first_bytes
            while data := text.read(size):
                end = data.rfind(b"\n") + 1 if len(data) == size else len(data)
                yield rest + data[:end] if end else b""
                rest, size = data[end:] if end else rest + data, later_bytes
            if rest:
                yield rest

    def options(
        self, width: int, delimiter: str = ",", escape: str = '"', skip: int = 0, header: bool = True
    ) -> Options:
        """How to read a file of this dialect, with every column as text."""
        layout: Options = {"delim": delimiter, "escape": escape, "skip": skip, "header": header, "auto_detect": False}
        return self._fixed_options | layout | {"columns": {f"c{index}": "VARCHAR" for index in range(width)}}

    def batches(self, what: str, options: Mapping[str, object], rows: int) -> Iterator[pa.RecordBatch]:
        return self.select(what, options).to_arrow_reader(rows)

    def select(self, what: str, options: Mapping[str, object], function: str = "read_csv") -> "duckdb.DuckDBPyRelation":
        arguments = ", ".join(f"{name} = {sql_literal(value)}" for name, value in options.items())
        return self._connection.sql(f"select {what} from {function}('{_URL}', {arguments})")

    def dialect(self, missing: list[str]) -> Dialect:
        """`missing` are the texts that say nothing about a column's type."""
        first = found = self._sniff({"nullstr": missing})
        # A spreadsheet pads a title with delimiters, so DuckDB takes it for a header whose names are mostly blank.
        while found.options["header"] and _is_mostly_unnamed(found):
            if (skip := int(str(found.options["skip"])) + 1) > _MOST_TITLE_LINES:
                return first
            found = self._sniff({"nullstr": missing, "skip": skip, "delim": found.options["delim"]})
        if not found.options["header"]:
            found = first
        skip, location = int(str(found.options["skip"])), self.file.location
        if skip > (_MOST_TITLE_LINES if found.options["header"] else 0):
            raise InputError(
                f"{location}, line {skip + 1}: the rows from here on have {len(found.types)} values, and the lines "
                "above them do not. Fix the header, or put quotes around values that hold the delimiter."
            )
        if not found.options["header"]:  # It could be a row, or a header such as 2023,2024.
            raise InputError(f"{location}, line 1: this looks like a row. Add a header whose names are not numbers.")
        return found

    def first_unfit(self, options: Mapping[str, object], column: str) -> tuple[str, str] | None:
        """The line and the text of the first value in `column` that does not have the type in `options`."""
        import duckdb

        try:
            self.select(f"count({column})", options).fetchall()
        except duckdb.ConversionException as error:
            found = re.search(r'Line: (\d+).*Could not convert string "(.*?)" to \'', str(error), re.DOTALL)
            return (found[1], found[2]) if found else None
        return None

    def _sniff(self, options: dict[str, object]) -> Dialect:
        found = self._sniff_strictly(options | {"escape": '"'})  # Trying every escape takes twice as long.
        if found is None or self._storage.seen.has_backslashes:
            found = self._sniff_strictly(options)
        # A malformed line makes DuckDB give up, or take whole lines for values. The strict read will name that line.
        for tolerance in ({"ignore_errors": True}, {"ignore_errors": True, "null_padding": True}):
            if found is None or len(found.types) == 1:
                lenient = self._sniff_once(options | tolerance)
                found = lenient if found is None or len(lenient.types) > 1 else found
        assert found is not None
        if len(found.types) == 1 and self.has_quotes:  # An unclosed quote has that effect even so.
            unquoted = self._sniff_once(options | {"quote": "", "ignore_errors": True})
            has_whole_names = all(name.count('"') % 2 == 0 for name in unquoted.types)
            if len(unquoted.types) > 1 and has_whole_names and unquoted.options["skip"] == found.options["skip"]:
                return unquoted
        return found

    def _sniff_strictly(self, options: dict[str, object]) -> Dialect | None:
        import duckdb

        try:
            return self._sniff_once(options)
        except duckdb.InvalidInputException:
            return None

    def _sniff_once(self, options: dict[str, object]) -> Dialect:
        wanted = "Delimiter, Escape, SkipRows, HasHeader, Columns, DateFormat, TimestampFormat"
        ((delimiter, escape, skip, header, columns, dates, times),) = self.select(
            wanted, self._fixed_options | options, "sniff_csv"
        ).fetchall()
        found = self.options(len(columns), delimiter, escape if escape == "\\" else '"', skip, header)
        return Dialect(found, {own["name"]: own["type"] for own in columns}, {"DATE": dates, "TIMESTAMP": times})

    @property
    def _fixed_options(self) -> Options:
        # Left to itself, DuckDB drops rows that start with #, and joins all the rows between two apostrophes.
        return {"quote": '"', "comment": "", "buffer_size": self._storage.block_bytes}


def _is_mostly_unnamed(dialect: Dialect) -> bool:
    others = list(dialect.types)[1:]  # an index column has no name either
    return 2 * sum(bool(_MADE_UP_NAME.fullmatch(name)) for name in others) > len(others)


def sql_literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{sql_literal(key)}: {sql_literal(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(sql_literal, value)) + "]"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


class CsvReaders:
    """Opens files on connections that it reuses, since making one takes longer than reading a small file."""

    def __init__(self) -> None:
        self._idle: deque[tuple[duckdb.DuckDBPyConnection, _OneFile]] = deque()

    def __reduce__(self) -> tuple[object, ...]:
        return CsvReaders, ()

    @contextmanager
    def open(self, file: SourceFile, text_bytes: int) -> Iterator[CsvReader]:
        """Whatever goes wrong while the file is open is reported with its name."""
        try:
            import duckdb
        except ImportError:
            raise InputError(f"Reading {file.location} needs DuckDB. Install it with: pip install duckdb") from None
        try:
            connection, storage = self._idle.pop()
        except IndexError:
            connection, storage = _connect()
        storage.hold(file, text_bytes)
        try:
            yield CsvReader(file, connection, storage)
        except GeneratorExit:  # The caller has all the rows that it wants.
            self._idle.append((connection, storage))
            raise
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise_if_stopped()  # DuckDB has replaced the error that stopped the read.
            file.require_unchanged()  # a file that is being rewritten looks damaged
            ours = InputError(f"{file.location}{_why_unreadable(str(error))}")
            raise [*storage.seen.failures, ours][0] from None
        self._idle.append((connection, storage))


def _connect() -> tuple["duckdb.DuckDBPyConnection", "_OneFile"]:
    import duckdb

    settings: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    # The text is one stream, so only this thread may read it. Nothing is cached, which keeps memory flat.
    settings |= {"threads": 1, "async_threads": 0, "read_ahead_depth": 0}
    settings |= {"enable_external_file_cache": False, "temp_directory": ""}
    connection, storage = duckdb.connect(config=settings), _OneFile()
    connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")
    connection.register_filesystem(storage)
    return connection, storage


def _why_unreadable(message: str) -> str:
    line = re.search(r"CSV Error on Line: (\d+)", message)
    place = f", line {line[1]}: " if line else " cannot be read as CSV: "
    if "Invalid unicode" in message:
        return f"{place}the text is not UTF-8. Save the file as UTF-8."
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
        amount = "more" if int(counts[2]) > int(counts[1]) else "fewer"
        return f"{place}the row has {amount} values than the {counts[1]} of the other rows. Fix or remove the line."
    if "unterminated quote" in message:
        return f"{place}a quoted value does not end where it should. Fix the line."
    if "Parallel CSV Reader" in message:  # The serial reader copes, but drops every row after an unclosed quote.
        return f"{place}it has a quote that is never closed, or blank lines between its rows. Fix or remove them."
    if "sniffing" in message or "state machine" in message:
        return f"{place}its delimiters, quotes or line endings are not consistent, or it is not UTF-8 text."
    cause = re.sub(r"(?s).*Original Line:[^\n]*\n", "", message)
    return place + cause.strip().splitlines()[0]


@dataclass
class _Seen:
    """What reading a file's bytes has shown."""

    failures: list[InputError] = field(default_factory=list)  # DuckDB would replace them with errors of its own
    has_quotes: bool = False
    has_backslashes: bool = False
    line_bytes: int = 1  # on average, at the start of the file


class _OneFile(fsspec.AbstractFileSystem):
    """Gives DuckDB one file's text, from any storage."""

    protocol, cachable = "gpuanom", False

    def hold(self, file: SourceFile, text_bytes: int) -> None:
        self._file, self._text_bytes, self._opened, self.seen = file, text_bytes, datetime.now(UTC), _Seen()

    @property
    def block_bytes(self) -> int:
        """For a small file, allocating a whole block would take longer than reading."""
        return min(_BLOCK_BYTES, self._text_bytes + _HEAD_BYTES)

    def info(self, path: str, **options: object) -> dict[str, object]:
        return {"name": path, "type": "file", "size": self._text_bytes}

    def modified(self, path: str) -> datetime:
        return self._opened

    def _open(self, path: str, mode: str = "rb", **options: object) -> "_Text":
        return _Text(self._file, self.seen)


def text_size(file: SourceFile) -> int:
    """The number of bytes after decompression, which DuckDB must be told."""
    if file.size and not _decompressor(file):
        return file.size
    with closing(_Text(file, _Seen())) as text:
        return text.seek(1 << 62)


def _decompressor(file: SourceFile) -> Callable[[Any], Any] | None:
    return _DECOMPRESSORS.get(file.name.rpartition(".")[2].split(" ")[0].lower())


def _second_line(data: bytes) -> int:
    return found.end() if (found := re.search(rb"[\r\n]", data)) else 0


class _Text(io.RawIOBase):
    """A file's bytes, decompressed. It seeks by reading, since DuckDB goes through a file from its start."""

    def __init__(self, file: SourceFile, seen: _Seen) -> None:
        self._file, self._seen, self._stack, self._position = file, seen, ExitStack(), 0
        self._stream: Any = None

    def read(self, size: int = -1) -> bytes:
        raise_if_stopped()
        location = self._file.location
        try:
            if self._stream is None:
                raw = self._stack.enter_context(location.fs.open(location.path, "rb", block_size=_BLOCK_BYTES))
                decompress = _decompressor(self._file)
                self._stream = self._stack.enter_context(decompress(raw)) if decompress else raw
            data = bytes(self._stream.read(size))
        except Exception as error:  # each file system and each decompressor has errors of its own
            failure = InputError(f"{location} is damaged or out of reach: {location.explain(error)}")
            self._seen.failures.append(failure)
            raise failure from None
        if not self._position and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self._seen.failures.append(failure := InputError(f"{location} is UTF-16 text. Save the file as UTF-8."))
            raise failure
        if not self._position and (head := data[:_HEAD_BYTES]):
            self._seen.line_bytes = len(head) // max(head.count(b"\n"), head.count(b"\r"), 1)
        self._seen.has_quotes = (
            self._seen.has_quotes or data.find(b'"', 0 if self._position else _second_line(data)) >= 0
        )
        self._seen.has_backslashes = self._seen.has_backslashes or b"\\" in data
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = 0) -> int:
        if position < self._position:
            self._stack.close()
            self._stream, self._position = None, 0
        while self._position < position and self.read(min(position - self._position, _BLOCK_BYTES)):
            pass
        return self._position

    def close(self) -> None:
        self._stack.close()
