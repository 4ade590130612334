"""What `gpuanom.evaluate` returns."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpuanom.core.storage import Location
from gpuanom.core.text import percent, plural
from gpuanom.evaluation.metrics import Metrics
from gpuanom.evaluation.trials import FIGURES, Trial


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Detectors measured against labels. Printing it shows the table of results.

    Attributes
    ----------
    summary : pyarrow.Table
        One row per detector and swept value. It holds each figure's mean over the seeds, and its standard deviation in
        a column whose name ends in `_sd`.
    runs : pyarrow.Table
        One row per detector, swept value and seed.
    rows, anomalies : int
        The number of labelled rows that were measured, and of anomalies among them.
    features : list of str
        The scored columns.
    recall : float
        The recall at which `precision_at_recall` is taken.
    notes : list of str
        What a reader of the figures must know, such as that the rows are a sample.

    Examples
    --------
    >>> import gpuanom, pandas as pd
    >>> load = [value / 10 % 7 for value in range(495)] + [90.0, 91.0, 92.0, 93.0, 94.0]
    >>> pd.DataFrame({"load": load, "broken": [value > 50 for value in load]}).to_parquet("pumps.parquet")
    >>> evaluation = gpuanom.evaluate("pumps.parquet", "broken", detectors="iforest", seeds=2)
    >>> evaluation.summary.select(["detector", "seeds", "auroc"]).to_pylist()
    [{'detector': 'iforest', 'seeds': 2, 'auroc': 1.0}]
    >>> evaluation.runs["seed"].to_pylist()
    [0, 1]
    """

    trials: list[Trial]
    rows: int
    anomalies: int
    features: list[str]
    recall: float
    notes: list[str]

    @property
    def summary(self) -> pa.Table:
        """One row per detector and swept value."""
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
        """One row per detector, swept value and seed."""
        return pa.Table.from_pylist(
            [
                self._key(trial) | {"seed": run.seed} | run.metrics._asdict() | {"seconds": run.seconds}
                for trial in self.trials
                for run in trial.runs
            ]
        )

    def plot(self, path: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> None:
        """Draw bars and precision-recall curves, or after a sweep, the figures against the swept values.

        Parameters
        ----------
        path : path or URL
            The file to write. Its name must end in .png, .svg or .pdf.
        storage_options : dict, optional
            Passed to fsspec, to reach a URL.

        Examples
        --------
        >>> import gpuanom, pandas as pd
        >>> pd.DataFrame({"load": [1.0, 2.0, 4.0] * 33 + [90.0], "broken": [0] * 99 + [1]}).to_parquet("pumps.parquet")
        >>> gpuanom.evaluate("pumps.parquet", "broken", detectors="iforest").plot("detectors.svg")
        """
        from gpuanom.evaluation.plot import draw, picture_format

        picture = draw(self.trials, self.anomalies / self.rows, self.recall, picture_format(path))
        Location.of(path, storage_options).write(picture)

    def lines(self) -> list[str]:
        """Write the results as text, as printing does.

        Returns
        -------
        list of str
            A line about the rows, the lines of the table of figures, and the notes.

        Examples
        --------
        >>> import gpuanom, pandas as pd
        >>> pd.DataFrame({"load": [1.0, 2.0, 4.0] * 33 + [90.0], "broken": [0] * 99 + [1]}).to_parquet("pumps.parquet")
        >>> gpuanom.evaluate("pumps.parquet", "broken", detectors="iforest").lines()[0]
        '100 rows, 1 feature; 1 labelled anomalous (1%).'
        """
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

    def _key(self, trial: Trial) -> dict[str, object]:
        """The columns that name a trial. A sweep over numbers and words, such as 0.1 and "scott", gives text."""
        key: dict[str, object] = {"detector": trial.detector}
        for name in {name for other in self.trials for name in other.setting}:
            swept = [other.setting[name] for other in self.trials if other.setting]
            is_uniform = any({type(value) for value in swept} <= kinds for kinds in ({int, float}, {bool}))
            key[name] = next((value if is_uniform else str(value) for value in trial.setting.values()), None)
        return key


def _cell(trial: Trial, figure: str) -> str:
    if np.isnan(mean := trial.mean(figure)):
        return "-"
    return f"{mean:.3f}" + f" ±{trial.deviation(figure):.3f}" * (len(trial.runs) > 1)
