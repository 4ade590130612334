"""One job at a time in an output folder."""

import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil

from gpuanom.core.storage import Location
from gpuanom.errors import OutputError

LOCK_NAME = ".gpuanom.lock"
LEASE_SECONDS = 120


def locked(folder: Location) -> AbstractContextManager[None]:
    return _file_lock(folder) if folder.is_local else _lease(folder)


@contextmanager
def _file_lock(folder: Location) -> Iterator[None]:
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
            yield
        finally:
            os.unlink(path)
            if is_new and not os.listdir(folder.path):
                os.rmdir(folder.path)


@contextmanager
def _lease(folder: Location) -> Iterator[None]:
    """Object stores have no locks, only create-if-absent. The holder renews its claim, so a dead one's runs out."""
    lease, host, released = folder / LOCK_NAME, socket.gethostname(), threading.Event()

    def claim(mode: str) -> None:
        holder = {"host": host, "pid": os.getpid(), "renewed": time.time()}
        lease.fs.pipe_file(lease.path, json.dumps(holder).encode(), mode=mode)

    def keep_renewing() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with suppress(OSError):
                claim("overwrite")

    with suppress(FileNotFoundError):
        other = json.loads(lease.read())
        if time.time() - other["renewed"] > LEASE_SECONDS or (
            other["host"] == host and not psutil.pid_exists(other["pid"])
        ):
            lease.fs.rm_file(lease.path)
    try:
        claim("create")
    except FileExistsError:
        raise OutputError(
            f"Another gpuanom job is writing to {folder}. If it has died, its claim runs out within {LEASE_SECONDS} s."
        ) from None
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        lease.fs.rm_file(lease.path)
