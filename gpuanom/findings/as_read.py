"""The top rows as the scoring pass read them.

Where files disagree about a column's type, the top rows are written in a common one. That can change what a value
means to the model, as when a time without a zone is labelled UTC. So rows are explained in their own files' types.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class RowsAsRead:
    chunks: list[pa.RecordBatch]  # one for each combination of types
    indices: list[np.ndarray]  # for each chunk, the indices of its rows among the top rows, ascending

    @classmethod
    def of(cls, rows: pa.RecordBatch, originals: Mapping[str, Sequence[pa.Array]], order: np.ndarray) -> Self:
        """`rows`, with some columns replaced. Row `i` takes the value at `order[i]` in a column's `originals`."""
        if not originals:
            return cls([rows], [np.arange(len(rows))])
        kinds = {name: list(dict.fromkeys(own.type for own in arrays)) for name, arrays in originals.items()}
        choices = [
            np.repeat([kinds[name].index(own.type) for own in arrays], list(map(len, arrays)))[order]
            for name, arrays in originals.items()
        ]
        combinations, of_row = np.unique(np.column_stack(choices), axis=0, return_inverse=True)
        chunks, indices = [], [np.flatnonzero(of_row == index) for index in range(len(combinations))]
        for combination, own in zip(combinations, indices, strict=True):
            chunk = rows.take(own)
            for (name, arrays), choice in zip(originals.items(), combination, strict=True):
                kind = kinds[name][choice]
                padded = pa.concat_arrays([part if part.type == kind else pa.nulls(len(part), kind) for part in arrays])
                chunk = chunk.set_column(chunk.schema.get_field_index(name), name, padded.take(order[own]))
            chunks.append(chunk)
        return cls(chunks, indices)

    def changed(self, change: Callable[[pa.RecordBatch], pa.RecordBatch]) -> Self:
        return type(self)(list(map(change, self.chunks)), self.indices)

    def selected(self, names: Sequence[str], new_names: Sequence[str]) -> Self:
        return self.changed(lambda chunk: chunk.select(names).rename_columns(new_names))

    def taken(self, wanted: np.ndarray) -> Self:
        """The rows at these ascending indices, numbered from 0 again."""
        masks = [np.isin(own, wanted) for own in self.indices]
        parts = [
            (chunk.filter(mask), np.searchsorted(wanted, own[mask]))
            for chunk, own, mask in zip(self.chunks, self.indices, masks, strict=True)
            if mask.any()
        ]
        return type(self)([chunk for chunk, _ in parts], [own for _, own in parts])

    def map(self, function: Callable[[pa.RecordBatch], np.ndarray]) -> np.ndarray:
        """The entry that `function` gives each row, in the order of the top rows."""
        return np.concatenate(list(map(function, self.chunks)))[np.argsort(np.concatenate(self.indices))]
