"""Undoing the differences between files that come from their writers, and not from their data."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.errors import InputError
from gpuanom.inputs.arrow import UTC_NAMES, is_text, stored_type
from gpuanom.sources.layout import Layout, Path, in_zone
from gpuanom.sources.schema import common_type
from gpuanom.sources.source import Needs, Piece, Source


def disputed_zones(layouts: Iterable[Layout]) -> dict[Path, list[str]]:
    """The local zones of each time column that other files have in UTC, by its case-folded path."""
    disputed = {}
    for path, kinds in _types_by_path(layouts).items():
        zones = {zone for kind in kinds if (zone := getattr(kind, "tz", None))}
        if 0 < len(local := sorted(zones - {*UTC_NAMES, "+00:00"}) or sorted(zones)[-1:]) < len(zones):
            disputed[path] = local
    return disputed


def agree_on_zones(layouts: Collection[Layout], needs: Needs, compared: Collection[str]) -> None:
    """Give times in UTC the local zone that other files have for them. DuckDB and Spark label all instants as UTC.

    `compared` are the columns that `where` compares with a local time.
    """
    zones, clocks = {}, set(map(str.casefold, needs.clocks))
    for path, local in disputed_zones(layouts).items():
        name = ".".join(path)
        is_compared = name in map(str.casefold, compared)
        if needs.is_saved and name in clocks:
            if is_compared:
                raise InputError(
                    f"Column {name!r} is in UTC in some files and in {local[0]} in others, and the model was fitted "
                    "without a named zone, so the local time in `where` is not certain. Give that time an offset, "
                    "write the files with one zone, or score them apart."
                )
        elif len(local) == 1:
            zones[path] = local[0]
        elif name in clocks or is_compared:
            raise InputError(
                f"Column {name!r} is in UTC in some files, and others have the zones {local[0]} and {local[1]}, so its "
                "local time is not certain. Write the files with one zone, or score them apart."
            )

    def in_local_zone(path: Path, field: pa.Field) -> pa.Field:
        zone = zones.get(_folded(path))
        return in_zone(field, zone) if zone and getattr(stored_type(field.type), "tz", None) else field

    for layout in layouts:
        layout.change_fields(in_local_zone)


def agree_on_field_names(layouts: Counter[Layout]) -> None:
    """Spell each field of a struct as most files do, unless some struct holds several of its spellings."""
    names: dict[Path, str] = {}
    clashes: set[Path] = set()
    for layout, _ in layouts.most_common():
        inner = [path for path, _ in layout.fields() if len(path) > 1]
        clashes |= {path for path, count in Counter(map(_folded, inner)).items() if count > 1}
        names = {_folded(path): path[-1] for path in inner} | names
    names = {path: name for path, name in names.items() if path not in clashes}
    for layout in layouts if names else ():
        layout.change_fields(lambda path, field: field.with_name(names.get(_folded(path), field.name)))


def forget_types_without_values(source: Source, row_groups: Sequence[Piece]) -> None:
    """Writers give a column without values whatever type they like, which must not turn the others into text."""
    pieces = defaultdict[Layout, list[Piece]](list)
    for piece in row_groups:
        pieces[piece.layout].append(piece)
    disputed = {
        path
        for path, kinds in _types_by_path(pieces).items()
        if len(kinds) > 1 and is_text(common_type(kinds)) and not all(map(is_text, kinds))
    }

    def without_type_if_empty(own: list[Piece], path: Path, field: pa.Field) -> pa.Field:
        is_empty = _folded(path) in disputed and all(_is_empty(source, piece, path) for piece in own)
        return pa.field(field.name, pa.null()) if is_empty else field

    for layout, own in pieces.items() if disputed else ():
        layout.change_fields(partial(without_type_if_empty, own))


def _is_empty(source: Source, piece: Piece, path: Path) -> bool:
    name, *inner = path
    for rows in source.read(piece, [name], batch_rows=1 << 16, categories=(), use_threads=False):
        column = piece.layout.plain(name, rows.columns[name])
        values = pc.struct_field(column, inner) if inner else column
        if values.is_null(nan_is_null=True).false_count:
            return False
    return True


def _types_by_path(layouts: Iterable[Layout]) -> dict[Path, set[pa.DataType]]:
    kinds = defaultdict[Path, set[pa.DataType]](set)
    for layout in layouts:
        for path, field in layout.fields():
            if field.type != pa.null():
                kinds[_folded(path)].add(stored_type(field.type))
    return kinds


def _folded(path: Path) -> Path:
    return tuple(map(str.casefold, path))
