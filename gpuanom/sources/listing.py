"""Turns files, folders, globs and URLs into a list of files."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from fsspec.utils import glob_translate
from narwhals.typing import IntoFrame

from gpuanom.core.secrets import public_url
from gpuanom.core.storage import Location, version_of
from gpuanom.errors import InputError
from gpuanom.sources.tables import Table, find_table, folders_above, table_format
from gpuanom.sources.walking import Found, Walker

type Url = str | os.PathLike[str]
type Inputs = Url | Sequence[Url] | IntoFrame
type Snapshot = dict[str, str | int]  # a table's format, its identifier, and the version that is read

_DOCUMENT = re.compile(r"(readme|license|licence|notice)(\.txt)?|.*\.(md|rst|crc)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class SourceFile:
    location: Location
    name: str  # its rows' `source_file`: the path relative to the input, without credentials
    size: int
    version: str  # changes whenever the file does
    folder: str  # the folder in `name`, after any partition folders that the input itself lies in

    @property
    def partition(self) -> dict[str, str | None]:
        return partition_of(self.folder)

    def require_unchanged(self) -> None:
        info = self.location.info()
        if info is None or (info["size"], version_of(info)) != (self.size, self.version):
            what = "changed" if info else "was removed"
            raise InputError(f"{self.location} {what} while the job was running.") from None


def partition_of(folder: str) -> dict[str, str | None]:
    """The Hive keys and values in a path such as `year=2023/month=01`."""
    pairs = (part.split("=", 1) for part in folder.split("/") if _is_partition(part))
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


@dataclass(frozen=True)
class Listing:
    files: list[SourceFile]
    skipped: dict[str, str]  # the reason for each file or folder that is not read
    inputs: list[Location]
    snapshot: Snapshot | None = None  # for a Delta or Iceberg table

    def would_read(self, folder: Location, names: Sequence[str]) -> Location | None:
        """The input that would include any of `names` below `folder`, if they existed."""
        for source in self.inputs:
            if source.fs.protocol != folder.fs.protocol:
                continue
            path = source.resolved()
            is_literal = source.fs.isdir(source.path) or source.fs.isfile(source.path)
            pattern = re.compile(re.escape(path) + "$" if is_literal else glob_translate(path))
            for name in names:
                parts = posixpath.join(folder.resolved(), name).split("/")
                if any(pattern.match("/".join(parts[:end]) or "/") for end in range(1, len(parts) + 1)):
                    return source
        return None


@dataclass(frozen=True, repr=False)
class Request:
    """The input as the user gave it. Each source looks at it in turn, and storage is listed at most once."""

    inputs: Inputs
    storage_options: Mapping[str, Any] | None = None
    may_resume: bool = True  # whether a later run must be able to tell that it has the same input
    snapshot: Snapshot | None = None  # the one that an unfinished job began with

    @cached_property
    def locations(self) -> list[Location]:
        urls: Sequence[Any] = (
            self.inputs if isinstance(self.inputs, Sequence) and not isinstance(self.inputs, str) else [self.inputs]
        )
        if not urls or not all(isinstance(url, str | os.PathLike) and os.fspath(url) for url in urls):
            raise InputError("The input must be a path, a URL, a list of them, or a data frame.")
        locations = [Location.of(url, self.storage_options) for url in urls]
        if any(location.fs != locations[0].fs for location in locations):
            raise InputError("All inputs must be on one file system.")
        return locations

    @cached_property
    def _walker(self) -> Walker:
        return Walker()

    @cached_property
    def table(self) -> Table | None:
        """The Delta, Iceberg or Hudi table that the input is, or is a part of."""
        return find_table(self.locations, self._walker.plain_folders)

    @cached_property
    def listing(self) -> Listing:
        """Every data file of the input, once, in the natural order of their names."""
        walker, first = self._walker, self.locations[0]
        bases, groups = zip(*map(walker.expand, self.locations), strict=True)
        # Of two inputs that include one path, the one that names it most directly decides whether it is read.
        found = sorted((one for group in groups for one in group), key=lambda one: (one.is_named, bool(one.info)))
        found = sorted({one.path: one for one in found}.values(), key=lambda one: natural_key(one.path))
        shown = public_url if first.is_web else str
        root = _common_folders([shown(base) for base in bases])
        names = _distinct([shown(one.path)[len("/".join(root)) :].lstrip("/") for one in found])
        reasons = _reasons_to_skip(found, names)
        _refuse_tables(first, [one for one, reason in zip(found, reasons, strict=True) if not reason], walker)
        keys_above = list(takewhile(_is_partition, reversed(root)))[::-1]
        files, skipped = [], {}
        for one, name, reason in zip(found, names, reasons, strict=True):
            if one.info and not reason:
                folder = "/".join(keys_above + name.split("/")[:-1])
                location = Location(first.fs, one.path)
                files.append(SourceFile(location, name, one.info["size"], version_of(one.info), folder))
            else:
                skipped[name] = reason
        if not files:
            inputs = ", ".join(map(str, self.locations))
            raise InputError(f"No data in {inputs}: {len(skipped)} files, none with rows.")
        return Listing(files, skipped, self.locations)


def _is_partition(folder_name: str) -> bool:
    return "=" in folder_name[1:]


def _common_folders(paths: list[str]) -> list[str]:
    """The leading parts that all the paths share. `posixpath.commonpath` would drop a slash from `https://`."""
    levels = zip(*(path.rstrip("/").split("/") for path in paths), strict=False)
    return [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]


def _distinct(names: list[str]) -> list[str]:
    """Web addresses that differ only in their queries have the same name, so the later ones are numbered."""
    seen, distinct = Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def _reasons_to_skip(found: list[Found], names: list[str]) -> list[str]:
    """For each file, why it is not read, or an empty text if it is."""
    reasons = [_reason_to_skip(one) for one in found]
    readers: dict[str, int] = {}
    # A file that has several names is read under its own name if that is listed, and otherwise under the first.
    for index in sorted(range(len(found)), key=lambda at: not found[at].real_path.endswith(f"/{names[at]}")):
        if not reasons[index] and (reader := readers.setdefault(found[index].real_path, index)) != index:
            reasons[index] = f"the same file as {names[reader]}"
    return reasons


def _reason_to_skip(found: Found) -> str:
    if found.info is None:
        return "its name starts with _ or ."
    if found.info["size"] == 0:
        return "empty"
    return "not data" if not found.is_named and _DOCUMENT.fullmatch(posixpath.basename(found.path)) else ""


def _refuse_tables(storage: Location, found: list[Found], walker: Walker) -> None:
    """Stop if a folder or a glob has reached into a table. Files that the user named are trusted to be live."""
    one_per_folder = {posixpath.dirname(one.real_path): one.real_path for one in found if not one.is_named}
    folders = {folder for path in one_per_folder.values() for folder in folders_above(path)}
    for path in [] if storage.is_web else sorted(folders - walker.plain_folders):
        if kind := table_format(root := replace(storage, path=path)):
            is_read = kind != "Hudi"
            raise InputError(
                f"The input reaches into the {kind} table {root}, whose folders also hold deleted and replaced rows. "
                + ("Pass that table as the only input." if is_read else "Pass the list of its current files instead.")
            )


def natural_key(path: str) -> tuple[list[int | str], str]:
    """A sort key that puts part.2 before part.10."""
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"([0-9]+)", path))], path
