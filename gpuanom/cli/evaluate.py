"""gpuanom evaluate."""

from typing import Annotated, Any

from typer import BadParameter, Option

import gpuanom
from gpuanom.cli import options as o
from gpuanom.cli.answers import Answer
from gpuanom.cli.flags import with_flags


def evaluate(
    inputs: o.Inputs,
    label: Annotated[str, Option(metavar="COLUMN", help="The column of labels. It is never a feature.")],
    anomaly_value: Annotated[
        list[str] | None, Option(metavar="A,B", help="The labels that mark an anomaly, if not 1, true or -1.")
    ] = None,
    detectors: Annotated[
        list[str] | None,
        Option("--detector", metavar="A,B", help="Try these alone and together (default: each of the six)."),
    ] = None,
    sweep: Annotated[list[str] | None, Option(metavar="NAME=V1,V2", help="Try each value of a parameter.")] = None,
    seeds: Annotated[int, Option(metavar="N", help="Run this many seeds, from --seed up.")] = 3,
    recall: Annotated[float, Option(metavar="SHARE", help="Give the precision at this recall.")] = 0.8,
    max_rows: Annotated[str | None, Option(metavar="N|all", help="Sample a larger table (262144).")] = None,
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw the results as .png, .svg or .pdf.")] = None,
    csv: Annotated[str | None, Option(metavar="FILE", help="Write every run's figures.")] = None,
    where: o.Where = None,
    json: o.Json = False,
    storage_options: o.StorageOptions = None,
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
) -> Answer:
    """Compare detectors on a table whose anomalies are labelled."""
    fitting, storage = o.fit_options(locals()), o.pairs(storage_options)
    from gpuanom.cli.summary import say
    from gpuanom.core.storage import Location
    from gpuanom.findings.spreadsheet import write_csv

    if plot:
        from gpuanom.evaluation.plot import picture_format

        picture_format(plot)
    if csv and not csv.lower().endswith(".csv"):  # A mistyped name must not replace an input.
        raise BadParameter(f"{csv} does not end in .csv.", param_hint="--csv")
    alone = o.names(detectors) or []
    together = [alone] if len(alone) > 1 and not sweep else []
    evaluation = gpuanom.evaluate(
        inputs, label, detectors=[*alone, *together], seeds=seeds, sweep=_sweep(sweep or []), recall=recall,
        anomaly_value=o.names(anomaly_value), max_rows=max_rows and o.value_of(max_rows), where=where,
        device=device, threads=threads, storage_options=storage, progress=True, **fitting,
    )  # fmt: skip
    for line in evaluation.lines():
        say(with_flags(line))
    if csv:
        with Location.of(csv, storage).replacing() as target:
            write_csv(evaluation.runs, target)
        say(f"Runs: {csv}")
    if plot:
        evaluation.plot(plot, storage)
        say(f"Plot: {plot}")
    return {name: getattr(evaluation, name) for name in ("rows", "anomalies", "features", "recall")} | {
        "summary": evaluation.summary.to_pylist(),
        "runs": evaluation.runs.to_pylist(),
        "notes": list(map(with_flags, evaluation.notes)),
    }


def _sweep(texts: list[str]) -> dict[str, list[Any]]:
    if not all("=" in text for text in texts):
        raise BadParameter("It takes NAME=V1,V2,...", param_hint="--sweep")
    pairs = (text.split("=", 1) for text in texts)
    return {name.replace("-", "_"): list(map(o.value_of, o.names([values]) or ())) for name, values in pairs}
