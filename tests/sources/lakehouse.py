"""Delta and Iceberg tables for the tests.

The libraries write the tables and change them. They cannot write deletion vectors, delete files or a Delta column's new
name, so those are built here from the formats' specifications.
"""

import json
import struct
import uuid
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestWriterV2,
)
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update.snapshot import _FastAppendFiles
from pyroaring import BitMap

_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def delta_actions(root, kind):
    lines = (line for path in sorted(root.glob("_delta_log/*.json")) for line in path.read_text().splitlines())
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def delta_commit(root, *actions):
    path = root / "_delta_log" / f"{DeltaTable(root.as_uri()).version() + 1:020}.json"
    path.write_text("".join(json.dumps(action) + "\n" for action in actions))


def _vector(positions):
    """Both formats frame a 64-bit Roaring bitmap in the same way."""
    data = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(positions).serialize()
    return struct.pack(">i", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def add_deletion_vector(root, added, positions):
    name, framed = uuid.uuid4(), _vector(positions)
    (root / f"deletion_vector_{name}.bin").write_bytes(b"\x01" + framed)
    words = struct.unpack(">4I", name.bytes)
    encoded = "".join(_Z85[word // 85**power % 85] for word in words for power in range(4, -1, -1))
    vector = {"storageType": "u", "pathOrInlineDv": encoded, "offset": 1, "sizeInBytes": len(framed) - 8}
    vector["cardinality"] = len(positions)
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 1}
    delta_commit(root, {"remove": removed}, {"add": added | {"deletionVector": vector}})


def rename_delta_columns(root, names):
    def renamed(value):
        return value | {"name": names.get(value["name"], value["name"])} if "name" in value else value

    metadata = delta_actions(root, "metaData")[-1]
    schema = json.dumps(json.loads(metadata["schemaString"], object_hook=renamed))
    keys = [names.get(key, key) for key in metadata["partitionColumns"]]
    delta_commit(root, {"metaData": metadata | {"schemaString": schema, "partitionColumns": keys}})


def iceberg_table(folder, schema, warehouse=None, **properties):
    warehouse = warehouse or folder.as_uri()
    catalog = SqlCatalog("tests", uri=f"sqlite:///{folder}/catalog.db", warehouse=warehouse, **properties)
    catalog.create_namespace("db")
    return catalog.create_table("db.t", schema, properties={"write.parquet.row-group-limit": "100"})


def iceberg_files(table):
    """In the order in which they were added."""
    manifests = table.current_snapshot().manifests(table.io)
    entries = [entry for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]
    return [entry.data_file for entry in sorted(entries, key=lambda entry: entry.sequence_number)]


class _DeleteManifestWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


class _AppendDeletes(_FastAppendFiles):
    def new_manifest_writer(self, spec):
        schema = self._transaction.table_metadata.schema()
        return _DeleteManifestWriter(spec, schema, self.new_manifest_output(), self._snapshot_id, self._compression)

    def _manifests(self):
        manifests = super()._manifests()
        manifests[0][3] = ManifestContent.DELETES
        return manifests


def _puffin(deleted):
    body, blobs = b"PFA1", []
    for path, positions in deleted.items():
        vector, properties = _vector(positions), {"referenced-data-file": path, "cardinality": str(len(positions))}
        blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
        blobs.append(blob | {"offset": len(body), "length": len(vector), "properties": properties})
        body += vector
    footer = json.dumps({"blobs": blobs}).encode()
    return body + b"PFA1" + footer + struct.pack("<ii", len(footer), 0) + b"PFA1"


def add_delete_file(table, deleted, kind=FileFormat.PARQUET, content=DataFileContent.POSITION_DELETES):
    """`deleted` has the positions for some data files of one partition, by their path."""
    rows = [{"file_path": path, "pos": position} for path in sorted(deleted) for position in deleted[path]]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    data = _puffin(deleted) if kind == FileFormat.PUFFIN else sink.getvalue().to_pybytes()
    url = f"{table.location()}/data/{uuid.uuid4()}-deletes.{kind.value.lower()}"
    with table.io.new_output(url).create() as stream:
        stream.write(data)
    target = next(file for file in iceberg_files(table) if file.file_path in deleted)
    sizes = {"record_count": len(rows), "file_size_in_bytes": len(data)}
    file = DataFile.from_args(content=content, file_path=url, file_format=kind, partition=target.partition, **sizes)
    file.spec_id = target.spec_id
    with table.transaction() as transaction, _AppendDeletes(Operation.APPEND, transaction, table.io) as append:
        append.append_data_file(file)
