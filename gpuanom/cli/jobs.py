"""gpuanom score and gpuanom fit."""

from typing import Annotated, Any

from typer import Option

import gpuanom
from gpuanom.cli import options as o
from gpuanom.cli.answers import Answer
from gpuanom.cli.fail_on import parse_conditions
from gpuanom.errors import InputError


def score(
    inputs: o.Inputs,
    output: Annotated[str, Option("--output", "-o", metavar="OUT", help="The folder or URL to write.")],
    model: Annotated[str | None, Option(metavar="FILE", help="Use a model from gpuanom fit.")] = None,
    where: o.Where = None,
    keep: Annotated[list[str] | None, Option(metavar="A,B|all", help="Copy these columns beside the scores.")] = None,
    write: Annotated[str, Option(metavar="all|flagged", help="Which rows to write into OUT/scores.")] = "all",
    top: Annotated[int, Option(metavar="N", help="Write this many of the strangest rows whole.")] = 200,
    report: Annotated[bool, Option(help="Write report.html.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the job in OUT and start afresh.")] = False,
    fail_on: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Finish, then exit with status 3 if one holds, as in 'drift,flagged>3%,rows<500'."),
    ] = None,
    json: o.Json = False,
    storage_options: o.StorageOptions = None,
    detector: o.Detector = None,
    params: o.Params = None,
    columns: o.Columns = None,
    exclude: o.Exclude = None,
    categorical: o.Categorical = None,
    by: o.By = None,
    contamination: o.Contamination = None,
    seed: o.Seed = None,
    reference_rows: o.ReferenceRows = None,
    pca: o.Pca = None,
    device: o.Device = "auto",
    threads: o.Threads = None,
    cluster: o.Cluster = "auto",
) -> Answer:
    """Score every row. If the job is stopped, the same command resumes it."""
    fitting = o.fit_options(locals())
    conditions = parse_conditions(fail_on or [], has_saved_model=model is not None)
    from gpuanom.cli.records import job_record
    from gpuanom.cli.summary import say, show_job

    shown: dict[str, Any] = {"top": top, "write": write, "report": report, "keep": o.names(keep), "progress": True}
    placed: dict[str, Any] = {"device": device, "cluster": cluster, "threads": threads}
    placed["storage_options"] = o.pairs(storage_options)
    try:
        result = gpuanom.score(
            inputs, output, model=model, where=where, overwrite=overwrite, **shown, **placed, **fitting
        )
    except InputError as error:
        reasons = [condition.failure_without_rows(error) for condition in conditions]
        if not any(reasons):
            raise
        record: Answer = {"output": None, "checks": None}
    else:
        show_job(result)
        reasons = [condition.failure(result) for condition in conditions]
        record = job_record(result) if json else {}
    failures = [{"condition": own.text, "message": why} for own, why in zip(conditions, reasons, strict=True) if why]
    for failure in failures:
        say(f"Failed on {failure['condition']}. {failure['message']}", stderr=True)
    return {"failures": failures} | record


def fit(
    inputs: o.Inputs,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The model file to write.")],
    where: o.Where = None,
    json: o.Json = False,
    storage_options: o.StorageOptions = None,
    detector: o.Detector = None,
    params: o.Params = None,
    columns: o.Columns = None,
    exclude: o.Exclude = None,
    categorical: o.Categorical = None,
    by: o.By = None,
    contamination: o.Contamination = None,
    seed: o.Seed = None,
    reference_rows: o.ReferenceRows = None,
    pca: o.Pca = None,
    device: o.Device = "auto",
    threads: o.Threads = None,
    cluster: o.Cluster = "auto",
) -> Answer:
    """Fit a model on a sample of the rows, for gpuanom score --model."""
    fitting, storage = o.fit_options(locals()), o.pairs(storage_options)
    from gpuanom.cli.records import model_record
    from gpuanom.cli.summary import say, show_model
    from gpuanom.core.model_file import writable
    from gpuanom.jobs.progress import Progress

    location = writable(output, storage)
    with Progress.of(True) as progress:
        progress.stage("Fitting")
        model = gpuanom.fit(
            inputs, where=where, storage_options=storage, threads=threads, device=device, cluster=cluster, **fitting
        )
    model.save(output, storage)
    show_model(model)
    say(f"Wrote {location}")
    return {"output": str(location)} | model_record(model)
