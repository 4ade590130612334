"""Stopping a job before it starts, if some file does not hold what the model needs."""

from collections.abc import Sequence

import pyarrow as pa

from gpuanom.core.stopping import stoppable
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_moment, is_number, is_text
from gpuanom.model.columns import Columns
from gpuanom.model.fields import Field, as_numbers, leaves, read_fields
from gpuanom.model.fitted_types import FittedTypes
from gpuanom.model.spellings import spellings_in
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset, Piece, partition_value
from gpuanom.sources.reading import Reader

REMEDY = "Fix the file, or leave the column out with `exclude` and fit again."


def require_spelled_folders(dataset: Dataset, columns: Columns) -> None:
    for spellings in spellings_in(columns.schema):
        column = dataset.columns[dataset.match(spellings.label.path[0], "The model")]
        if column.is_partition and is_text(column.type):
            files = {own.file.folder: own.file for own in dataset.row_groups if column.name not in own.layout.spelling}
            names = [partition_value(file, column) for file in files.values()]
            spellings.require_kept_in_folders(pa.array(names, column.type))


@stoppable
def require_spelled_files(dataset: Dataset, saved: TableModel) -> None:
    """A CSV file has no types, so a number in place of a saved model's text arrives as text."""
    for spellings in () if dataset.source.stores_types else spellings_in(saved.columns.schema):
        reader = Reader.of(dataset, [dataset.match(spellings.label.path[0], "The model")])
        for piece in dataset.row_groups if is_text(saved.columns.schema.field(spellings.label.path[0]).type) else ():
            spellings.require_kept_in_file((own.features[0] for own in reader.batches([piece])), piece.file.location)


def require_present(dataset: Dataset, fields: Sequence[Field]) -> None:
    paths = [(dataset.match(name, "The model"), *inner) for name, *inner in dict.fromkeys(own.path for own in fields)]
    for layout, piece in {piece.layout: piece for piece in reversed(dataset.row_groups)}.items():
        for path in paths:
            if layout.type_of(*path) is None and not dataset.columns[path[0]].is_partition:
                raise InputError(f"{piece.file.location} has no column {'.'.join(path)!r}. {REMEDY}")


def require_numbers(dataset: Dataset, columns: Columns) -> None:
    """Where a file stores a number feature in another type, read it now, so that a job stops before it starts."""
    layouts = {piece.layout for piece in dataset.row_groups}
    booleans = {field.path for field, kind in leaves(columns.schema) if kind == pa.bool_()}
    for field in columns.numbers:
        if field.position or field.name in columns.from_text:
            continue
        name, inner = dataset.match(field.path[0], "The model"), field.path[1:]
        kinds = {layout: layout.type_of(name, *inner) or dataset.columns[name].type for layout in layouts}
        takes_times = not any(is_number(kind) for kind in kinds.values() if kind != pa.null())
        doubtful = {own for own, kind in kinds.items() if not (is_number(kind) or (takes_times and is_moment(kind)))}
        spelled = Field(".".join((name, *inner)), (name, *inner))
        for piece in dataset.row_groups if doubtful else ():
            if piece.layout in doubtful:
                _require_numbers_in(dataset, piece, spelled, field.path in booleans)


@stoppable
def _require_numbers_in(dataset: Dataset, piece: Piece, field: Field, was_boolean: bool) -> None:
    name = field.name
    fitted = FittedTypes({field.path: pa.field(name, pa.bool_())} if was_boolean else {})
    reader = Reader.of(dataset, field.path[:1], filtered=False)
    for batch in reader.batches([piece]):
        (values,) = read_fields(fitted.applied(reader.chunk(batch)), [field])
        try:
            if is_moment(values.type) and values.null_count < len(values):
                raise InputError(f"Column {name!r} holds {values.type}, where other files hold numbers.")
            as_numbers(values, name, allow_other_text=False)
        except InputError as error:
            raise InputError(f"{piece.file.location}: {error} {REMEDY}") from error
