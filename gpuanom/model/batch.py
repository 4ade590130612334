"""A batch of rows on its way through a table model."""

from dataclasses import dataclass, field

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.inputs.rows import StagedRows


@dataclass
class Batch:
    """What the stages read and write. Every array is on `device`."""

    device: Device
    values: Array  # (rows, number features), with NaN for a missing value
    score: Array  # (rows,): what the stages so far have added up
    contributions: Array = field(init=False)  # (rows, features); only while explaining

    def __len__(self) -> int:
        return len(self.score)


class EncodedRows(StagedRows):
    """A table's features as arrays, ready to be copied to a device."""

    def __init__(self, numbers: Array, missing: Array) -> None:
        super().__init__(numbers)
        self.numbers = numbers
        self.missing = missing  # how many features each row lacks

    def read(self, start: int, stop: int, device: Device) -> Batch:
        return Batch(device, super().read(start, stop, device), device.xp.zeros(stop - start))

    def subset(self, rows: np.ndarray) -> "EncodedRows":
        return EncodedRows(np.asfortranarray(self.numbers[rows]), self.missing[rows])
