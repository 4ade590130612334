"""From files, folders, globs and URLs to a list of files."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import unquote

from fsspec.utils import glob_translate

from gpuanom.core.storage import Location
from gpuanom.errors import InputError

Url: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = Url | Sequence[Url]

_DOCUMENT = re.compile(r"(readme|license|licence|notice)(\.txt)?|.*\.(md|rst|crc)", re.IGNORECASE)
_TABLE_FORMAT = re.compile(r"(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)|(?P<Iceberg>metadata/[^/]*\.metadata\.json$)")
_VERSION_KEYS = "ETag", "etag", "mtime", "LastModified", "last_modified", "created"


@dataclass(frozen=True, slots=True)
class SourceFile:
    location: Location
    name: str  # relative to the input
    size: int
    version: str  # changes whenever the file does

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name)

    @property
    def partition(self) -> dict[str, str | None]:
        return partition_of(self.folder)


def partition_of(folder: str) -> dict[str, str | None]:
    """The Hive keys in the names of a folder and those above it."""
    pairs = (part.split("=", 1) for part in folder.split("/") if "=" in part[1:])
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


@dataclass(frozen=True)
class Listing:
    files: list[SourceFile]
    skipped: dict[str, str]  # name: why
    inputs: list[Location]

    def would_read(self, folder: Location, names: Sequence[str]) -> Location | None:
        """The input that would take in any of `names` below `folder`, if they existed."""
        for source in self.inputs:
            if source.fs.protocol != folder.fs.protocol:
                continue
            path = source.resolved()
            pattern = re.compile(re.escape(path) + "$" if source.exists() else glob_translate(path))
            for name in names:
                parts = posixpath.join(folder.resolved(), name).split("/")
                if any(pattern.match("/".join(parts[:end]) or "/") for end in range(1, len(parts) + 1)):
                    return source
        return None


def version_of(info: dict[str, Any]) -> str:
    return str(next((info[key] for key in _VERSION_KEYS if key in info), ""))


def list_files(inputs: Inputs, storage_options: dict[str, Any] | None = None) -> Listing:
    """Every data file under `inputs`, once, in natural order of their names."""
    urls = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not urls or not all(isinstance(url, str | os.PathLike) and os.fspath(url) for url in urls):
        raise InputError("The input must be the path or URL of Parquet data, or a list of them.")
    sources = [Location.of(url, storage_options) for url in urls]
    if len({type(source.fs) for source in sources}) > 1:
        raise InputError("All inputs must be on one file system.")
    found: dict[str, tuple[dict[str, Any], str]] = {}
    bases = []
    for source in sources:
        try:
            base, entries = _expand(source)
            found |= {info["name"]: (info, below) for info, below in entries}
        except OSError as error:
            raise InputError(f"Cannot list {source}: {error}") from error
        bases.append(base)
    root = posixpath.commonpath(bases).rstrip("/")
    files, skipped = [], {}
    for path in sorted(found, key=_natural):
        (info, below), name = found[path], path[len(root) :].lstrip("/")
        if reason := _reason_to_skip(below, info["size"], path):
            skipped[name] = reason
        else:
            files.append(SourceFile(Location(sources[0].fs, path), name, info["size"], version_of(info)))
    if not files:
        raise InputError(f"No Parquet data in {', '.join(map(str, sources))}: {len(skipped)} files, none with rows.")
    return Listing(files, skipped, sources)


def _expand(source: Location) -> tuple[str, list[tuple[dict[str, Any], str]]]:
    """The folder that names are relative to; and each file, with the part of its path that the user did not name."""
    fs, path = source.fs, source.path.rstrip("/") or "/"
    if fs.isfile(path):
        return posixpath.dirname(path), [(fs.info(path) | {"name": path}, "")]
    if fs.isdir(path):
        base, tops = path, {path: {"type": "directory"}}
    elif glob.has_magic(path) and (tops := fs.glob(path, detail=True)):
        base = posixpath.dirname(re.split(r"[*?\[]", path)[0])
    else:
        raise InputError(f"{source} does not exist" + (" and matches nothing." if glob.has_magic(path) else "."))
    entries = (entry for top, info in tops.items() for entry in _files_below(fs, info | {"name": top}, ()))
    return base, [(info, info["name"][len(base) :].lstrip("/")) for info in entries]


def _files_below(fs: Any, info: dict[str, Any], parents: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Follows links, and raises on a folder that it cannot read: either would otherwise drop rows unseen."""
    path = info["name"]
    if info.get("islink"):
        info = fs.info(path) | {"name": path}
    if info["type"] != "directory":
        yield info
    elif (real := Location(fs, path).resolved()) not in parents:
        options = {"on_error": "raise"} if Location(fs, path).is_local else {}
        for name, entry in fs.find(path, detail=True, **options).items():
            if name.rstrip("/") != path:
                yield from _files_below(fs, entry | {"name": name}, (*parents, real))


def _reason_to_skip(below: str, size: int, path: str) -> str | None:
    parts = below.split("/")
    if marker := _TABLE_FORMAT.search(below):
        raise InputError(
            f"{path} marks a {marker.lastgroup} table, whose folder also holds deleted and replaced rows. "
            "Pass the files of the current snapshot instead."
        )
    if any(part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in parts):
        return "its name or folder starts with _ or ."
    return "empty" if not size else "not data" if _DOCUMENT.fullmatch(parts[-1]) else None


def _natural(path: str) -> tuple[list[Any], str]:
    """Puts part.2 before part.10."""
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"([0-9]+)", path))], path
