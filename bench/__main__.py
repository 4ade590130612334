"""python -m bench."""

import json
import math
import signal
import sys
import tempfile
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from bench import report
from bench.case import Case
from bench.cases import all_cases
from bench.runner import Runner, describe_run
from gpuanom.cli.options import names
from gpuanom.core.storage import Location
from gpuanom.evaluation.timing import hardware

PRESETS = ("quick", "targets", "full")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _filter(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Filters")


def _matches(text: str, globs: list[str] | None) -> bool:
    return any(fnmatchcase(text, glob) for glob in names(globs) or ())


@app.callback(invoke_without_command=True)
def run(
    context: typer.Context,
    preset: Annotated[str | None, _filter("|".join(PRESETS), "quick by default; full with --case.")] = None,
    case: Annotated[list[str] | None, _filter("GLOB", "Only ids like these, in the order given.")] = None,
    skip: Annotated[list[str] | None, _filter("GLOB", "No ids like these.")] = None,
    detector: Annotated[list[str] | None, _filter("A,B", "iforest, eif, lof, kde, glosh, knn.")] = None,
    interface: Annotated[list[str] | None, _filter("A,B", "The third part of an id, such as numpy or dask-*.")] = None,
    device: Annotated[list[str] | None, _filter("A,B", "cpu, cuda, auto.")] = None,
    min_rows: Annotated[float, _filter("N", "No smaller cases.")] = 0,
    max_rows: Annotated[float, _filter("N", "No larger cases.")] = math.inf,
    peers: Annotated[bool, Option(help="Time other libraries too.")] = True,
    skip_rival: Annotated[
        list[str] | None, _filter("GLOB", "No peers, ceilings or baselines named like these.")
    ] = None,
    list_cases: Annotated[bool, Option("--list", help="Show the chosen cases and stop.")] = False,
    scale: Annotated[float, Option(min=0, help="Multiply every case's rows.")] = 1,
    repeats: Annotated[int, Option(min=1, help="The most timed calls of each contender.")] = 7,
    budget: Annotated[float, Option(min=0, help="Seconds for those calls; one is always made.")] = 3,
    deadline: Annotated[float, Option(help="Start no case after this many seconds.")] = math.inf,
    data: Annotated[Path | None, Option(exists=True, file_okay=False, help="Add this folder's Parquet files.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="A .md and a .png go beside it.")] = Path(
        "bench-results/results.json"
    ),
) -> None:
    """Check and time gpuanom beside its peers. Exits with 1 if a case fails; a missed target is only marked."""
    if context.invoked_subcommand:
        return
    preset = preset or ("full" if case else "quick")
    if preset not in PRESETS:
        raise typer.BadParameter(f"--preset must be one of {', '.join(PRESETS)}.")
    devices = ("cpu", "cuda", "auto") if list_cases or hardware()["gpu"] else ("cpu",)

    def is_wanted(own: Case) -> bool:
        work = own.workload
        fields = (work.detector, detector), (work.interface, interface), (work.device, device)
        return (
            preset in (*own.presets, "full")
            and work.device in devices
            and min_rows <= work.rows <= max_rows
            and not _matches(work.id, skip)
            and all(not globs or _matches(value, globs) for value, globs in fields)
        )

    def trimmed(own: Case) -> Case:
        rivals = (rival for rival in own.rivals if (peers or not rival.needs) and not _matches(rival.name, skip_rival))
        return replace(own, rivals=tuple(rivals)).scaled(scale)

    wanted = list(filter(is_wanted, all_cases(data)))
    by_id = {
        own.workload.id: own for glob in names(case) or ["*"] for own in wanted if _matches(own.workload.id, [glob])
    }
    cases = list(map(trimmed, by_id.values()))
    if not cases:
        raise typer.BadParameter("No case that this machine can run passes these filters; see --preset full --list.")
    if list_cases:
        for own in cases:
            print(own.workload.id, "; ".join(rival.name for rival in own.rivals), sep="  ")
    else:
        _run_cases(cases, repeats, budget, deadline, output)


def _run_cases(cases: list[Case], repeats: int, budget: float, deadline: float, output: Path) -> None:
    start, results = time.monotonic(), describe_run(cases)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpuanom-bench-") as folder:
        runner = Runner(Path(folder), repeats, budget)
        for done, case in enumerate(cases):
            if time.monotonic() - start > deadline:
                print(f"Past the deadline: {len(cases) - done} cases were not run.")
                break
            results["cases"].append(runner.run(case))
            print(report.progress(results["cases"][-1]), flush=True)
            Location.of(output).write(json.dumps(results, indent=1).encode())
            output.with_suffix(".md").write_text(report.markdown(results), "utf-8")
    failed = sum("error" in case for case in results["cases"])
    if failed < len(results["cases"]):
        report.plot(results, output.with_suffix(".png"))
    print(f"\n{report.summary(results)}\nThe ranked table is in {output.with_suffix('.md')}.")
    raise typer.Exit(1 if failed else 0)


@app.command()
def compare(before: Path, after: Path) -> None:
    """Compare two result files, case by case."""
    print(report.comparison(json.loads(before.read_text()), json.loads(after.read_text())))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that generated files are removed
    app(prog_name="python -m bench")
