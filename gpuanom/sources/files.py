"""Opening one Parquet file, and saying why when that fails."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
_WORTH_MAPPING_BYTES = 1 << 22  # unmapping interrupts every core
_SUFFIXES = {".csv": "a CSV file", ".tsv": "a TSV file", ".json": "a JSON file", ".jsonl": "a JSON Lines file"}


@contextmanager
def open_parquet(file: SourceFile, buffer_bytes: int = 0) -> Iterator[pq.ParquetFile]:
    """The file, to be read through buffers of this size if one is given, else a column chunk at a time.

    Whatever goes wrong while it is open is reported with the file's name.
    """
    location, opened = file.location, False
    try:
        with ExitStack() as stack:
            if location.is_local:
                source = (pa.OSFile if buffer_bytes or file.size < _WORTH_MAPPING_BYTES else pa.memory_map)(
                    location.path
                )
            else:
                source = location.fs.open(location.path, "rb", cache_type="none")
            parquet = pq.ParquetFile(
                stack.enter_context(source),
                buffer_size=buffer_bytes,
                pre_buffer=not (location.is_local or buffer_bytes),
                coerce_int96_timestamp_unit="us",  # in nanoseconds, years past 2262 would wrap round
                page_checksum_verification=True,
            )
            opened = True
            yield parquet
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, MemoryError):
            raise
        cause = f"cannot be read: {error}" if opened else _why_not_parquet(file, error)
        raise InputError(f"{location} {cause}") from error


def _why_not_parquet(file: SourceFile, error: Exception) -> str:
    with suppress(OSError):
        head = file.location.fs.cat_file(file.location.path, 0, 32)
        if head.startswith(b"PARE"):
            return "is encrypted Parquet, which gpuanom does not read."
        if head.startswith(b"PAR1"):
            return f"is truncated or damaged Parquet: {error}"
        by_suffix = _SUFFIXES.get(PurePosixPath(file.name).suffix.lower(), "in another format")
        kind = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), by_suffix)
        return f"is {kind}, not Parquet. Convert it, or leave it out with a glob such as 'FOLDER/**/*.parquet'."
    return f"cannot be read: {error}"
