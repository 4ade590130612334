"""Lets only one job at a time write to an output folder."""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import psutil

from gpuanom.core.storage import Location, version_of
from gpuanom.errors import GpuanomError, OutputError

LOCK_NAME = ".gpuanom.lock"
LEASE_SECONDS = 120

Guard = Callable[[], None] | None  # if the lock can be lost, a check of it that can be sent to workers

_MOST_CONFLICTS = 3


class Lock:
    """A held lock. On a local disk it cannot be lost, so there is nothing to check."""

    def require_held(self) -> None:
        """Ask the storage, and raise `OutputError` unless this job holds the lock. Call this before publishing."""

    def stop_if_lost(self) -> None:
        """Like `require_held`, but it trusts a recent renewal, so it is cheap enough to call all the time."""

    def guard(self) -> Guard:
        return None


def locked(folder: Location) -> AbstractContextManager[Lock]:
    return _file_lock(folder) if folder.is_local else _Lease(folder).held()


def write_guarded[T](file: Location, write: Callable[[Any], T], guard: Guard, durable: bool = True) -> T:
    """Write a file atomically, with `write(target)`.

    Under a lease, a file is only ever created, and only the lease's holder removes one that is in the way. So a job
    that wakes up after another has taken over cannot replace that job's output.
    """

    def attempt() -> T:
        with file.replacing(durable, only_new=True) as target:
            result = write(target)
            if guard:
                guard()
        return result

    if guard is None:
        return attempt()
    for _ in range(_MOST_CONFLICTS):
        try:
            return attempt()
        except OutputError:
            guard()
            if not file.exists():
                raise
            file.remove()
    return attempt()


@contextmanager
def _file_lock(folder: Location) -> Iterator[Lock]:
    """The kernel drops this lock when the process dies, however it dies."""
    is_new, path = not folder.exists(), (folder / LOCK_NAME).path
    os.makedirs(folder.path, exist_ok=True)
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                raise FileNotFoundError
        except (BlockingIOError, FileNotFoundError):
            raise OutputError(f"Another gpuanom job is writing to {folder}.") from None
        try:
            yield Lock()
        finally:
            os.unlink(path)
            if is_new and not os.listdir(folder.path):
                os.rmdir(folder.path)


class _Claim(NamedTuple):
    """What the lease's file says."""

    owner: str | None
    is_abandoned: bool
    version: str


class _Lease(Lock):
    """Object stores have no locks, so a job writes its claim to a file and renews it. A dead job's claim expires.

    Each write is conditional on the version that was last read, so only one of two racing jobs wins.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._file, self._owner = folder, folder / LOCK_NAME, uuid.uuid4().hex
        self._renewed, self._is_lost = 0.0, False
        self._renewing, self._released = threading.Lock(), threading.Event()

    @contextmanager
    def held(self) -> Iterator[Lock]:
        earlier = self.read()
        if (earlier and not earlier.is_abandoned) or not self._replace(earlier):
            raise OutputError(
                f"Another gpuanom job is writing to {self._folder}. "
                f"If that job has died, its lease expires within {LEASE_SECONDS} seconds."
            )
        renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        renewer.start()
        try:
            yield self
        finally:
            self._released.set()
            renewer.join()
            with suppress(GpuanomError, FileNotFoundError):  # a lease that is left behind expires
                self._release()

    def require_held(self) -> None:
        with self._renewing:
            claim = None if self._is_lost else self.read()
            if not (claim and claim.owner == self._owner and self._replace(claim)):
                self._is_lost = True
                raise _lost(self._folder)

    def stop_if_lost(self) -> None:
        if self._is_lost or time.time() - self._renewed > LEASE_SECONDS / 2:
            self.require_held()

    def guard(self) -> Callable[[], None]:
        return partial(_require_owner, self._folder, self._owner)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(GpuanomError):  # the job's own thread reports it, from `stop_if_lost`
                self.require_held()

    def read(self) -> _Claim | None:
        # The version is read first: if the file changes in between, a write that depends on this claim fails.
        if (info := self._file.info()) is None:
            return None
        try:
            text = self._file.read()
        except FileNotFoundError:
            return None
        try:
            holder = json.loads(text)
            has_died = holder["host"] == socket.gethostname() and not psutil.pid_exists(holder["pid"])
            has_expired = time.time() - holder["renewed"] > LEASE_SECONDS
        except (ValueError, LookupError, TypeError):
            raise OutputError(f"{self._file} is damaged. Remove it if no job is writing to that folder.") from None
        return _Claim(holder.get("owner"), has_died or has_expired, version_of(info))

    def _replace(self, earlier: _Claim | None) -> bool:
        """Write this job's claim in place of `earlier`. Returns False if another job was quicker."""
        now, file = time.time(), self._file
        claim = {"owner": self._owner, "host": socket.gethostname(), "pid": os.getpid(), "renewed": now}
        # Through fsspec, other stores offer only create-if-absent. There, the next renewal finds a lost race.
        condition = {"mode": "create"} if earlier is None else {"IfMatch": earlier.version} if file.is_s3 else {}
        try:
            with file.explaining_errors("write"):
                file.fs.pipe_file(file.path, json.dumps(claim).encode(), **condition)
        except OutputError:
            # If only the reply was lost, the write has happened and its retry was refused. The file tells which.
            current = self.read()
            if (current and current.version) == (earlier and earlier.version):
                raise
            if not (current and current.owner == self._owner):
                return False
        self._renewed = now
        return True

    def _release(self) -> None:
        file, claim = self._file, self.read()
        if claim and claim.owner == self._owner:
            with file.explaining_errors("remove"):
                if file.is_s3:
                    bucket, key, _ = file.fs.split_path(file.path)
                    file.fs.call_s3("delete_object", Bucket=bucket, Key=key, IfMatch=claim.version)
                else:
                    file.fs.rm_file(file.path)


def _require_owner(folder: Location, owner: str) -> None:
    claim = _Lease(folder).read()
    if not (claim and claim.owner == owner):
        raise _lost(folder)


def _lost(folder: Location) -> OutputError:
    return OutputError(
        f"This job lost its lease on {folder}, so it stopped without publishing its results. "
        "Another job may be writing there."
    )
