"""The stage that measures each number from its group's centre, in units of its group's spread."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
import pyarrow as pa
from numba import njit

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import pooled
from gpuanom.device.cache import DeviceCache
from gpuanom.device.launch import launch
from gpuanom.model.batch import Batch, EncodedRows
from gpuanom.model.columns import Columns
from gpuanom.model.fields import Field
from gpuanom.model.group_keys import WHOLE_TABLE_KEY, GroupKey, nested_keys
from gpuanom.model.group_statistics import COUNT, SMALL_GROUP_ROWS, Siblings, own_statistics
from gpuanom.model.keys import ABSENT, KeyIndex
from gpuanom.model.profile import Profile
from gpuanom.model.reasons import Reason
from gpuanom.model.stages.base import Fitting, Stage


@dataclass(frozen=True)
class GroupBaseline(Stage):
    """Groups are numbered by depth, which is how many of the keys they fix. Group 0 is the whole table."""

    name = "groups"

    keys: tuple[GroupKey, ...]
    group_keys: np.ndarray
    depths: np.ndarray
    labels: pa.Array
    table: np.ndarray  # (groups, numbers, 2): the centre, and 1 over the spread
    profile: Profile  # of the standardised sample
    lone_share: float = 0.0  # of fitted rows that are alone in their group, which is how common new groups will be
    _on_device: DeviceCache = field(default_factory=DeviceCache)

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self | None:
        if not (groups := fitting.groups):
            return None
        records, whole = groups.records[: len(groups)], fitting.extents
        assert isinstance(whole, Profile)  # Only the stages after this one are fitted on folds.
        order = np.lexsort((records["key"], records["depth"]))  # the order in which tasks met the groups must not show
        keys, depths = (
            np.append(np.uint64(WHOLE_TABLE_KEY), records["key"][order]),
            np.append(0, records["depth"][order]),
        )
        parents = np.append(0, KeyIndex(keys).find(records["parent"][order]))
        slots, is_filled = groups.values[: len(groups)], groups.priorities[: len(groups)] > 0
        own, sizes = own_statistics(slots, is_filled, order), np.append(0, is_filled.sum(axis=1)[order])
        centers, spreads = np.empty((2, len(keys), len(whole.median)))
        centers[0], spreads[0] = whole.median, np.where(whole.spread > 0, np.clip(whole.spread, 1e-300, 1e300), 1)
        siblings = {}  # by column; those of the deepest groups remain
        for depth, column in product(range(1, len(groups.keys) + 1), range(centers.shape[1])):
            members = np.flatnonzero(depths == depth)
            figures, above = own[:, members - 1, column], (parents[members], column)
            siblings[column] = Siblings.of(figures, spreads[above])
            centers[members, column], spreads[members, column] = siblings[column].lend(
                figures, centers[above], spreads[above]
            )
        labels = pa.concat_arrays(
            [pa.array(["the whole table"], pa.large_string()), pa.concat_arrays(groups.labels).take(order)]
        )
        stage = cls(groups.keys, keys, depths, labels, np.stack([centers, 1 / spreads], axis=2), whole)
        found = sample.lookups[cls.name] = stage.groups_of(fitting.chunks)[fitting.kept_rows]
        rows = np.flatnonzero((sizes[found] > 0) & (sizes[found] <= SMALL_GROUP_ROWS))
        rows = rows[np.argsort(found[rows], kind="stable")]
        given = np.ascontiguousarray(sample.values[rows], np.float64)
        stage.apply(sample)

        # A row pulls a small group's baseline towards itself, which a later row cannot do. So the other stages are
        # fitted on each row's distance from the rest of its group; otherwise they would flag many later rows.
        others = own_statistics(slots, is_filled, order[found[rows] - 1], given)
        for column, shared in siblings.items():
            above = parents[found[rows]], column
            is_split = shared.is_split_pair(own[:, found[rows] - 1, column], centers[above], spreads[above])
            changed = np.flatnonzero((others[COUNT, :, column] >= 0) & ~is_split)
            above = parents[found[rows[changed]]], column
            center, spread = shared.lend(others[:, changed, column], centers[above], spreads[above])
            with np.errstate(over="ignore"):
                sample.values[rows[changed], column] = np.clip((given[changed, column] - center) / spread, -1e30, 1e30)
        with np.errstate(over="ignore"):
            fitting.magnitudes = np.abs(centers / spreads).max(axis=0)
            fitting.extents = profile = Profile.of(sample.values, fitting.noise)
        return replace(stage, profile=profile, lone_share=float((sizes[found] == 1).mean()))

    @property
    def fields(self) -> Sequence[Field]:
        return [key.field for key in self.keys]

    def look_up(self, chunks: Sequence[pa.RecordBatch], rows: EncodedRows) -> np.ndarray:
        return self.groups_of(chunks)

    def groups_of(self, chunks: Sequence[pa.RecordBatch]) -> np.ndarray:
        """Each row's group; or if that was never seen, its nearest ancestor that was."""
        found = [np.empty(0, np.int32)]
        for chunk in chunks:
            *ancestors, keys = nested_keys([key.values(chunk) for key in self.keys])
            groups = self._index.find(keys)
            while len(unseen := np.flatnonzero(groups == ABSENT)):
                groups[unseen] = self._index.find(ancestors.pop()[unseen])
            found.append(groups)
        return np.concatenate(found)

    def is_unseen(self, groups: np.ndarray) -> np.ndarray:
        """Whether rows that `groups_of` put in these groups are judged by an ancestor of their own."""
        return self.depths[groups] < len(self.keys)

    def apply(self, batch: Batch) -> None:
        device, values = batch.device, batch.by_column
        table = self._on_device(device, "table", lambda: device.put(self.table))
        out = (pooled if device.xp is np else device.xp.empty)(values.shape, "f4")
        arguments = values, len(values), batch.lookups[self.name], table, out
        launch(device, standardize_by_group, len(batch), *arguments, macros={"real": values.dtype}, grain=1 << 16)
        batch.values = out.T

    def describe(self, reason: Reason, rows: EncodedRows, row: int, kept_share: float) -> None:
        if reason.feature is None or reason.is_missing:
            return
        group, column, profile = rows.lookups[self.name][row], reason.index, self.profile
        center, inverse_spread = self.table[group, column].tolist()
        low, median, high = (
            center + float(own[column]) / inverse_spread for own in (profile.low, profile.median, profile.high)
        )
        unseen = "; its own group was never seen" * bool(self.is_unseen(group))
        fences = [own / inverse_spread for own in profile.fences[column].tolist()]
        reason.compare(low, median, high, fences, reason.feature.span(low, high))
        reason.context += f" for {self.labels[group].as_py()}{unseen}"

    def to_state(self) -> State:
        state, (_, ends, text) = State.joined({"profile": self.profile}), self.labels.buffers()
        ends = np.frombuffer(ends, "i8", len(self.labels) + 1)
        state.arrays |= {"group_keys": self.group_keys, "depths": self.depths, "table": self.table}
        state.arrays |= {"label_ends": ends, "label_text": np.frombuffer(text, "u1", ends[-1])}
        state.values |= {"keys": self.keys, "lone_share": self.lone_share}
        return state

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        group_keys, width = state.array("group_keys", "u8", (None,)), len(columns.numbers)
        count = len(group_keys)
        state.require(count and group_keys[0] == WHOLE_TABLE_KEY, "first group")
        text = state.array("label_ends", "i8", (count + 1,)), state.array("label_text", "u1", (None,))
        labels = pa.Array.from_buffers(pa.large_string(), count, [None, *map(pa.py_buffer, text)])
        labels.validate(full=True)
        keys, depths = tuple(map(GroupKey.from_json, state.values["keys"])), state.array("depths", "i8", (count,))
        table = np.array(state.array("table", "f8", (count, width, 2)))
        profile = Profile.from_state(state.part("profile"), width)
        return cls(keys, group_keys, depths, labels, table, profile, float(state.values["lone_share"]))

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.group_keys)


@njit(nogil=True, cache=True)
def standardize_by_group(
    start: int, stop: int, values: Array, columns: int, groups: Array, table: Array, out: Array
) -> None:
    # Entries are copied out first, so that many rows' cache misses overlap, and the arithmetic is vectorised.
    flat, entries = table.reshape(-1), np.empty((2 * columns, 256))
    for first in range(start, stop, 256):
        own = groups[first : min(first + 256, stop)]
        for entry in range(2 * columns):
            for row in range(len(own)):
                entries[entry, row] = flat[np.uint64(own[row] * 2 * columns + entry)]
        for column in range(columns):
            centers, inverse_spreads = entries[2 * column], entries[2 * column + 1]
            given, scaled = values[column, first:stop], out[column, first:stop]
            for row in range(len(own)):
                value = (given[row] - centers[row]) * inverse_spreads[row]
                limit = np.inf if abs(given[row]) == np.inf else 1e30
                value = limit if value > limit else -limit if value < -limit else value
                scaled[row] = 0.0 if abs(value) < 1e-30 else value
