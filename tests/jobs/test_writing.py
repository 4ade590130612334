"""Writing only the flagged rows, and writing over a damaged job."""

import time

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.errors import OutputError
from tests.jobs.lakes import FAST, files_in, job, scores_in, trips, write


@pytest.mark.parametrize("contamination", [0.05, 0])
def test_only_flagged_rows_are_written_but_all_are_counted(contamination, tmp_path, device):
    lake = write(tmp_path / "in", [trips(300, seed) for seed in range(3)], ["k=1/a", "k=1/b", "k=2/a"])
    options = {"keep": "driver", "contamination": contamination, "params": {"n_estimators": 10}, "device": device}
    whole = gpuanom.score(lake, tmp_path / "all", **options)
    some = gpuanom.score(lake, tmp_path / "some", write="flagged", **options)
    assert scores_in(tmp_path / "some") == scores_in(tmp_path / "all").filter(pc.field("is_anomaly"))
    assert (some.rows, some.flagged, some.manifest["rows"]["written"]) == (900, whole.flagged, 900 * contamination)
    assert files_in(tmp_path / "some")["top.parquet"] == files_in(tmp_path / "all")["top.parquet"]


def test_the_last_row_group_counts_as_time_spent_writing(tmp_path, monkeypatch):
    lake, original = write(tmp_path / "in", [trips(300)]), pq.ParquetWriter.write_table
    monkeypatch.setattr(
        pq.ParquetWriter, "write_table", lambda *given, **more: time.sleep(0.1) or original(*given, **more)
    )
    assert gpuanom.score(lake, tmp_path / "out", **FAST).manifest["thread_seconds"]["write"] >= 0.1


@pytest.mark.parametrize("record", ["manifest.json", "_gpuanom/job.json"])
def test_overwrite_gets_past_a_damaged_record(record, tmp_path):
    lake, out = write(tmp_path / "in", [trips(300)]), tmp_path / "out"
    expected = job(lake, out)
    (out / record).parent.mkdir(exist_ok=True)
    (out / record).write_bytes((out / "manifest.json").read_bytes()[:40])
    with pytest.raises(OutputError, match=f"{record} is damaged"):
        job(lake, out)
    assert job(lake, out, overwrite=True) == expected
