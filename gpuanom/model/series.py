"""A row among its neighbours in time, for a model that was fitted with `by`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.inputs.arrow import UTC_NAMES, is_moment, plain_numbers, stored_type
from gpuanom.inputs.text import writer_for
from gpuanom.model.fields import Field, as_numbers, leaves, read_fields
from gpuanom.model.group_keys import WHOLE_TABLE_KEY, GroupKey, group_labels, nested_keys
from gpuanom.model.stages.groups import GroupBaseline

_FEWEST_POINTS = 5
_LARGEST = 1e100  # so that the arithmetic of a chart cannot overflow


class Series(NamedTuple):
    """One number feature over time, and what is usual for each row's group. Times are in seconds, ascending."""

    times: np.ndarray
    values: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    time: float  # of the row that the series is drawn for
    value: float
    time_type: pa.DataType

    def write_time(self, seconds: float) -> str:
        """Write a time on the local clock, which groups go by, and without its seconds unless the series is short."""
        kind = self.time_type
        if (zone := getattr(kind, "tz", None)) and zone not in UTC_NAMES:
            local = pc.local_timestamp(pa.scalar(math.floor(seconds), pa.timestamp("s", zone)))
            seconds, kind = local.value, local.type
        text = writer_for(kind)(seconds, 0)
        clock = text.removesuffix(" UTC")
        return clock[:-3] + text[len(clock) :] if self.times[-1] - self.times[0] > 600 and ":" in clock else text


@dataclass(frozen=True)
class Timeline:
    """Rows form a series if they agree on every group key that is not part of a time, such as the device."""

    keys: tuple[GroupKey, ...]
    time: GroupKey

    @classmethod
    def of(cls, groups: GroupBaseline, schema: pa.Schema) -> Self | None:
        """The time is that of a key such as hour(ts), or else the first timestamp in `schema`."""
        times = [key for key in groups.keys if key.time_part]
        times += [GroupKey(field) for field, kind in leaves(schema) if pa.types.is_timestamp(kind)]
        keys = tuple(key for key in groups.keys if not key.time_part and times and key.field != times[0].field)
        return cls(keys, times[0]) if times else None

    def series_keys(self, chunk: pa.RecordBatch) -> np.ndarray:
        if not self.keys:
            return np.full(len(chunk), WHOLE_TABLE_KEY, np.uint64)
        return nested_keys([key.values(chunk) for key in self.keys])[-1]

    def label(self, row: pa.RecordBatch) -> str:
        """Words such as "device = a7", or "" if the whole table is one series."""
        return group_labels(self.keys, [key.values(row) for key in self.keys])[0].as_py() if self.keys else ""

    def seconds(self, chunk: pa.RecordBatch) -> np.ndarray:
        """Each row's time, or NaN."""
        moments = self._moments(chunk)
        return _doubles(moments) if is_moment(moments.type) else np.full(len(chunk), np.nan)

    def series(
        self, groups: GroupBaseline, field: Field, index: int, row: pa.RecordBatch, chunks: Sequence[pa.RecordBatch]
    ) -> Series | None:
        """The number feature `index` in `chunks`, which are near `row`. None if there is too little to plot."""
        chunks = [row, *chunks]
        times = np.concatenate([self.seconds(chunk) for chunk in chunks])
        values = np.concatenate(
            [_doubles(as_numbers(read_fields(own, [field])[0], field.name, True)) for own in chunks]
        )
        centers, inverse_spreads = groups.table[groups.groups_of(chunks), index].T
        with np.errstate(over="ignore"):
            lows, highs = (centers + own[index] / inverse_spreads for own in (groups.profile.low, groups.profile.high))
        is_plain = np.isfinite(times) & (np.abs([values, lows, highs]) < _LARGEST).all(axis=0)
        order = np.flatnonzero(is_plain)[np.argsort(times[is_plain], kind="stable")]
        if not is_plain[0] or len(np.unique(times[order])) < _FEWEST_POINTS:
            return None
        return Series(
            times[order], values[order], lows[order], highs[order], times[0], values[0], self._moments(row).type
        )

    def _moments(self, chunk: pa.RecordBatch) -> pa.Array:
        (values,) = read_fields(chunk, [self.time.field])
        values = values.cast(stored_type(values.type))
        return self.time.moments(values) if self.time.time_part else values


def _doubles(values: pa.Array) -> np.ndarray:
    return np.array(plain_numbers(values).to_numpy(zero_copy_only=False), np.float64)
