"""The contract that every stage of a table model keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.inputs import Rows
from gpuanom.model.batch import Batch, EncodedRows
from gpuanom.model.columns import Columns
from gpuanom.model.fields import Field
from gpuanom.model.group_sample import GroupSample
from gpuanom.model.options import FitOptions
from gpuanom.model.profile import Extents
from gpuanom.model.reasons import Reason


@dataclass
class Fitting:
    """What a stage may use while it is fitted, besides the sample."""

    options: FitOptions
    columns: Columns
    extents: Extents  # of `Batch.values`, so that column statistics are computed once
    device: str
    spreading: Callable[[np.ndarray], Rows]  # lets a detector share its fit among a cluster's workers
    chunks: Sequence[pa.RecordBatch]  # the sample as it was read
    kept_rows: np.ndarray  # those of its rows that have a feature, and so are fitted on
    rows: EncodedRows  # the kept rows, before any stage has changed their values
    groups: GroupSample | None
    magnitudes: np.ndarray  # how large each column's numbers are, in the units of `Batch.values`, for their rounding
    auto_share: float | None = None  # the share of the sample that the detectors' own thresholds flag

    @property
    def noise(self) -> float:
        """See `Extents.of`. A group's usual value is a little off its centre, which borrows from the parent's."""
        return 1.0 if self.groups else 0.0


class Stage(ABC):
    """One step from a row's features to its score. A stage sees each row alone, and never changes once fitted."""

    name: ClassVar[str]  # in the model file

    @classmethod
    @abstractmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self | None:
        """The fitted stage, which has also been applied to `sample`; or None if this model has no use for it."""

    @property
    def fields(self) -> Sequence[Field]:
        """What `look_up` reads besides the features."""
        return ()

    def look_up(self, chunks: Sequence[pa.RecordBatch], rows: EncodedRows) -> np.ndarray | None:
        """The host's part of the stage's work, if it has one: an entry per row, for `Batch.lookups`."""
        return None

    @abstractmethod
    def apply(self, batch: Batch) -> None:
        """Change the batch's values or add to its score, on its device. Many threads call this at once."""

    def explain(self, batch: Batch) -> None:
        """Add each feature's share of this stage's score to `batch.contributions`."""
        self.apply(batch)

    def describe(self, reason: Reason, rows: EncodedRows, row: int, kept_share: float) -> None:  # noqa: B027
        """Reword a reason for which this stage knows better what is usual.

        The stage was fitted on `kept_share` of the sample. The other rows lack every feature.
        """

    @abstractmethod
    def to_state(self) -> State:
        """The stage's part of the model file."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        """Take back `to_state()`, refusing through `state.require` whatever a kernel could not safely use."""


def share_out(totals: Array, parts: Array, device: Device) -> Array:
    """Divide each row's total among the columns, in proportion to their `parts`."""
    parts = device.xp.minimum(parts, 1e300)
    return parts / device.xp.maximum(parts.sum(axis=1, keepdims=True), 1e-300) * totals[:, None]
