"""Paths and URLs, through fsspec, and writes that are whole or absent."""

import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuanom.core.threads import parallel_map
from gpuanom.errors import InputError

TEMPORARY_SUFFIX = ".gpuanom-tmp"


@dataclass(frozen=True, slots=True)
class Location:
    """A path on a file system. It pickles, so a worker reaches storage just as the client does."""

    fs: Any
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> Self:
        if not os.fspath(url):  # as from an unset shell variable; fsspec would take it for the current folder
            raise InputError("A path is empty.")
        try:
            # Cached listings would hide files that were written since.
            options = {"use_listings_cache": False} | (storage_options or {})
            return cls(*fsspec.core.url_to_fs(os.fspath(url), **options))
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {url}: {error}") from error

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def resolved(self) -> str:
        """The path with links followed."""
        return os.path.realpath(self.path) if self.is_local else self.path.rstrip("/")

    def exists(self) -> bool:
        return bool(self.fs.exists(self.path))

    def read(self) -> bytes:
        return bytes(self.fs.cat_file(self.path))

    def remove(self) -> None:
        """Remove the file or folder, if there is one. Unlike `fs.rm`, this never takes the path for a glob."""
        with suppress(FileNotFoundError):
            if self.is_local:
                (shutil.rmtree if os.path.isdir(self.path) else os.unlink)(self.path)
            else:
                parallel_map(self.fs.rm_file, self.fs.find(self.path))

    def write(self, data: bytes, durable: bool = True) -> None:
        with self.replacing(durable) as target:
            if isinstance(target, str):
                self.fs.pipe_file(target, data)
            else:
                target.write(data)

    @contextmanager
    def replacing(self, durable: bool = True) -> Iterator[Any]:
        """A local path or a remote file to write to. It takes this location only if the block ends well."""
        if not self.is_local:
            remote = self.fs.open(self.path, "wb", autocommit=False)
            try:
                yield remote
                remote.close()
            except BaseException:
                remote.discard()
                raise
            remote.commit()
            return
        folder = os.path.dirname(self.path)
        os.makedirs(folder, exist_ok=True)
        temporary = os.path.join(folder, f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
        try:
            yield temporary
            if durable:
                with open(temporary, "rb") as written:
                    os.fsync(written.fileno())
            os.replace(temporary, self.path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
