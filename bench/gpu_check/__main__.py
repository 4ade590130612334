"""python -m bench.gpu_check."""

import ctypes
import json
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from bench.gpu_check import steps, tables
from bench.gpu_check.check import FAILED, NOT_RUN, PASSED, ROOT, Check
from bench.runner import describe_run
from gpuanom.cli.options import names
from gpuanom.device import choose_device
from gpuanom.errors import DeviceError
from gpuanom.evaluation.timing import describe

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def run(
    context: typer.Context,
    output: Annotated[Path, Option("--output", "-o", help="The results file.")] = Path("bench-results/gpu-check.json"),
    seconds: Annotated[float, Option(min=1, help="The time for the whole check.")] = 460,
    scale: Annotated[float, Option(min=0, help="Multiply the rows of jobs and benchmarks.")] = 1,
    detector: Annotated[list[str] | None, Option(metavar="A,B", help="Only these detectors' jobs and kernels.")] = None,
    case: Annotated[list[str] | None, Option(metavar="GLOB", help="Only these benchmarks.")] = None,
    tests: Annotated[str, Option(metavar="PATH", help="Only the GPU tests under this path.")] = "tests",
) -> None:
    """Check and measure gpuanom on this machine's GPU. Exits with 1 if anything fails, or if no GPU works."""
    if context.invoked_subcommand:
        return
    start, detectors = time.monotonic(), names(detector) or list(steps.JOB_SHAPES)
    if not set(detectors) <= set(steps.JOB_SHAPES):
        raise typer.BadParameter(f"--detector takes {', '.join(steps.JOB_SHAPES)}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpuanom-gpu-check-") as folder:
        check = Check(output, Path(folder), scale)
        try:
            choose_device("cuda")
        except DeviceError as error:
            check.record("gpu", "opening it", FAILED, str(error))
            raise typer.Exit(1) from None
        # Only the test suite's stand-in for the driver has this function.
        is_emulated = hasattr(ctypes.CDLL("libcuda.so.1"), "emulated_has_context")
        check.results |= describe_run([]) | {"is_emulated": is_emulated}
        check.record("gpu", "opening it", PASSED, describe(check.results["hardware"]))
        # Each step must end by its share of the time, and leaves what it does not use to the next.
        for share, step, choice in (
            (0.28, steps.jobs, detectors),
            (0.64, steps.benchmarks, names(case) or tables.HEADLINE_CASES),
            (0.88, steps.gpu_tests, tests),
            (1.00, steps.sanitizer, detectors),
        ):
            check.deadline = start + share * seconds
            step(check, choice)
    check.results["seconds"] = time.monotonic() - start
    check.save()
    for status in (NOT_RUN, FAILED):
        lines = [f"  {entry['step']}: {entry['name']}: {entry['note']}" for entry in check.with_status(status)]
        print(f"\n{status.capitalize()}: {len(lines)}", *lines, sep="\n")
    print(
        f"\nPassed: {len(check.with_status(PASSED))}, in {check.results['seconds']:.0f} s. The results are in {output}."
    )
    if is_emulated:
        print("This GPU is emulated, so the timings mean nothing.")
    raise typer.Exit(1 if check.with_status(FAILED) else 0)


@app.command()
def fill_docs(results: Path, page: Path = ROOT / "docs" / "performance.md") -> None:
    """Rewrite the GPU tables of the performance page from a results file."""
    try:
        page.write_text(tables.filled(page.read_text("utf-8"), json.loads(results.read_text())), "utf-8")
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that generated files are removed
    app(prog_name="python -m bench.gpu_check")
