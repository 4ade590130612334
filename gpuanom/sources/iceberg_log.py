"""Reads an Iceberg table's metadata and manifests with pyiceberg, without a catalog."""

import gzip
import io
import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.conversions import from_bytes
from pyiceberg.io import FileIO, InputFile, InputStream
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry, read_manifest_list
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import PrimitiveType

from gpuanom.core.storage import Location
from gpuanom.core.threads import parallel_map
from gpuanom.errors import InputError, NoRowsError
from gpuanom.inputs.arrow import is_number, is_text
from gpuanom.sources.listing import Snapshot
from gpuanom.sources.projection import FIELD_ID, STORED_NAMES, plain_type, with_fields
from gpuanom.sources.snapshot import LiveFile, Log, located, unsupported
from gpuanom.sources.tables import ICEBERG_METADATA, Table

_REWRITE = "Rewrite the table's data files first."


class IcebergLog(FileIO):
    """It is also pyiceberg's access to storage, so that the table is read with the job's own file system."""

    def __init__(self, table: Table, pinned: Snapshot | None) -> None:
        super().__init__()
        self._table = table
        self._metadata = metadata = _read_metadata(table.metadata_file or _current_metadata_file(table.root))
        self._snapshot, schema = metadata.current_snapshot(), metadata.schema()
        if pinned and pinned.get("table_id") == str(metadata.table_uuid):
            self._snapshot = metadata.snapshot_by_id(int(pinned["snapshot_id"]))
            pinned_schema = metadata.schema_by_id(int(pinned["schema_id"]))
            if self._snapshot is None or pinned_schema is None:
                raise InputError(
                    f"The unfinished job began with snapshot {pinned['snapshot_id']} of {table.root}, which has "
                    "expired. Pass `overwrite` to start afresh."
                )
            schema = pinned_schema
        self._schema, self._top_fields = schema, {field.field_id: field for field in schema.fields}
        self._old_names = dict(_names_by_id(getattr(metadata.name_mapping(), "root", [])))
        self._arrow = pa.schema(with_fields(pa.struct(schema_to_pyarrow(schema)), self._with_stored_names))
        self._deletes_in = lru_cache(16)(self._read_deletes)  # one file may serve a whole partition

    def read(self) -> Log:
        if self._snapshot is None:
            raise NoRowsError(f"There are no rows in {self._table.root}.")
        manifests = read_manifest_list(self.new_input(self._snapshot.manifest_list))
        entries = [
            entry for own in parallel_map(lambda own: own.fetch_manifest_entry(self), manifests) for entry in own
        ]
        data, deletes = [], DeleteFileIndex()
        for entry in entries:
            self._require_supported(entry.data_file)
            if entry.data_file.content == DataFileContent.DATA:
                data.append(entry)
            else:
                deletes.add_delete_file(entry, entry.data_file.partition)
        defaults = {
            field.name: self._scalar(field.name, field.initial_default)
            for field in self._schema.fields
            if field.initial_default is not None
        }
        files = [self._live_file(entry, deletes, defaults) for entry in data]
        # After a change of partitioning, a column is a key only if it is one for every file.
        keys = [key for key in (files[0].partition if files else ()) if all(key in file.partition for file in files)]
        keys = [key for key in keys if _fits_a_folder_name(self._arrow.field(key).type)]
        snapshot: Snapshot = {"format": "Iceberg", "table_id": str(self._metadata.table_uuid)}
        # As text, because many JSON readers would round a number of 19 digits.
        snapshot |= {"snapshot_id": str(self._snapshot.snapshot_id), "schema_id": self._schema.schema_id}
        return Log(snapshot, self._arrow, keys, files)

    def _require_supported(self, file: DataFile) -> None:
        if file.content == DataFileContent.EQUALITY_DELETES:
            raise unsupported(self._table, "equality deletes", _REWRITE)
        if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
            raise unsupported(self._table, f"{file.file_format.value} files", _REWRITE)
        if file.key_metadata:
            raise unsupported(self._table, "encryption")

    def _live_file(self, entry: ManifestEntry, deletes: DeleteFileIndex, defaults: dict[str, pa.Scalar]) -> LiveFile:
        file, age = entry.data_file, entry.sequence_number or 0
        partition, bounds = {}, {}
        for index, field in enumerate(self._metadata.specs()[file.spec_id].fields):
            if (source := self._top_fields.get(field.source_id)) is None:
                continue
            if isinstance(field.transform, IdentityTransform):
                partition[source.name] = self._scalar(source.name, file.partition[index])
            # A hidden partition, such as the day of a timestamp, is ruled out by the range of its source column.
            ends: list[Any] = [(own or {}).get(source.field_id) for own in (file.lower_bounds, file.upper_bounds)]
            if (
                None not in ends
                and isinstance(source.field_type, PrimitiveType)
                and _has_exact_bounds(kind := self._arrow.field(source.name).type)
            ):
                with suppress(ValueError, pa.ArrowException):
                    bounds[source.name] = pa.array([from_bytes(source.field_type, end) for end in ends], kind)
        own = deletes.for_data_file(age, file, file.partition)
        deleted = partial(self._deleted_rows, file.file_path, own) if own else None
        url = self._relative(file.file_path)
        return LiveFile(url, file.file_size_in_bytes, age, partition, deleted, bounds.get, defaults | partition)

    def _scalar(self, name: str, value: object) -> pa.Scalar:
        return pa.scalar(value, plain_type(self._arrow.field(name).type))

    def _with_stored_names(self, field: pa.Field) -> pa.Field:
        """A file that was imported into the table has no field IDs. The table then records its columns' names."""
        field_id = field.metadata[FIELD_ID]
        if int(field_id) not in self._top_fields and self._schema.find_field(int(field_id)).initial_default is not None:
            raise unsupported(self._table, f"a default value for the nested field {field.name!r}")
        names = self._old_names.get(int(field_id), [] if self._old_names else [field.name])
        return field.with_metadata({FIELD_ID: field_id, STORED_NAMES: json.dumps(names)})

    def _deleted_rows(self, data_url: str, files: set[DataFile]) -> np.ndarray:
        found = (self._deletes_in(file.file_path, file.file_format).get(data_url, ()) for file in files)
        return np.concatenate([np.asarray(positions, np.int64) for positions in found])

    def _read_deletes(self, url: str, kind: FileFormat) -> dict[str, np.ndarray]:
        """The deleted positions, by the data file."""
        data = self.new_input(url).open().read()
        if kind == FileFormat.PUFFIN:
            vectors = deletion_vectors_from_puffin_file(PuffinFile(data))
            return {own.referenced_data_file: own.to_vector().to_numpy() for own in vectors}
        reader = pq.ParquetFile(pa.BufferReader(data), read_dictionary=["file_path"], pre_buffer=False)
        table = reader.read(["file_path", "pos"], use_threads=False).unify_dictionaries()
        grouped = table.group_by("file_path", use_threads=False).aggregate([("pos", "list")])
        return {
            path.as_py(): own.values.to_numpy()
            for path, own in zip(grouped["file_path"], grouped["pos_list"], strict=True)
        }

    def _relative(self, url: str) -> str:
        """Iceberg's paths are absolute. A table that was moved or copied must be read where it is now."""
        return url.removeprefix(f"{self._metadata.location.rstrip('/')}/")

    def new_input(self, location: str) -> InputFile:
        return _Input(located(self._table.root, self._relative(location)))

    def new_output(self, location: object) -> NoReturn:
        raise PermissionError("gpuanom never changes a table.")

    delete = new_output


class _Input(InputFile):
    def __init__(self, file: Location) -> None:
        super().__init__(str(file))
        self._file = file

    def __len__(self) -> int:
        return self._file.size()

    def exists(self) -> bool:
        return self._file.exists()

    def open(self, seekable: bool = True) -> InputStream:
        return io.BytesIO(self._file.read())


def _read_metadata(file: Location) -> TableMetadata:
    data = file.read()
    return TableMetadataUtil.parse_raw((gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode())


def _current_metadata_file(root: Location) -> Location:
    """The one with the highest number. Only the catalog knows better, so any sign of doubt stops the job."""
    folder = root / "metadata"
    names = [posixpath.basename(entry["name"]) for entry in folder.children()]
    numbers = {name: int(re.findall(r"\d+", name)[0]) for name in names if ICEBERG_METADATA.fullmatch(name)}
    counts, latest = Counter(numbers.values()), max(numbers, key=numbers.__getitem__)
    # Rival commits leave two files with one number. So does a table that was dropped and created again.
    rivals = [name for name, number in numbers.items() if counts[number] > 1]
    ids = {_read_metadata(folder / name).table_uuid for name in [*rivals, latest]} if rivals else set()
    if latest in rivals or len(ids) > 1:
        raise InputError(
            f"Only its catalog knows which file in {folder} describes the Iceberg table as it is now. "
            "Pass that .metadata.json file as the input."
        )
    return folder / latest


def _names_by_id(fields: list[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    for field in fields:
        yield field.field_id, field.names
        yield from _names_by_id(field.fields)


def _has_exact_bounds(kind: pa.DataType) -> bool:
    return pa.types.is_temporal(kind) or pa.types.is_integer(kind)


def _fits_a_folder_name(kind: pa.DataType) -> bool:
    return is_number(kind) or is_text(kind) or pa.types.is_date(kind) or pa.types.is_timestamp(kind)
