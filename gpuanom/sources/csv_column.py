"""What the columns of a CSV file hold.

DuckDB chooses types from the first rows, and takes a column of numbers for text if it cannot parse one of them. So the
pass that counts the rows also checks every value, and a column that is not clearly numbers or text is marked.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from gpuanom.core.threads import prefetched, thread_count
from gpuanom.sources import csv_values as values_as
from gpuanom.sources.csv_counts import Convert, TextCounts
from gpuanom.sources.csv_memory import KeptNumbers
from gpuanom.sources.csv_reader import CsvReader, Dialect, sql_literal
from gpuanom.sources.csv_values import MISSING

_TIME_TYPES = {
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
}
_TIME_PATTERNS = {"DATE": "[^:]*", "TIMESTAMP": "[^:]*(:[0-9:. ]*)?", "TIMESTAMP WITH TIME ZONE": ".*"}
MOST_LABELS = 10  # A few different numbers, such as versions or grades, may be labels beside words.


class _Reading(NamedTuple):
    """One way to read a column."""

    type: pa.DataType
    sql: str  # the column's text; or for a time, which DuckDB reads, null for a value that does not fit
    convert: Convert | None = None  # for anything but a time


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
    is_clean: bool  # whether no text is padded with spaces or stands for a missing value

    @classmethod
    def of_plain_numbers(cls, raw: str, kind: pa.DataType, different: list[float], n_blank: int) -> "CsvColumn":
        """What the check would find in a column that `csv_plain` has read."""
        reading = _Reading(kind, raw, values_as.integers if kind == pa.int64() else values_as.floats)
        has_many = len(different) > MOST_LABELS
        return cls(raw, reading, None, [], has_many, False, n_blank, str(different[0]), frozenset(), True)

    @property
    def type(self) -> pa.DataType:
        return self.reading.type if self.reading else pa.string()

    def as_written_times(self) -> "CsvColumn":
        """The column as text, in which whatever stands for a missing time is still missing."""
        return self._replace(reading=_Reading(pa.string(), self.raw, values_as.cleaned))

    def typed(self, selected: pa.Array) -> pa.Array:
        """The column's values, from what DuckDB gave for its reading's SQL."""
        if self.type == pa.null():
            return pa.nulls(len(selected))
        if self.reading and self.reading.convert:
            return self.reading.convert(selected if self.is_clean else values_as.cleaned(selected))
        return selected.cast(self.type)


def count_values(reader: CsvReader, dialect: Dialect, columns: list["ColumnCheck"]) -> tuple[int, int]:
    """One pass over the file, which fills in what each column has found. Returns the rows, and the empty ones."""
    what = ", ".join(sql for column in columns for sql in column.begin())
    n_rows = n_empty = 0
    batches = reader.batches(what, dialect.options | {"allow_quoted_nulls": False}, reader.batch_rows)
    for records in prefetched(batches) if thread_count() > 1 else batches:
        selected = iter(records.columns)
        texts = [column.add(selected) for column in columns]
        n_rows, n_empty = n_rows + len(records), n_empty + int(values_as.are_blank(texts, len(records)).sum())
    if undecided := [
        own for own in columns if own.found.has_too_many_to_compare and not (own.distinct or own.is_unclear)
    ]:
        _estimate_distinct(reader, dialect, undecided)
    return n_rows, n_empty


def _estimate_distinct(reader: CsvReader, dialect: Dialect, columns: list["ColumnCheck"]) -> None:
    """Fill in each column's `distinct`, in one more pass and in flat memory."""

    def counts(value: str) -> str:
        tests = " and ".join(f"regexp_full_match({value}, {sql_literal(own)})" for own in values_as.NUMBER_PATTERNS)
        return ", ".join(f"approx_count_distinct({value}) filter ({test})" for test in (tests, f"not ({tests})"))

    (row,) = reader.select(", ".join(counts(_cleaned_sql(own.raw)) for own in columns), dialect.options).fetchall()
    for column, numbers, words in zip(columns, row[::2], row[1::2], strict=True):
        column.distinct = numbers, words


class ColumnCheck:
    """Counts how many of a column's values each reading fits, and then chooses one."""

    found: TextCounts
    _numbers: list[pa.Array] | None  # of each batch, for as long as all are plain and there is room for them
    distinct: tuple[int, int] | None = None  # its different numbers and words, if both are too many to keep

    def __init__(self, raw: str, name: str, dialect: Dialect, kept: KeptNumbers) -> None:
        self.raw, self.name, self._dialect, self._kept = raw, name, dialect, kept
        kind, value = dialect.types[name], _cleaned_sql(raw)
        self._readings = {
            "integer": _Reading(pa.int64(), raw, values_as.integers),
            "float": _Reading(pa.float64(), raw, values_as.floats),
        }
        if kind in _TIME_TYPES and (layout := dialect.time_formats.get(kind)) and not layout.startswith("%Y-%m"):
            for own in _orders(layout):
                self._readings[own] = _Reading(_TIME_TYPES[kind], f"try_strptime({value}, {sql_literal(own)})::{kind}")
        elif kind in _TIME_TYPES:
            # A time of day or a zone may first appear far down the file, and a narrower cast would drop it.
            for own in [kind] if kind == "TIME" else [own for own in _TIME_PATTERNS if own >= kind]:
                fits = f"regexp_full_match({value}, {sql_literal(_TIME_PATTERNS.get(own, '.*'))})"
                self._readings[own] = _Reading(_TIME_TYPES[own], f"if({fits}, try_cast({value} as {own}), null)")
        else:
            self._readings["boolean"] = _Reading(pa.bool_(), raw, values_as.booleans)
        self._times = [key for key, reading in self._readings.items() if not reading.convert]

    def add_separator_readings(self) -> None:
        self._readings["point"] = _Reading(pa.float64(), self.raw, values_as.with_decimal_point)
        self._readings["comma"] = _Reading(pa.float64(), self.raw, values_as.with_decimal_comma)

    def begin(self) -> list[str]:
        """Start counting afresh. Returns the SQL for what `add` takes."""
        converters = {key: reading.convert for key, reading in self._readings.items() if reading.convert}
        self.found = TextCounts(converters, "TIMESTAMP WITH TIME ZONE" in self._readings)
        self._numbers = []
        return [self.raw, *(self._readings[key].sql for key in self._times)]

    def add(self, selected: Iterator[pa.Array]) -> pa.Array:
        """Count this column's share of a batch, and return its text."""
        numbers = self.found.add(texts := next(selected))
        if self._numbers is not None and numbers is not None and self._kept.has_room_for(numbers):
            self._numbers.append(numbers)
        else:
            self._numbers = None
        for key in self._times:
            self.found.fits[key] += len(texts) - next(selected).null_count
        return texts

    @property
    def fitting(self) -> list[str]:
        return [key for key in self._readings if self.found.fits[key] == self.found.values]

    @property
    def _holds_codes(self) -> bool:
        """Whether it holds digits, such as postcodes, that would not survive as numbers."""
        found = self.found
        are_usual = len(found.widths) == 1 or 20 * found.codes > found.values  # a stray 07 is just a number
        return bool(found.codes and are_usual and found.fits["float"] - found.fits["integer"] <= found.codes)

    @property
    def is_unclear(self) -> bool:
        """Whether most of its values, or of its different values, look like numbers, but not all are plain ones."""
        found = self.found
        are_most = found.values <= 2 * found.like_numbers
        numbers, words = self.distinct or (len(found.numbers), len(found.words))
        are_most |= numbers > max(MOST_LABELS, words)
        return not self._holds_codes and found.fits["float"] < found.values and are_most

    def result(self, reader: CsvReader, has_commas: bool, has_points: bool) -> CsvColumn:
        """`has_commas` and `has_points` say whether some column certainly has that decimal mark."""
        found, reading = self.found, self._choose(has_commas, has_points)
        if self._numbers and reading and reading.convert in (values_as.integers, values_as.floats):
            self._kept.keep(reader.file, self.name, self._numbers, reading.type)
        self._numbers = None
        doubt = None if reading else self._doubt(reader)
        zones = frozenset(map(_zone, found.offsets if reading and getattr(reading.type, "tz", None) else ()))
        digits = len(found.numbers) > MOST_LABELS, self._holds_codes
        markers = sorted(found.markers)
        return CsvColumn(self.raw, reading, doubt, markers, *digits, found.blank, found.non_iso, zones, found.is_clean)

    def _choose(self, has_commas: bool, has_points: bool) -> _Reading | None:
        """None for text."""
        fitting = self.fitting
        if not self.found.values:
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
        uses_commas = "float" in self.fitting or (not is_ambiguous and found.fits["comma"] > found.fits["float"])
        types = {f"c{index}": "VARCHAR" for index in range(len(self._dialect.types))} | {self.raw: "DOUBLE"}
        padded = list({left + text + right for text in MISSING for left in ("", " ") for right in ("", " ")})
        options = {"columns": types, "nullstr": padded, "decimal_separator": "," if uses_commas else "."}
        unfit = reader.first_unfit(self._dialect.options | options, self.raw)
        place, text = (f", line {unfit[0]}", repr(unfit[1][:40])) if unfit else ("", "a value")
        if not (unfit or is_ambiguous or uses_commas) and found.first_unreadable:  # DuckDB reads +-5 as a number
            text = repr(found.first_unreadable[:40])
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


def _cleaned_sql(raw: str) -> str:
    """DuckDB would turn an `in` list into a join, which is slow to plan for a wide file."""
    return f"if(list_contains({sql_literal(MISSING)}, trim({raw})), null, trim({raw}))"
