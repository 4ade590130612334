"""What `gpuanom.evaluate` returns."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuanom.core.storage import Location
from gpuanom.core.text import percent, plural
from gpuanom.evaluation.metrics import Metrics

FIGURES = (*Metrics._fields, "seconds")


class Run(NamedTuple):
    seed: int
    metrics: Metrics
    seconds: float  # to fit and to score
    curve: np.ndarray


class Trial(NamedTuple):
    """A detector with one setting, over the seeds."""

    detector: str
    setting: dict[str, Any]  # the swept option and its value, or nothing
    runs: list[Run]

    @property
    def name(self) -> str:
        return " ".join([self.detector, *(f"{name}={value}" for name, value in self.setting.items())])

    def mean(self, figure: str) -> float:
        return float(np.mean(self._values(figure)))

    def deviation(self, figure: str) -> float:
        return float(np.std(self._values(figure), ddof=1)) if len(self.runs) > 1 else 0.0

    def _values(self, figure: str) -> list[float]:
        return [run.seconds if figure == "seconds" else getattr(run.metrics, figure) for run in self.runs]


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Detectors measured against labels. Printing it shows the table of results.

    Attributes
    ----------
    summary : pyarrow.Table
        A row for each detector and swept value: each figure's mean over the seeds, and its `_sd`.
    runs : pyarrow.Table
        A row for each seed as well.
    rows, anomalies : int
        The labelled rows that were measured, and the anomalies among them.
    features : list of str
    recall : float
        The one that `precision_at_recall` is taken at.
    notes : list of str
        What a reader of the figures must know, such as that the rows are a sample.
    """

    trials: list[Trial]
    rows: int
    anomalies: int
    features: list[str]
    recall: float
    notes: list[str]

    @property
    def summary(self) -> pa.Table:
        return pa.Table.from_pylist(
            [
                self._key(trial)
                | {"seeds": len(trial.runs)}
                | {figure: trial.mean(figure) for figure in FIGURES}
                | {f"{figure}_sd": trial.deviation(figure) for figure in FIGURES}
                for trial in self.trials
            ]
        )

    @property
    def runs(self) -> pa.Table:
        return pa.Table.from_pylist(
            [
                self._key(trial) | {"seed": run.seed} | run.metrics._asdict() | {"seconds": run.seconds}
                for trial in self.trials
                for run in trial.runs
            ]
        )

    def plot(self, path: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> None:
        """Draw the results into a .png, .svg or .pdf file or URL."""
        from gpuanom.evaluation.plot import draw, picture_format

        Location.of(path, storage_options).write(draw(self, picture_format(path)))

    def lines(self) -> list[str]:
        headings = ["detector", "AUROC", "avg precision", "precision", "recall", f"P at R={self.recall:g}", "seconds"]
        table = [headings] + [
            [trial.name, *(_cell(trial, figure) for figure in Metrics._fields), f"{trial.mean('seconds'):.2f}"]
            for trial in self.trials
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return [
            f"{plural(self.rows, 'row')}, {plural(len(self.features), 'feature')}; "
            f"{self.anomalies:,} labelled anomalous ({percent(self.anomalies / self.rows)}).",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table),
            *self.notes,
        ]

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _key(self, trial: Trial) -> dict[str, Any]:
        """A sweep over numbers and words, such as bandwidths 0.1 and "scott", gives a column of text."""
        key: dict[str, Any] = {"detector": trial.detector}
        for name in {name for other in self.trials for name in other.setting}:
            swept = [other.setting[name] for other in self.trials if other.setting]
            is_uniform = any({type(value) for value in swept} <= kinds for kinds in ({int, float}, {bool}))
            key[name] = next((value if is_uniform else str(value) for value in trial.setting.values()), None)
        return key


def _cell(trial: Trial, figure: str) -> str:
    if np.isnan(mean := trial.mean(figure)):
        return "-"
    return f"{mean:.3f}" + f" ±{trial.deviation(figure):.3f}" * (len(trial.runs) > 1)
