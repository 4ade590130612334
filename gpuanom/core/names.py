"""Finding the columns that a user names."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from gpuanom.errors import InputError


def as_names(names: str | Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"Expected a name or a list of names, not {names!r}.")
    return listed


def match_name(wanted: str, names: Collection[str], asked_by: str) -> str:
    """The one of `names` that `wanted` means, in any case. With many names, pass a dict, in which a search is quick."""
    if wanted in names:
        return wanted
    names = list(names)
    matches = [name for name in names if name.casefold() == wanted.casefold()]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{asked_by} names {wanted!r}, which could be any of {', '.join(map(repr, matches))}.")
    close = difflib.get_close_matches(wanted, names, 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(names[:20])}{' ...' * (len(names) > 20)}."
    raise InputError(f"{asked_by} names the column {wanted!r}, which the input does not have. {hint}")


def matching(patterns: Sequence[str], names: Sequence[str], asked_by: str) -> list[str]:
    """The columns that these names or globs mean. One that means none is a mistake worth stopping for."""
    found: list[str] = []
    for pattern in patterns:
        is_glob = pattern.casefold() not in map(str.casefold, names) and any(c in pattern for c in "*?[")
        # Case counts in a glob if it can, so that *ID does not take "paid" with it.
        matches = [name for name in names if is_glob and fnmatchcase(name, pattern)]
        matches = matches or [name for name in names if is_glob and fnmatchcase(name.lower(), pattern.lower())]
        found += matches or [match_name(pattern, names, asked_by)]
    return list(dict.fromkeys(found))
