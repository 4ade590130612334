"""Recognises Delta, Iceberg and Hudi tables. Their folders also hold deleted and replaced rows."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress

from gpuanom.core.storage import AccessDeniedError, Location

MARKERS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}  # a subfolder of the table's root
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?")


def table_format(folder: Location) -> str | None:
    """The format of the table whose root is `folder`, or None."""
    for marker, name in MARKERS.items():
        files = _names_in(folder / marker)
        if any(map(_ICEBERG_METADATA.fullmatch, files) if name == "Iceberg" else files):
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
