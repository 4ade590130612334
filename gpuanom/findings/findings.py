"""A job's findings: its top rows with their reasons, groups and hints."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuanom.findings.as_read import RowsAsRead
from gpuanom.findings.places import Places
from gpuanom.findings.triage import Group, Kind, TopRow, group_rows, hint_of
from gpuanom.model.fields import read_fields
from gpuanom.model.keys import combine_keys, keys_of
from gpuanom.model.reasons import Feature, Reason, number_features
from gpuanom.model.series import Series
from gpuanom.model.table_model import TableModel


class RowSeries(NamedTuple):
    row: int  # an index into the top rows
    reason: Reason  # the one whose column is plotted
    label: str  # such as "device = a7"
    series: Series


@dataclass(frozen=True)
class Findings:
    top: pa.Table
    inputs: pa.RecordBatch  # the top rows' input columns, under the scored table's names
    as_read: RowsAsRead  # the same columns
    file_indices: np.ndarray
    model: TableModel
    input_names: Sequence[str]  # the scored table's spellings of `model.inputs`
    feature_names: Sequence[str]  # and of `model.features`
    places: Places

    @cached_property
    def features(self) -> list[Feature]:
        schema = self.inputs.select(self.input_names).rename_columns(self.model.inputs).schema
        return number_features(self.model.columns, self.model.profile, schema, self.feature_names)

    @cached_property
    def rows(self) -> list[TopRow]:
        reasons = self._model_inputs.map(
            lambda chunk: np.fromiter(self.model.reasons(chunk, self.feature_names, self.features), object)
        )
        return list(map(TopRow, reasons, self.file_indices.tolist(), self.top["is_anomaly"].to_pylist()))

    @cached_property
    def groups(self) -> list[Group]:
        return group_rows(self.rows, self.places)

    @cached_property
    def group_of_row(self) -> dict[int, Group]:
        return {index: group for group in self.groups for index in group.rows}

    @cached_property
    def originals(self) -> np.ndarray:
        """For each row, the index of the first row that equals it in every scored column and is in the same group."""
        originals, scores = np.arange(len(self.top)), self.top["anomaly_score"].to_numpy()
        ties = scores[1:] == scores[:-1]  # only rows with equal scores can be identical, and those are adjacent
        if ties.any():
            tied = np.flatnonzero(np.append(ties, False) | np.append(False, ties))
            keys = self._model_inputs.taken(tied).map(self._row_keys)
            _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
            originals[tied] = tied[firsts[inverse]]
        return originals

    def distinct(self, rows: Sequence[int]) -> dict[int, int]:
        """The first of each set of identical rows among `rows`, in order, with the size of its set."""
        _, firsts, counts = np.unique(self.originals[np.array(rows, int)], return_index=True, return_counts=True)
        return {rows[first]: count for first, count in sorted(zip(firsts.tolist(), counts.tolist(), strict=True))}

    def rows_to_plot(self, series_keys: np.ndarray, times: np.ndarray, most: int) -> dict[int, Reason]:
        """Among the first rows, whose series and times are given, a few that a finite number stands out in.

        The first row of each group is preferred. Two plots of one column of a series must be far apart in time.
        """
        firsts, timed = {group.rows[0] for group in self.groups}, np.flatnonzero(np.isfinite(times)).tolist()
        least_gap = np.ptp(times[timed]) / 10 if timed else 0
        chosen: dict[int, Reason] = {}
        for index in sorted(timed, key=lambda index: index not in firsts):
            row = self.rows[index]
            if len(chosen) == most or not (row.is_flagged and row.reasons and np.isfinite(row.reasons[0].value)):
                continue
            plot = series_keys[index], row.reasons[0].index
            alike = [other for other, reason in chosen.items() if (series_keys[other], reason.index) == plot]
            if all(abs(times[other] - times[index]) > least_gap for other in alike):
                chosen[index] = row.reasons[0]
        return dict(sorted(chosen.items()))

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

    @cached_property
    def _model_inputs(self) -> RowsAsRead:
        return self.as_read.selected(self.input_names, self.model.inputs)

    def _row_keys(self, chunk: pa.RecordBatch) -> np.ndarray:
        chunk, columns, groups = self.model.fitted_types.applied(chunk), self.model.columns, self.model.groups
        values = read_fields(chunk, [*columns.numbers, *columns.categories])
        values += [key.values(chunk) for key in (groups.keys if groups else ())]
        return reduce(combine_keys, map(keys_of, values))
