"""Showing a job's progress."""

from collections import defaultdict
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuanom.model.roles import describe_role, is_scored

_MOST_NAMES = 40


class Progress:
    """The calls that a job makes as it goes. This base class shows nothing."""

    @staticmethod
    def of(wanted: "Progress | bool") -> "Progress":
        return wanted if isinstance(wanted, Progress) else ProgressBar() if wanted else Progress()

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
    """A bar on standard error, if that is a terminal."""

    def __init__(self) -> None:
        columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TaskProgressColumn()
        console = Console(stderr=True)
        self._bar = bars.Progress(
            *columns, bars.TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("")

    def stage(self, name: str, total: int | None = None, done: int = 0) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(f"{name} {total:,} rows" if total else name, total=total, completed=done)

    def advance(self, rows: int) -> None:
        self._bar.advance(self._task, rows)

    def columns(self, roles: dict[str, str]) -> None:
        self._bar.console.print(roles_table(roles))

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.stop()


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
