"""Table jobs with device="cuda", against the same jobs on the CPU."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.jobs import unit
from gpuanom.model.catalog import DETECTORS
from tests.conftest import needs_gpu
from tests.jobs.lakes import FAST, files_in, job, scores_in, thirds, trips, write

pytestmark = needs_gpu


@pytest.mark.parametrize("detector", DETECTORS)
def test_a_job_runs_to_its_report_with_the_cpus_scores(detector, tmp_path):
    lake, is_forest = write(tmp_path / "in", thirds(trips(600))), detector in ("iforest", "eif")
    options = {"detector": detector, "params": FAST["params"] if is_forest else {}, "top": 20}
    for device in ("cuda", "cpu"):
        assert gpuanom.score(lake, tmp_path / device, device=device, **options).manifest["devices"] == [device]
    assert (tmp_path / "cuda" / "report.html").stat().st_size
    on_gpu, on_cpu = (scores_in(tmp_path / device)["anomaly_score"] for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=0, atol=0 if is_forest else 1e-4)
    on_gpu, on_cpu = (pq.read_table(tmp_path / device / "top.parquet") for device in ("cuda", "cpu"))
    assert on_gpu.select(["source_file", "source_row"]) == on_cpu.select(["source_file", "source_row"])


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_job_resumes_on_either_device_to_the_same_bytes(first, second, tmp_path, monkeypatch):
    monkeypatch.setattr(unit, "FEWEST_UNIT_ROWS", 1)
    lake = write(tmp_path / "in", thirds(trips()), ["k=1/a", "k=2/a", "k=3/a"])
    job(lake, tmp_path / "unbroken", device="cpu")
    write_scores, written = unit.write_scores, []

    def write_only_one_part(*arguments):
        if written:
            raise ZeroDivisionError
        written.append(write_scores(*arguments))

    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(unit, "write_scores", write_only_one_part)
        job(lake, tmp_path / "out", device=first, threads=1)
    resumed = gpuanom.score(lake, tmp_path / "out", device=second, **FAST)
    assert resumed.manifest["units"]["resumed"] == 1 and second in resumed.manifest["devices"]
    assert files_in(tmp_path / "out") == files_in(tmp_path / "unbroken")
