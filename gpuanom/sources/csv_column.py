"""What the columns of a CSV file hold.

DuckDB chooses types from the first rows, and takes a column of numbers for text if it cannot parse one of them. So the
pass that counts the rows also checks every value, and a column that is not clearly numbers or text is marked.
"""

import re
from typing import Any, NamedTuple

import pyarrow as pa

from gpuanom.sources.csv_reader import CsvReader, Dialect, sql_literal

# These are missing values in any column but one of text. There, NA may well be Namibia, so one of the first kind is
# missing only if the file's other columns show that it is used that way.
_MARKERS = ["NA", "N/A", "#N/A", "NULL", "null", "NaN", "nan", "\\N", "<NA>", "NaT"]
MISSING = ["", *_MARKERS, "na", "n/a", "Null", "None", "none", "-", "?", "."]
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
_OFFSET = r":\d\d(?:\.\d+)? ?([-+]\d\d(?::?\d\d)?)$"
_MOST_LABELS = 10  # A few different numbers, such as versions or grades, may be labels beside words.


class _Reading(NamedTuple):
    """One way to read a column."""

    type: pa.DataType
    sql: str  # gives null for a value that cannot be read this way


class CsvColumn(NamedTuple):
    """What the check found in one column."""

    raw: str  # the SQL for its text
    reading: _Reading | None  # None for text
    doubt: str | None  # why it is text although it looks like numbers
    markers: list[str]  # the words for a missing value that it holds
    has_many_numbers: bool  # too many different ones to be labels
    holds_codes: bool  # digits that would not survive as numbers
    n_blank: int  # values that are empty and have no quotes
    non_iso_text: str | None  # a value that has digits and does not start like an ISO date
    zones: frozenset[str]  # of its times, if some have an offset

    @property
    def type(self) -> pa.DataType:
        return self.reading.type if self.reading else pa.string()

    def as_written_times(self) -> "CsvColumn":
        """The column as text, in which whatever stands for a missing time is still missing."""
        return self._replace(reading=_Reading(pa.string(), _unless_in(f"trim({self.raw})", MISSING)))


def count_values(reader: CsvReader, dialect: Dialect, columns: list["ColumnCheck"], *others: str) -> list[int]:
    """One pass over the file, which fills in what each column has found, and gives the `others` totals."""
    options = dialect.options | {"allow_quoted_nulls": False}
    (totals,) = reader.select(", ".join([*(own.totals for own in columns), *others]), options).fetchall()
    for column, found in zip(columns, totals, strict=False):
        column.found = found
    return list(totals[len(columns) :])


class ColumnCheck:
    """Counts how many of a column's values each reading fits, and then chooses one."""

    def __init__(self, raw: str, name: str, dialect: Dialect) -> None:
        self.raw, self.name, self._dialect = raw, name, dialect
        self.found: dict[str, Any] = {}
        self._value = value = _unless_in(f"trim({raw})", MISSING)
        kind = dialect.types[name]
        self._readings = {
            "integer": _Reading(pa.int64(), _if_matches(value, r"[-+]?\d+", f"try_cast({value} as BIGINT)")),
            "float": _Reading(pa.float64(), f"if(contains({raw}, '_'), null, try_cast({value} as DOUBLE))"),
        }
        if kind in _TIME_TYPES and (layout := dialect.time_formats.get(kind)) and not layout.startswith("%Y-%m"):
            for own in _orders(layout):
                self._readings[own] = _Reading(_TIME_TYPES[kind], f"try_strptime({value}, {sql_literal(own)})::{kind}")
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
        value, raw = self._value, self.raw
        if_digit = _if_matches(value, r".*\d.*", f"hash({value})::DOUBLE")
        totals = {key: f"count({reading.sql})" for key, reading in self._readings.items()}
        totals |= {"values": f"count({value})", "longest": f"max(strlen({self.raw}))"}
        number = f"coalesce({self._readings['float'].sql}, {_if_matches(value, _LIKE_A_NUMBER, if_digit)})"
        totals |= {"like_numbers": f"count({number})", "first": f"any_value({value})"}
        totals |= {"blank": f"count(*) - count({raw})", "quoted_blank": f"bool_or({raw} = '')"}
        totals["spaced"] = f"bool_and(starts_with({raw}, ' '))"
        if self._dialect.types[self.name] in ("BIGINT", "DOUBLE"):  # spared the checks that are slow to plan
            totals |= dict.fromkeys(["distinct", "distinct_numbers"], f"approx_count_distinct({raw})")
            totals["non_iso"] = f"any_value({raw})"
        else:
            totals["distinct"] = f"approx_count_distinct({value})"
            totals["distinct_numbers"] = f"approx_count_distinct({number})"
            is_non_iso = rf"regexp_matches({raw}, '\d') and not regexp_matches({raw}, '^ *\d{{4}}-\d\d')"
            totals["non_iso"] = f"any_value(if({is_non_iso}, {raw}, null))"
        if "TIMESTAMP WITH TIME ZONE" in self._readings:
            totals["offsets"] = f"list(distinct regexp_extract({value}, {sql_literal(_OFFSET)}, 1))"
        totals["codes"] = "count(" + _if_matches(value, r"0\d+|\d{20,}", "1") + ")"
        totals["same_width"] = f"min(strlen({value})) = max(strlen({value}))"
        totals["markers"] = f"list(distinct if({_is_in(f'trim({raw})', _MARKERS)}, trim({raw}), null))"
        return "{" + ", ".join(f"'{key}': {sql}" for key, sql in totals.items()) + "}"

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
        """Whether most of its values, or of its different values, look like numbers, but not all are plain ones."""
        found = self.found
        are_most = found["values"] <= 2 * found["like_numbers"]
        are_most |= found["distinct_numbers"] > max(_MOST_LABELS, found["distinct"] / 2)
        return not self._holds_codes and found["float"] < found["values"] and are_most

    def result(self, reader: CsvReader, has_commas: bool, has_points: bool) -> CsvColumn:
        """`has_commas` and `has_points` say whether some column certainly has that decimal mark."""
        found, reading = self.found, self._choose(has_commas, has_points)
        doubt = None if reading else self._doubt(reader)
        digits = found["distinct_numbers"] > _MOST_LABELS, self._holds_codes
        markers = [text for text in found["markers"] or () if text]
        has_zones = reading and getattr(reading.type, "tz", None)
        zones = frozenset(_zone(own) for own in found["offsets"] if own is not None) if has_zones else frozenset[str]()
        return CsvColumn(self.raw, reading, doubt, markers, *digits, found["blank"], found["non_iso"], zones)

    def _choose(self, has_commas: bool, has_points: bool) -> _Reading | None:
        """None for text."""
        fitting = self.fitting
        if not self.found["values"]:
            return _Reading(pa.null(), "null")
        if not fitting or self._holds_codes or sum("%" in key for key in fitting) > 1:  # several orders of a date
            return None
        # Spreadsheets write semicolons between values where the comma is the decimal mark.
        may_have_commas = has_commas or (self._dialect.options["delim"] == ";" and not has_points)
        if fitting[0] == "float" and "comma" in fitting and may_have_commas:
            return None  # 1.234 may be a thousand here
        if fitting[:2] == ["point", "comma"]:  # 1,234
            return self._readings["comma"] if has_commas else None
        return self._readings[fitting[0]]

    def _doubt(self, reader: CsvReader) -> str | None:
        """For a column that is left as text although it looks like numbers: where, and why."""
        found = self.found
        if not (self.is_unclear or ("float" in self.fitting and not self._holds_codes)):
            return None
        is_ambiguous = bool(self.fitting)
        uses_commas = "float" in self.fitting or (not is_ambiguous and found["comma"] > found["float"])
        types = {f"c{index}": "VARCHAR" for index in range(len(self._dialect.types))} | {self.raw: "DOUBLE"}
        padded = list({left + text + right for text in MISSING for left in ("", " ") for right in ("", " ")})
        options = {"columns": types, "nullstr": padded, "decimal_separator": "," if uses_commas else "."}
        unfit = reader.first_unfit(self._dialect.options | options, self.raw)
        place, text = (f", line {unfit[0]}", repr(unfit[1][:40])) if unfit else ("", "a value")
        problem = "in which the separator may mark decimals or thousands" if is_ambiguous else "which is not a number"
        return f"{reader.file.location}{place}: the column {self.name!r} holds numbers, and also {text}, {problem}."


def _orders(layout: str) -> list[str]:
    """A date's format, and the other usual orders of its day, month and year that the same text could be in."""
    parts = re.fullmatch(r"%([dmyY])(\W)%([dm])\W%([dmyY])(.*)", layout)
    if not parts or parts[1] == "Y":
        return [layout]
    orders = ["dmY", "mdY"] if parts[4] == "Y" else ["dmy", "mdy", "ymd"]
    return [parts[2].join(f"%{letter}" for letter in order) + parts[5] for order in orders]


def _zone(offset: str) -> str:
    """Arrow's name for an offset such as +09 or -0330. Z gives none, and is not certain to mean the zone UTC."""
    digits = (offset or "+00").replace(":", "").ljust(5, "0")
    return f"{digits[:3]}:{digits[3:]}"


def _unless_in(sql: str, texts: list[str]) -> str:
    return f"if({_is_in(sql, texts)}, null, {sql})"


def _is_in(sql: str, texts: list[str]) -> str:
    """DuckDB would turn each long `in` list into a join, which is slow to plan for a wide file."""
    return f"list_contains({sql_literal(texts)}, {sql})"


def _if_matches(sql: str, pattern: str, then: str) -> str:
    return f"if(regexp_full_match({sql}, {sql_literal(pattern)}), {then}, null)"
