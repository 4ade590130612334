"""The output folder's life: begun, resumed, published, replaced. A kill between any two steps loses nothing.

While a job runs, `_gpuanom/job.json` says which job it is and names every file that it may write. The manifest
takes over that duty when it is written, which is after everything but the move of the scores into place.
"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gpuanom.core.storage import TEMPORARY_SUFFIX, Location
from gpuanom.core.threads import parallel_map
from gpuanom.errors import ModelFileError, OutputError
from gpuanom.jobs.manifest import MANIFEST, read_manifest
from gpuanom.jobs.tally import Tally
from gpuanom.jobs.unit import Unit
from gpuanom.sources.listing import Listing

SUCCESS, MODEL, SCORES, WORK = "_SUCCESS", "model.safetensors", "scores", "_gpuanom"
TOP_PARQUET, TOP_CSV, REPORT = "top.parquet", "top.csv", "report.html"
_RESULTS = TOP_PARQUET, TOP_CSV, REPORT, MODEL, MANIFEST


def refuse_overlap(folder: Location, listing: Listing) -> None:
    if source := listing.would_read(folder, [TOP_PARQUET, f"{SCORES}/part-000000.parquet"]):
        raise OutputError(f"The output {folder} overlaps the input {source}. Choose a folder outside it.")
    for source in listing.inputs:
        if source.fs.protocol == folder.fs.protocol and source.resolved().startswith(f"{folder.resolved()}/{SCORES}/"):
            raise OutputError(f"The input {source} is among the scores of {folder}. Choose another output folder.")
    if folder.fs.isfile(folder.path):
        raise OutputError(f"The output {folder} is a file; it must be a folder.")


class Output:
    """`identity` holds all that decides the output. Constructing this checks the folder and changes nothing."""

    def __init__(self, folder: Location, identity: dict[str, Any], overwrite: bool) -> None:
        self.folder, self.identity = folder, json.loads(json.dumps(identity, default=str))
        self._work, self._job_file = folder / WORK, folder / WORK / "job.json"
        # Named for the job, so that a straggling task of a replaced job cannot write into it.
        own = self._work / hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:16]
        self.receipts, self.model = own / "receipts", folder / MODEL
        # An object store cannot rename a folder; there, only _SUCCESS says that the scores are complete.
        self.scores = own / SCORES if folder.is_local else folder / SCORES
        self._earlier = json.loads(self._job_file.read()) if self._job_file.exists() else read_manifest(folder)
        is_finished = self._earlier is not None and (folder / SUCCESS).exists()
        self.resumes = self._earlier is not None and not is_finished and self._earlier["identity"] == self.identity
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

    def begin(self, model: bytes, units: Sequence[Unit], results: Sequence[str]) -> None:
        self._discard(self._earlier["files"] if self._earlier else [MODEL])
        self.model.write(model)  # replaced, never removed: it may be the very file that --model names
        self._write_job(self.identity, [*results, MODEL, MANIFEST, *(f"{SCORES}/{unit.part}" for unit in units)])

    @property
    def files(self) -> list[str]:
        return list(json.loads(self._job_file.read())["files"])

    def collect_finished(self, units: Sequence[Unit], on_tally: Callable[[Tally], None]) -> list[Unit]:
        """Hand over the tally of each unit whose part is whole, and return the other units."""
        sizes, receipts = _sizes_below(self.scores), _sizes_below(self.receipts)

        def tally_of(unit: Unit) -> Tally | None:
            with suppress(ModelFileError):  # cut short by a power failure
                tally = Tally.decode((self.receipts / unit.receipt).read()) if unit.receipt in receipts else None
                return tally if tally and tally.part_bytes == sizes.get(unit.part) else None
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
        """Move the scores into place, once sure that they are all here, and write _SUCCESS last."""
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
        if scores != final:
            os.rename(scores.path, final.path)
        self._work.remove()
        self.folder.fs.pipe_file((self.folder / SUCCESS).path, b"")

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
        self._job_file.write(json.dumps({"identity": identity, "files": files}).encode())

    def _discard(self, files: Sequence[str]) -> None:
        self._write_job(None, files)  # from here on the folder holds no job, only files that are ours to remove
        (self.folder / SUCCESS).remove()
        scores = self.folder / SCORES
        if self.folder.is_local and scores.exists():
            (self._work / "replaced").remove()
            os.rename(scores.path, (self._work / "replaced").path)
        for location in (scores, *(self.folder / name for name in _RESULTS if name != MODEL)):
            location.remove()
        for path in self.folder.fs.ls(self._work.path, detail=False):
            if path != self._job_file.path:
                Location(self.folder.fs, path).remove()


def _sizes_below(folder: Location) -> dict[str, int]:
    found = folder.fs.find(folder.path, detail=True)
    return {path[len(folder.path) + 1 :]: info["size"] for path, info in found.items() if not path.endswith("/")}
