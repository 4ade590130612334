"""Showing a job's progress."""

import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuanom.core.compiling import on_first_compilation
from gpuanom.model.roles import describe_role, is_scored

_MOST_NAMES = 40
_COMPILING = "Compiling for this processor, which takes a few seconds. Later runs reuse the result."
_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 60.0  # seconds between lines in a log


class Progress:
    """The calls that a job makes as it goes. This base class shows nothing."""

    @staticmethod
    def of(wanted: "Progress | bool") -> "Progress":
        if isinstance(wanted, Progress):
            return wanted
        return Progress() if not wanted else ProgressBar() if Console(stderr=True).is_terminal else ProgressLines()

    def stage(self, name: str, total: int | None = None, done: int = 0) -> None:
        pass

    def advance(self, rows: int) -> None:
        pass

    def columns(self, roles: dict[str, str]) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


class ProgressBar(Progress):
    """A bar on standard error, for a terminal."""

    def __init__(self) -> None:
        columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TaskProgressColumn()
        self._bar = bars.Progress(*columns, bars.TimeRemainingColumn(), console=Console(stderr=True), transient=True)
        self._task = self._bar.add_task("")

    def stage(self, name: str, total: int | None = None, done: int = 0) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(f"{name} {total:,} rows" if total else name, total=total, completed=done)

    def advance(self, rows: int) -> None:
        self._bar.advance(self._task, rows)

    def columns(self, roles: dict[str, str]) -> None:
        self._bar.console.print(roles_table(roles))

    def __enter__(self) -> Self:
        self._open = ExitStack()
        self._open.enter_context(self._bar)
        self._open.enter_context(on_first_compilation(lambda: self._bar.console.print(_COMPILING)))
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()


class ProgressLines(Progress):
    """Plain lines on standard error, for a log. They come from a timer, so that a long fit shows signs of life too."""

    def __init__(self) -> None:
        self._start, self._lock, self._finished = time.monotonic(), threading.Lock(), threading.Event()
        self._timer = threading.Thread(target=self._log_until_finished, name="gpuanom-progress", daemon=True)
        self.stage("Starting")

    def stage(self, name: str, total: int | None = None, done: int = 0) -> None:
        with self._lock:
            self._name, self._total, self._done = name, total, done
        if total:
            self._log()

    def advance(self, rows: int) -> None:
        with self._lock:
            self._done += rows

    def columns(self, roles: dict[str, str]) -> None:
        Console(stderr=True).print(roles_table(roles))

    def __enter__(self) -> Self:
        self._open = ExitStack()
        self._open.enter_context(on_first_compilation(lambda: self._print(_COMPILING)))
        self._timer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()
        self._finished.set()
        self._timer.join()

    def _log_until_finished(self) -> None:
        pause = _FIRST_PAUSE
        while not self._finished.wait(pause):
            self._log()
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _log(self) -> None:
        with self._lock:
            name, total, done = self._name, self._total, self._done
        rows = f": {done:,} of {total:,} rows ({100 * done // total}%)" if total else ""
        self._print(f"{name}{rows}")

    def _print(self, line: str) -> None:
        with suppress(OSError):  # A log that has closed must not stop the job.
            print(f"[{time.monotonic() - self._start:.0f} s] {line}", file=sys.stderr, flush=True)


def printable(text: str) -> Text:
    """Make users' text safe for a terminal, so that it is never taken for markup or a control sequence."""
    return Text("".join(character if character.isprintable() else repr(character)[1:-1] for character in text))


def roles_table(roles: dict[str, str]) -> Table:
    names = defaultdict(list)
    for name, role in roles.items():
        names[role].append(name)
    table = Table.grid(padding=(0, 2))
    for role, own in sorted(names.items(), key=lambda pair: not is_scored(pair[0])):
        more = f" and {len(own) - _MOST_NAMES} more" * (len(own) > _MOST_NAMES)
        label = describe_role(role)
        table.add_row(Text(label, "bold"), printable(", ".join(own[:_MOST_NAMES]) + more))
    return table
