"""The `gpuanom inspect` command."""

import posixpath
from typing import Annotated, Any

from typer import Argument

import gpuanom
from gpuanom.cli import options as o
from gpuanom.cli.answers import Answer

_FILES_SHOWN = 10


def inspect(
    inputs: Annotated[list[str], Argument(metavar="INPUT...|FILE|OUT", help="A table, a model or a job's output.")],
    where: o.Where = None,
    columns: o.Columns = None,
    exclude: o.Exclude = None,
    categorical: o.Categorical = None,
    by: o.By = None,
    json: o.Json = False,
    storage_options: o.StorageOptions = None,
) -> Answer:
    """Describe a dataset and what a job would do with each column, a model file, or a job's output."""
    fitting, storage = o.fit_options(locals()), o.pairs(storage_options)
    from gpuanom.cli.records import job_record, model_record
    from gpuanom.cli.summary import say, show_job, show_model
    from gpuanom.core.model_file import is_safetensors
    from gpuanom.core.storage import Location
    from gpuanom.jobs.manifest import read_manifest
    from gpuanom.jobs.output import MODEL, SUCCESS, WORK
    from gpuanom.jobs.score import ScoreResult

    first = Location.of(inputs[0], storage)
    # A web server cannot say what is a folder, and may answer for any name that is added to a signed address.
    may_be_output = "?" not in first.path or not first.is_web
    manifest = read_manifest(first) if may_be_output else None
    with first.explaining_errors("read"):
        is_model = is_safetensors(first)
    if is_model:
        model = gpuanom.load(inputs[0], storage_options=storage)
        show_model(model)
        return {"kind": "model"} | model_record(model)
    if manifest and (first / SUCCESS).exists():
        model = gpuanom.load(posixpath.join(inputs[0], MODEL), storage_options=storage)
        say(f"A finished job on {', '.join(manifest['sources'])}, by gpuanom {manifest['gpuanom']}.")
        show_model(model)
        show_job(result := ScoreResult(first, manifest, model))
        return {"kind": "job"} | job_record(result)
    if manifest or (may_be_output and (first / WORK).exists()):
        say("An unfinished job. Repeat its command to resume it.")
        return {"kind": "unfinished_job", "output": str(first)}
    return {"kind": "dataset"} | _show_dataset(inputs, storage, where, fitting)


def _show_dataset(inputs: list[str], storage: dict[str, Any], where: str | None, fitting: dict[str, Any]) -> Answer:
    from rich.console import Console
    from rich.table import Table

    from gpuanom.cli.summary import plural, say
    from gpuanom.jobs.columns import read_sample, schema_of
    from gpuanom.jobs.executors.threads import Executor
    from gpuanom.jobs.progress import printable
    from gpuanom.model.fields import leaves
    from gpuanom.model.options import FitOptions
    from gpuanom.model.roles import describe_role
    from gpuanom.sources.dataset import open_dataset

    dataset = open_dataset(inputs, storage, where)
    files = dataset.listing.files
    say(
        f"{plural(len(files), 'file')}, {sum(file.size for file in files) / 1e6:,.1f} MB; "
        f"{plural(dataset.n_rows, 'row')} to read in {plural(len(dataset.row_groups), 'row group')}."
    )
    notes = ["ruled out by --where" if rows is None else plural(rows, "row") for rows in dataset.file_rows]
    listed = [f"{file.name}: {note}" for file, note in zip(files, notes, strict=True)]
    for lines in (listed, [f"{name}: skipped ({reason})" for name, reason in dataset.listing.skipped.items()]):
        for line in lines[:_FILES_SHOWN] + [f"and {len(lines) - _FILES_SHOWN:,} more"] * (len(lines) > _FILES_SHOWN):
            say(f"  {line}")
    table = Table("column", "type", "use", box=None)
    roles = read_sample(dataset, FitOptions(**fitting), Executor()).roles
    for field, kind in leaves(schema_of(dataset)):
        table.add_row(printable(field.name), printable(str(kind)), printable(describe_role(roles[field.name])))
    Console().print(table)
    return {
        "rows_to_read": dataset.n_rows,
        "files": [
            {"file": file.name, "bytes": file.size, "rows": rows}
            for file, rows in zip(files, dataset.file_rows, strict=True)
        ],
        "skipped_files": dataset.listing.skipped,
        "columns": roles,
        "types": {field.name: str(kind) for field, kind in leaves(schema_of(dataset))},
    }
