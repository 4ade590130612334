"""The contract that every stage of a table model keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from gpuanom.core.model_file import State
from gpuanom.inputs import Rows
from gpuanom.model.batch import Batch
from gpuanom.model.columns import Columns
from gpuanom.model.options import FitOptions
from gpuanom.model.profile import Profile


@dataclass
class Fitting:
    """What a stage may use while it is fitted, besides the sample."""

    options: FitOptions
    columns: Columns
    profile: Profile  # of `Batch.values`, so that column statistics are computed once
    device: str
    spreading: Callable[[np.ndarray], Rows]  # lets a detector share its fit among a cluster's workers


class Stage(ABC):
    """One step from a row's features to its score. A stage sees each row alone, and never changes once fitted."""

    name: ClassVar[str]  # in the model file

    @classmethod
    @abstractmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self | None:
        """The fitted stage, which has also been applied to `sample`; or None if this model has no use for it."""

    @abstractmethod
    def apply(self, batch: Batch) -> None:
        """Change the batch's values or add to its score, on its device. Many threads call this at once."""

    def explain(self, batch: Batch) -> None:
        """Add each feature's share of this stage's score to `batch.contributions`."""
        self.apply(batch)

    @abstractmethod
    def to_state(self) -> State:
        """The stage's part of the model file."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        """Take back `to_state()`, refusing through `state.require` whatever a kernel could not safely use."""
