"""The gpuanom command. Each command imports what it needs when it runs, so that --help is quick."""

import sys
import warnings
from typing import Annotated

import typer

from gpuanom.cli.answers import AnsweringGroup
from gpuanom.cli.bench import bench
from gpuanom.cli.demo import demo
from gpuanom.cli.evaluate import evaluate
from gpuanom.cli.flags import use_flags_of, with_flags
from gpuanom.cli.inspect import inspect
from gpuanom.cli.jobs import fit, score
from gpuanom.cli.startup import start_quickly
from gpuanom.errors import GpuanomError
from gpuanom.version import __version__

app = typer.Typer(cls=AnsweringGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (score, fit, evaluate, inspect, demo, bench):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuanom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find the anomalies in very large tables, on GPUs and CPUs."""
    use_flags_of(context.command.commands[context.invoked_subcommand].params)  # type: ignore[attr-defined]


def main() -> None:
    start_quickly()
    warnings.formatwarning = lambda message, *where, **line: f"Note: {with_flags(str(message))}\n"
    try:
        app(prog_name="gpuanom")
    except MemoryError as error:
        sys.exit(f"Error: Out of memory. {error} Try a smaller sample, fewer neighbours or fewer threads.")
    except (GpuanomError, ValueError, OSError) as error:
        sys.exit(f"Error: {with_flags(str(error))}")
