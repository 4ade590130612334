"""What a case is made of."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from gpuanom.evaluation.timing import Run

FORESTS = ("iforest", "eif")
DEFAULT_TARGET = 2.0
_FEWEST_SCALED_ROWS = 2000  # enough planted anomalies to check


@dataclass(frozen=True)
class Workload:
    """What is computed, on what data, and where. gpuanom and its rivals are given the same one."""

    detector: str
    operation: str
    interface: str
    device: str
    rows: int
    columns: int
    dtype: str = "f4"  # or f8, i4, nulls
    data: str = ""  # "uniform", a layout of files, or a real file; by default clusters, in many files
    params: tuple[tuple[str, Any], ...] = ()  # of the detector, or of a table job

    @property
    def id(self) -> str:
        shape = f"{short_count(self.rows)}x{self.columns}"
        parts = [self.detector, self.operation, self.interface, self.device, shape, self.dtype, Path(self.data).name]
        return "/".join(filter(None, parts + [f"{name}={value}" for name, value in self.params]))

    def param(self, name: str, default: Any) -> Any:
        return dict(self.params).get(name, default)


@dataclass(frozen=True)
class Scratch:
    folder: Path  # lasts for the whole run, so that cases share generated files
    resources: ExitStack  # closed after each measurement


type Builder = Callable[[Workload, Scratch], Run]


@dataclass(frozen=True)
class Rival:
    """A peer, a ceiling of the machine, or gpuanom itself used another way."""

    name: str
    build: Builder | None = None  # None: the case's own
    target: float | None = DEFAULT_TARGET  # the least ratio wanted; above 1, gpuanom is ahead
    needs: tuple[str, ...] = ()  # modules; a rival that needs any is a peer
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the workload
    row_share: float = 1
    most_rows: int | None = None  # only where the cost is linear in the rows
    metric: str = "rows_per_second"

    def by(self, target: float | None) -> Self:
        return replace(self, target=target)

    def workload(self, own: Workload) -> Workload:
        rows = scaled_rows(own.rows, self.row_share)
        return replace(own, rows=min(rows, self.most_rows or rows), **self.changes)


@dataclass(frozen=True)
class Case:
    workload: Workload
    build: Builder
    rivals: tuple[Rival, ...] = ()
    presets: tuple[str, ...] = ()  # besides "full"
    at_most: Mapping[str, float] = field(default_factory=dict)
    at_least: Mapping[str, float] = field(default_factory=dict)

    def scaled(self, share: float) -> Self:
        """Absolute limits hold only at the stated size."""
        rows = scaled_rows(self.workload.rows, share)
        if rows == self.workload.rows or Path(self.workload.data).is_absolute():
            return self
        return replace(self, workload=replace(self.workload, rows=rows), at_most={}, at_least={})


def scaled_rows(rows: int, share: float) -> int:
    return max(min(rows, _FEWEST_SCALED_ROWS), round(rows * share))


def short_count(count: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{float(f'{count / size:.3g}'):g}{suffix}"
