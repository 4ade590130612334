"""Where a dataset meets a model: choosing its columns for a new model, or finding those of a saved one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import pyarrow as pa

from gpuanom.core.names import as_names, matching
from gpuanom.core.stopping import stoppable
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_number, is_text
from gpuanom.jobs.executors.threads import Executor
from gpuanom.jobs.requirements import REMEDY, require_numbers, require_present, require_spelled_folders
from gpuanom.jobs.sample import sample_rows
from gpuanom.model.clocks import is_offset
from gpuanom.model.columns import Columns
from gpuanom.model.fields import Field, columns_of, leaves
from gpuanom.model.group_keys import TIME_KEY, GroupKey
from gpuanom.model.options import FitOptions
from gpuanom.model.roles import HEAD_ROWS, Choice, is_scored
from gpuanom.model.spellings import spellings_in
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset
from gpuanom.sources.reading import Reader
from gpuanom.sources.source import Needs


@dataclass(frozen=True)
class Sample:
    """Rows to fit on, and what they showed about the columns."""

    chunks: list[pa.RecordBatch]
    carried: pa.Table
    columns: Columns
    roles: dict[str, str]
    group_keys: tuple[GroupKey, ...]


def schema_of(dataset: Dataset) -> pa.Schema:
    return pa.schema({name: column.type for name, column in dataset.columns.items()})


def read_sample(
    dataset: Dataset,
    options: FitOptions,
    executor: Executor,
    size_for: Callable[[int], int | None] | None = None,
    carried: Sequence[str] = (),
) -> Sample:
    """Choose the columns and sample them. `size_for` gives the number of rows from the number of features."""
    choice = Choice(schema_of(dataset), _set_aside(dataset), options, partial(_read_head, dataset))
    categorical = matching(
        as_names(options.categorical) or (), list(dict.fromkeys([*dataset.columns, *choice.roles])), "`categorical`"
    )
    scored = [name for name, role in choice.roles.items() if is_scored(role) and name not in categorical]
    dataset.require_clear(scored, "Fix the file, or name the column in `exclude` or `categorical`.")
    sample = None
    if choice.width:
        reader, size = Reader.of(dataset, choice.inputs, carried), (size_for or options.sample_size)(choice.width)
        chunks, table, files = sample_rows(dataset, reader, size, options.seed, executor)
        columns, typed = choice.settle(chunks, files)
        for spellings, chunk in product(spellings_in(columns.schema), typed):
            spellings.require_kept(chunk)
        sample = Sample(typed, table, columns, choice.roles, choice.keys)
    if sample and sample.columns.features:
        require_numbers(dataset, sample.columns)
        return sample
    if choice.lists:  # such as embeddings, which are scored when there is nothing else
        return read_sample(dataset, replace(options, columns=choice.lists), executor, size_for, carried)
    reasons = "; ".join(f"{name}: {role}" for name, role in list(choice.roles.items())[:12])
    raise InputError(f"{dataset.listing.inputs[0]} has no column to score ({reasons}). Name some with `columns`.")


def find_columns(dataset: Dataset, model: TableModel) -> tuple[list[str], dict[str, str]]:
    """The dataset's spellings of `model.inputs`, and the role of each of its columns."""
    inputs = [dataset.match(name, "The model") for name in model.inputs]
    require_present(dataset, model.input_fields)
    dataset.require_clear([dataset.match(own.path[0], "The model") for own in model.columns.numbers], REMEDY)
    require_numbers(dataset, model.columns)
    require_spelled_folders(dataset, model.columns)
    folded = {name.casefold(): role for name, role in model.roles.items()}
    names = [field.name for field, _ in leaves(schema_of(dataset))]
    return inputs, {name: model.roles.get(name) or folded.get(name.casefold(), "not in the model") for name in names}


def needs_of(model: TableModel | FitOptions) -> Needs:
    """What a saved model, or one that will be fitted with these options, needs of a source."""
    if isinstance(model, FitOptions):
        return Needs(clocks=[call[2] for call in map(TIME_KEY.fullmatch, as_names(model.by) or ()) if call])
    columns = model.columns
    keys = model.groups.keys if model.groups else ()
    labels = {field.path[0] for field in (*columns.categories, *(key.field for key in keys if not key.time_part))}
    return Needs(
        [own.name for own in columns.schema if is_text(own.type) and own.name in labels],
        [key.field.name for key in keys if key.time_part and (not key.zone or is_offset(key.zone))],
        is_saved=True,
    )


def feature_names(dataset: Dataset, model: TableModel) -> list[str]:
    """The model's features as the dataset spells them."""
    fields = *model.columns.numbers, *model.columns.categories
    return [dataset.match(own.path[0], "The model") + own.name[len(own.path[0]) :] for own in fields]


def _set_aside(dataset: Dataset) -> dict[str, str]:
    """The fields that are not scored unless they are chosen, for a reason that only the files show."""
    layouts, reasons = {piece.layout for piece in dataset.row_groups}, {}
    for field, kind in leaves(schema_of(dataset)):
        column = dataset.columns[field.path[0]]
        kinds = {layout.type_of(*field.path) for layout in layouts} - {pa.null()}
        # A number that a file lacks or holds as text stops the job, unless its whole struct is new.
        is_needed = any(map(is_number, kinds - {None})) and (
            column.is_number or all(layout.type_of(column.name) is not None for layout in layouts)
        )
        if column.is_partition or column.is_pandas_index:
            reasons[field.name] = "a partition key" if column.is_partition else "a pandas index"
        elif not is_needed and None in kinds:
            reasons[field.name] = "absent from some files"
        elif not is_needed and len(kinds) > 1 and is_text(kind) and not all(map(is_text, kinds)):
            reasons[field.name] = "of different types in different files"
    return reasons


@stoppable
def _read_head(dataset: Dataset, fields: list[Field]) -> list[pa.RecordBatch]:
    require_present(dataset, fields)
    reader, chunks, wanted = Reader.of(dataset, columns_of(fields), filtered=False), [], HEAD_ROWS
    for batch in reader.batches(dataset.row_groups):
        chunks.append(reader.chunk(batch).slice(0, wanted))
        if not (wanted := wanted - len(chunks[-1])):
            break
    return chunks
