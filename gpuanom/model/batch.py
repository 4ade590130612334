"""A batch of rows on its way through a table model."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device, pooled
from gpuanom.inputs.rows import StagedRows

# The category codes that stand for no value that was seen in fitting.
MISSING_CODE, UNSEEN_CODE = 0, 1


@dataclass
class Batch:
    """What the stages read and write. Every array is on `device`."""

    device: Device
    values: Array  # (rows, numbers), stored column by column, with NaN for a missing value
    codes: Array  # (categories, rows)
    lookups: dict[str, Array]  # by stage, what its `look_up` gave
    has_missing: bool
    score: Array  # what the stages so far have added up
    contributions: Array = field(init=False)  # (rows, features); only while explaining

    def __len__(self) -> int:
        return len(self.score)

    @property
    def by_column(self) -> Array:
        """`values` as the C-contiguous (numbers, rows) matrix that the stages' loops read."""
        return self.device.xp.ascontiguousarray(self.values.T)


class EncodedRows(StagedRows):
    """A table's features as arrays, ready to be copied to a device."""

    def __init__(self, numbers: Array, codes: np.ndarray, missing: Array) -> None:
        super().__init__(numbers)
        self.numbers, self.codes = numbers, codes
        self.missing = missing  # how many features each row lacks
        self.lookups: dict[str, np.ndarray] = {}

    @cached_property
    def has_missing(self) -> bool:
        return bool(self.missing.any())

    def read(self, start: int, stop: int, device: Device) -> Batch:
        def put(array: np.ndarray) -> Array:
            part = np.ascontiguousarray(array[..., start:stop])
            return device.put(part) if part.size else device.xp.empty(part.shape, part.dtype)

        lookups = {name: put(array) for name, array in self.lookups.items()}
        values = super().read(start, stop, device)
        return Batch(device, values, put(self.codes), lookups, self.has_missing, zeros(stop - start, device))

    def subset(self, rows: np.ndarray) -> "EncodedRows":
        subset = EncodedRows(np.asfortranarray(self.numbers[rows]), self.codes[:, rows], self.missing[rows])
        subset.lookups = {name: array[rows] for name, array in self.lookups.items()}
        return subset


def zeros(count: int, device: Device) -> Array:
    """One float64 per row of a batch."""
    if device.xp is not np:
        return device.xp.zeros(count)
    array = pooled((count,), "f8")
    array.fill(0)
    return array
