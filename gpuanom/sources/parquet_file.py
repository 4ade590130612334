"""Opens one Parquet file, and says why when that fails."""

import io
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.errors import InputError
from gpuanom.sources.listing import SourceFile

_MAGIC = {
    b"ARROW1": "an Arrow (Feather) file",
    b"ORC": "an ORC file",
    b"Obj\x01": "an Avro file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy file",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\x1f\x8b": "a gzip archive",
    b"SQLite": "an SQLite database",
    b"version https://git-lfs": "a Git LFS pointer",
}
_SUFFIXES = {".json": "a JSON file", ".jsonl": "a JSON Lines file"}
_LARGEST_GAP, _LARGEST_REQUEST = 1 << 13, 1 << 25  # for joining byte ranges into one request


class RemoteFile(io.RawIOBase):
    """A file on remote storage, which only the thread that opened it may read.

    Arrow's own threads must never hold a Python object: one that releases it while Python exits aborts the process.
    So Arrow's prefetching is not used, and `prefetch` takes its place.
    """

    def __init__(self, file: SourceFile) -> None:
        self._file, self._position = file, 0
        self._starts: list[int] = []
        self._blocks: list[bytes] = []

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch these byte ranges now, side by side."""
        starts: list[int] = []
        stops: list[int] = []
        for start, stop in sorted(ranges):
            if starts and start - stops[-1] <= _LARGEST_GAP and stop - starts[-1] <= _LARGEST_REQUEST:
                stops[-1] = max(stop, stops[-1])
            else:
                starts.append(start)
                stops.append(stop)
        with ThreadPoolExecutor(8) as pool:
            self._starts, self._blocks = starts, list(pool.map(self._file.location.read, starts, stops))

    def read(self, size: int = -1) -> bytes:
        start, stop = self._position, min(self._position + size, self._file.size) if size >= 0 else self._file.size
        index = bisect_right(self._starts, start) - 1
        if index >= 0 and stop <= (first := self._starts[index]) + len(self._blocks[index]):
            data = self._blocks[index][start - first : stop - first]
        else:
            data = self._file.location.read(start, stop) if start < stop else b""
        self._position += len(data)
        return data

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def __exit__(self, *error: object) -> None:
        self._starts, self._blocks = [], []

    def close(self) -> None:
        """Arrow calls this when it drops one of its readers, while another may still need the file."""


type Handle = pa.OSFile | RemoteFile


@contextmanager
def open_file(file: SourceFile) -> Iterator[Handle]:
    """The file's bytes. Whatever goes wrong while it is open is reported with the file's name."""
    location = file.location
    if file.size is None:
        raise InputError(f"The server does not give the size of {location}, which reading needs. Download the file.")
    try:
        # Never a memory map: if the file is rewritten, touching the map kills the process with SIGBUS.
        with (
            location.explaining_errors("read"),
            pa.OSFile(location.path) if location.is_local else RemoteFile(file) as handle,
        ):
            yield handle
    except MemoryError:
        raise
    except (OSError, pa.ArrowException, InputError) as error:
        file.require_unchanged()  # a file that is being rewritten looks damaged
        if isinstance(error, InputError):
            raise
        raise InputError(f"{location} cannot be read: {location.explain(error)}") from None


def parquet_reader(
    file: SourceFile,
    handle: Handle,
    footer: pq.FileMetaData | None = None,
    *,
    buffer_bytes: int = 0,
    dictionaries: Collection[int] = (),
) -> pq.ParquetFile:
    """Reads through buffers of `buffer_bytes`, or if that is 0, a whole column of a row group at a time."""
    try:
        return pq.ParquetFile(
            pa.PythonFile(handle, "r") if isinstance(handle, RemoteFile) else handle,
            metadata=footer,
            read_dictionary=list(dictionaries),
            buffer_size=buffer_bytes,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, years past 2262 would wrap around
            page_checksum_verification=True,
        )
    except (OSError, pa.ArrowException) as error:
        # Arrow reports a damaged footer as an OSError too, but of no more specific class and with no error number.
        is_arrows = isinstance(error, pa.ArrowException) or (type(error) is OSError and error.errno is None)
        if isinstance(error, MemoryError) or not is_arrows:
            raise
        raise InputError(f"{file.location} {_why_unreadable(file, error)}") from None


def _why_unreadable(file: SourceFile, error: Exception) -> str:
    head, cause = file.location.read(0, 32), file.location.explain(error)
    if head.startswith(b"PARE"):
        return "is encrypted Parquet, which gpuanom does not read."
    if not head.startswith(b"PAR1"):
        by_suffix = _SUFFIXES.get(PurePosixPath(file.name).suffix.lower(), "in another format")
        kind = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), by_suffix)
        return f"is {kind}, not Parquet. Convert it, or leave it out with a glob such as 'FOLDER/**/*.parquet'."
    if "Integers with more than 64 bits" in cause:
        names = " or ".join(map(repr, _sixteen_byte_columns(file)))
        return f"holds 128-bit integers in column {names}, which Arrow cannot read. Write them as Int64 or Decimal."
    if isinstance(error, pa.ArrowNotImplementedError):
        return f"uses a feature that Arrow cannot read: {cause}"
    return f"is truncated or damaged Parquet: {cause}"


def _sixteen_byte_columns(file: SourceFile) -> list[str]:
    """Arrow rejects the whole footer because of the Arrow schema stored in it, so that entry is renamed first."""
    length = int.from_bytes(file.location.read(file.size - 8, file.size - 4), "little")
    footer = file.location.read(file.size - 8 - length, file.size).replace(b"ARROW:schema", b"other:schema")
    schema = pq.read_metadata(pa.BufferReader(b"PAR1" + footer)).schema
    columns = map(schema.column, range(len(schema)))
    return [column.path for column in columns if column.length == 16 and column.logical_type.type == "NONE"]
