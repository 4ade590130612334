"""A bounded sample of every group, taken in one pass.

Each row's number in the table decides a slot and a priority, and a group keeps the row of highest priority in each of
its slots. So samples of different parts of a table merge, in any order, into the sample of the whole.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numba import njit

from gpuanom.core.sampling import draw
from gpuanom.errors import InputError
from gpuanom.model.group_keys import GroupKey, group_labels, nested_keys
from gpuanom.model.keys import KeyIndex

MOST_GROUPS, MOST_GROUP_CELLS = 1 << 22, 1 << 25
_SAMPLE_CELLS, _FEWEST_SLOTS, _MOST_SLOTS = 1 << 25, 16, 512
_RECORD = np.dtype([("key", "u8"), ("parent", "u8"), ("depth", "i8")])


class GroupSample:
    """Holds the groups of every depth: those under the first key, under the first two, and so on."""

    def __init__(self, keys: Sequence[GroupKey], n_columns: int) -> None:
        self.keys, self.index, self.labels = tuple(keys), KeyIndex(), list[pa.Array]()
        self.records = np.zeros(0, _RECORD)
        self.priorities = np.zeros((0, _MOST_SLOTS), np.uint64)  # 0 marks an empty slot
        self.values = np.zeros((0, _MOST_SLOTS, n_columns))

    def __len__(self) -> int:
        return len(self.index)

    def add(self, chunk: pa.RecordBatch, numbers: np.ndarray, row_numbers: np.ndarray, seed: np.uint64) -> None:
        values = [key.values(chunk) for key in self.keys]
        keys, priorities = nested_keys(values), _priorities(seed, row_numbers)
        for depth in range(1, len(keys)):
            groups, firsts = self.index.add(keys[depth])
            if len(firsts):
                records = np.rec.fromarrays(
                    [keys[depth][firsts], keys[depth - 1][firsts], np.full(len(firsts), depth)], _RECORD
                )
                self._append(records, group_labels(self.keys[:depth], [own.take(firsts) for own in values[:depth]]))
            _offer(self.priorities, self.values, groups, priorities, numbers, 1)

    def merge(self, other: "GroupSample") -> None:
        if not len(other):
            return
        groups, firsts = self.index.add(other.records["key"][: len(other)].copy())
        self._append(other.records[firsts], pa.concat_arrays(other.labels).take(firsts))
        other.offer_to(self.priorities, self.values, groups)

    def __getstate__(self) -> dict[str, object]:
        """Without the room that is kept for more groups."""
        return {name: own[: len(self)] if isinstance(own, np.ndarray) else own for name, own in vars(self).items()}

    def _append(self, records: np.ndarray, labels: pa.Array) -> None:
        """Take in the groups that `index` has just numbered. The more groups there are, the fewer slots each has."""
        count, width = len(self), self.values.shape[2]
        require_few_groups(count, width, self.keys)
        earlier = count - len(records)
        slots = 1 << max(_SAMPLE_CELLS // (count * (width + 1)), _FEWEST_SLOTS).bit_length() - 1
        slots = min(slots, _MOST_SLOTS)
        if count > len(self.records) or slots < self.priorities.shape[1]:
            room = count + count // 2
            priorities, values = np.zeros((room, slots), np.uint64), np.zeros((room, slots, width))
            self.offer_to(priorities, values, np.arange(earlier, dtype=np.int32))
            self.priorities, self.values, self.records = priorities, values, np.resize(self.records, room)
        self.records[earlier:count] = records
        self.labels.append(labels)

    def offer_to(self, priorities: np.ndarray, values: np.ndarray, groups: np.ndarray) -> None:
        """Offer the rows of the first groups here to `groups` of another table, which has no more slots than this."""
        rows = self.values[: len(groups)].reshape(-1, self.values.shape[2])
        _offer(priorities, values, groups, self.priorities[: len(groups)].ravel(), rows, self.priorities.shape[1])


def require_few_groups(count: float, n_columns: int, keys: Sequence[GroupKey]) -> None:
    if count > (most := min(MOST_GROUPS, MOST_GROUP_CELLS // n_columns)):
        raise InputError(
            f"`by` makes more than {most:,} groups of {', '.join(key.name for key in keys)}. The limit is "
            f"{MOST_GROUPS:,} groups, and {MOST_GROUP_CELLS:,} for groups times number columns. Use coarser keys."
        )


@njit(nogil=True, cache=True)
def _priorities(seed: np.uint64, row_numbers: np.ndarray) -> np.ndarray:
    out = np.empty(len(row_numbers), np.uint64)
    for row in range(len(out)):
        out[row] = draw(seed, row_numbers[row])
    return out


@njit(nogil=True, cache=True)
def _offer(
    held: np.ndarray, values: np.ndarray, groups: np.ndarray, priorities: np.ndarray, rows: np.ndarray, run: int
) -> None:
    """Each entry of `groups` is offered the next `run` rows."""
    mask, row = np.uint64(held.shape[1] - 1), 0
    for group in groups:
        for _ in range(run):
            slot = priorities[row] & mask
            if priorities[row] > held[group, slot]:
                held[group, slot] = priorities[row]
                for column in range(rows.shape[1]):
                    values[group, slot, column] = rows[row, column]
            row += 1
