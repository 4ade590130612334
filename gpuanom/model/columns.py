"""A model's features, and how a table's columns become arrays of numbers and of category codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import Device, pooled
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import fill_matrix, is_nested, matrix_dtype
from gpuanom.model.batch import MISSING_CODE, EncodedRows
from gpuanom.model.fields import Field, as_numbers, read_fields
from gpuanom.model.fitted_types import FittedTypes
from gpuanom.model.group_keys import GroupKey
from gpuanom.model.keys import MISSING_KEY, KeyIndex, keys_of, per_value

MOST_LEVELS = 100_000

_NO_SCHEMA = pa.schema([])


class Levels:
    """The values that a category held in the fitting sample, commonest first.

    A row's code is `MISSING_CODE`, `UNSEEN_CODE`, or 2 plus its value's place here.
    """

    def __init__(self, keys: np.ndarray, counts: np.ndarray) -> None:
        self.keys, self.counts, self._index = keys, counts, KeyIndex(keys)

    @classmethod
    def of(cls, keys: np.ndarray) -> Self:
        distinct, counts = np.unique(keys[keys != MISSING_KEY], return_counts=True)
        order = np.argsort(-counts, kind="stable")[:MOST_LEVELS]
        return cls(distinct[order], counts[order])

    def codes(self, values: pa.Array) -> np.ndarray:
        def plain_codes(plain: pa.Array) -> np.ndarray:
            keys = keys_of(plain)
            return np.where(keys == MISSING_KEY, np.int32(MISSING_CODE), self._index.find(keys) + 2)

        return per_value(values, plain_codes)

    def to_state(self) -> State:
        return State({"keys": self.keys, "counts": self.counts})

    @classmethod
    def from_state(cls, state: State) -> Self:
        keys = state.array("keys", "u8", (None,))
        return cls(keys, state.array("counts", "i8", keys.shape))


@dataclass(frozen=True)
class Columns:
    numbers: tuple[Field, ...]
    categories: tuple[Field, ...] = ()
    levels: tuple[Levels, ...] = ()  # one for each category
    from_text: frozenset[str] = frozenset()  # the numbers that were stored as text when fitted
    schema: pa.Schema = _NO_SCHEMA  # the fitted table's types for the columns that the model reads

    @cached_property
    def features(self) -> list[str]:
        return [field.name for field in (*self.numbers, *self.categories)]

    @cached_property
    def is_single(self) -> np.ndarray | None:
        """Which numbers were fitted as float32. It is None if some number is nested."""
        if any(len(field.path) > 1 or field.position for field in self.numbers):
            return None
        singles = {column.name for column in self.schema if column.type == pa.float32()}
        return np.array([field.name in singles for field in self.numbers], bool)

    def fitted_types(self, keys: Sequence[GroupKey]) -> FittedTypes:
        return FittedTypes.of(self.schema, self.numbers, self.categories, keys)

    def encode(self, chunks: Sequence[pa.RecordBatch], device: Device, numbers: Array | None = None) -> EncodedRows:
        """The rows of all chunks, in `device`'s staging memory. A column's type may differ between chunks.

        `numbers` stands in for the number features if they are a matrix on `device` already.
        """
        count = sum(map(len, chunks)) if numbers is None else len(numbers)
        missing, codes = pooled((count,), "i4"), _staging(device, (len(self.categories), count), np.int32, "C")
        missing.fill(0)
        start = 0
        for chunk in chunks if self.categories else ():
            own = slice(start, start := start + len(chunk))
            for index, values in enumerate(read_fields(chunk, self.categories)):
                if is_nested(values.type):
                    raise InputError(f"Column {self.categories[index].name!r} holds {values.type}, not categories.")
                codes[index, own] = self.levels[index].codes(values)
                if (is_missing := codes[index, own] == MISSING_CODE).any():
                    missing[own] += is_missing
        if numbers is None:
            return EncodedRows(self.number_matrix(chunks, device, missing), codes, missing)
        return EncodedRows(numbers, codes, device.put(missing) + device.xp.isnan(numbers).sum(axis=1))

    def number_matrix(
        self, chunks: Sequence[pa.RecordBatch], device: Device, missing: np.ndarray | None = None
    ) -> np.ndarray:
        """The number features, with NaN for a missing value. Adds each row's count of those to `missing`."""
        arrays = [
            [
                as_numbers(values, field.name, field.name in self.from_text)
                for field, values in zip(self.numbers, read_fields(chunk, self.numbers), strict=True)
            ]
            for chunk in chunks
        ]
        dtype = matrix_dtype(list({array.type for own in arrays for array in own}))
        X, start = _staging(device, (sum(map(len, chunks)), len(self.numbers)), dtype, "F"), 0
        for chunk, own in zip(chunks, arrays if self.numbers else (), strict=False):
            fill_matrix(own, X, start, missing)
            start += len(chunk)
        return X

    def to_state(self) -> State:
        state = State.joined({str(index): levels for index, levels in enumerate(self.levels)})
        state.values |= {"numbers": self.numbers, "categories": self.categories, "from_text": sorted(self.from_text)}
        state.arrays["schema"] = np.frombuffer(self.schema.serialize(), np.uint8)
        return state

    @classmethod
    def from_state(cls, state: State) -> Self:
        numbers, categories = (tuple(map(Field.from_json, state.values[kind])) for kind in ("numbers", "categories"))
        levels = tuple(Levels.from_state(state.part(str(index))) for index in range(len(categories)))
        schema = pa.ipc.read_schema(pa.py_buffer(state.array("schema", "u1", (None,))))
        return cls(numbers, categories, levels, frozenset(state.values["from_text"]), schema)


def _staging(device: Device, shape: tuple[int, int], dtype: DTypeLike, order: Literal["C", "F"]) -> np.ndarray:
    return device.staging(shape, dtype, order) if all(shape) else np.empty(shape, dtype, order)
