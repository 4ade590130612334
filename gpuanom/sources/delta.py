"""Delta tables as a source. deltalake reads the log, and the data files are read as Parquet."""

import json
import os
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from gpuanom.core.storage import Location
from gpuanom.errors import InputError
from gpuanom.sources.listing import Snapshot
from gpuanom.sources.projection import FIELD_ID, STORED_NAMES, plain_type, with_fields
from gpuanom.sources.snapshot import LiveFile, Log, SnapshotSource, located, unsupported
from gpuanom.sources.tables import Table

if TYPE_CHECKING:
    from deltalake import DeltaTable

# A variant column is refused by itself, since many tables have the feature and no such column.
_READER_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"}
_READER_FEATURES |= {"v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"}
_LATEST_READER_VERSION = 3
# From s3fs's names for options to deltalake's.
_S3_OPTIONS = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
_S3_OPTIONS |= {name: name for name in _S3_OPTIONS.values()}
_S3_OPTIONS |= {"endpoint_url": "aws_endpoint_url", "region_name": "aws_region", "profile": "aws_profile"}
_S3_OPTIONS |= {"anon": "aws_skip_signature", "requester_pays": "aws_request_payer"}


class DeltaSource(SnapshotSource):
    format, install = "Delta", "deltalake"

    @classmethod
    def read_log(cls, table: Table, pinned: Snapshot | None) -> Log:
        from deltalake import DeltaTable

        root = table.root
        url = Path(root.path).as_uri() if root.is_local else root.fs.unstrip_protocol(root.path)
        delta = DeltaTable(url, storage_options=_storage_options(root))
        if pinned and pinned.get("table_id") == delta.metadata().id and pinned["version"] != delta.version():
            try:
                delta.load_as_version(int(pinned["version"]))
            except Exception as error:  # deltalake has several errors for it
                raise InputError(
                    f"The unfinished job began with version {pinned['version']} of {root}, which cannot be read now: "
                    f"{root.explain(error)} Pass `overwrite` to start afresh."
                ) from None
        _require_known_features(table, delta)
        metadata = delta.metadata()
        mode, keys = metadata.configuration.get("delta.columnMapping.mode", "none"), metadata.partition_columns
        fields = with_fields(pa.struct(pa.schema(delta.schema().to_arrow())), partial(_with_stored_name, mode.lower()))
        schema, vectors = pa.schema(fields), _DeletionVectors(root, delta)
        actions = pa.table(delta.get_add_actions())
        absent = pa.nulls(len(actions))
        wanted = ["path", "size_bytes", "modification_time", "partition", "deletion_vector"]
        files = []
        for path, size, time, partition, vector in zip(
            *(actions[name] if name in actions.column_names else absent for name in wanted), strict=True
        ):
            url = unquote(path.as_py())
            values = {key: partition[key].cast(plain_type(schema.field(key).type)) for key in keys}
            deleted = partial(vectors.positions, url, vector["cardinality"].as_py()) if vector.is_valid else None
            files.append(LiveFile(url, size.as_py(), time.as_py(), values, deleted))
        return Log({"format": cls.format, "table_id": metadata.id, "version": delta.version()}, schema, keys, files)


def _require_known_features(table: Table, delta: "DeltaTable") -> None:
    protocol = delta.protocol()
    if protocol.min_reader_version > _LATEST_READER_VERSION:
        raise unsupported(table, f"reader version {protocol.min_reader_version}")
    if unknown := sorted(set(protocol.reader_features or ()) - _READER_FEATURES):
        raise unsupported(table, f"the feature {' and '.join(unknown)}")
    for field in json.loads(delta.schema().to_json())["fields"]:
        if field["type"] == "variant":
            raise unsupported(table, f"the variant type in the column {field['name']!r}")


def _with_stored_name(mode: str, field: pa.Field) -> pa.Field:
    metadata = field.metadata or {}
    name = field.name if mode == "none" else metadata[b"delta.columnMapping.physicalName"].decode()
    by_id = {FIELD_ID: metadata[b"delta.columnMapping.id"]} if mode == "id" else {}
    return field.with_metadata({STORED_NAMES: json.dumps([name]).encode()} | by_id)


class _DeletionVectors:
    """Reads all of a snapshot's vectors when the first is needed, and keeps one bit per row."""

    def __init__(self, root: Location, delta: "DeltaTable") -> None:
        self._root, self._delta, self._lock = root, delta, threading.Lock()
        self._bits: dict[str, np.ndarray] = {}

    def positions(self, url: str, count: int) -> np.ndarray:
        with self._lock:
            for batch in () if self._bits else pa.RecordBatchReader.from_stream(self._delta.deletion_vectors()):
                for path, keeps in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                    is_deleted = ~keeps.values.to_numpy(zero_copy_only=False)
                    self._bits[located(self._root, unquote(path)).path] = np.packbits(is_deleted)
        location = located(self._root, url)
        positions = np.flatnonzero(np.unpackbits(self._bits.get(location.path, np.empty(0, np.uint8))))
        if len(positions) != count:
            raise InputError(f"The deletion vector of {location} has {len(positions):,} rows, not the log's {count:,}.")
        return positions


def _storage_options(root: Location) -> dict[str, str]:
    """deltalake has its own storage client. Other stores than S3 name their options as fsspec does."""
    given = root.fs.storage_options
    if not root.is_s3:
        return {name: value for name, value in given.items() if isinstance(value, str)}
    given = given | (given.get("client_kwargs") or {})
    options = {
        ours: "true" if given[name] is True else given[name] for name, ours in _S3_OPTIONS.items() if given.get(name)
    }
    endpoint = (
        options.get("aws_endpoint_url") or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    )
    if endpoint:
        options |= {"aws_endpoint_url": endpoint, "allow_http": str(endpoint.startswith("http:")).lower()}
    return options
