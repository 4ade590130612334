"""What Delta and Iceberg tables share: Parquet files, read without their deleted rows and in the table's schema."""

import hashlib
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Self
from urllib.parse import quote

import numpy as np
import pyarrow as pa
from fsspec.core import strip_protocol

from gpuanom.core.storage import Location
from gpuanom.errors import GpuanomError, InputError, NoRowsError
from gpuanom.inputs.arrow import is_number, is_text
from gpuanom.sources.layout import Layout
from gpuanom.sources.listing import Listing, Request, Snapshot, SourceFile, natural_key, partition_of
from gpuanom.sources.parquet import ParquetSource
from gpuanom.sources.parquet_file import open_file
from gpuanom.sources.projection import conformed, plain_type, stored_index
from gpuanom.sources.schema import Column
from gpuanom.sources.source import Needs, Piece, RowGroup, Rows
from gpuanom.sources.tables import Table
from gpuanom.sources.walking import Pattern


class LiveFile(NamedTuple):
    """A data file as the table's log describes it."""

    url: str  # absolute, or relative to the table
    size: int
    age: int  # files are read in the order in which they were added
    partition: Mapping[str, pa.Scalar]
    deleted: Callable[[], np.ndarray] | None = None  # reads the positions of its deleted rows
    bounds: Callable[[str], pa.Array | None] | None = None
    defaults: Mapping[str, pa.Scalar] = {}  # for columns that it may lack, where the value is not null


class Log(NamedTuple):
    snapshot: Snapshot
    schema: pa.Schema  # its fields say how files name them; see projection.py
    keys: list[str]  # the columns whose value the log gives for every file
    files: list[LiveFile]


@dataclass(frozen=True, slots=True)
class TableFile(SourceFile):
    defaults: Mapping[str, pa.Scalar]
    deleted: bytes = b""  # one bit per row up to the last deleted one, compressed

    def require_unchanged(self) -> None:
        """A table never rewrites a data file, and its log has no modification time that could be compared."""
        info = self.location.info()
        if info is None or info["size"] != self.size:
            what = "has another size than the table's log says" if info else "is missing, perhaps after a vacuum"
            raise InputError(f"{self.location} belongs to the snapshot that is being read, but {what}.") from None

    def deleted_rows(self) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.deleted and zlib.decompress(self.deleted), np.uint8)))


class SnapshotSource(ParquetSource):
    """One snapshot of a table. A subclass reads the table's log."""

    format: ClassVar[str]
    install: ClassVar[str]  # what to install if the format's library is missing

    def __init__(self, log: Log, live: dict[str, LiveFile]) -> None:
        super().__init__()
        self._keys = {name: plain_type(log.schema.field(name).type) for name in log.keys}
        self._fields = {field.name: field for field in log.schema if field.name not in log.keys}
        self._schema = pa.schema({name: plain_type(field.type) for name, field in self._fields.items()})
        self._known_files: dict[bytes, tuple[dict[str, str], Layout]] = {}  # by their schema
        self._live = live  # by the file's name

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_live": {}, "_known_files": {}}  # `_live` serves only planning

    @classmethod
    @abstractmethod
    def read_log(cls, table: Table, pinned: Snapshot | None) -> Log:
        """The table at `pinned` if that is one of its snapshots, and otherwise as it is now."""

    @classmethod
    def open(cls, request: Request) -> tuple[Self, Listing] | None:
        table = request.table
        if table is None or table.format != cls.format:
            return None
        with cls._explaining_errors(table.root):
            log = cls.read_log(table, request.snapshot)
        files = [(_table_file(table.root, live, log.keys), live) for live in log.files]
        parts = [_Part(path, log) for path in table.parts]
        files = [(file, live) for file, live in files if any(part.holds(file, live) for part in parts)]
        if not files:
            raise NoRowsError(f"There are no rows in {', '.join(map(str, request.locations))}.")
        files.sort(key=lambda own: (natural_key(own[0].folder), own[1].age, natural_key(own[0].name)))
        listing = Listing([file for file, _ in files], {}, request.locations, log.snapshot)
        return cls(log, {file.name: live for file, live in files}), listing

    @classmethod
    @contextmanager
    def _explaining_errors(cls, location: Location) -> Iterator[None]:
        try:
            yield
        except (GpuanomError, MemoryError):
            raise
        except ImportError as error:
            raise InputError(f"Reading {location} needs {error.name}. Run: pip install {cls.install}") from None
        except Exception as error:  # each library has many errors of its own, and they may quote credentials
            cause = f"{error.filename} is missing." if getattr(error, "errno", 0) == 2 else location.explain(error)  # type: ignore[attr-defined]
            raise InputError(f"Cannot read the {cls.format} table's log for {location}: {cause}") from None

    def partition_columns(self, files: Sequence[SourceFile], needs: Needs) -> dict[str, Column]:
        return {name: Column(name, kind, is_number(kind), is_partition=True) for name, kind in self._keys.items()}

    def file_bounds(self, file: SourceFile, name: str) -> pa.Array | None:
        bounds = self._live[file.name].bounds
        matches = [own for own in self._fields if own.casefold() == name.casefold()]
        return bounds(matches[0]) if bounds and len(matches) == 1 else None

    def prepare(self, file: SourceFile) -> SourceFile:
        assert isinstance(file, TableFile)
        if (read_deleted := self._live[file.name].deleted) is None:
            return file
        with self._explaining_errors(file.location):
            positions = read_deleted()
        is_deleted = np.zeros(positions.max(initial=-1) + 1, bool)
        is_deleted[positions] = True
        bits = np.packbits(is_deleted).tobytes()
        # The version changes with the deleted rows, so that no job resumes across a delete.
        return replace(file, deleted=zlib.compress(bits, 1), version=hashlib.sha256(bits).hexdigest())

    def describe(self, file: SourceFile) -> tuple[pa.Schema, list[RowGroup]]:
        assert isinstance(file, TableFile)
        stored, groups = super().describe(file)
        (names, _), deleted = self._stored_columns(file, stored), file.deleted_rows()

        def bounds(group: RowGroup, name: str) -> pa.Array | None:
            with suppress(pa.ArrowException):
                if name in names and (own := group.bounds(names[name])) is not None:
                    return own.cast(self._schema.field(name).type)
            return None

        def live(group: RowGroup) -> RowGroup:
            start, stop = np.searchsorted(deleted, [group.first_row, group.first_row + group.n_rows])
            return RowGroup(group.first_row, group.n_rows - int(stop - start), partial(bounds, group))

        return self._schema, list(map(live, groups))

    def read(
        self, piece: Piece, columns: Sequence[str], *, batch_rows: int, categories: Collection[str], use_threads: bool
    ) -> Iterator[Rows]:
        file = piece.file
        assert isinstance(file, TableFile)
        with open_file(file) as handle:
            parquet = self._open(file, handle)
            stored, n_rows = parquet.schema_arrow, sum(parquet.metadata.row_group(at).num_rows for at in piece.groups)
        (names, layout), deleted = self._stored_columns(file, stored), file.deleted_rows()
        for positions, arrays in super().read(
            replace(piece, layout=layout, n_rows=n_rows),
            [names[name] for name in columns if name in names],
            batch_rows=batch_rows,
            categories={names[name] for name in categories if name in names},
            use_threads=use_threads,
        ):
            start, stop = np.searchsorted(deleted, [positions[0], positions[-1] + 1])
            if stop - start == len(positions):
                continue
            if start < stop:
                kept = np.delete(np.arange(len(positions)), deleted[start:stop] - positions[0])
                positions, arrays = positions[kept], arrays.take(kept) if arrays.num_columns else arrays
            found = {name: layout.plain(names[name], arrays[names[name]]) for name in columns if name in names}
            conforming = [self._column(file, name, found.get(name), len(positions)) for name in columns]
            yield Rows(positions, pa.record_batch(conforming, columns))

    def _stored_columns(self, file: SourceFile, stored: pa.Schema) -> tuple[dict[str, str], Layout]:
        """The file's name for each of the table's columns that it holds, and its own layout."""
        key = stored.remove_metadata().serialize().to_pybytes()
        if key not in self._known_files:
            fields = list(stored)
            indices = {name: stored_index(field, fields) for name, field in self._fields.items()}
            names = {name: fields[index].name for name, index in indices.items() if index is not None}
            if not (names or any(field.metadata for field in fields)):
                raise InputError(f"{file.location} has none of the table's columns, by name or by field ID.")
            self._known_files[key] = names, Layout.of(stored)
        return self._known_files[key]

    def _column(self, file: TableFile, name: str, values: pa.Array | None, count: int) -> pa.Array:
        kind = self._schema.field(name).type
        if values is None:
            return pa.repeat(file.defaults[name], count) if name in file.defaults else pa.nulls(count, kind)
        if is_text(values.type) and is_text(kind):
            return values  # which may be dictionary-encoded
        try:
            return conformed(values, self._fields[name].type)
        except pa.ArrowException as error:
            raise InputError(f"{file.location}: the column {name!r} is not the table's {kind}: {error}") from None


def located(root: Location, url: str) -> Location:
    """A file that a table's log names. It is opened with the table's own file system and credentials."""
    scheme, is_absolute, _ = url.partition(":/")
    protocols = [root.fs.protocol] if isinstance(root.fs.protocol, str) else root.fs.protocol
    if not is_absolute or "/" in scheme:
        return root / url
    if scheme.replace("s3n", "s3") not in protocols:
        raise InputError(f"The table {root} has files on another file system ({scheme}), which gpuanom does not read.")
    return replace(root, path=strip_protocol(url.replace("s3n:", "s3:", 1)))


def unsupported(table: Table, feature: str, remedy: str = "") -> InputError:
    message = f"The {table.format} table {table.root} uses {feature}, which gpuanom does not apply. {remedy}"
    return InputError(message.strip())


def _table_file(root: Location, live: LiveFile, keys: list[str]) -> TableFile:
    location = located(root, live.url)
    is_inside = location.path.startswith(f"{root.path}/")
    texts = {key: live.partition[key].cast(pa.string()).as_py() for key in keys}
    folder = "/".join(
        f"{quote(key, safe='')}={'__HIVE_DEFAULT_PARTITION__' if text is None else quote(text, safe='')}"
        for key, text in texts.items()
    )
    name = location.path[len(root.path) + 1 :] if is_inside else str(location)
    return TableFile(location, name, live.size, "", folder, live.defaults)


class _Part:
    """The live files that a folder or a glob inside a table stands for."""

    def __init__(self, path: str, log: Log) -> None:
        self._pattern, self._values = Pattern(path), None
        folder = "" if path == "data" else path.removeprefix("data/")  # where Iceberg keeps its files
        # Iceberg writes a space in a folder's name as +, and a + as %2B.
        texts = partition_of(folder if folder == path else folder.replace("+", " "))
        if len(texts) == len(folder.split("/") if folder else ()) and texts.keys() <= set(log.keys) and "*" not in path:
            # By the log's values, since a partition's files need not be in its folder.
            with suppress(pa.ArrowException):
                kinds = {key: plain_type(log.schema.field(key).type) for key in texts}
                self._values = {key: pa.scalar(text, pa.string()).cast(kinds[key]) for key, text in texts.items()}

    def holds(self, file: SourceFile, live: LiveFile) -> bool:
        values = self._values
        by_value = values is not None and all(live.partition[key].as_py() == values[key].as_py() for key in values)
        return by_value or self._pattern.matches(file.name)
