"""Finds the files in a folder or under a glob.

fsspec's own `walk` and `glob` ignore a subfolder that cannot be listed, which would drop its rows unnoticed.
"""

import glob
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from fsspec.utils import glob_translate

from gpuanom.core.storage import AccessDeniedError, Info, Location
from gpuanom.errors import InputError
from gpuanom.sources.tables import MARKERS

_FLAT_PROTOCOLS = {"s3", "gs", "abfs"}  # these list a whole tree in one series of requests


class Found(NamedTuple):
    path: str
    real_path: str  # with links followed
    info: Info | None  # None for a hidden file or folder
    is_named: bool = False  # whether the user named this very file


class Walker:
    """Expands inputs on one file system."""

    def __init__(self) -> None:
        self.plain_folders: set[str] = set()  # the real paths of folders that were seen not to be a table's root
        self._prefetched: dict[str, dict[str, Info]] = {}

    def expand(self, source: Location) -> tuple[str, list[Found]]:
        """The folder that the files' names are relative to, and the files."""
        source = replace(source, path=source.path.rstrip("/") or "/")
        try:
            info, refusal = source.info(), None
        except AccessDeniedError as error:
            # Credentials that may list only some folders are refused a look-up of any name that is not a file.
            if source.is_web:
                raise
            info, refusal = None, error
        except OSError as error:
            raise _cannot_list(source, error) from None
        if info and info["type"] != "directory":
            base = posixpath.dirname(str(source) if source.is_web else source.path)
            return base, [Found(source.path, source.resolved(), info, is_named=True)]
        is_glob = not info and glob.has_magic(str(source))
        base = posixpath.dirname(re.split(r"[*?\[]", source.path)[0]) if is_glob else source.path
        pattern, top = source.path[len(base) :].strip("/"), replace(source, path=base)
        found = []
        if info or refusal or (is_glob and (not source.is_local or top.is_folder())):
            found = list(self._walk(top, (top.resolved(),), "", Pattern(pattern)))
        if not (info or found):
            raise refusal or InputError(f"{source} does not exist" + (" and matches nothing." if is_glob else "."))
        return base, found

    def _walk(self, folder: Location, real_paths: tuple[str, ...], below: str, pattern: "Pattern") -> Iterator[Found]:
        """`real_paths` are those of the folders that led here, and end with this folder's own."""
        entries = self._list(folder, is_wanted_whole=len(real_paths) > len(pattern.steps), is_top=not below)
        names = [posixpath.basename(entry["name"].rstrip("/")) for entry in entries]
        if MARKERS.keys().isdisjoint(names):
            self.plain_folders.add(real_paths[-1])
        for name, info in zip(names, entries, strict=True):
            if not pattern.allows(len(real_paths) - 1, name):
                continue
            path, real_path = posixpath.join(folder.path, name), posixpath.join(real_paths[-1], name)
            if name[0] == "." or (name[0] == "_" and "=" not in name):
                is_folder = info["type"] == "directory"
                if is_folder or pattern.matches(below + name):
                    yield Found(path + "/" * is_folder, real_path, None)
                continue
            if info["type"] == "file" and not folder.is_local:
                path = real_path = info["name"]  # an object's key may hold a double slash
            if info.get("islink") or (info["type"] == "file" and info["size"] is None):
                real_path, info = (folder / name).resolved(), _target(folder / name)
            if info["type"] != "directory":
                if pattern.matches(below + name):
                    yield Found(path, real_path, info)
            elif real_path not in real_paths:  # otherwise a link leads back to where we came from
                yield from self._walk(folder / name, (*real_paths, real_path), f"{below}{name}/", pattern)

    def _list(self, folder: Location, is_wanted_whole: bool, is_top: bool) -> list[Info]:
        protocols = [folder.fs.protocol] if isinstance(folder.fs.protocol, str) else folder.fs.protocol
        try:
            if folder.path not in self._prefetched:
                if not (is_wanted_whole and _FLAT_PROTOCOLS.intersection(protocols)):
                    return folder.children()
                self._prefetch(folder)
        except OSError as error:
            if is_top and isinstance(error, FileNotFoundError):
                return []
            raise _cannot_list(folder, error) from None
        return list(self._prefetched.pop(folder.path, {}).values())

    def _prefetch(self, folder: Location) -> None:
        for name, info in folder.files_below().items():
            parent = folder.path
            *subfolders, last = name.split("/")
            for subfolder in filter(None, subfolders):
                entry = {"name": subfolder, "type": "directory"}
                self._prefetched.setdefault(parent, {})[f"{subfolder}/"] = entry
                parent = posixpath.join(parent, subfolder)
            if last:
                self._prefetched.setdefault(parent, {})[name] = info


class Pattern:
    """A glob, relative to the folder where the walk starts. A folder that matches is taken whole."""

    def __init__(self, text: str) -> None:
        try:
            self._whole = re.compile(glob_translate(text or "**"))
        except ValueError as error:
            raise InputError(f"Cannot use the glob {text!r}. {error}.") from None
        parts = text.split("/") if text else []
        self.steps = [re.compile(glob_translate(part)) for part in takewhile(lambda part: part != "**", parts)]

    def allows(self, depth: int, name: str) -> bool:
        """Whether a match could have `name` at this depth. Folders that cannot match are never listed."""
        return depth >= len(self.steps) or bool(self.steps[depth].match(name))

    def matches(self, path: str) -> bool:
        return bool(path and (self._whole.match(path) or self.matches(posixpath.dirname(path))))


def _target(link: Location) -> Info:
    try:
        info = link.info()
    except OSError as error:
        raise _cannot_list(link, error) from None
    if info is None:
        raise InputError(f"{link} is a link to something that does not exist. Fix the link, or remove it.")
    return info


def _cannot_list(location: Location, error: OSError) -> InputError:
    return InputError(f"Cannot list {location}: {location.explain(error)}")
