"""Iceberg tables as a source."""

from gpuanom.sources.listing import Snapshot
from gpuanom.sources.snapshot import Log, SnapshotSource
from gpuanom.sources.tables import Table


class IcebergSource(SnapshotSource):
    format, install = "Iceberg", "'gpuanom[iceberg]'"

    @classmethod
    def read_log(cls, table: Table, pinned: Snapshot | None) -> Log:
        from gpuanom.sources.iceberg_log import IcebergLog  # which imports pyiceberg

        return IcebergLog(table, pinned).read()
