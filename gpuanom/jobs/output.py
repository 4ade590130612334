"""Beginning, resuming, publishing and replacing a job in its output folder. A kill at any point loses nothing.

While a job runs, `_gpuanom/job.json` says which job it is and names every file that it may write. The manifest takes
over that role once it is written, which is the last step before the scores move into place.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpuanom.core.model_file import is_safetensors
from gpuanom.core.storage import TEMPORARY_SUFFIX, Location
from gpuanom.core.threads import parallel_map
from gpuanom.errors import ModelFileError, OutputError
from gpuanom.jobs.lock import Lock, write_guarded
from gpuanom.jobs.manifest import MANIFEST, as_json, fingerprint, is_cut_short, read_manifest
from gpuanom.jobs.tally import FILE, Tally
from gpuanom.jobs.unit import Unit
from gpuanom.jobs.writing import sync
from gpuanom.sources.dataset import Dataset
from gpuanom.sources.listing import Listing, Snapshot

SUCCESS, MODEL, SCORES, WORK = "_SUCCESS", "model.safetensors", "scores", "_gpuanom"
TOP_PARQUET, TOP_CSV, REPORT = "top.parquet", "top.csv", "report.html"
_JOB = "job.json"
_RESULTS = TOP_PARQUET, TOP_CSV, REPORT, MODEL, MANIFEST


def refuse_overlap(folder: Location, listing: Listing) -> None:
    if source := listing.would_read(folder, [TOP_PARQUET, f"{SCORES}/part-000000.parquet"]):
        raise OutputError(f"The output {folder} overlaps the input {source}. Choose a folder outside it.")
    for source in listing.inputs:
        if source.fs.protocol == folder.fs.protocol and source.resolved().startswith(f"{folder.resolved()}/{SCORES}/"):
            raise OutputError(f"The input {source} is among the scores of {folder}. Choose another output folder.")
    if folder.is_file():
        raise OutputError(f"The output {folder} is a file; it must be a folder.")


def input_fingerprint(dataset: Dataset) -> str:
    """A hash of the files that are read and of their columns. Files that `where` rules out do not change it."""
    files = list({piece.file_index: piece.file for piece in dataset.row_groups}.values())
    columns = [(name, str(column.type)) for name, column in dataset.columns.items()]
    of_files = fingerprint(replace(dataset, listing=replace(dataset.listing, files=files)))
    return _sha256(json.dumps([of_files, columns]).encode())


def unfinished_snapshot(folder: Location, where: str | None) -> Snapshot | None:
    """The snapshot of a table that the folder's unfinished job reads, if a job with this `where` could resume it."""
    identity = (_earlier_job(folder, overwrite=False) or {}).get("identity") or {}
    is_pinned = identity.get("snapshot") and identity["where"] == where and not (folder / SUCCESS).exists()
    return identity["snapshot"] if is_pinned else None


def _earlier_job(folder: Location, overwrite: bool) -> dict[str, Any] | None:
    """The record of the job in the folder. If that is damaged, `overwrite` goes by the names that jobs write."""
    job_file, model = folder / WORK / _JOB, folder / MODEL
    if job_file.exists():
        with suppress(ValueError):
            return dict(json.loads(job_file.read()))
        damaged = job_file
    elif (manifest := read_manifest(folder)) or not model.exists():
        return manifest
    elif not ((damaged := folder / MANIFEST).exists() and is_safetensors(model) and is_cut_short(damaged)):
        return None
    if not overwrite:
        raise OutputError(f"{damaged} is damaged. Pass `overwrite` to discard the job in that folder.")
    parts = filter(re.compile(r"(.*/)?part-\d{6,}\.parquet").fullmatch, _sizes_below(folder / SCORES))
    return {"identity": None, "files": [*_RESULTS, *(f"{SCORES}/{part}" for part in parts)]}


class Output:
    """A job's output folder. Constructing this checks the folder and changes nothing in it.

    `identity` holds everything that decides the output. Only a job with the same identity may resume.
    """

    def __init__(self, folder: Location, identity: dict[str, Any], overwrite: bool, lock: Lock) -> None:
        self.lock = lock
        self.folder, self.identity = folder, as_json(identity)
        self._work, self._job_file = folder / WORK, folder / WORK / _JOB
        # This folder is named after the job, so that a late task of a replaced job cannot write into it.
        own = self._work / _sha256(json.dumps(self.identity, sort_keys=True).encode())[:16]
        self.tallies, self._model = own / "tallies", folder / MODEL
        # An object store cannot rename a folder; there, only _SUCCESS says that the scores are complete.
        self.scores = own / SCORES if folder.is_local else folder / SCORES
        self._earlier = _earlier_job(folder, overwrite)
        is_finished = self._earlier is not None and (folder / SUCCESS).exists()
        earlier = self._earlier or {}
        self.resumes = not (is_finished or overwrite) and earlier.get("identity") == self.identity
        self.model_sha256: str | None = earlier.get("model_sha256") if self.resumes else None
        self.only_needs_publishing = self.resumes and (folder / MANIFEST).exists()
        if is_finished and not overwrite:
            raise OutputError(
                f"{folder} holds a finished job. Pass `overwrite` to replace it, or choose another folder."
            )
        if self._earlier and self._earlier["identity"] and not (self.resumes or overwrite):
            changed = [key for key, value in self.identity.items() if self._earlier["identity"].get(key) != value]
            raise OutputError(
                f"{folder} holds an unfinished job, and this one differs in: {', '.join(changed)}. "
                "Repeat that job to resume it, or pass `overwrite` to start afresh."
            )
        self._refuse_foreign_files()
        if self.only_needs_publishing:
            self.read_model()

    def read_model(self) -> bytes:
        """The model that the unfinished job began with. Any other would mix two models' scores."""
        model = self._model.read() if self._model.exists() else b""
        if _sha256(model) != self.model_sha256:
            raise OutputError(
                f"{self._model} was replaced, damaged or removed after the unfinished job began. "
                "Put the job's model back to resume it, or pass `overwrite` to start afresh."
            )
        return model

    def begin(self, model: bytes, units: Sequence[Unit], results: Sequence[str]) -> None:
        self.lock.require_held()
        self._discard(self._earlier["files"] if self._earlier else [MODEL])
        self._model.write(model)  # It is replaced and never removed, since it may be the file that `model` names.
        self.model_sha256 = _sha256(model)
        self._write_job(self.identity, [*results, MODEL, MANIFEST, *(f"{SCORES}/{unit.part}" for unit in units)])

    def write_result(self, name: str, write: Callable[[Any], None]) -> None:
        write_guarded(self.folder / name, write, self.lock.guard())

    @property
    def files(self) -> list[str]:
        return list(json.loads(self._job_file.read())["files"])

    def collect_finished(self, units: Sequence[Unit], on_tally: Callable[[Tally], None]) -> list[Unit]:
        """Pass the tally of each finished unit to `on_tally`, and return the other units."""
        sizes, tallies = _sizes_below(self.scores), _sizes_below(self.tallies)

        def tally_of(unit: Unit) -> Tally | None:
            with suppress(ModelFileError):  # A power cut may have truncated the tally.
                tally = Tally.decode((self.tallies / unit.tally_name).read()) if unit.tally_name in tallies else None
                return _renumbered(tally, unit) if tally and tally.part_bytes == sizes.get(unit.part) else None
            return None

        unfinished = []
        for start in range(0, len(units), 256):
            some = units[start : start + 256]
            for unit, tally in zip(some, parallel_map(tally_of, some), strict=True):
                if tally:
                    on_tally(tally)
                else:
                    unfinished.append(unit)
        return unfinished

    def publish(self, files: Sequence[str]) -> None:
        """Check that all the scores are here, move them into place, and write _SUCCESS once all is on the disk."""
        self.lock.require_held()
        final = self.folder / SCORES
        scores = final if final.exists() else self.scores
        present = _sizes_below(scores)
        for name in files:
            if name.startswith(f"{SCORES}/") and name[len(SCORES) + 1 :] not in present:
                (self.folder / MANIFEST).remove()
                raise OutputError(f"{self.folder / name} has gone missing. Run the job again to redo it.")
        leftovers = [scores / name for name in present if name.endswith(TEMPORARY_SUFFIX)]
        if self.folder.is_local:
            leftovers += [
                self.folder / name for name in os.listdir(self.folder.path) if name.endswith(TEMPORARY_SUFFIX)
            ]
        for leftover in leftovers:
            leftover.remove()
        if self.folder.is_local:  # Each file was synced by its writer, but the folders that name them were not.
            parallel_map(sync, [Location(scores.fs, path) for path, _, _ in os.walk(scores.path)])
        if scores != final:
            os.rename(scores.path, final.path)
        sync(self.folder)
        self._work.remove()
        with self.folder.explaining_errors("write"):  # Directly, since a temporary file could be left behind.
            self.folder.fs.pipe_file((self.folder / SUCCESS).path, b"")
        sync(self.folder)

    def _refuse_foreign_files(self) -> None:
        ours = {*self._earlier["files"], SUCCESS} if self._earlier else set()
        found = [name for name in (*_RESULTS, SUCCESS) if (self.folder / name).exists()]
        found += [f"{SCORES}/{name}".rstrip("/") for name in _sizes_below(self.folder / SCORES)]
        for name in found:
            if name not in ours:
                raise OutputError(
                    f"{self.folder / name} is in the way, and no job in this folder wrote it. "
                    "Move it, or choose another output folder."
                )

    def _write_job(self, identity: dict[str, Any] | None, files: Sequence[str]) -> None:
        self._job_file.write(
            json.dumps({"identity": identity, "model_sha256": self.model_sha256, "files": files}).encode()
        )

    def _discard(self, files: Sequence[str]) -> None:
        self._write_job(None, files)  # From here on the folder holds no job, only files that gpuanom may remove.
        (self.folder / SUCCESS).remove()
        sync(self.folder)  # After a power cut, _SUCCESS must not come back without its scores.
        scores = self.folder / SCORES
        if self.folder.is_local and scores.exists():
            (self._work / "replaced").remove()
            os.rename(scores.path, (self._work / "replaced").path)
        for location in (scores, *(self.folder / name for name in _RESULTS if name != MODEL)):
            location.remove()
        for entry in self._work.children():
            if entry["name"] != self._job_file.path:
                Location(self.folder.fs, entry["name"]).remove()


def _renumbered(tally: Tally, unit: Unit) -> Tally:
    """Give a saved tally this run's file indices. They shift when a file that is not read is added or removed."""
    indices = np.unique([piece.file_index for piece in unit.pieces])
    files, places = tally.files.copy(), tally.top_places.copy()
    places[:, 0] = indices[np.searchsorted(files[:, FILE], places[:, 0])]
    files[:, FILE] = indices
    return replace(tally, files=files, top_places=places)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _sizes_below(folder: Location) -> dict[str, int]:
    return {name: info["size"] for name, info in folder.files_below().items()}
