"""Recognises Delta, Iceberg and Hudi tables. Their folders also hold deleted and replaced rows."""

import glob
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gpuanom.core.storage import AccessDeniedError, Location

MARKERS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}  # a subfolder of the table's root
ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?")


class Table(NamedTuple):
    format: str
    root: Location
    parts: list[str]  # the folders or globs that were asked for, relative to the root; "" is the whole table
    metadata_file: Location | None = None  # if the input names one state of an Iceberg table


def find_table(inputs: Sequence[Location], plain_folders: set[str]) -> Table | None:
    """The table that all the inputs lie in. Folders that turn out to be no table's root join `plain_folders`."""
    first = inputs[0]
    if first.is_web:
        return None
    if len(inputs) == 1 and re.search(r"\.metadata\.json(\.gz)?$", first.path):
        return Table(
            "Iceberg", replace(first, path=posixpath.dirname(posixpath.dirname(first.resolved()))), [""], first
        )
    with suppress(AccessDeniedError, PermissionError):
        if first.is_file():  # files that are named one by one are read as they are
            return None
    paths = [location.resolved() for location in inputs]
    for folder in [paths[0], *folders_above(paths[0])]:
        root = replace(first, path=folder)
        if glob.has_magic(folder) and not (first.is_local and root.is_folder()):
            continue
        if kind := table_format(root):
            is_inside = all(f"{path}/".startswith(f"{folder}/") for path in paths)
            return Table(kind, root, [path[len(folder) + 1 :] for path in paths]) if is_inside else None
        plain_folders.add(folder)
    return None


def table_format(folder: Location) -> str | None:
    """The format of the table whose root is `folder`, or None."""
    for marker, name in MARKERS.items():
        files = _names_in(folder / marker)
        if any(map(ICEBERG_METADATA.fullmatch, files) if name == "Iceberg" else files):
            return name
    return None


def _names_in(folder: Location) -> list[str]:
    """Credentials are often limited to the input's own folder, so a refusal above that folder is not an error."""
    with suppress(AccessDeniedError, PermissionError):  # a folder that cannot be looked up may still be listed
        if not folder.is_folder():
            return []
    with suppress(AccessDeniedError, PermissionError, FileNotFoundError):
        return [posixpath.basename(entry["name"].rstrip("/")) for entry in folder.children()]
    return []


def folders_above(path: str) -> Iterator[str]:
    """The folder that holds `path`, then the one that holds that folder, and so on."""
    while (parent := posixpath.dirname(path)) not in ("", path) and not parent.endswith(":"):
        yield (path := parent)
