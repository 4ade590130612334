"""Which columns a model scores, and how they become arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from gpuanom.device import Device, pooled
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import fill_matrix, is_moment, is_number, matrix_dtype
from gpuanom.model.batch import EncodedRows


@dataclass(frozen=True)
class Columns:
    features: list[str]

    @property
    def inputs(self) -> list[str]:
        """The table's columns that `encode` reads."""
        return self.features

    def encode(self, chunks: Sequence[pa.RecordBatch], device: Device) -> EncodedRows:
        """The rows of all chunks, in `device`'s staging memory. A column's type may differ between chunks."""
        numbers = [[_as_numbers(chunk[name], name) for name in self.features] for chunk in chunks]
        count, dtype = sum(map(len, chunks)), matrix_dtype(list({array.type for own in numbers for array in own}))
        X, missing, start = device.staging((count, len(self.features)), dtype, "F"), pooled((count,), "i4"), 0
        missing.fill(0)
        for chunk, arrays in zip(chunks, numbers, strict=True):
            fill_matrix(arrays, X, start, missing)
            start += len(chunk)
        return EncodedRows(X, missing)


def _as_numbers(values: pa.Array, name: str) -> pa.Array:
    if is_number(values.type) or is_moment(values.type):
        return values
    if values.null_count < len(values):
        raise InputError(f"Column {name!r} holds {values.type}, not numbers.")
    return pa.nulls(len(values))
