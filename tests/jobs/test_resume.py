"""Nothing lost, nothing half-done."""

import itertools
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import gpuanom
from gpuanom.core.storage import Location
from gpuanom.errors import InputError, OutputError
from gpuanom.jobs import score, unit
from gpuanom.jobs.lock import Lock, locked
from tests.jobs.dying import OPTIONS
from tests.jobs.lakes import FAST, files_in, job, run, scores_in, thirds, trips, write

NAMES = ["k=1/a", "k=1/b", "k=2/a"]


@pytest.fixture
def lake(tmp_path, monkeypatch):
    monkeypatch.setattr(unit, "FEWEST_UNIT_ROWS", 1)
    return write(tmp_path / "in", thirds(trips()), NAMES)


@pytest.fixture
def unfinished(lake, tmp_path, monkeypatch):
    """An output folder whose job scored everything and then failed."""
    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(score, "top_rows", lambda *_: 1 / 0)
        job(lake, tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize(("how", "mode"), [("SIGKILL", "fresh"), ("SIGKILL", "overwrite"), ("SIGINT", "fresh")])
def test_a_job_killed_at_any_point_resumes_to_the_same_bytes(how, mode, lake, tmp_path):
    gpuanom.score(lake, tmp_path / "unbroken", **OPTIONS)
    command = [sys.executable, "-m", "tests.jobs.dying", lake, tmp_path / "killed", how, mode]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    unbroken, earlier = files_in(tmp_path / "unbroken"), files_in(tmp_path / "killed" / "earlier")
    outs, resumed = list((tmp_path / "killed").glob("[0-9]*")), set()
    assert len(outs) > 20
    for out in outs:
        left = {name: data for name, data in files_in(out).items() if not name.startswith(("_gpuanom", "."))}
        assert "_SUCCESS" not in left or left in (unbroken, earlier)
        assert not (out / "scores").exists() or len(scores_in(out)) == 900
        resumed.add(
            gpuanom.score(lake, out, **OPTIONS | {"overwrite": "_SUCCESS" in left}).manifest["units"]["resumed"]
        )
        assert files_in(out) == unbroken
    assert {0, 3} < resumed


def test_a_full_disk_stops_the_job_and_the_same_command_resumes(tmp_path):
    lake = write(tmp_path / "in", [trips(50), trips(60_000)], ["a/0", "b/0"])
    arguments = "score", lake, "--device", "cpu", "--no-report", "-o"
    gpuanom.score(lake, tmp_path / "unbroken", device="cpu", report=False)
    full = run(
        *arguments, tmp_path / "out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000,) * 2)
    )
    assert full.returncode == 1 and "Cannot write to" in full.stderr and "Traceback" not in full.stderr
    assert not {"scores", "_SUCCESS"} & set(os.listdir(tmp_path / "out"))
    assert "unfinished" in run("inspect", tmp_path / "out").stdout
    assert run(*arguments, tmp_path / "out").returncode == 0
    assert files_in(tmp_path / "out") == files_in(tmp_path / "unbroken")


def test_only_unfinished_or_damaged_units_are_redone(lake, unfinished, tmp_path):
    next(unfinished.rglob("part-000001.parquet")).write_bytes(b"cut short")
    next(unfinished.rglob("2.tally")).write_bytes(b"")
    kept = next(unfinished.rglob("part-000000.parquet")).stat()
    assert job(lake, unfinished) == job(lake, tmp_path / "unbroken")
    assert json.loads((unfinished / "manifest.json").read_text())["units"] == {"all": 3, "resumed": 1}
    assert next(unfinished.rglob("part-000000.parquet")).stat().st_mtime_ns == kept.st_mtime_ns


@pytest.mark.parametrize(
    ("change", "options"),
    [("inputs", {}), ("seed", {"seed": 1}), ("keep", {"keep": "fare"}), ("where", {"where": "k = 1"})],
)
def test_a_changed_job_is_never_mixed_with_old_parts(change, options, lake, unfinished, tmp_path):
    if change == "inputs":
        write(lake, [trips(300, 9)], NAMES)
    with pytest.raises(OutputError, match=f"differs in: .*{change}"):
        job(lake, unfinished, **options)
    job(lake, unfinished, overwrite=True, **options)
    job(lake, tmp_path / "fresh", **options)
    assert files_in(unfinished) == files_in(tmp_path / "fresh")


def test_a_file_that_changes_during_the_job_stops_it(lake, tmp_path, monkeypatch):
    plan = score.plan_units
    monkeypatch.setattr(score, "plan_units", lambda *args: write(lake, [trips(300, 9)], NAMES) and plan(*args))
    with pytest.raises(InputError, match="k=1/a changed while"):
        job(lake, tmp_path / "out")


def test_overwrite_removes_only_what_the_earlier_job_wrote(lake, tmp_path):
    out = tmp_path / "out"
    job(lake, out, report=True)
    (out / "notes.txt").write_text("mine")
    before = files_in(out)
    for options, message in [({}, "finished job"), ({"overwrite": True, "columns": ["x"]}, r"columns.? names")]:
        with pytest.raises(gpuanom.GpuanomError, match=message):
            job(lake, out, **options)
    (out / "scores" / "k=2" / "mine.parquet").write_text("mine")
    with pytest.raises(OutputError, match=r"mine\.parquet is in the way"):
        job(lake, out, overwrite=True)
    (out / "scores" / "k=2" / "mine.parquet").unlink()
    assert files_in(out) == before
    assert len(job(lake, out, overwrite=True, where="k = 1", model=out / "model.safetensors")) == 600
    assert (out / "notes.txt").read_text() == "mine" and not (out / "report.html").exists()


@pytest.mark.parametrize("name", ["top.parquet", "manifest.json", "scores", "scores/x", "_SUCCESS"])
def test_a_foreign_file_with_one_of_our_names_is_never_replaced(name, lake, tmp_path):
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(OutputError, match="in the way"):
        job(lake, tmp_path / "out", overwrite=True)
    assert (tmp_path / "out" / name).read_text() == "{}"


def test_an_output_that_overlaps_the_input_is_refused(lake, tmp_path):
    (tmp_path / "alias").symlink_to(lake)
    job(lake, tmp_path / "old")
    for inputs, out in [
        (lake, lake),
        (lake, lake / "out"),
        (lake, tmp_path / "alias" / "out"),
        (lake / "*", lake / "out"),
        (tmp_path / "old" / "scores", tmp_path / "old"),
        (tmp_path / "old" / "scores" / "k=1", tmp_path / "old"),
        (tmp_path / "old" / "top.parquet", tmp_path / "old"),
    ]:
        with pytest.raises(OutputError, match="input"):
            job(inputs, out, overwrite=True)
    assert len(job(lake / "k=*", lake / "out")) == 900


def test_two_jobs_cannot_share_an_output(lake, tmp_path):
    with locked(Location.of(tmp_path / "out")):
        second = run("score", lake, "-o", tmp_path / "out", "--overwrite")
    assert second.returncode == 1 and "Another gpuanom job" in second.stderr


def test_overwriting_with_the_folders_own_model_can_resume(lake, tmp_path, monkeypatch):
    expected, options = (
        job(lake, tmp_path / "out"),
        {"model": tmp_path / "out" / "model.safetensors", "overwrite": True},
    )
    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(score, "top_rows", lambda *_: 1 / 0)
        job(lake, tmp_path / "out", **options)
    assert job(lake, tmp_path / "out", model=options["model"]) == expected


def test_an_empty_output_path_is_refused(lake):
    with pytest.raises(InputError, match="empty"):
        job(lake, "")


@pytest.mark.parametrize("fate", ["replaced", "truncated", "removed"])
@pytest.mark.parametrize("stage", ["scoring", "publishing"])
def test_a_resume_refuses_another_model_and_overwrite_gets_past_it(fate, stage, lake, unfinished, tmp_path):
    if stage == "publishing":
        job(lake, unfinished)
        (unfinished / "_SUCCESS").unlink()
    model = unfinished / "model.safetensors"
    if fate == "replaced":
        gpuanom.fit(lake, contamination=0.2).save(model)
    else:
        os.truncate(model, 1000) if fate == "truncated" else model.unlink()
    before = files_in(unfinished)
    with pytest.raises(OutputError, match=r"model\.safetensors was replaced, damaged or removed"):
        job(lake, unfinished)
    assert files_in(unfinished) == before
    assert job(lake, unfinished, overwrite=True) == job(lake, tmp_path / "fresh")


def test_overwrite_never_resumes(lake, unfinished):
    assert gpuanom.score(lake, unfinished, overwrite=True, **FAST).manifest["units"] == {"all": 3, "resumed": 0}


def test_new_partitions_that_are_ruled_out_do_not_block_a_resume(tmp_path, monkeypatch):
    lake = write(tmp_path / "in", thirds(trips()), ["k=2/a", "k=2/b", "k=4/a"])
    options = FAST | {"where": "k in (2, 4)"}
    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(score, "top_rows", lambda *_: 1 / 0)
        gpuanom.score(lake, tmp_path / "out", **options)
    write(lake, [trips(10)] * 3, ["k=1/a", "k=3/a", "k=5/a"])
    resumed, fresh = (gpuanom.score(lake, tmp_path / name, **options).manifest for name in ("out", "fresh"))
    assert resumed["units"] == {"all": 2, "resumed": 2} and resumed["inputs"] == fresh["inputs"]
    assert files_in(tmp_path / "out") == files_in(tmp_path / "fresh")


def test_everything_is_on_the_disk_before_success_is_written(lake, tmp_path, monkeypatch):
    out, synced = tmp_path / "out", {}

    def fsync(descriptor):
        assert (out / "_SUCCESS").exists() <= os.path.samestat(os.fstat(descriptor), out.stat())
        if not (out / "_SUCCESS").exists():
            synced[os.fstat(descriptor).st_ino] = {path.name for path in (*out.glob("*"), *out.rglob("*.tally"))}

    monkeypatch.setattr(os, "fsync", fsync)
    job(lake, out)
    assert [path for path in out.rglob("*") if path.stat().st_ino not in synced] == [out / "_SUCCESS"]
    assert "scores" in synced[out.stat().st_ino]
    for index, part in enumerate(sorted(out.rglob("part-*"))):
        assert f"{index}.tally" not in synced[part.stat().st_ino]


def test_a_part_that_cannot_be_synced_fails_the_job(lake, tmp_path, monkeypatch):
    def fail(location):
        raise OSError("the disk is gone")

    monkeypatch.setattr(unit, "sync", fail)
    with pytest.raises(OutputError, match="the disk is gone"):
        job(lake, tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.tally")) and not (tmp_path / "out" / "_SUCCESS").exists()


@pytest.mark.parametrize("checks_passed", range(3))
def test_a_job_that_loses_its_lock_never_publishes(checks_passed, lake, tmp_path, monkeypatch):
    checks = itertools.count()

    def require_held(self):
        if next(checks) == checks_passed:
            raise OutputError("lost")

    monkeypatch.setattr(Lock, "require_held", require_held)
    with pytest.raises(OutputError, match="lost"):
        job(lake, tmp_path / "out")
    written = {"model.safetensors", "top.parquet", "_SUCCESS"} & set(files_in(tmp_path / "out"))
    assert len(written) == checks_passed and "_SUCCESS" not in written
