"""A CSV file's columns and rows.

DuckDB chooses types from the first rows, and takes a column of numbers for text if it cannot parse one of them. So the
pass that counts the rows also checks every value, and a column that is not clearly numbers or text is marked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from gpuanom.sources.csv_reader import CsvReader, Dialect, open_csv, sql_literal, text_size
from gpuanom.sources.listing import SourceFile
from gpuanom.sources.schema import DOUBT
from gpuanom.sources.source import BATCH_BYTES, Rows

# These are missing values in any column but one of text. There, NA may well be Namibia, so one of the first kind is
# missing only if the file's other columns show that it is used that way.
_MARKERS = ["NA", "N/A", "#N/A", "NULL", "null", "NaN", "nan", "\\N"]
_MISSING = ["", *_MARKERS, "na", "n/a", "Null", "None", "none", "-", "?", "."]
_SEPARATORS = "' \u2019\u00a0\u202f"  # between thousands, whatever the decimal mark is
_WITH_POINT = rf"[-+]?(\d*|[1-9]\d{{0,2}}((,\d\d)*[,{_SEPARATORS}]\d{{3}})+)(\.\d*)?([eE][-+]?\d+)?"
_WITH_COMMA = rf"[-+]?(\d*|[1-9]\d{{0,2}}([.{_SEPARATORS}]\d{{3}})+)(,\d*)?([eE][-+]?\d+)?"
_DECORATION = "[-+\u2212()<>$\u20ac\u00a3\u00a5% \u00a0]*"
_UNIT = r" [a-zA-Z\x{b0}/]{1,4}"
_LIKE_A_NUMBER = f"{_DECORATION}({_WITH_POINT}|{_WITH_COMMA})({_DECORATION}|{_UNIT})"
_TIME_TYPES = {
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
}
_TIME_PATTERNS = {"DATE": "[^:]*", "TIMESTAMP": "[^:]*(:[0-9:. ]*)?", "TIMESTAMP WITH TIME ZONE": ".*"}


class _Reading(NamedTuple):
    """One way to read a column."""

    type: pa.DataType
    sql: str  # gives null for a value that cannot be read this way


@dataclass(frozen=True, slots=True)
class CsvFile(SourceFile):
    schema: pa.Schema
    n_rows: int
    options: dict[str, object]
    expressions: dict[str, str]  # the SQL for each column
    is_empty: str  # the SQL that finds rows of nothing but delimiters
    row_bytes: int  # the sum of each column's longest value
    text_bytes: int

    @classmethod
    def scan(cls, file: SourceFile) -> Self:
        with open_csv(file, text_bytes := text_size(file)) as reader:
            dialect = reader.dialect(_MISSING)
            columns = [_Column(f"c{index}", name, dialect) for index, name in enumerate(dialect.types)]
            is_empty = " and ".join(f"coalesce(trim({column.raw}), '') = ''" for column in columns)
            n_lines, n_empty = _count(reader, dialect, columns, "count(*)", f"count(*) filter ({is_empty})")
            if any(column.is_unclear for column in columns):  # rare, so most files are spared these slower checks
                for column in columns:
                    column.add_separator_readings()
                _count(reader, dialect, columns)
            has_commas = any(column.fitting[:1] == ["comma"] and "point" not in column.fitting for column in columns)
            chosen = [column.choose(has_commas) for column in columns]
            markers = {text for own, read in zip(columns, chosen, strict=True) if read for text in own.markers}
            fields, expressions = [], {}
            for column, reading in zip(columns, chosen, strict=True):
                doubt = None if reading else column.doubt(reader, has_commas)
                reading = reading or _Reading(pa.string(), _unless_in(column.raw, ["", *sorted(markers)]))
                fields.append(pa.field(column.name, reading.type, metadata={DOUBT: doubt} if doubt else None))
                expressions[column.name] = reading.sql
        file.require_unchanged()
        layout = pa.schema(fields), n_lines - n_empty, dialect.options, expressions, is_empty if n_empty else "false"
        row_bytes = sum(column.found["longest"] or 0 for column in columns)
        return cls(file.location, file.name, file.size, file.version, file.folder, *layout, row_bytes, text_bytes)

    def read(self, columns: Sequence[str], batch_rows: int) -> Iterator[Rows]:
        what, position = ", ".join([self.is_empty, *(self.expressions[name] for name in columns)]), 0
        batch_rows = max(1, min(batch_rows, BATCH_BYTES // max(self.row_bytes, 1)))
        with open_csv(self, self.text_bytes) as reader:
            for records in reader.select(what, self.options).to_arrow_reader(batch_rows):
                if self.location.is_local or not position:  # each remote check is a request
                    self.require_unchanged()
                kept = np.flatnonzero(~records[0].to_numpy(zero_copy_only=False))
                arrays = (records if len(kept) == len(records) else records.take(kept)).columns[1:]
                if len(kept):
                    yield Rows(
                        position + kept,
                        {
                            name: pa.nulls(len(kept)) if self.schema.field(name).type == pa.null() else values
                            for name, values in zip(columns, arrays, strict=True)
                        },
                    )
                position += len(records)
        self.require_unchanged()


def _count(reader: CsvReader, dialect: Dialect, columns: list["_Column"], *others: str) -> list[int]:
    """One pass over the file, which fills in what each column has found, and gives the `others` totals."""
    (totals,) = reader.select(", ".join([*(own.totals for own in columns), *others]), dialect.options).fetchall()
    for column, found in zip(columns, totals, strict=False):
        column.found = found
    return list(totals[len(columns) :])


class _Column:
    """Counts how many of a column's values each reading fits, and then chooses one."""

    def __init__(self, raw: str, name: str, dialect: Dialect) -> None:
        self.raw, self.name, self._dialect = raw, name, dialect
        self.found: dict[str, Any] = {}
        self._value = value = _unless_in(f"trim({raw})", _MISSING)
        kind = dialect.types[name]
        self._readings = {
            "integer": _Reading(pa.int64(), _if_matches(value, r"[-+]?\d+", f"try_cast({value} as BIGINT)")),
            "float": _Reading(pa.float64(), f"if(contains({raw}, '_'), null, try_cast({value} as DOUBLE))"),
        }
        if kind in _TIME_TYPES and (layout := dialect.time_formats.get(kind)) and not layout.startswith("%Y-%m"):
            swapped = layout.replace("%d", "\0").replace("%m", "%d").replace("\0", "%m")
            for key, own in {"time": layout, "swapped": swapped}.items():
                if key == "time" or not layout.startswith("%Y"):
                    sql = f"try_strptime({value}, {sql_literal(own)})::{kind}"
                    self._readings[key] = _Reading(_TIME_TYPES[kind], sql)
        elif kind in _TIME_TYPES:
            # A time of day or a zone may first appear far down the file, and a narrower cast would drop it.
            for own in [kind] if kind == "TIME" else [own for own in _TIME_PATTERNS if own >= kind]:
                sql = _if_matches(value, _TIME_PATTERNS.get(own, ".*"), f"try_cast({value} as {own})")
                self._readings[own] = _Reading(_TIME_TYPES[own], sql)
        else:
            self._readings["boolean"] = _Reading(pa.bool_(), _if_matches(value, "(?i)true|false", f"{value}::BOOLEAN"))

    def add_separator_readings(self) -> None:
        value = self._value
        for key, pattern, thousands in (("point", _WITH_POINT, ","), ("comma", _WITH_COMMA, ".")):
            digits = f"translate({value}, {sql_literal(thousands + _SEPARATORS)}, '')"
            sql = _if_matches(value, pattern, f"try_cast(replace({digits}, ',', '.') as DOUBLE)")
            self._readings[key] = _Reading(pa.float64(), sql)

    @property
    def totals(self) -> str:
        value = self._value
        has_digit = _if_matches(value, r".*\d.*", "1")
        totals = {key: f"count({reading.sql})" for key, reading in self._readings.items()}
        totals |= {"values": f"count({value})", "longest": f"max(strlen({self.raw}))"}
        totals["like_numbers"] = (
            f"count(coalesce({self._readings['float'].sql}, {_if_matches(value, _LIKE_A_NUMBER, has_digit)}))"
        )
        totals["codes"] = "count(" + _if_matches(value, r"0\d+|\d{20,}", "1") + ")"
        totals["same_width"] = f"min(strlen({value})) = max(strlen({value}))"
        totals["markers"] = f"list(distinct {self.raw}) filter ({_is_in(self.raw, _MARKERS)})"
        return "{" + ", ".join(f"'{key}': {sql}" for key, sql in totals.items()) + "}"

    @property
    def markers(self) -> list[str]:
        return self.found["markers"] or []

    @property
    def fitting(self) -> list[str]:
        return [key for key in self._readings if self.found[key] == self.found["values"]]

    @property
    def _holds_codes(self) -> bool:
        """Whether it holds digits, such as postcodes, that would not survive as numbers."""
        found = self.found
        are_usual = found["same_width"] or 20 * found["codes"] > found["values"]  # a stray 07 is just a number
        return bool(found["codes"] and are_usual and found["float"] - found["integer"] <= found["codes"])

    @property
    def is_unclear(self) -> bool:
        """Whether most of it looks like numbers, although not all of it is plain ones."""
        found = self.found
        return not self._holds_codes and found["float"] < found["values"] <= 2 * found["like_numbers"]

    def choose(self, has_commas: bool) -> _Reading | None:
        """None for text. `has_commas` says whether another column certainly has decimal commas."""
        fitting = self.fitting
        if not self.found["values"]:
            return _Reading(pa.null(), "null")
        if not fitting or self._holds_codes or {"time", "swapped"} <= set(fitting):
            return None
        if fitting[0] == "float" and "comma" in fitting and has_commas:
            return None  # 1.234 may be a thousand here
        if fitting[:2] == ["point", "comma"]:  # 1,234
            return self._readings["comma"] if has_commas else None
        return self._readings[fitting[0]]

    def doubt(self, reader: CsvReader, has_commas: bool) -> str | None:
        """For a column that is left as text although most of it looks like numbers: where, and why."""
        found = self.found
        if not (self.is_unclear or ("float" in self.fitting and not self._holds_codes)):
            return None
        is_ambiguous = bool(self.fitting)
        uses_commas = "float" in self.fitting or (not is_ambiguous and found["comma"] > found["float"])
        types = {f"c{index}": "VARCHAR" for index in range(len(self._dialect.types))} | {self.raw: "DOUBLE"}
        padded = list({left + text + right for text in _MISSING for left in ("", " ") for right in ("", " ")})
        options = {"columns": types, "nullstr": padded, "decimal_separator": "," if uses_commas else "."}
        unfit = reader.first_unfit(self._dialect.options | options, self.raw)
        place, text = (f", line {unfit[0]}", repr(unfit[1][:40])) if unfit else ("", "a value")
        problem = "in which the separator may mark decimals or thousands" if is_ambiguous else "which is not a number"
        return f"{reader.file.location}{place}: the column {self.name!r} holds numbers, and also {text}, {problem}."


def _unless_in(sql: str, texts: list[str]) -> str:
    return f"if({_is_in(sql, texts)}, null, {sql})"


def _is_in(sql: str, texts: list[str]) -> str:
    """DuckDB would turn each long `in` list into a join, which is slow to plan for a wide file."""
    return f"list_contains({sql_literal(texts)}, {sql})"


def _if_matches(sql: str, pattern: str, then: str) -> str:
    return f"if(regexp_full_match({sql}, {sql_literal(pattern)}), {then}, null)"
