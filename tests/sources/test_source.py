"""A source that is not Parquet needs nothing but the interface and a line in the registry."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.sources import registry
from gpuanom.sources.source import RowGroup, Rows, Source
from tests.jobs.lakes import job, trips, write

TABLE = trips(300)
LIVE = np.flatnonzero(np.arange(300) % 7 > 1)


class StreamsWithDeletedRows(Source):
    """Arrow streams, in which only the rows at `LIVE` count."""

    @classmethod
    def open(cls, request):
        return (cls(), request.listing) if request.listing.files[0].name.endswith(".arrows") else None

    def describe(self, file):
        stream = pa.ipc.open_stream(file.location.read())
        return stream.schema, [RowGroup(start, int((start // 100 == LIVE // 100).sum())) for start in (0, 100, 200)]

    def read(self, piece, columns, *, batch_rows, categories, use_threads):
        table = pa.ipc.open_stream(piece.file.location.read()).read_all()
        for group in piece.groups:
            live = LIVE[group == LIVE // 100]
            yield Rows(live, pa.record_batch({name: table[name].take(live).combine_chunks() for name in columns}))


def test_a_registered_source_scores_as_parquet_does(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "SOURCES", [StreamsWithDeletedRows, *registry.SOURCES])
    with pa.ipc.new_stream(tmp_path / "a.arrows", TABLE.schema) as stream:
        stream.write_table(TABLE)
    got = job(tmp_path / "a.arrows", tmp_path / "got", keep="driver", top=300)
    expected = job(write(tmp_path / "live", [TABLE.take(LIVE)]), tmp_path / "expected", keep="driver")
    assert got["source_row"].to_pylist() == LIVE.tolist()
    assert got.select(["anomaly_score", "driver"]) == expected.select(["anomaly_score", "driver"])
    top = pq.read_table(tmp_path / "got" / "top.parquet")
    assert top["driver"].to_pylist() == TABLE["driver"].take(top["source_row"]).to_pylist()
