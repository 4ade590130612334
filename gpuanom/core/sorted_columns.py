"""Order statistics of many columns at once, since NumPy's cost per call would dominate a wide table's fit."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from gpuanom.core.threads import parallel_ranges

_BLOCK_CELLS = 1 << 18  # enough to hide that cost


class SortedColumns:
    """Each column's finite values in order. Arguments and results have one entry, or one row, per column."""

    def __init__(self, columns: np.ndarray) -> None:
        """`columns` has the shape (columns, rows), with at least one row."""
        values = np.array(columns, order="C")
        np.copyto(values, np.nan, where=np.isinf(values))
        values.sort(axis=1)
        self.values = values.astype(np.float64, copy=False)  # padded with NaN
        self.counts = self.search(np.full(len(values), np.inf))

    def search(self, targets: np.ndarray, side: Literal["left", "right"] = "left") -> np.ndarray:
        found = [column.searchsorted(own, side) for column, own in zip(self.values, targets, strict=True)]
        return np.array(found, np.int64).reshape(targets.shape)

    def at(self, ranks: np.ndarray) -> np.ndarray:
        """A rank past either end gives the value at that end, and an empty column gives 0."""
        columns, counts = np.arange(len(self.counts)), self.counts
        return np.where(counts, self.values[columns, np.maximum(np.minimum(ranks.T, counts - 1), 0)], 0).T

    @property
    def medians(self) -> np.ndarray:
        return self.at((self.counts - 1) // 2) / 2 + self.at(self.counts // 2) / 2


def by_blocks(describe: Callable[[slice], tuple[np.ndarray, ...]], shape: tuple[int, ...]) -> list[np.ndarray]:
    """The arrays that `describe` gives for slices of a (rows, columns) matrix's columns, joined."""
    blocks = parallel_ranges(
        lambda start, stop: describe(slice(start, stop)), max(shape[1], 1), max(_BLOCK_CELLS // shape[0], 1)
    )
    return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
