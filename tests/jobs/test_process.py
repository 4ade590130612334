"""How a job treats the process that it runs in: its threads, its caches and its exit."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuanom
from gpuanom.core.storage import Location
from gpuanom.errors import InputError
from gpuanom.jobs import score
from tests.jobs.lakes import FAST, job, trips, write


@pytest.mark.parametrize("options", [{"threads": 1}, {"params": {"n_estimators": 10, "n_jobs": 1}}])
def test_a_job_keeps_to_its_threads(options, tmp_path, monkeypatch):
    lake = write(tmp_path / "in", [trips()] * 8, [f"k={n}/a" for n in range(8)])
    seen, real, before = set(), score.score_unit, pa.cpu_count()
    monkeypatch.setattr(
        score, "score_unit", lambda *args: seen.add((threading.get_ident(), pa.cpu_count())) or real(*args)
    )
    result = gpuanom.score(lake, tmp_path / "out", **FAST | options)
    assert [arrow_threads for _, arrow_threads in seen] == [1] and result.manifest["executor"] == "1 threads"
    assert pa.cpu_count() == before


@pytest.mark.parametrize("threads", [0, 1.5, "2", True])
def test_a_bad_thread_count_is_refused(threads, tmp_path):
    with pytest.raises(InputError, match="`threads` must be"):
        job(write(tmp_path / "in", [trips()]), tmp_path / "out", threads=threads)


def test_arrow_threads_never_hold_the_top_rows_as_a_python_buffer(tmp_path, monkeypatch):
    result = gpuanom.score(write(tmp_path / "in", [trips()]), tmp_path / "out", **FAST)
    data, real = bytearray((tmp_path / "out" / "top.parquet").read_bytes()), pq.ParquetFile.read
    monkeypatch.setattr(Location, "read", lambda self: data)
    # Python refuses to resize a buffer that Arrow still holds.
    monkeypatch.setattr(pq.ParquetFile, "read", lambda *args, **options: data.clear() or real(*args, **options))
    assert len(result.top) == 200 and not data


@pytest.mark.parametrize("first", ["", "import numba"])
def test_compiled_code_runs_where_no_cache_can_be_written(first, tmp_path):
    # A file where each cache folder should be stops even root from writing there.
    package = shutil.copytree(
        Path(gpuanom.__file__).parent, tmp_path / "gpuanom", ignore=shutil.ignore_patterns("__pycache__")
    )
    for module in list(package.rglob("__init__.py")):
        (module.parent / "__pycache__").touch()
    (package / "core" / "probe.py").write_text("import numba\n@numba.njit(cache=True)\ndef one(): return 1\n")
    (tmp_path / "home").touch()
    (tmp_path / "temporary").mkdir()
    code = f"""{first}
import glob, os
from gpuanom.core.probe import one
folders = {{os.path.dirname(os.environ[name]) for name in ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "MPLCONFIGDIR")}}
(folder,) = folders
print(one(), oct(os.stat(folder).st_mode)[-3:], len(glob.glob(folder + "/**/*.nbi", recursive=True)))
"""
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary")}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 700 1\n", "") and not os.listdir(tmp_path / "temporary")
