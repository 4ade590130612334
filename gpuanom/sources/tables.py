"""Recognises Delta, Iceberg and Hudi tables. Their folders also hold deleted and replaced rows."""

import posixpath
import re
from collections.abc import Iterator

from gpuanom.core.storage import Location
from gpuanom.errors import InputError

MARKERS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}  # a subfolder of the table's root
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?")


def table_format(folder: Location) -> str | None:
    """The format of the table whose root is `folder`, or None."""
    for marker, name in MARKERS.items():
        try:
            if name != "Iceberg":
                if (folder / marker).is_folder():
                    return name
            elif any(_ICEBERG_METADATA.fullmatch(posixpath.basename(e["name"])) for e in (folder / marker).children()):
                return name
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        except InputError as error:
            # Credentials are often limited to the input's own folder, which must stay readable with them.
            if not isinstance(error.__context__, PermissionError):
                raise
    return None


def folders_above(path: str) -> Iterator[str]:
    """The folder that holds `path`, then the one that holds that folder, and so on."""
    while (parent := posixpath.dirname(path)) not in ("", path) and not parent.endswith(":"):
        yield (path := parent)
