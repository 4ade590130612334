"""Naming the folders below scores/, so that pandas, Polars, DuckDB and Dask all read back what was written.

The folders mirror the input's. But readers skip some names, and turn a `key=value` name into a column, each by its own
rules. So a partition key stays in the folder names only if those rules agree. Any other key is stored as a column.
"""

import re
from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote, unquote

from gpuanom.jobs.writing import output_names
from gpuanom.sources.dataset import Dataset

_PLAIN_KEY = re.compile(r"(?!input_)[^\W\d_]\w*", re.IGNORECASE)
_PLAIN_VALUE = re.compile(r"[\w .-]+")
_READ_AS_MISSING = re.compile(r"null|__HIVE_DEFAULT_PARTITION__|", re.IGNORECASE)
# One such value makes every reader keep all of the key's values as text.
_WORD = re.compile(r"(?!(true|false|nan|inf|infinity|epoch)\s*$)[^\W\d_]", re.IGNORECASE)
# Whole numbers, two-digit calendar numbers, dates, months and booleans keep their meaning in every reader.
_TYPED_VALUES = [r"0|-?[1-9][0-9]{0,17}", r"[0-9]{2}", r"[0-9]{4}-[0-9]{2}(-[0-9]{2})?", "true|false"]
_SPECIAL_IN_A_NAME = re.compile(r"[^\w .-]|\.(?=parquet$)")


def output_folders(dataset: Dataset) -> dict[str, str]:
    """Map each input folder that is read to its folder below scores/. Several may share one."""
    keys = _folder_keys(dataset)

    def safe(name: str) -> str:
        is_key = "=" in name and name.partition("=")[0] in keys
        return name if is_key else _SPECIAL_IN_A_NAME.sub("-", name).lstrip("_.")

    return {folder: "/".join(filter(None, map(safe, folder.split("/")))) for folder in _input_folders(dataset)}


def stored_columns(dataset: Dataset, kept: Sequence[str]) -> list[str]:
    """The input columns that score files hold: those in `kept` and the partition keys, unless a folder names them."""
    keys = {unquote(key).casefold() for folder in _input_folders(dataset) for key, _ in _keys_and_values(folder)}
    in_folders = {key.casefold() for key in _folder_keys(dataset)}
    names = dict.fromkeys([*kept, *(name for name in dataset.columns if name.casefold() in keys)])
    return [name for name in names if name.casefold() not in in_folders]


def _input_folders(dataset: Dataset) -> set[str]:
    return {piece.file.folder for piece in dataset.row_groups}


def _keys_and_values(folder: str) -> list[list[str]]:
    return [name.split("=", 1) for name in folder.split("/") if "=" in name[1:]]


def _folder_keys(dataset: Dataset) -> set[str]:
    """The partition keys that may stay in folder names. Each is in every path exactly once, in the same order."""
    paths = [_keys_and_values(folder) for folder in _input_folders(dataset)]
    columns = Counter(name.casefold() for name in dataset.columns)
    keys = set()
    for key, _ in paths[0]:
        found = [[value for name, value in path if name.casefold() == key.casefold()] for path in paths]
        is_plain = _PLAIN_KEY.fullmatch(key) and output_names([key]) == [key] and columns[key.casefold()] == 1
        is_plain = is_plain and key.casefold() not in dataset.overridden_keys
        if is_plain and all(len(values) == 1 for values in found) and _readers_agree({value for (value,) in found}):
            keys.add(key)
    orders = {tuple(key for key, _ in path if key in keys) for path in paths}
    return keys if len(orders) == 1 else set()


def _readers_agree(values: set[str]) -> bool:
    if any(all(re.fullmatch(pattern, value) for value in values) for pattern in _TYPED_VALUES):
        return True
    are_plain = all(_PLAIN_VALUE.fullmatch(value) or quote(unquote(value), safe="") == value for value in values)
    return are_plain and not any(map(_READ_AS_MISSING.fullmatch, values)) and any(map(_WORD.match, values))
