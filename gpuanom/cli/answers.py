"""How a command answers a scheduler: its exit status, and the one object that --json prints."""

import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer
from typer.core import TyperGroup

from gpuanom.cli.flags import with_flags
from gpuanom.version import __version__

# What a command returns for --json. A non-empty list under "failures" sets the exit status.
Answer = dict[str, Any]

_OK, _ERROR, _BAD_USAGE, _FAILED, _INTERRUPTED = 0, 1, 2, 3, 130
_STATUSES = {_OK: "ok", _ERROR: "error", _BAD_USAGE: "bad_usage", _FAILED: "failed", _INTERRUPTED: "interrupted"}


class AnsweringGroup(TyperGroup):
    """Looks for --json before the command's options are parsed, so that bad usage gets an object too."""

    def invoke(self, ctx: Any) -> None:
        as_json = "--json" in ctx.args and "--help" not in ctx.args
        answer = _printing_json(super().invoke, ctx) if as_json else super().invoke(ctx)
        if _status_of(answer or {}):
            raise typer.Exit(_FAILED)


def _printing_json(invoke: Any, context: Any) -> Answer:
    def show(status: int, error: str | None, answer: Answer) -> None:
        common = {"gpuanom": __version__, "command": context.invoked_subcommand, "status": _STATUSES[status]}
        print(json.dumps(_plain(common | {"exit_status": status, "error": error} | answer), allow_nan=False))

    try:
        with _output_to_standard_error():
            answer: Answer = invoke(context)
    except KeyboardInterrupt:
        show(_INTERRUPTED, "Interrupted.", {})
        raise
    except typer.TyperException as error:
        show(_BAD_USAGE, error.format_message(), {})
        raise
    except Exception as error:
        show(_ERROR, with_flags(str(error)) or type(error).__name__, {})
        raise
    show(_status_of(answer), None, answer)
    return answer


def _status_of(answer: Answer) -> int:
    return _FAILED if answer.get("failures") else _OK


@contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """The descriptor is redirected too, because Dask's workers and native libraries write to it directly."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _plain(value: Any) -> Any:
    """`value` in JSON's types. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, Mapping):
        return {str(key): _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return _plain(value.tolist())
    return value if value is None or isinstance(value, int | str) else str(value)
