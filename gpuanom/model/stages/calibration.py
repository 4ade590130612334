"""The last stage, which puts the sum of surprises on one scale for every table and detector."""

from dataclasses import dataclass
from typing import Self

from gpuanom.core.model_file import State
from gpuanom.model.batch import Batch
from gpuanom.model.columns import Columns
from gpuanom.model.stages.base import Fitting, Stage
from gpuanom.model.surprise import Surprise


@dataclass(frozen=True)
class Calibration(Stage):
    """About one fitted row in 10**s scores s or more."""

    name = "calibration"

    surprise: Surprise

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self:
        stage = cls(Surprise.fit(sample.score, scale=1))
        stage.apply(sample)
        return stage

    def apply(self, batch: Batch) -> None:
        batch.score = self.surprise(batch.score, batch.device)

    def to_state(self) -> State:
        return self.surprise.to_state()

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        return cls(Surprise.from_state(state))
