"""The figures of each detector in an evaluation."""

from typing import NamedTuple

import numpy as np

from gpuanom.evaluation.metrics import Metrics

FIGURES = (*Metrics._fields, "seconds")


class Run(NamedTuple):
    """One fit and one pass of scoring."""

    seed: int
    metrics: Metrics
    seconds: float  # to fit and to score
    curve: np.ndarray  # the precision at each of `CURVE_RECALLS`


class Trial(NamedTuple):
    """A detector, or a combination of them, with one setting, and its run for each seed."""

    detector: str
    setting: dict[str, object]  # the swept option and its value; empty without a sweep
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
