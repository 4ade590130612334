"""A job's findings: its top rows with their reasons, groups and hints."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from gpuanom.findings.places import Places
from gpuanom.findings.triage import Group, Kind, TopRow, group_rows, hint_of
from gpuanom.model.reasons import Feature, Reason


@dataclass(frozen=True)
class Findings:
    top: pa.Table
    features: Sequence[Feature]
    places: Places
    rows: list[TopRow]
    groups: list[Group]

    @classmethod
    def of(
        cls,
        top: pa.Table,
        reasons: list[list[Reason]],
        file_indices: np.ndarray,
        features: Sequence[Feature],
        places: Places,
    ) -> Self:
        rows = list(map(TopRow, reasons, file_indices.tolist(), top["is_anomaly"].to_pylist()))
        return cls(top, features, places, rows, group_rows(rows, places))

    @cached_property
    def group_of_row(self) -> dict[int, Group]:
        return {index: group for group in self.groups for index in group.rows}

    def table(self) -> pa.Table:
        """The top rows with the columns `reasons`, `pattern` and `hint`."""
        groups = [self.group_of_row.get(index) for index in range(len(self.rows))]
        columns = {
            "reasons": ["; ".join(map(str, row.reasons)) or "no column stands out" for row in self.rows],
            "pattern": [group.title if group and group.kind is not Kind.ISOLATED else None for group in groups],
            "hint": [hint_of(row, group, self.places) for row, group in zip(self.rows, groups, strict=True)],
        }
        table, start = self.top, self.top.column_names.index("is_anomaly") + 1
        for at, (name, texts) in enumerate(columns.items(), start):
            table = table.add_column(at, name, pa.array(texts, pa.string()))
        return table
