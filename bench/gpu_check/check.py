"""A check in progress: its results so far, and the processes that do its work."""

import json
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.runner import Record
from gpuanom.core.storage import Location

ROOT = Path(__file__).parents[2]
PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
OUT_OF_TIME = "the time ran out"

_NOTE_CHARACTERS, _POLLING_SECONDS = 1500, 3


class Finished(NamedTuple):
    status: int | None  # None if the time ran out
    output: str


def verdict_on(error: str) -> tuple[str, str]:
    """The status and note for an error. A library that this machine lacks is no fault of gpuanom's."""
    missing = re.search(r"No module named '(?!gpuanom|bench|tests)(\w+)'", error)
    return (NOT_RUN, f"{missing[1]} is not installed") if missing else (FAILED, error.strip()[-_NOTE_CHARACTERS:])


class Check:
    def __init__(self, output: Path, folder: Path, scale: float) -> None:
        self.folder, self.scale, self.deadline = folder, scale, 0.0
        self.results: Record = {"scale": scale, "checks": []}
        self._output, self._lock = output, threading.Lock()

    @property
    def seconds_left(self) -> float:
        """For the current step."""
        return max(0.0, self.deadline - time.monotonic())

    def record(self, step: str, name: str, status: str, note: str = "", count: int = 1) -> None:
        """Add a result that stands for `count` checks, show it, and save the file."""
        with self._lock:
            self.results["checks"].append({"step": step, "name": name, "status": status, "note": note, "count": count})
            print(f"{status:8}{step}: {name}{f' ({note.splitlines()[-1]})' if note else ''}", flush=True)
            self.save()

    def with_status(self, status: str) -> list[Record]:
        return [entry for entry in self.results["checks"] if entry["status"] == status]

    def save(self) -> None:
        Location.of(self._output).write(json.dumps(self.results, indent=1).encode())

    def run(self, *command: object, meanwhile: Callable[[], None] = lambda: None, **variables: str) -> Finished:
        """Run a command in the checkout until the step's deadline. A crash or a CUDA fault then costs only that.

        `meanwhile` is called every few seconds, and once the command has ended.
        """
        if not self.seconds_left:
            return Finished(None, "")
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "TMPDIR": str(self.folder)} | variables
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = psutil.Popen(
                list(map(str, command)), cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
            try:
                status = None
                while status is None and self.seconds_left:
                    with suppress(psutil.TimeoutExpired):
                        status = process.wait(min(self.seconds_left, _POLLING_SECONDS))
                    meanwhile()
            finally:
                for own in [*process.children(recursive=True), process] if process.is_running() else []:
                    with suppress(psutil.NoSuchProcess):
                        own.kill()
            log.seek(0)
            return Finished(status, log.read())
