"""Paths and URLs, through fsspec: writes that are whole or absent, and errors that name their cause."""

import errno
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuanom.core.secrets import has_login, public_url, without_secrets
from gpuanom.core.threads import parallel_map
from gpuanom.errors import GpuanomError, InputError, OutputError

TEMPORARY_SUFFIX = ".gpuanom-tmp"
_VERSION_KEYS = "ETag", "etag", "mtime", "LastModified", "last_modified", "created"

type Info = dict[str, Any]  # fsspec's description of a file or folder: "name", "type", "size" and more


class AccessDeniedError(InputError):
    """Remote storage refused to read or list a location."""


def version_of(info: Info) -> str:
    """A text that changes whenever the file does."""
    version = next((info[key] for key in _VERSION_KEYS if key in info), "")
    # Some file systems give a time as a number in a listing, and as a datetime for one file.
    return str(version.timestamp() if isinstance(version, datetime) else version)


@dataclass(frozen=True, slots=True, repr=False)
class Location:
    """A path on a file system. It can be pickled, so a worker reaches storage just as the client does.

    `path` may hold credentials, so show `str(location)`, which never does. On remote storage, the methods raise
    `FileNotFoundError` for a missing file, and `InputError` or `OutputError` for any other failure. Direct calls to
    `fs` get the same treatment inside `explaining_errors`.
    """

    fs: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Self:
        url = os.fspath(url)
        if not url:  # as from an unset shell variable; fsspec would take it for the current folder
            raise InputError("A path is empty.")
        if re.match("https?:/[^/]", url):  # as after passing through pathlib
            raise InputError(f"{public_url(url.replace(':/', '://', 1))} was given with one slash. Pass it as text.")
        if url.startswith(("s3://", "s3a://", "gs://", "gcs://")) and has_login(url):
            raise InputError(
                f"{public_url(url)} cannot take credentials in its URL. "
                "Put them in the environment or in `storage_options`."
            )
        if not isinstance(storage_options or {}, Mapping):
            raise InputError(f"`storage_options` must be a dict, not {type(storage_options).__name__}.")
        # Cached listings would hide files that were written since.
        options = {"use_listings_cache": False, **(storage_options or {})}
        try:
            return cls(*fsspec.core.url_to_fs(url, **options))
        except Exception as error:  # some file systems connect at once, and each has errors of its own
            raise InputError(f"Cannot open {public_url(url)}: {_cause(error, url, options)}") from None

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else public_url(self.fs.unstrip_protocol(self.path))

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_web(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def is_s3(self) -> bool:
        return "s3" in self.fs.protocol

    @contextmanager
    def explaining_errors(self, action: Literal["read", "list", "write", "remove"]) -> Iterator[None]:
        """Turn a remote file system's errors into ours. The original is dropped, because it may quote credentials."""
        try:
            yield
        except (GpuanomError, MemoryError):
            raise
        except Exception as error:
            if self.is_local:
                raise
            ours = self._translated(error, action)
            try:
                raise ours from None
            finally:
                ours.__context__ = None  # Dask would pickle it, and that can fail

    def _translated(self, error: BaseException, action: str) -> Exception:
        if self.is_web and isinstance(error, FileNotFoundError):
            error = error.__cause__ or error  # fsspec reports every failed web request as a missing file
        if action != "write" and (isinstance(error, FileNotFoundError) or getattr(error, "status", None) == 404):
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        kind = OutputError if action in ("write", "remove") else AccessDeniedError if _is_denial(error) else InputError
        return kind(f"Cannot {action} {self}: {self.explain(error)}")

    def explain(self, error: BaseException) -> str:
        """The cause of an error at this location, on one line and without credentials."""
        return _cause(error, self.path, self.fs.storage_options)

    def resolved(self) -> str:
        """The path with links followed."""
        return os.path.realpath(self.path) if self.is_local else self.path.rstrip("/")

    def info(self) -> Info | None:
        """None if nothing is there. Unlike `fs.exists` and `fs.isfile`, this does not hide a failure as "absent"."""
        with suppress(FileNotFoundError, NotADirectoryError), self.explaining_errors("read"):
            return dict(self.fs.info(self.path))
        return None

    def exists(self) -> bool:
        return self.info() is not None

    def is_file(self) -> bool:
        return (info := self.info()) is not None and info["type"] == "file"

    def is_folder(self) -> bool:
        return (info := self.info()) is not None and info["type"] == "directory"

    def size(self) -> int:
        with self.explaining_errors("read"):
            return int(self.fs.size(self.path))

    def children(self) -> list[Info]:
        """The files and folders directly in this folder."""
        with self.explaining_errors("list"):
            entries = self.fs.ls(self.path, detail=True)
        return [entry for entry in entries if entry["name"].rstrip("/") != self.path.rstrip("/")]

    def files_below(self) -> dict[str, Info]:
        """The files at any depth, by their path relative to this folder. A file gives itself, under the name ""."""
        with self.explaining_errors("list"):
            found = self.fs.find(self.path, detail=True)
        start = len(self.path.rstrip("/")) + 1
        return {path[start:]: info for path, info in found.items() if not path.endswith("/")}

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self.explaining_errors("read"):
            return bytes(self.fs.cat_file(self.path, start=start, end=stop))

    def remove(self) -> None:
        """Remove the file or folder, if there is one. Unlike `fs.rm`, this never takes the path for a glob."""
        with suppress(FileNotFoundError), self.explaining_errors("remove"):
            if self.is_local:
                (shutil.rmtree if os.path.isdir(self.path) else os.unlink)(self.path)
            else:
                parallel_map(self.fs.rm_file, self.fs.find(self.path))

    def write(self, data: bytes, durable: bool = True) -> None:
        with self.replacing(durable) as target:
            write_bytes(data, target)

    @contextmanager
    def replacing(self, durable: bool = True, only_new: bool = False) -> Iterator[Any]:
        """A local path or a remote file to write to. It replaces this location only if the block succeeds.

        With `only_new`, S3 refuses the upload if the object exists by then.
        """
        if not self.is_local:
            with self._uploading("xb" if only_new and self.is_s3 else "wb") as remote:
                yield remote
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

    @contextmanager
    def _uploading(self, mode: str) -> Iterator[fsspec.spec.AbstractBufferedFile]:
        with self.explaining_errors("write"):
            remote = self.fs.open(self.path, mode, autocommit=False)
        # A large file is uploaded while the caller writes it. The caller's own errors must pass unchanged.
        remote.write = self.explaining_errors("write")(remote.write)
        try:
            yield remote
            with self.explaining_errors("write"):
                remote.close()
                remote.commit()
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                remote.discard()
                remote.closed = True
            raise
        finally:
            del remote.write  # a reference cycle would keep the file's buffer in memory


def write_bytes(data: bytes, target: Any) -> None:
    """Write to what `Location.replacing` gave."""
    with open(target, "wb") if isinstance(target, str) else nullcontext(target) as file:
        file.write(data)


def _cause(error: BaseException, url: str, options: Mapping[str, Any]) -> str:
    text = without_secrets(getattr(error, "strerror", None) or str(error) or type(error).__name__, url, options)
    text = " ".join(text.split()).rstrip(".")
    if isinstance(error, TypeError) and (unknown := re.search(r"unexpected keyword argument ('\w+')", text)):
        return f"`storage_options` has the option {unknown[1]}, which this file system does not know."
    if _is_denial(error):
        return f"access is denied ({text}). Check the permissions and any credentials."
    return f"{text}."


def _is_denial(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
